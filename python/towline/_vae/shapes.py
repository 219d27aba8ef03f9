"""Finds the calls that a decoder would make on a latent of any size, without computing them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .rules import TorchCall, tensors_in


def placeholder_like(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns zeros on the device of `like`, which take the memory of one element."""
    return like.new_zeros((), dtype=dtype).expand(shape)


class ShapesOnly(TorchFunctionMode):
    """Returns a placeholder for the result of each call on the latent or on what is made from it.

    A placeholder has the result's shape and device, so the decoder takes the same branches as for
    the real result. `watch` sees those calls.
    """

    def __init__(self, latent: torch.Tensor, watch: Callable[[TorchCall], None]) -> None:
        self._watch = watch
        # The rules ask only whether a tensor is split, so any dimension will do.
        self._splits = WeakIdKeyDictionary({latent: -2})

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        call = TorchCall(func, args, kwargs or {}, self._splits.get)
        first = next((each for each in call.tensors if each in self._splits), None)
        if first is None or call.inspects or (call.converts and first is not call.tensors[0]):
            return call.run()
        call.find_rule()
        # Diffusers makes a tensor contiguous only if it is large, which changes no value.
        if call.name != "contiguous":
            self._watch(call)
        result = _convert(call, first) if call.converts else _run_on_meta(call, first)
        for tensor in tensors_in([result]):
            self._splits[tensor] = -2
        return result


def _convert(call: TorchCall, tensor: torch.Tensor) -> Any:
    """Converts one element for real, since `meta` could not show the result's device."""
    element = tensor.new_zeros([1] * tensor.dim())
    result = call.run_with(lambda each: element if each is tensor else each)
    return result.expand(tensor.shape) if isinstance(result, torch.Tensor) else result


def _run_on_meta(call: TorchCall, first: torch.Tensor) -> Any:
    originals = WeakIdKeyDictionary()

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        # Autocast does not reach `meta`, where operands of different precisions could be refused.
        is_alike = tensor.is_floating_point() and first.is_floating_point()
        dtype = first.dtype if is_alike else tensor.dtype
        on_meta = torch.empty(tensor.shape, dtype=dtype, device="meta")
        originals[on_meta] = tensor
        return on_meta

    def from_meta(result: torch.Tensor) -> torch.Tensor:
        # A call that works in place returns its argument.
        original: torch.Tensor | None = originals.get(result)
        return placeholder_like(first, result.shape, result.dtype) if original is None else original

    return tree_map_only(torch.Tensor, from_meta, call.run_with(to_meta))
