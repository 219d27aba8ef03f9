"""Describes which parts of a version's tensors a worker wants, and which a publisher has."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import methodcaller
from typing import Any

import torch

from .. import _core
from .._common import arguments
from .._common.arguments import whole_number
from .._common.errors import InvalidArgumentError
from .wrappers import is_dtensor, unwrap

_Cut = Callable[[_core.Excerpt], _core.Excerpt]
Positions = dict[str, tuple[list[int], list[int]]]


def _dim(dim: int) -> int:
    return whole_number(dim, "a dimension", least=-64)


class Slice:
    """A tensor of the version, or a block of it. By default it has the destination's name.

    Each of `narrow`, `select` and `split` gives a new slice, cut from what this one has left.
    """

    def __init__(self, name: str | None = None) -> None:
        self._name = "" if name is None else arguments.text(name, "a tensor's name")
        self._cuts: tuple[_Cut, ...] = ()

    def narrow(self, dim: int, start: int, length: int) -> "Slice":
        """Cuts a range of one dimension, as `torch.narrow` does."""
        where = _dim(dim), whole_number(start, "a start"), whole_number(length, "a length")
        return self._cut(methodcaller("narrow", *where))

    def select(self, dim: int, index: int) -> "Slice":
        """Takes one index along `dim`, as `torch.select` does, such as one packed expert."""
        chosen = whole_number(index, "an index", least=-(2**63))
        return self._cut(methodcaller("select", _dim(dim), chosen))

    def split(self, dim: int, rank: int, ranks: int, *, heads: int | None = None) -> "Slice":
        """Takes one rank's part, as `torch.chunk` cuts: the last ranks get less, or nothing.

        With `heads`, the dimension is that many equal heads and none is cut. Ranks that outnumber
        the heads share them, as they do a model's KV heads.
        """
        whole = arguments.optional_number(heads, "a number of heads", least=1)
        share = whole_number(rank, "a rank"), whole_number(ranks, "`ranks`", 1)
        return self._cut(methodcaller("split", _dim(dim), *share, whole))

    def _cut(self, cut: _Cut) -> "Slice":
        narrower = Slice(self._name)
        narrower._cuts = (*self._cuts, cut)
        return narrower

    def _excerpt(self, default_name: str) -> _core.Excerpt:
        excerpt = _core.Excerpt(self._name or default_name)
        for cut in self._cuts:
            excerpt = cut(excerpt)
        return excerpt


class Fused:
    """Slices, or whole tensors by name, joined along `dim` as Q, K and V are."""

    _stacks = False

    def __init__(self, *parts: "Recipe", dim: int = 0) -> None:
        if not parts or not all(isinstance(part, Recipe) for part in parts):
            kind = type(self).__name__
            raise InvalidArgumentError(f"{kind} takes one or more slices or names, not {parts!r}")
        self._parts = [Slice(part) if isinstance(part, str) else part for part in parts]
        self._dim = _dim(dim)

    def _excerpt(self, default_name: str) -> _core.Excerpt:
        parts = [part._excerpt(default_name) for part in self._parts]
        return _core.Excerpt.join(parts, self._dim, self._stacks)


class Stacked(Fused):
    """Slices joined along a new dimension, as experts are packed. The parts may be `Fused`."""

    _stacks = True


class Shard:
    """Marks `tensor` as the part that starts at `offset` in a larger tensor of `shape`."""

    def __init__(self, tensor: torch.Tensor, offset: Sequence[int], shape: Sequence[int]) -> None:
        if not (isinstance(offset, Sequence) and isinstance(shape, Sequence)):
            raise InvalidArgumentError(
                "a shard's offset and shape have a number for each dimension"
            )
        self.tensor = tensor
        self.offset = [whole_number(index, "a shard's offset") for index in offset]
        self.shape = [whole_number(size, "a size") for size in shape]


Recipe = Slice | Fused | str
Slices = Mapping[str, Recipe] | Callable[[str], Recipe | None]
Sharded = torch.Tensor | Mapping[str, torch.Tensor | Shard]


def _is_one_block(tensor: Any) -> bool:
    """Returns true if a DTensor's local part is one block of the whole.

    A strided shard is one block if the later shards of its dimension separate all its strides.
    """
    for index, placement in enumerate(tensor.placements):
        later = [
            tensor.device_mesh.size(other)
            for other in range(index + 1, len(tensor.placements))
            if getattr(tensor.placements[other], "dim", None) == getattr(placement, "dim", None)
        ]
        if getattr(placement, "split_factor", 1) not in (1, math.prod(later)):
            return False
    return True


def _shard_of(name: str, tensor: Any) -> Shard:
    if any(placement.is_partial() for placement in tensor.placements):
        raise InvalidArgumentError(f"tensor {name!r} is a partial sum (redistribute it first)")
    local = tensor._local_tensor
    chunk, *more = tensor.__create_chunk_list__()
    if more or not _is_one_block(tensor) or (local.numel() > 0 and chunk.sizes != local.shape):
        raise InvalidArgumentError(
            f"this rank's part of {name!r} is not one block of it "
            "(pass its local tensor, with slices)"
        )
    if local.numel() == 0:
        return Shard(local.new_empty(chunk.sizes), [0] * tensor.dim(), tensor.shape)
    return Shard(local, chunk.offsets, tensor.shape)


def localize(tensors: Mapping[str, Any], positions: Positions) -> dict[str, torch.Tensor]:
    """Returns this process's plain tensors, and adds each shard's place to `positions`."""
    local = {}
    for name, value in tensors.items():
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            local[name] = value
            continue
        if is_dtensor(value) and value.is_meta:
            raise InvalidArgumentError(
                f"{name!r} is a {type(value).__name__} on meta (call to_empty first)"
            )
        if is_dtensor(value):
            if value.device_mesh.get_coordinate() is None:
                continue
            value = _shard_of(name, value)
        if isinstance(value, Shard):
            positions[name] = value.offset, value.shape
            value = value.tensor
        # This is a collective's result, which may not have arrived yet.
        if hasattr(value, "trigger_wait"):
            value = value.trigger_wait()
        local.update(unwrap({name: value}) if isinstance(value, torch.Tensor) else {name: value})
    return local


def checked_slices(slices: Slices | None, names: Iterable[str]) -> dict[str, Slice | Fused]:
    """Checks `slices`, and returns them by tensor. A function is called for each of `names`."""
    if callable(slices):
        slices = {name: recipe for name in names if (recipe := slices(name)) is not None}
    if not isinstance(slices, Mapping | None):
        raise InvalidArgumentError(f"`slices` is a mapping or a function of a name, not {slices!r}")
    checked = {}
    for name, recipe in (slices or {}).items():
        if not isinstance(recipe, Recipe):
            raise InvalidArgumentError(f"{name!r} needs a Slice, a Fused or a name, not {recipe!r}")
        name = arguments.text(name, "a name in `slices`")
        checked[name] = Slice(recipe) if isinstance(recipe, str) else recipe
    return checked
