"""A loss scaler for CPU tensors. CUDA's turns itself off without a GPU, and torch 2.1 has no other."""

from typing import Any

import torch

from amptune.formats.modes import INITIAL_SCALE
from amptune.runtime.compat import first_nonfinite


class EmulatedScaler:
    """Follows `torch.amp.GradScaler`, for one optimizer."""

    def __init__(
        self,
        init_scale: float = INITIAL_SCALE,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._enabled = enabled
        self._state = {
            "scale": float(init_scale),
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
            "_growth_tracker": 0,
        }
        self._overflowed: bool | None = None  # None until this step's gradients are unscaled

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._state["scale"] if self._enabled else 1.0

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * torch.tensor(self.get_scale()) if self._enabled else loss

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._enabled:
            return
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        for grad in grads:
            grad.div_(self.get_scale())
        self._overflowed = first_nonfinite(dict(enumerate(grads))) is not None

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._overflowed is None:
            self.unscale_(optimizer)
        return None if self._overflowed else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | None = None) -> None:
        state = self._state
        if new_scale is not None:
            state["scale"] = float(new_scale)
        elif self._overflowed:
            state["scale"] *= state["backoff_factor"]
            state["_growth_tracker"] = 0
        else:
            state["_growth_tracker"] = (state["_growth_tracker"] + 1) % state["growth_interval"]
            if not state["_growth_tracker"]:
                state["scale"] *= state["growth_factor"]
        self._overflowed = None

    def state_dict(self) -> dict[str, float]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._state.update(state)
