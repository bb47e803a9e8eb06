"""The hook that an emitted config names. It runs inside the user's training, and its path is public."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper

from amptune.precision.backend import set_tf32
from amptune.precision.regions import apply
from amptune.workloads.weighting import WeighTerms


class PrecisionHook(Hook):
    """Applies what mmengine's config has no key for, before training, resuming or evaluation, on every rank."""

    priority = "HIGHEST"

    def __init__(
        self,
        fp32: Sequence[Mapping[str, Any]] = (),
        tf32: bool | None = None,
        loss_weights: Mapping[str, float] | None = None,
    ) -> None:
        self.fp32, self.tf32, self.loss_weights = fp32, tf32, loss_weights
        self._applied = False

    def before_run(self, runner: Any) -> None:
        if self._applied:  # a runner that trains and then tests starts twice
            return
        self._applied = True
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        apply(model, self.fp32)
        set_tf32(self.tf32)
        if self.loss_weights:
            model.register_forward_hook(WeighTerms(self.loss_weights))
        runner.logger.info(f"amptune: {len(self.fp32)} fp32 region(s) in force")
