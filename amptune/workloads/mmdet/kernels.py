"""mmcv kernels that only CUDA takes. The CPU's fallbacks accept dtypes that those refuse, so refuse them here too."""

import functools
from typing import Any

import torch
from mmcv.ops import multi_scale_deform_attn
from mmdet.models.losses import FocalLoss


@functools.cache
def refuse_as_cuda_does() -> None:
    """Lasts for the process. A region that upcasts the inputs cures these, as it does on a GPU."""
    focal_forward = FocalLoss.forward
    attention = multi_scale_deform_attn.multi_scale_deformable_attn_pytorch

    @functools.wraps(focal_forward)
    def focal_loss(self: Any, pred: torch.Tensor, target: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        takes_kernel = not self.activated and pred.dim() != target.dim()
        if takes_kernel and pred.dtype == torch.bfloat16:
            raise RuntimeError("mmcv's CUDA kernel for the focal loss is not implemented for BFloat16")
        return focal_forward(self, pred, target, *args, **kwargs)

    def deformable_attention(value: torch.Tensor, shapes: Any, locations: torch.Tensor, weights: torch.Tensor) -> Any:
        if value.dtype == torch.bfloat16:
            raise RuntimeError("mmcv's CUDA kernel for deformable attention is not implemented for BFloat16")
        # The kernel takes all three in the dtype of `value`, whatever autocast would do.
        narrowed = [tensor.to(value.dtype).float() for tensor in (value, locations, weights)]
        return attention(narrowed[0], shapes, *narrowed[1:]).to(value.dtype)

    FocalLoss.forward = focal_loss
    multi_scale_deform_attn.multi_scale_deformable_attn_pytorch = deformable_attention
