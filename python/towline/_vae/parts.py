"""Describes one rank's part of a tensor, and moves between parts and whole tensors."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _core


class Split(NamedTuple):
    """Says which elements of one dimension each rank holds. `dim` counts from the end.

    The dimension consists of `repeats` equal stretches, as frames are once they have been flattened
    together with their rows. Of each stretch, rank `r` holds `bounds[r]` up to `bounds[r + 1]`.
    No rank's share is empty.
    """

    dim: int
    bounds: tuple[int, ...]
    repeats: int = 1

    @property
    def length(self) -> int:
        return self.repeats * self.bounds[-1]

    def at(self, dim: int) -> "Split":
        return Split(dim, self.bounds, self.repeats)

    def scaled(self, up: int, down: int = 1) -> "Split | None":
        """Returns the split of `up / down` times as many rows, unless that would cut a row."""
        if any(bound * up % down for bound in self.bounds):
            return None
        return Split(self.dim, tuple(bound * up // down for bound in self.bounds), self.repeats)

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "Split | None":
        """Returns the split after a reshape, unless that spreads it over several dimensions."""
        before = math.prod(old[: self.dim]) * self.repeats
        for dim in range(-len(new), 0):
            leading = math.prod(new[:dim])
            if leading == 0 or before % leading:
                return None
            scaled = self.scaled(_after(old, self.dim), _after(new, dim) or 1)
            if scaled is not None:
                return Split(dim, scaled.bounds, before // leading)
        return None


@dataclasses.dataclass
class Part:
    """This rank's elements of a tensor. Without a `split`, every rank has all of them."""

    local: torch.Tensor
    split: Split | None
    # After padding, this has the room in which a convolution receives its halo.
    padded: _core.SplitRows | None = None
    # This is true if `local` lies among rows that are not its own, on any rank. Its strides then
    # differ between ranks, so every rank copies it for a reshape, and all of them act alike.
    is_inset: bool = False

    @functools.cached_property
    def shape(self) -> torch.Size:
        if self.split is None:
            return self.local.shape
        return torch.Size(resized(self.local.shape, self.split.dim, self.split.length))

    def as_rows(self) -> _core.SplitRows:
        """Returns the part for the engine's operators. It must be split by its rows."""
        assert self.split is not None
        return self.padded or _core.SplitRows(self.local, self.split.bounds)


class Bands:
    """The ranks that share one decode or encode. Each of them makes the same calls, in order."""

    def __init__(self, group: _core.Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size

    def whole(self, part: Part) -> torch.Tensor:
        if part.split is None:
            return part.local
        return _core.gather_rows(self.group, _stretches(part)).reshape(part.shape)

    def whole_on_first(self, part: Part) -> torch.Tensor | None:
        if part.split is None:
            return part.local if self.rank == 0 else None
        wanted = [(0, part.split.bounds[-1])] + [(0, 0)] * (self.size - 1)
        rows = _core.fetch_rows(self.group, _stretches(part), wanted)
        return rows.reshape(part.shape) if self.rank == 0 else None

    def own_shape(self, shape: Sequence[int], split: Split) -> list[int]:
        start, end = split.bounds[self.rank : self.rank + 2]
        return resized(shape, split.dim, split.repeats * (end - start))

    def own(self, whole: torch.Tensor, split: Split) -> torch.Tensor:
        """Returns this rank's part of a whole tensor, or all of one that is broadcast there."""
        if whole.dim() < -split.dim or whole.shape[split.dim] == 1:
            return whole
        start, end = split.bounds[self.rank : self.rank + 2]
        stretches: torch.Tensor = whole.unflatten(split.dim, (split.repeats, split.bounds[-1]))
        return stretches.narrow(split.dim, start, end - start).flatten(split.dim - 1, split.dim)

    def align(self, part: Part, split: Split) -> torch.Tensor:
        """Returns the elements of `part` that go with those of an operand which has `split`."""
        mine = part.split
        if mine == split:
            return part.local
        if mine is None or (mine.dim, mine.repeats, mine.length) != (
            split.dim,
            split.repeats,
            split.length,
        ):
            return self.own(self.whole(part), split)
        wanted = list(itertools.pairwise(split.bounds))
        rows = _core.fetch_rows(self.group, _stretches(part), wanted)
        return rows.reshape(self.own_shape(part.shape, split))


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    sizes = list(shape)
    sizes[dim] = size
    return sizes


def _after(shape: Sequence[int], dim: int) -> int:
    return math.prod(shape[dim:][1:])


def _stretches(part: Part) -> _core.SplitRows:
    """Returns the part in three dimensions, with its share of each stretch as the rows."""
    assert part.split is not None
    shape, (dim, bounds, repeats) = part.local.shape, part.split
    rows = part.local.reshape(
        math.prod(shape[:dim]) * repeats, shape[dim] // repeats, _after(shape, dim)
    )
    return _core.SplitRows(rows, bounds)
