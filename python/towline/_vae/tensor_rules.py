"""Has the rules for the functions that need no other rank's rows: views, pointwise and the like."""

from collections.abc import Sequence
from typing import Any

import torch

from .calls import Call, NeedsWhole, Rule, as_part, leaves, map_leaves, with_split
from .parts import Part, Split, resized

_ACROSS = "across the rows"
# Whether these share their operand's memory depends on its strides.
MAY_COPY = frozenset(["contiguous", "flatten", "reshape", "reshape_as", "view", "view_as"])


def pointwise(call: Call) -> Any:
    if call.name == "where" and len(call.arguments) + len(call.options) == 1:
        raise NeedsWhole("for the places of some elements")
    return with_split(*call.run_aligned())


def convert(call: Call) -> Any:
    """Keeps the first operand's split. Any further one gives only its dtype and device."""
    part = call.operands[0]
    result = call.run()
    return part if result is part.local else with_split(result, part.split)


def make_contiguous(call: Call) -> Part:
    part, split = call.input()
    return Part(call.run_on(part.local.clone()) if part.is_inset else call.run(), split)


def make_new(call: Call) -> Any:
    if any(each.split is not None for each in call.operands[1:]):
        raise NeedsWhole("on a tensor's values")
    return call.run()


def dropout(call: Call) -> Any:
    if call.argument(2, "training", True) and call.argument(1, "p") != 0:
        raise NeedsWhole("as in training (call eval() on the VAE)")
    return convert(call)


def along(position: int, name: str = "dim", default: int | None = None) -> Rule:
    """Makes the rule for a function that works along the dimensions at argument `position`."""

    def rule(call: Call) -> Any:
        count = max(len(each.shape) for each in call.operands)
        dims = call.argument(position, name, call.options.get("axis", default))
        dims = [dims] if type(dims) is int else dims
        if not isinstance(dims, list | tuple) or not dims:
            raise NeedsWhole(_ACROSS)
        dims = [dim % count - count for dim in dims]
        if any(each.split is not None and each.split.dim in dims for each in call.operands):
            raise NeedsWhole(_ACROSS)
        result, split = call.run_aligned()
        dropped = sum(dim > split.dim for dim in dims)

        def place(each: torch.Tensor) -> Part:
            return Part(each, split if each.dim() == count else split.at(split.dim + dropped))

        return map_leaves(place, result)

    return rule


def concatenate(call: Call) -> Any:
    # A VAE that has cut only one tile still joins it along the rows.
    return convert(call) if len(call.operands) == 1 else along(1, default=0)(call)


def flip(call: Call) -> Any:
    part, split = call.input()
    if any(dim in (split.dim, split.dim + len(part.shape)) for dim in _numbers(call)):
        raise NeedsWhole(_ACROSS)
    return Part(call.run(), split)


def extreme(call: Call) -> Any:
    """Is the rule for `max` and `min`, which take either a second tensor or a dimension."""
    return pointwise(call) if len(call.operands) > 1 else along(1)(call)


def stack(call: Call) -> Any:
    result, split = call.run_aligned()
    added = call.argument(1, "dim", call.options.get("axis", 0)) % result.dim() - result.dim()
    return Part(result, split.at(split.dim - 1) if added >= split.dim else split)


def on_last_dimensions(call: Call) -> Any:
    _, split = call.input()
    count = 1 if call.name == "linear" else len(call.argument(1, "normalized_shape"))
    if -split.dim <= count:
        raise NeedsWhole(_ACROSS)
    return Part(call.run(), split)


def repeat(call: Call) -> Any:
    _, split = call.input()
    return Part(call.run(), split._replace(repeats=split.repeats * _numbers(call)[split.dim]))


def repeat_interleave(call: Call) -> Any:
    part, split = call.input()
    count, dim = call.argument(1, "repeats"), call.argument(2, "dim")
    if type(count) is int and count > 0 and dim in (split.dim, split.dim + len(part.shape)):
        return Part(part.local.repeat_interleave(count, dim), split.scaled(count))
    if len(call.operands) > 1:
        raise NeedsWhole("with a count for each element")
    return along(2)(call)


