"""Has a rule for what each PyTorch function does to a tensor that is split among ranks.

A tensor's split is one of its dimensions, counted from the end. Along it, the whole tensor is the
ranks' parts one after another. A function with no rule here is refused.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import _core
from .._common.errors import InvalidArgumentError

Outcome = tuple[Any, int | None]  # An outcome is a result, and its split if it has one.


class Unsplittable(Exception):
    pass


def _leaves(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        else:
            yield value


def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    return (value for value in _leaves(values) if isinstance(value, torch.Tensor))


class TorchCall:
    """One call of a PyTorch function."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        split_of: Callable[[torch.Tensor], int | None],
    ) -> None:
        self._function, self._arguments, self._options = function, arguments, options
        self.split_of = split_of
        self.tensors = list(tensors_in([*arguments, *options.values()]))
        name = function.__name__
        self.name: str = function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]

    def run(self) -> Any:
        return self._function(*self._arguments, **self._options)

    def run_with(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Makes the call with other tensors."""
        given = list(self._arguments), dict(self._options)
        arguments, options = tree_map_only(torch.Tensor, replace, given)
        return self._function(*arguments, **options)

    def find_rule(self) -> "Rule":
        rule = _find_rule(self.name)
        if rule is None:
            raise self.refusal("which is not known to keep to a band")
        return rule

    @property
    def inspects(self) -> bool:
        """Whether the call only reads a tensor's attributes, such as its shape."""
        return _find_rule(self.name) is _inspect

    @property
    def converts(self) -> bool:
        """Whether the call returns its first tensor's values, in any dtype and on any device."""
        return _find_rule(self.name) is _convert

    def settings(self) -> object:
        """Returns the parts of the call that must not depend on the number of rows."""
        if _find_rule(self.name) is _reshape:
            return self.name
        given = _leaves([*self._arguments, *self._options.values()])
        plain = [repr(each) for each in given if not isinstance(each, torch.Tensor)]
        # A tensor that is neither the band's nor a parameter may have been made from its height.
        made = [
            each
            for each in (() if self.converts else self.tensors)
            if self.split_of(each) is None and not isinstance(each, torch.nn.Parameter)
        ]
        return self.name, plain, _core.fingerprint_values(made)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        given = self._arguments
        return given[position] if position < len(given) else self._options.get(name, default)

    def rest(self, name: str) -> Sequence[Any]:
        """Returns the arguments after the first, which may have been given as one sequence."""
        first = self.argument(1, name)
        return first if isinstance(first, list | tuple) else self._arguments[1:]

    def input(self) -> tuple[torch.Tensor, int]:
        """Returns the first tensor and its split. No other tensor of the call may be split."""
        first, *others = self.tensors
        split = self.split_of(first)
        if split is None or any(self.split_of(other) is not None for other in others):
            raise self.refusal("with a weight that is computed from the latent")
        return first, split

    def refusal(self, why: str) -> Unsplittable:
        return Unsplittable(f"it calls {self.name}, {why}")


class BandCall(TorchCall):
    """A call on a rank that has `rows` rows of the latent."""

    def __init__(self, band: _core.Band, rows: int, *call: Any) -> None:
        super().__init__(*call)
        self.band, self.rows = band, rows

    def run_on_band(self) -> Outcome:
        try:
            return self.find_rule()(self)
        except InvalidArgumentError as error:
            raise Unsplittable(error) from None


Rule = Callable[[BandCall], Outcome]


def _inspect(call: BandCall) -> Outcome:
    return call.run(), None


def _common_split(call: BandCall) -> int:
    splits = set(map(call.split_of, call.tensors)) - {None}
    split = splits.pop()
    assert split is not None
    for tensor in call.tensors:
        varies = tensor.dim() >= -split and tensor.shape[split] != 1
        if splits or (varies and call.split_of(tensor) is None):
            raise call.refusal("with a tensor that differs by row, and is not the band's")
    return split


def _pointwise(call: BandCall) -> Outcome:
    split, result = _common_split(call), call.run()
    if isinstance(result, bool | tuple):
        raise call.refusal("whose answer would be the band's")
    return result, split


def _convert(call: BandCall) -> Outcome:
    """Keeps the first tensor's split. Any further tensor gives only its dtype and device."""
    split = call.split_of(call.tensors[0])
    return call.run(), split


def _at_inference(position: int) -> Rule:
    def rule(call: BandCall) -> Outcome:
        is_dropout = "dropout" in call.name
        if call.argument(position, "training", True) and not (
            is_dropout and call.argument(1, "p") == 0
        ):
            raise call.refusal("as in training (call eval() on the VAE)")
        tensor, split = call.input()
        if not is_dropout and tensor.dim() + split < 2:
            raise call.refusal("with rows for channels")
        return call.run(), split

    return rule


def _along(position: int, default: int | None = None) -> Rule:
    """Makes the rule for a function that works along the dimensions at argument `position`."""

    def rule(call: BandCall) -> Outcome:
        split, count = _common_split(call), call.tensors[0].dim()
        dims = call.argument(position, "dim", call.argument(position, "axis", default))
        dims = [dims] if type(dims) is int else dims
        if (
            not isinstance(dims, list | tuple)
            or not dims
            or split % count in (dim % count for dim in dims)
        ):
            raise call.refusal("across the rows")
        result = call.run()
        if any(tensor.dim() != count for tensor in tensors_in([result])):
            raise call.refusal("and drops a dimension")
        return result, split

    return rule


def _on_last_dimensions(call: BandCall) -> Outcome:
    _, split = call.input()
    count = 1 if call.name == "linear" else len(call.argument(1, "normalized_shape"))
    if -split <= count:
        raise call.refusal("across the rows")
    return call.run(), split


def _reshape(call: BandCall) -> Outcome:
    """Allows a reshape that keeps the rows outermost in a dimension, after as many elements."""
    tensor, split = call.input()
    result = call.run()
    before = math.prod(tensor.shape[:split])
    for dim in range(-result.dim(), 0):
        if math.prod(result.shape[:dim]) == before and result.shape[dim] % call.rows == 0:
            return result, dim
    raise call.refusal("and folds the rows into other dimensions")


def _transpose(call: BandCall) -> Outcome:
    tensor, split = call.input()
    count = tensor.dim()
    first, second = call.argument(1, "dim0") % count, call.argument(2, "dim1") % count
    moved = {first: second, second: first}.get(split % count, split % count)
    return call.run(), moved - count


def _permute(call: BandCall) -> Outcome:
    tensor, split = call.input()
    result, count = call.run(), tensor.dim()
    return result, [dim % count for dim in call.rest("dims")].index(split % count) - count


def _image(call: BandCall) -> torch.Tensor:
    tensor, split = call.input()
    if split != -2 or tensor.dim() != 4:
        raise call.refusal("on a tensor that is not a batch of bands")
    return tensor


def _pair(value: Any) -> tuple[Any, Any]:
    return (value[0], value[-1]) if isinstance(value, list | tuple) else (value, value)


def _pixel_shuffle(call: BandCall) -> Outcome:
    _image(call)
    return call.run(), -2


def _interpolate(call: BandCall) -> Outcome:
    _image(call)
    mode, factor = call.argument(3, "mode"), _pair(call.argument(2, "scale_factor"))[0]
    if mode not in ("nearest", "nearest-exact"):
        raise call.refusal(f"in mode {mode!r}, which mixes rows")
    if factor is None or factor != int(factor):
        raise call.refusal("without a whole scale_factor")
    return call.run(), -2


def _conv2d(call: BandCall) -> Outcome:
    image = _image(call)
    weight, bias = call.argument(1, "weight"), call.argument(2, "bias")
    stride = _pair(call.argument(3, "stride", 1))
    padding = call.argument(4, "padding", 0)
    dilation = _pair(call.argument(5, "dilation", 1))
    if padding == "same":
        if weight.shape[-1] % 2 == 0:
            raise call.refusal("with padding='same' and an even kernel")
        padding = [size // 2 * gap for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    padding = _pair(0 if padding == "valid" else padding)
    groups = call.argument(6, "groups", 1)
    return call.band.conv2d(image, weight, bias, stride, padding, dilation, groups), -2


def _group_norm(call: BandCall) -> Outcome:
    tensor, split = call.input()
    if tensor.dim() + split < 2:
        raise call.refusal("with rows for channels")
    groups, eps = call.argument(1, "num_groups"), call.argument(4, "eps", 1e-5)
    weight, bias = call.argument(2, "weight"), call.argument(3, "bias")
    return call.band.group_norm(tensor, groups, weight, bias, eps), split


def _attention(call: BandCall) -> Outcome:
    for position, name in enumerate(["attn_mask", "dropout_p", "is_causal"], start=3):
        given = call.argument(position, name)
        if isinstance(given, torch.Tensor) or given:
            raise call.refusal(f"with {name}")
    query, key, value = (call.argument(*each) for each in enumerate(["query", "key", "value"]))
    if any(call.split_of(tensor) != -2 for tensor in (query, key, value)):
        raise call.refusal("among something other than the image's positions")
    if call.argument(7, "enable_gqa"):
        raise call.refusal("with enable_gqa")
    return call.band.attention(query, key, value, call.argument(6, "scale")), -2


_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in [
        ("device dim dtype is_contiguous is_cpu is_cuda is_floating_point layout", _inspect),
        ("is_nested ndim ndimension numel requires_grad shape size stride __len__", _inspect),
        ("bfloat16 clone contiguous cpu cuda detach double float half to type type_as", _convert),
        ("elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6", _pointwise),
        ("ones_like silu softplus truediv where zeros_like", _pointwise),
        ("dropout dropout2d", _at_inference(2)),
        ("batch_norm", _at_inference(5)),
        ("cat concat", _along(1, 0)),
        ("chunk split", _along(2, 0)),
        ("amax mean softmax std sum var", _along(1)),
        ("normalize repeat_interleave", _along(2)),
        ("layer_norm linear rms_norm", _on_last_dimensions),
        ("flatten reshape squeeze unflatten unsqueeze view", _reshape),
        ("transpose", _transpose),
        ("permute", _permute),
        ("pixel_shuffle", _pixel_shuffle),
        ("interpolate", _interpolate),
        ("conv2d", _conv2d),
        ("group_norm", _group_norm),
        ("scaled_dot_product_attention", _attention),
    ]
    for name in names.split()
}


def _is_pointwise(name: str) -> bool:
    # Only the usual overloads count, because `max` has a pointwise one beside its reductions.
    overloads = getattr(torch.ops.aten, name, None)
    usual = (getattr(overloads, each, None) for each in ("default", "Tensor", "Tensor_Scalar"))
    tags = (tag for overload in usual for tag in getattr(overload, "tags", ()))
    return _RULES.get(name) is _pointwise or torch.Tag.pointwise in tags


@functools.cache
def _find_rule(name: str) -> Rule | None:
    plain = name.strip("_")
    # An operator may be reflected or in place, as `__rsub__` and `__ipow__` are.
    if _is_pointwise(plain) or (name.startswith(("__r", "__i")) and _is_pointwise(plain[1:])):
        return _RULES.get(name, _pointwise)
    return _RULES.get(name)
