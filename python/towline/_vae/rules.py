"""Finds the rule for what a PyTorch function does to a tensor that is split among ranks.

A function with no rule is given whole tensors, and every rank computes it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import layer_rules as layers
from . import tensor_rules as tensors
from .calls import Rule
from .layer_rules import on_batches

# These read a tensor's attributes, and none of its elements.
_ATTRIBUTES = (
    "device dim dtype element_size get_device grad grad_fn is_complex is_contiguous is_cpu is_cuda "
    "is_floating_point is_leaf is_meta is_nested is_quantized is_sparse layout names ndim "
    "ndimension nelement numel requires_grad shape size stride __hash__ __len__"
)
INSPECTIONS = frozenset(_ATTRIBUTES.split())

_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in [
        ("bfloat16 bool clone cpu cuda data detach double float half", tensors.convert),
        ("int long to type_as", tensors.convert),
        ("contiguous", tensors.make_contiguous),
        ("new_empty new_full new_ones new_tensor new_zeros", tensors.make_new),
        ("copy elu fill gelu hardsigmoid hardswish hardtanh leaky_relu mish", tensors.pointwise),
        ("empty_like full_like ones_like relu relu6 silu softplus truediv", tensors.pointwise),
        ("floordiv invert masked_fill mod where zero zeros_like", tensors.pointwise),
        ("dropout dropout2d dropout3d", tensors.dropout),
        ("cat concat concatenate", tensors.concatenate),
        ("amax amin argmax argmin cumsum log_softmax mean softmax std sum var", tensors.along(1)),
        ("linalg_norm linalg_vector_norm norm normalize", tensors.along(2)),
        ("flip", tensors.flip),
        ("roll", tensors.along(2, "dims")),
        ("max min", tensors.extreme),
        ("stack", tensors.stack),
        ("repeat", tensors.repeat),
        ("repeat_interleave", tensors.repeat_interleave),
        ("layer_norm linear rms_norm", tensors.on_last_dimensions),
        ("flatten reshape reshape_as squeeze unflatten unsqueeze view view_as", tensors.reshape),
        ("chunk expand expand_as moveaxis movedim mT narrow permute select split", tensors.view),
        ("swapaxes t T transpose unbind __getitem__", tensors.view),
        ("__setitem__", tensors.assign),
        ("conv2d conv3d", on_batches(layers.convolve)),
        ("conv_transpose2d conv_transpose3d", on_batches(layers.convolve_transposed)),
        ("avg_pool2d avg_pool3d max_pool2d max_pool3d", on_batches(layers.pool)),
        ("avg_pool1d conv1d conv_transpose1d max_pool1d", on_batches()),
        ("pad", layers.pad),
        ("pixel_shuffle pixel_unshuffle", layers.shuffle),
        ("interpolate", on_batches(layers.interpolate)),
        ("group_norm", on_batches(layers.group_norm)),
        ("batch_norm", layers.batch_norm),
        ("scaled_dot_product_attention", layers.attend),
        ("baddbmm bmm matmul mm __matmul__", layers.multiply),
    ]
    for name in names.split()
}


def name_of(function: Callable[..., Any]) -> str:
    """Returns a function's name, or that of the property which it reads."""
    name = function.__name__
    return function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


@functools.cache
def find_rule(name: str) -> Rule | None:
    if name in _RULES:
        return _RULES[name]
    plain = name.strip("_")
    # An operator may be reflected or in place, as `__rsub__` and `__ipow__` are.
    is_pointwise = _is_pointwise(plain) or (
        name.startswith(("__r", "__i")) and _is_pointwise(plain[1:])
    )
    # PyTorch tags `equal` as pointwise, though it has one answer for all elements.
    return tensors.pointwise if is_pointwise and plain != "equal" else None


def _is_pointwise(name: str) -> bool:
    overloads = getattr(torch.ops.aten, name, None)
    usual = (getattr(overloads, each, None) for each in ("default", "Tensor", "Tensor_Scalar"))
    tags = {tag for overload in usual for tag in getattr(overload, "tags", ())}
    is_plain = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_plain or _RULES.get(name) is tensors.pointwise
