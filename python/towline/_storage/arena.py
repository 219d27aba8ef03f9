"""Packs tensors into one allocation, and reads and writes safetensors files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import _core
from .._common import arguments
from .._common.arguments import Device
from .._common.errors import InvalidArgumentError, NotFoundError
from .modules import classify_tensors
from .views import arenas, views_following

Tensors = torch.Tensor | Mapping[str, torch.Tensor]


class Arena(Mapping[str, torch.Tensor]):
    """Named tensors in one allocation, grouped by dtype. Each tensor keeps the memory alive.

    Peers on this host read a `shared` arena through a read-only mapping, which is the fastest way
    and needs no ptrace. A forked child shares it too, and gets no copy.

    A `pinned` arena is host memory that GPUs copy at full speed. With `device`, the arena is on
    that GPU. Both kinds take their exact size, outside PyTorch's allocators, and freeing one waits
    for the GPU.

    `adjacent=[("q.weight", "k.weight")]` lays those tensors of each module end to end in one
    storage, so that `cat` of them is a view.
    """

    def __init__(self, core: _core.Arena) -> None:
        if not isinstance(core, _core.Arena):
            raise InvalidArgumentError("make an arena with Arena.pack, .adopt or .empty")
        self._core = core
        self._tensors = core.tensors()
        # This is true if `load` read the arena from a folder that has a config.json.
        self._is_checkpoint = False
        arenas[id(self)] = self

    @classmethod
    def pack(
        cls,
        tensors: Tensors,
        *,
        adjacent: Iterable[Iterable[str]] = (),
        device: Device | None = None,
        pinned: bool = False,
        shared: bool = False,
    ) -> "Arena":
        """Copies `tensors` into a new arena, by default on their device.

        Dense tensors keep their strides, and aliases stay aliases.
        """
        where = arguments.location_if_given(device, pinned, shared)
        return cls(_core.Arena.pack(as_dict(tensors), where, arguments.adjacent(adjacent)))

    @classmethod
    def adopt(
        cls,
        model: torch.nn.Module | Tensors,
        *,
        adjacent: Iterable[Iterable[str]] = (),
        device: Device | None = None,
        pinned: bool = False,
        shared: bool = False,
    ) -> "Arena":
        """Moves a module's parameters and buffers into an arena. They stay the same objects.

        Their views move with them. If a view cannot move, this raises and names the tensor.
        """
        if isinstance(model, torch.nn.Module):
            parameters, buffers, unsaved = classify_tensors(model)
            model = parameters | buffers | unsaved
        named, lists = as_dict(model), arguments.adjacent(adjacent)
        where = arguments.location_if_given(device, pinned, shared)
        with views_following({k: v for k, v in named.items() if torch.is_tensor(v)}):
            return cls(_core.Arena.adopt(named, where, lists))

    @classmethod
    def empty(
        cls,
        specs: Mapping[str, tuple[torch.dtype, Sequence[int]]],
        *,
        adjacent: Iterable[Iterable[str]] = (),
        device: Device | None = None,
        pinned: bool = False,
        shared: bool = False,
    ) -> "Arena":
        """Makes zeroed tensors, from a `(dtype, shape)` for each name."""
        if not isinstance(specs, Mapping):
            raise InvalidArgumentError("expected a mapping of names to (dtype, shape)")
        triples = []
        for name, spec in specs.items():
            match spec:
                case (torch.dtype() as dtype, Sequence() as shape):
                    sizes = [arguments.whole_number(n, f"a size of {name!r}") for n in shape]
                    triples.append((name, dtype, sizes))
                case _:
                    raise InvalidArgumentError(f"{name!r} needs a (dtype, shape), not {spec!r}")
        where = arguments.location(device, pinned, shared)
        return cls(_core.Arena.empty(triples, where, arguments.adjacent(adjacent)))

    @property
    def nbytes(self) -> int:
        """The size of the allocation, padding included."""
        return self._core.nbytes

    @property
    def regions(self) -> list[tuple[int, int]]:
        """The `(address, size)` ranges to register: one, or none if there are no bytes."""
        return self._core.regions

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            raise NotFoundError(f"the arena has no tensor {name!r}")
        # The caller gets a new view, so that reshaping it in place cannot contradict the layout.
        return self._tensors[name].detach()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<towline.Arena of {len(self)} tensors, {self.nbytes} bytes>"


def as_dict(tensors: torch.Tensor | Mapping[str, Any]) -> dict[str, torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        return {"": tensors}
    if not isinstance(tensors, Mapping):
        hint = " (pass its state_dict())" if isinstance(tensors, torch.nn.Module) else ""
        raise InvalidArgumentError(
            f"expected a tensor or a mapping of named tensors, not {type(tensors).__name__}{hint}"
        )
    return tensors if type(tensors) is dict else dict(tensors)


def borrowable(tensors: Tensors) -> _core.TensorSet | dict[str, torch.Tensor]:
    if type(tensors) is dict:
        return tensors
    return tensors._core.tensor_set() if isinstance(tensors, Arena) else as_dict(tensors)


def borrow(tensors: Tensors) -> _core.TensorSet:
    """Lends the tensors' own memory to the engine."""
    return _core.borrow(borrowable(tensors))


def borrow_values(tensors: Tensors) -> _core.TensorSet:
    """Lends tensors that will only be read, and evaluates a lazy conjugate or negation first."""
    return _core.borrow_values(borrowable(tensors))


def load(
    path: arguments.Path,
    *,
    device: Device | None = None,
    pinned: bool = False,
    shared: bool = False,
) -> Arena:
    """Reads a safetensors file, a shard index, or a folder that holds either."""
    where = arguments.location(device, pinned, shared)
    arena = Arena(_core.Arena(_core.load(arguments.path(path), where)))
    place = Path(os.fsdecode(path))
    arena._is_checkpoint = ((place if place.is_dir() else place.parent) / "config.json").is_file()
    return arena


def save(
    tensors: Tensors, path: arguments.Path, *, max_shard_size: int | str | None = None
) -> None:
    """Writes a `.safetensors` file. Any other path becomes a folder, which may hold shards."""
    limit = None if max_shard_size is None else arguments.size(max_shard_size, "max_shard_size")
    _core.save(borrow_values(tensors), arguments.path(path), limit)


def cat(tensors: Iterable[torch.Tensor], dim: int = 0, copy: bool | None = None) -> torch.Tensor:
    """Does as `torch.cat`, but returns a view if the tensors lie end to end along `dim`.

    `copy=True` always copies, and `copy=False` raises if a copy would be needed. Either way, each
    tensor gets its part of the gradient.
    """
    listed = list(tensors) if isinstance(tensors, Iterable) else [tensors]
    if isinstance(tensors, torch.Tensor) or not all(map(torch.is_tensor, listed)):
        raise InvalidArgumentError("expected a sequence of tensors")
    if not isinstance(copy, bool | None):
        raise InvalidArgumentError(f"`copy` is True, False or None, not {copy!r}")
    return _core.cat(listed, arguments.whole_number(dim, "dim", least=-64), copy)


def merge_regions(regions: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Returns the union of `(address, size)` ranges, as the fewest ranges, in order."""
    number = arguments.whole_number
    return _core.merge_regions(
        [(number(at, "an address"), number(n, "a size")) for at, n in regions]
    )