def reshape(call: Call) -> Any:
    part = call.operands[0]
    if part.split is None:
        # The other operand gives only its whole shape, as in `view_as`.
        result = call.run(lambda each: each.local if each.split is None else _on_meta(each))
        return with_split(result, None)
    shaped = call.run(_on_meta)
    split = part.split.reshaped(part.shape, shaped.shape)
    if split is None or shaped.dtype != part.local.dtype:
        raise NeedsWhole("and spreads the rows over several dimensions")
    shape = call.bands.own_shape(shaped.shape, split)
    if part.is_inset and call.name in MAY_COPY:
        return Part(part.local.clone(memory_format=torch.contiguous_format).view(shape), split)
    return Part(part.local.reshape(shape), split, is_inset=part.is_inset)


def view(call: Call) -> Any:
    """Is the rule for functions that only choose other sizes, strides and offsets.

    The call is made on two tensors without memory. The first has a stride only along the split,
    and so shows where that goes. The second has the part's strides, and so shows what they become.
    """
    part = call.operands[0]
    if part.split is None:
        if call.name == "__getitem__":
            raise NeedsWhole("with a tensor for an index")
        return reshape(call)
    if call.name == "__getitem__" and not _is_basic_index(call.arguments[1]):
        raise NeedsWhole("with a tensor or a list for an index")
    split, local = part.split, part.local

    def outcomes(strides: Sequence[int]) -> Any:
        probe = torch.empty_strided(part.shape, strides, dtype=local.dtype, device="meta")
        return call.run(lambda each: probe if each is part else _on_meta(each))

    def follow(marked: torch.Tensor, strided: torch.Tensor) -> Part:
        dims = range(-marked.dim(), 0)
        dim = next((d for d in dims if marked.stride(d) == 1 and marked.shape[d] > 1), None)
        if dim is None:
            raise NeedsWhole("and takes some of the rows")
        start = int(marked.storage_offset())
        kept = _narrowed(split, start, marked.shape[dim]).at(dim)
        # The offset of the probe counts the whole tensor's rows, and the part's counts its own.
        skipped = max(start - split.bounds[call.bands.rank], 0)
        offset = strided.storage_offset() + (skipped - start) * local.stride(split.dim)
        shape = call.bands.own_shape(strided.shape, kept)
        taken = local.as_strided(shape, strided.stride(), local.storage_offset() + offset)
        return Part(taken, kept, is_inset=part.is_inset or kept.length != split.length)

    marked = outcomes(resized([0] * local.dim(), split.dim, 1))
    strided = outcomes(local.stride())
    if isinstance(marked, torch.Tensor):
        return follow(marked, strided)
    return tuple(map(follow, marked, strided))


def assign(call: Call) -> None:
    target, index, value = call.arguments
    if not isinstance(target, Part) or target.split is None:
        raise NeedsWhole("on a tensor that every rank has whole")
    place = view(Call(call.bands, "__getitem__", torch.Tensor.__getitem__, [target, index], {}))
    if isinstance(value, Part | torch.Tensor):
        value = call.bands.align(as_part(value), place.split)
    place.local[...] = value


def _numbers(call: Call) -> list[int]:
    """Returns the numbers after a call's tensor, whether they are given one by one or in a list."""
    given = leaves([*call.arguments, *call.options.values()])
    lists = (each if isinstance(each, torch.Size) else [each] for each in given)
    return [number for each in lists for number in each if not isinstance(number, Part)]


def _narrowed(split: Split, start: int, length: int) -> Split:
    if length == split.length:
        return split
    bounds = tuple(min(max(bound - start, 0), length) for bound in split.bounds)
    if split.repeats > 1 or len(set(bounds)) < len(bounds):
        raise NeedsWhole("and takes some of the rows")
    return Split(split.dim, bounds)


def _is_basic_index(index: object) -> bool:
    return all(
        each is None or each is Ellipsis or type(each) in (int, slice)
        for each in (index if isinstance(index, tuple) else [index])
    )


def _on_meta(part: Part) -> torch.Tensor:
    return torch.empty(part.shape, dtype=part.local.dtype, device="meta")
