"""Half-precision arithmetic as a GPU does it: compute in fp32, round the result once.

PyTorch's own CPU half kernels are missing in old versions and over 20 times slower in new ones.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from amptune.emulation import atomics
from amptune.runtime.compat import HALF, OperatorMode, operator_name, result_aliases, tensors_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only move, compare or create values. The stock kernels are exact and refuse what CUDA refuses.
_STOCK = _names(
    """_to_copy copy clone cat stack _unsafe_view index index_select gather embedding index_copy where fill
    zero masked_fill masked_select masked_scatter constant_pad_nd repeat flip roll tril triu nonzero
    _local_scalar_dense lift_fresh lift_fresh_copy select_backward slice_backward unsafe_split set resize
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like
    new_ones full full_like new_full scalar_tensor eq ne lt le gt ge isnan equal is_same_size any all
    index_put _index_put_impl scatter"""
)
# Stock kernels that round as CUDA's do when every argument is a tensor of one dtype, and are faster.
_STOCK_WHEN_UNIFORM = _names("add sub mul div neg abs")
_ONE_DTYPE = _names(
    """mm addmm bmm baddbmm addbmm mv addmv dot vdot convolution _convolution grid_sampler_2d grid_sampler_3d
    index_add scatter_add scatter_reduce _prelu_kernel native_layer_norm native_group_norm
    binary_cross_entropy nll_loss_forward nll_loss2d_forward linalg_cross"""
)
# The first result follows the first argument; the others are statistics, kept in fp32.
_FOLLOW_INPUT = _names(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
    native_batch_norm_backward native_layer_norm native_group_norm _weight_norm_interface
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention"""
)
_NO_HALF_KERNEL = _names(
    "cholesky cholesky_solve cholesky_inverse triangular_solve _cdist_forward _pdist_forward _ctc_loss histc"
)
_NO_HALF_PREFIXES = ("linalg_", "_linalg_", "_fft_")
_HAS_HALF_KERNEL = _names("linalg_vector_norm linalg_cross")


@dataclass(frozen=True)
class _Plan:
    name: str
    stock: bool
    refused: bool
    pointwise: bool
    follows_input: bool
    written: tuple[int | str, ...]  # positions or keywords of the arguments that it writes to


@functools.cache
def _plan(operator: Any) -> _Plan:
    name, schema = operator_name(operator), operator._schema
    namespace = schema.name.partition("::")[0]
    written = tuple(
        argument.name if argument.kwarg_only else position
        for position, argument in enumerate(schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (name == "native_batch_norm" and argument.name.startswith("running_"))
    )
    view = result_aliases(operator) == "view"
    # torchvision's operators upcast under autocast. Other custom operators speak for themselves.
    foreign = namespace not in ("aten", "torchvision")
    return _Plan(
        name=name,
        stock=view or foreign or name in _STOCK or torch.Tag.inplace_view in operator.tags,
        refused=name in _NO_HALF_KERNEL or (name.startswith(_NO_HALF_PREFIXES) and name not in _HAS_HALF_KERNEL),
        pointwise=torch.Tag.pointwise in operator.tags,
        follows_input=name in _FOLLOW_INPUT or namespace == "torchvision",
        written=written,
    )


class HalfArithmetic(OperatorMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plan = _plan(func)
        if atomics.adds_atomically(plan.name, args, kwargs) and args[0].dtype == args[3].dtype in HALF:
            func(args[0].to(torch.float32), *args[1:3], args[3].float(), *args[4:], **kwargs)  # checks the arguments
            totals = atomics.accumulate(plan.name, args, kwargs)
            return args[0].copy_(totals) if plan.written else totals
        if plan.stock:
            return func(*args, **kwargs)
        tensors = list(tensors_in((*args, *kwargs.values()) if kwargs else args))
        dtypes = {tensor.dtype for tensor in tensors}
        if dtypes.isdisjoint(HALF) and kwargs.get("dtype") not in HALF:
            return func(*args, **kwargs)
        if plan.name in _STOCK_WHEN_UNIFORM and len(dtypes) == 1 and len(tensors) == len(args) and not kwargs:
            return func(*args)
        _refuse_as_cuda_does(plan, dtypes)
        return _compute_wide(func, plan, args, kwargs, _result_dtype(plan, tensors, args, kwargs))


def _refuse_as_cuda_does(plan: _Plan, dtypes: set[torch.dtype]) -> None:
    floats = sorted(str(dtype) for dtype in dtypes if dtype.is_floating_point)
    if plan.refused:
        raise RuntimeError(f"{plan.name} is not implemented for {floats[0]} on CUDA")
    if plan.name in _ONE_DTYPE and len(floats) > 1:
        raise RuntimeError(f"{plan.name} expected tensors of one dtype, but got {' and '.join(floats)}")


def _result_dtype(plan: _Plan, tensors: list[torch.Tensor], args: Any, kwargs: dict[str, Any]) -> torch.dtype:
    told = kwargs.get("dtype") or next((a for a in args if isinstance(a, torch.dtype)), None)
    if told is not None:
        return told
    if plan.name in ("_softmax", "_log_softmax") and args[2]:  # half_to_float
        return torch.float32
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    if plan.follows_input:
        return floats[0].dtype
    deciding = [tensor for tensor in floats if tensor.dim()] or floats  # a 0-dim tensor does not promote
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in deciding))


def _compute_wide(func: Any, plan: _Plan, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    narrow = dtype in HALF

    def widen(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.dtype in HALF:
                return value.float()
            if narrow and plan.pointwise and value.dtype != torch.bool:
                return value.to(dtype).float()  # CUDA converts every operand to the common dtype first
            return value
        if isinstance(value, list | tuple):
            return [widen(item) for item in value]
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

    def rounded(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(rounded(item) for item in value)
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.dtype == torch.float32 else value

    wide_args = [widen(argument) for argument in args]
    wide_kwargs = {key: widen(value) for key, value in kwargs.items()}
    if plan.name in ("_softmax", "_log_softmax"):
        wide_args[2] = False
    result = func(*wide_args, **wide_kwargs)

    targets = []
    for slot in plan.written:
        given, wide = (kwargs[slot], wide_kwargs[slot]) if isinstance(slot, str) else (args[slot], wide_args[slot])
        targets.append(given)
        for target, source in zip(tensors_in([given]), tensors_in([wide])):
            if target is not source:
                (target if target.shape == source.shape else target.resize_(source.shape)).copy_(source)
    if plan.follows_input and isinstance(result, tuple):
        return (rounded(result[0]), *result[1:]) if narrow else result
    if targets and result is not None and result_aliases(func):
        return targets[0] if isinstance(result, torch.Tensor) else tuple(targets)
    return rounded(result) if narrow else result
