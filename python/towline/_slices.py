"""Which parts of a version's tensors a worker wants, and which parts a publisher has."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from . import _arguments, _core
from ._errors import InvalidArgumentError
from ._wrappers import is_wrapper, unwrap

_Cut = tuple[int, int, int] | tuple[int, int, int, int | None]
Positions = dict[str, tuple[list[int], list[int]]]


def _dim(dim: int) -> int:
    return _arguments.whole_number(dim, "a dimension", least=-64)


class Slice:
    """A tensor of the version, or a block of it. With no name, it is the destination's namesake.

    Each of `narrow` and `split` gives a new slice, cut from what this one has left.
    """

    def __init__(self, name: str | None = None) -> None:
        self._name = "" if name is None else _arguments.text(name, "a tensor's name")
        self._cuts: tuple[_Cut, ...] = ()

    def narrow(self, dim: int, start: int, length: int) -> "Slice":
        """As `torch.narrow`."""
        number = _arguments.whole_number
        return self._cut((_dim(dim), number(start, "a start"), number(length, "a length")))

    def split(self, dim: int, rank: int, ranks: int, *, heads: int | None = None) -> "Slice":
        """One rank's part, as `torch.chunk` cuts: the last ranks get less, or nothing.

        With `heads`, the dimension is that many equal heads and none is cut. Ranks that outnumber
        the heads share them, as they do a model's KV heads.
        """
        number = _arguments.whole_number
        whole = None if heads is None else number(heads, "a number of heads", least=1)
        return self._cut((_dim(dim), number(rank, "a rank"), number(ranks, "`ranks`", 1), whole))

    def _cut(self, cut: _Cut) -> "Slice":
        narrower = Slice(self._name)
        narrower._cuts = (*self._cuts, cut)
        return narrower


class Fused:
    """Slices, or whole tensors by name, joined along `dim` as Q, K and V are."""

    def __init__(self, *parts: Slice | str, dim: int = 0) -> None:
        if not parts or not all(isinstance(part, Slice | str) for part in parts):
            raise InvalidArgumentError(f"Fused takes one or more slices or names, not {parts!r}")
        self._parts = [Slice(part) if isinstance(part, str) else part for part in parts]
        self._dim = _dim(dim)


class Shard:
    """`tensor`, as the part that starts at `offset` of a tensor of `shape`."""

    def __init__(self, tensor: torch.Tensor, offset: Sequence[int], shape: Sequence[int]) -> None:
        if not (isinstance(offset, Sequence) and isinstance(shape, Sequence)):
            raise InvalidArgumentError(
                "a shard's offset and shape have a number for each dimension"
            )
        self.tensor = tensor
        self.offset = [_arguments.whole_number(index, "a shard's offset") for index in offset]
        self.shape = [_arguments.whole_number(size, "a size") for size in shape]


Recipe = Slice | Fused | str
Slices = Mapping[str, Recipe] | Callable[[str], Recipe | None]
Sharded = torch.Tensor | Mapping[str, torch.Tensor | Shard]


def is_dtensor(value: object) -> bool:
    return hasattr(value, "device_mesh") and isinstance(value, torch.Tensor)


def _is_one_block(tensor: Any) -> bool:
    """A strided shard is, where the later shards of its dimension take all of its strides apart."""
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
    """The plain tensors that this process holds. Adds to `positions` where the shards lie."""
    local = {}
    for name, value in tensors.items():
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            local[name] = value
            continue
        if is_wrapper(value) and value.is_meta:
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
        if hasattr(value, "trigger_wait"):  # A collective's result, which may still be on its way.
            value = value.trigger_wait()
        local.update(unwrap({name: value}) if isinstance(value, torch.Tensor) else {name: value})
    return local


def load_options(
    slices: Slices | None, names: Iterable[str], positions: Positions
) -> _core.LoadOptions:
    """With the recipes for the tensors that have these `names`."""
    if callable(slices):
        slices = {name: recipe for name in names if (recipe := slices(name)) is not None}
    if not isinstance(slices, Mapping | None):
        raise InvalidArgumentError(f"`slices` is a mapping or a function of a name, not {slices!r}")
    options = _core.LoadOptions()
    for name, recipe in (slices or {}).items():
        if not isinstance(recipe, Recipe):
            raise InvalidArgumentError(f"{name!r} needs a Slice, a Fused or a name, not {recipe!r}")
        fused = recipe if isinstance(recipe, Fused) else Fused(recipe)
        parts = [(part._name, part._cuts) for part in fused._parts]
        options.add_recipe(_arguments.text(name, "a name in `slices`"), parts, fused._dim)
    for name, (offset, shape) in positions.items():
        options.set_position(name, offset, shape)
    return options
