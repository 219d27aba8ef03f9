"""Unwraps and rebuilds tensor subclasses that hold plain tensors, such as DTensor."""

import itertools
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def is_wrapper(tensor: torch.Tensor) -> bool:
    return is_traceable_wrapper_subclass(tensor)


def is_dtensor(value: object) -> TypeGuard[Any]:
    return hasattr(value, "device_mesh") and isinstance(value, torch.Tensor)


def _inner_names(name: str, wrapper: Any) -> dict[str, str]:
    """Returns each inner tensor's name, by attribute. A lone one takes its wrapper's name."""
    attributes, _ = wrapper.__tensor_flatten__()
    inner = [each for each in attributes if isinstance(getattr(wrapper, each), torch.Tensor)]
    return {each: name if len(inner) == 1 else f"{name}.{each}" for each in inner}


def unwrap(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the tensors, with each wrapper replaced by the plain tensors that it holds."""
    plain = {}
    for name, tensor in tensors.items():
        if is_wrapper(tensor):
            names = _inner_names(name, tensor)
            plain.update(unwrap({names[each]: getattr(tensor, each) for each in names}))
        else:
            plain[name] = tensor
    return plain


def rewrap(name: str, tensor: Any, plain: Mapping[str, torch.Tensor]) -> Any:
    """Builds a tensor like `tensor` from those in `plain`, which are named as by `unwrap`."""
    if not is_wrapper(tensor):
        return plain.get(name, tensor)
    attributes, context = tensor.__tensor_flatten__()
    parts = {each: getattr(tensor, each) for each in attributes}
    for each, inner_name in _inner_names(name, tensor).items():
        parts[each] = rewrap(inner_name, parts[each], plain)
    return tensor.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())


def follow_inner_tensors(model: torch.nn.Module) -> None:
    """Puts each wrapper on the device that its inner tensors have moved to, in place."""
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) or not is_wrapper(tensor):
            continue
        inner = unwrap({name: tensor})
        if all(each.device != tensor.device for each in inner.values()) and not is_dtensor(tensor):
            # `Parameter` is avoided, since it would detach the wrapper and give it other inner
            # tensors.
            moved = rewrap(name, tensor, inner).requires_grad_(tensor.requires_grad)
            vars(moved).update(vars(tensor) | vars(moved))
            torch.utils.swap_tensors(tensor, moved)
