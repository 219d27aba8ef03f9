"""Represents what a loader makes of a source's tensors, as expressions that are evaluated later.

The functions here simplify the expressions. A view moves down to the source's tensors and a cast
moves up, so that as much as possible is left for the planner, which moves bytes straight to their
place.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

Dims = tuple[int, ...]
aten = torch.ops.aten


@dataclass(eq=False)
class LazyValue:
    """An immutable expression for a tensor's values. It says nothing about strides."""

    dtype: torch.dtype
    shape: Dims


@dataclass(eq=False)
class Read(LazyValue):
    """A view of the source's tensor `name`. That tensor starts at byte `address` of the source."""

    name: str
    address: int
    strides: Dims
    offset: int = 0
    is_whole: bool = True


@dataclass(eq=False)
class Join(LazyValue):
    dim: int
    parts: list[LazyValue]


@dataclass(eq=False)
class Cast(LazyValue):
    """A change of dtype. It is `implicit` if no code asked for it, and `copy_` had to convert."""

    of: LazyValue
    implicit: bool = False


@dataclass(eq=False)
class OpCall:
    """A call of an operator, with values in place of its tensors."""

    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: int = 1


@dataclass(eq=False)
class OpResult(LazyValue):
    step: OpCall
    index: int = 0


@dataclass(eq=False)
class Constant(LazyValue):
    """A real tensor. If it `may_change`, whoever keeps its values must copy them."""

    tensor: torch.Tensor
    may_change: bool = False


@dataclass(frozen=True)
class IndexBox:
    """A block of a tensor, with its dimensions in any order.

    `dims` maps each of the block's dimensions to the tensor's, or to None for one of size 1.
    """

    origin: Dims
    dims: tuple[int | None, ...]
    shape: Dims

    @classmethod
    def at(cls, origin: Sequence[int], shape: Sequence[int]) -> "IndexBox":
        return cls(tuple(origin), tuple(range(len(shape))), tuple(shape))

    @property
    def lengths(self) -> Dims:
        """The block's size along each of the tensor's dimensions."""
        sizes = dict(zip(self.dims, self.shape, strict=True))
        return tuple(sizes.get(dim, 1) for dim in range(len(self.origin)))


def constant(tensor: torch.Tensor, may_change: bool = False) -> Constant:
    return Constant(tensor.dtype, tuple(tensor.shape), tensor, may_change)


def call(operator: Any, shape: Sequence[int], first: LazyValue, *arguments: Any) -> LazyValue:
    """Returns the result of an operator that keeps the dtype of its first argument."""
    return OpResult(first.dtype, tuple(shape), OpCall(operator, (first, *arguments), {}))


def zeros(dtype: torch.dtype, shape: Sequence[int]) -> LazyValue:
    keywords = {"dtype": dtype, "device": torch.device("cpu")}
    return OpResult(dtype, tuple(shape), OpCall(aten.zeros.default, (list(shape),), keywords))


def is_plannable(value: LazyValue) -> bool:
    """Returns true if the value is only the source's bytes, so that the planner can move it."""
    if isinstance(value, Join):
        return all(map(is_plannable, value.parts))
    return isinstance(value, Read)


def _is_widening(narrow: torch.dtype, wide: torch.dtype) -> bool:
    floats = narrow.is_floating_point and wide in (torch.float32, torch.float64)
    return floats and narrow.itemsize < wide.itemsize


def cast(value: LazyValue, dtype: torch.dtype, implicit: bool = False) -> LazyValue:
    if value.dtype == dtype:
        return value
    if isinstance(value, Cast) and _is_widening(value.of.dtype, value.dtype):
        return cast(value.of, dtype, implicit and value.implicit)
    return Cast(dtype, value.shape, value, implicit)


def join(parts: Sequence[LazyValue], dim: int) -> LazyValue:
    """Joins parts as `torch.cat` does. They must have one dtype, and must not be empty."""
    first = parts[0]
    if len(parts) == 1:
        return first
    casts = [part for part in parts if isinstance(part, Cast)]
    if len(casts) == len(parts) and len({part.of.dtype for part in casts}) == 1:
        implicit = all(part.implicit for part in casts)
        return cast(join([part.of for part in casts], dim), first.dtype, implicit)
    flat: list[LazyValue] = []
    for part in parts:
        flat += part.parts if isinstance(part, Join) and part.dim == dim else [part]
    size = sum(part.shape[dim] for part in flat)
    return Join(first.dtype, _with(first.shape, dim, size), dim, flat)


def _with(dims: Dims, dim: int, value: int) -> Dims:
    return (*dims[:dim], value, *dims[dim + 1 :])


def narrow(value: LazyValue, dim: int, start: int, length: int) -> LazyValue:
    origin = _with((0,) * len(value.shape), dim, start)
    return cut(value, IndexBox.at(origin, _with(value.shape, dim, length)))


def unsqueeze(value: LazyValue, dim: int) -> LazyValue:
    rank = len(value.shape)
    dims = (*range(dim), None, *range(dim, rank))
    return cut(value, IndexBox((0,) * rank, dims, (*value.shape[:dim], 1, *value.shape[dim:])))


def cut(value: LazyValue, box: IndexBox) -> LazyValue:
    """Returns the part of `value` that lies in `box`."""
    if box.shape == value.shape and all(dim in (None, at) for at, dim in enumerate(box.dims)):
        return value
    if 0 in box.shape:
        return zeros(value.dtype, box.shape)
    if isinstance(value, Read):
        strides = tuple(1 if dim is None else value.strides[dim] for dim in box.dims)
        offset = sum(map(math.prod, zip(box.origin, value.strides, strict=True)))
        return _restrided(value, box.shape, strides, offset)
    if isinstance(value, Cast):
        return cast(cut(value.of, box), value.dtype, value.implicit)
    if isinstance(value, Join):
        return _cut_parts(value, box)
    for dim, (start, length) in enumerate(zip(box.origin, box.lengths, strict=True)):
        if length != value.shape[dim]:
            shape = _with(value.shape, dim, length)
            value = call(aten.slice.Tensor, shape, value, dim, start, start + length)
    order = [dim for dim in box.dims if dim is not None]
    order += [dim for dim in range(len(value.shape)) if dim not in order]
    return call(aten.reshape.default, box.shape, _permuted(value, order), list(box.shape))


def _restrided(read: Read, shape: Dims, strides: Dims, offset: int) -> Read:
    offset += read.offset
    return dataclasses.replace(read, shape=shape, strides=strides, offset=offset, is_whole=False)


def _permuted(value: LazyValue, order: list[int]) -> LazyValue:
    return call(aten.permute.default, [value.shape[dim] for dim in order], value, order)


def _cut_parts(whole: Join, box: IndexBox) -> LazyValue:
    start = box.origin[whole.dim]
    end = start + box.lengths[whole.dim]
    along = box.dims.index(whole.dim) if whole.dim in box.dims else None
    parts, at = [], 0
    for part in whole.parts:
        first, past = max(start, at), min(end, at + part.shape[whole.dim])
        if first < past:
            shape = box.shape if along is None else _with(box.shape, along, past - first)
            origin = _with(box.origin, whole.dim, first - at)
            parts.append(cut(part, IndexBox(origin, box.dims, shape)))
        at += part.shape[whole.dim]
    return join(parts, along or 0)


def _find_box(whole: LazyValue, strides: Dims, view: torch.Tensor) -> IndexBox | None:
    """Returns the block that `view` covers in a dense tensor with `strides`, if it is a block."""
    by_stride = {stride: dim for dim, stride in enumerate(strides) if whole.shape[dim] > 1}
    steps = [step for size, step in zip(view.shape, view.stride(), strict=True) if size > 1]
    if len(set(steps)) < len(steps) or not by_stride.keys() >= set(steps):
        return None
    origin, rest = [0] * len(strides), int(view.storage_offset())
    for stride in sorted(by_stride, reverse=True):
        origin[by_stride[stride]], rest = divmod(rest, stride)
    pairs = zip(view.shape, view.stride(), strict=True)
    dims = tuple(by_stride[step] if size > 1 else None for size, step in pairs)
    box = IndexBox(tuple(origin), dims, tuple(view.shape))
    ends = zip(box.origin, box.lengths, whole.shape, strict=True)
    return box if all(start + length <= size for start, length, size in ends) else None


def _flattened(whole: LazyValue, strides: Dims) -> LazyValue:
    """Returns the elements in the order in which `strides` would put them in memory."""
    ordered = _permuted(whole, sorted(range(len(strides)), key=strides.__getitem__, reverse=True))
    dense = call(aten.contiguous.default, ordered.shape, ordered)
    return call(aten.view.default, [math.prod(whole.shape)], dense, [-1])


def view_of(whole: LazyValue, strides: Dims, view: torch.Tensor) -> LazyValue:
    """Returns the values of `view`, whose storage holds `whole` densely with `strides`."""
    shape = tuple(view.shape)
    if shape == whole.shape and view.stride() == strides:
        return whole
    if view.numel() == 0:
        return zeros(whole.dtype, shape)
    if box := _find_box(whole, strides, view):
        return cut(whole, box)
    if isinstance(whole, Cast):
        return cast(view_of(whole.of, strides, view), whole.dtype, whole.implicit)
    offset = int(view.storage_offset())
    if isinstance(whole, Read) and all(
        size == 1 or ours == theirs
        for size, ours, theirs in zip(whole.shape, strides, whole.strides, strict=True)
    ):
        return _restrided(whole, shape, view.stride(), offset)
    flat = _flattened(whole, strides)
    rest = call(aten.slice.Tensor, [flat.shape[0] - offset], flat, 0, offset)
    return call(aten.as_strided.default, shape, rest, list(shape), list(view.stride()))


def overwrite(
    whole: LazyValue, strides: Dims, view: torch.Tensor, new: LazyValue
) -> tuple[LazyValue, Dims]:
    """Returns the contents and strides of a storage after `new` is written to its `view`.

    Before the write, the storage holds `whole` densely with `strides`.
    """
    if view.numel() == 0:
        return whole, strides
    if box := _find_box(whole, strides, view):
        back = tuple(
            box.dims.index(dim) if dim in box.dims else None for dim in range(len(strides))
        )
        block = cut(new, IndexBox((0,) * len(new.shape), back, box.lengths))
        return _splice(whole, box.origin, block), strides
    flat = _flattened(whole, strides)
    own = call(aten.clone.default, flat.shape, flat)
    where = list(view.shape), list(view.stride()), view.storage_offset()
    return call(aten.as_strided_scatter.default, flat.shape, own, new, *where), (1,)


def _splice(whole: LazyValue, origin: Dims, block: LazyValue) -> LazyValue:
    if block.shape == whole.shape:
        return block
    dim = next(dim for dim, size in enumerate(whole.shape) if size != block.shape[dim])
    start, length = origin[dim], block.shape[dim]
    parts = [
        narrow(whole, dim, 0, start),
        _splice(narrow(whole, dim, start, length), _with(origin, dim, 0), block),
        narrow(whole, dim, start + length, whole.shape[dim] - start - length),
    ]
    return join([part for part in parts if part.shape[dim]], dim)
