"""Turns what a trainer gives to `Pool.publish` into the parts that the engine takes."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from .. import _core
from .._common import arguments
from .._common.errors import InvalidArgumentError
from .._storage.arena import Arena, as_dict, borrow_values
from .._storage.slices import Positions, Shard, Sharded, localize
from .._transport.group import Group

NamedValues = Iterable[tuple[str, torch.Tensor | Shard]]
_Part = tuple[_core.TensorSet, Positions]

# Tensors are cast, and `Weights.items` reads them, in parts of about this size.
PART_BYTES = 64 << 20


class Parts:
    """The tensors of one publish: a mapping, or an iterator that is taken a tensor at a time."""

    def __init__(self, tensors: Sharded | NamedValues) -> None:
        self._mapping: Mapping[str, Any] | None = None
        self._first: list[tuple[str, Any]] = []
        self._rest: Iterator[tuple[str, Any]] = iter(())
        if isinstance(tensors, Arena):
            self._mapping = tensors
        elif isinstance(tensors, Mapping | torch.Tensor | torch.nn.Module | str) or not isinstance(
            tensors, Iterable
        ):
            self._mapping = as_dict(tensors)
        elif isinstance(tensors, Collection):
            # These tensors all exist already, so ties among them can be kept.
            self._mapping = _without_repeats(map(_checked_pair, tensors))
        else:
            self._rest = map(_checked_pair, tensors)
            self._first = list(itertools.islice(self._rest, 1))

    def known_values(self) -> Iterable[Any]:
        """Returns the values of a mapping, or the first of an iterator."""
        return (dict(self._first) if self._mapping is None else self._mapping).values()

    def publish(
        self,
        pool: _core.Pool,
        name: str,
        dtype: torch.dtype | None,
        group: Group | None,
        options: _core.PublishOptions,
    ) -> int:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InvalidArgumentError(
                f"`dtype` must be a floating-point torch.dtype, not {dtype!r}"
            )
        if dtype == getattr(torch, "float4_e2m1fn_x2", "absent"):
            raise InvalidArgumentError(
                f"PyTorch cannot cast to {dtype} (quantise the tensors first)"
            )
        ranks = None if group is None else group._core
        positions: Positions = {}
        specs = None
        if self._mapping is None:
            on_gpu = any(_is_on_gpu(value) for value in self.known_values())
            parts = self._iterated_parts(dtype, group)
        else:
            is_arena = isinstance(self._mapping, Arena)
            local = self._mapping if is_arena else _localized(self._mapping, positions, group)
            values = borrow_values(local)
            if dtype is None or all(published_dtype(t, dtype) == t.dtype for t in local.values()):
                if ranks is None:
                    return pool.publish(name, values, options)
                return pool.publish_shards(name, values, positions, ranks, options)
            on_gpu = any(map(_is_on_gpu, local.values()))
            ties = _find_ties(values)
            specs = _specs_of(local, ties, dtype)
            parts = _cast_parts(local, ties, positions, dtype)
        return pool.publish_parts(
            name, lambda: next(parts, None), specs, positions, on_gpu, ranks, options
        )

    def _iterated_parts(self, dtype: torch.dtype | None, group: Group | None) -> Iterator[_Part]:
        # No tensor is held while the next is asked for, since making that may need its memory.
        while self._first or self._take_next():
            yield _part_of(dict([self._first.pop()]), dtype, group)

    def _take_next(self) -> bool:
        self._first.extend(itertools.islice(self._rest, 1))
        return bool(self._first)


def _checked_pair(item: Any) -> tuple[str, Any]:
    if not (isinstance(item, tuple | list) and len(item) == 2):
        raise InvalidArgumentError(
            f"expected named tensors, or (name, tensor) pairs, not {type(item).__name__}"
        )
    return arguments.text(item[0], "a tensor's name"), item[1]


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for name, value in pairs:
        if name in mapping:
            raise InvalidArgumentError(f"tensor {name!r} is given twice")
        mapping[name] = value
    return mapping


def _is_on_gpu(value: Any) -> bool:
    return bool(getattr(value.tensor if isinstance(value, Shard) else value, "is_cuda", False))


def _localized(
    tensors: Mapping[str, Any], positions: Positions, group: Group | None
) -> dict[str, torch.Tensor]:
    local = localize(tensors, positions)
    if positions and group is None:
        raise InvalidArgumentError(
            f"{next(iter(positions))!r} is a shard: pass the `group` of the ranks that publish"
        )
    return local


def published_dtype(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """Leaves alone integers, and floats that have been quantised."""
    is_cast = tensor.is_floating_point() and tensor.element_size() >= 2
    return dtype if dtype is not None and is_cast else tensor.dtype


def _cast(tensor: Any, dtype: torch.dtype | None) -> Any:
    if not isinstance(tensor, torch.Tensor) or published_dtype(tensor, dtype) == tensor.dtype:
        return tensor
    return tensor.detach().to(dtype)


def _part_of(tensors: dict[str, Any], dtype: torch.dtype | None, group: Group | None) -> _Part:
    positions: Positions = {}
    local = _localized(tensors, positions, group)
    return borrow_values({name: _cast(each, dtype) for name, each in local.items()}), positions


def _find_ties(tensors: _core.TensorSet) -> list[list[str]]:
    """Returns the names of each distinct tensor."""
    ties: dict[Any, list[str]] = {}
    for name, *view in _core.Source(tensors).entries():
        ties.setdefault(tuple(view), []).append(name)
    return list(ties.values())


def _specs_of(
    tensors: Mapping[str, torch.Tensor], ties: list[list[str]], dtype: torch.dtype
) -> list[tuple[str, str, list[int], int]]:
    numbers = {name: number for number, name in enumerate(tensors)}
    first = {name: numbers[names[0]] for names in ties for name in names}
    return [
        (
            name,
            str(published_dtype(each, dtype)).removeprefix("torch."),
            list(each.shape),
            first[name],
        )
        for name, each in tensors.items()
    ]


def _cast_parts(
    tensors: Mapping[str, torch.Tensor],
    ties: list[list[str]],
    positions: Positions,
    dtype: torch.dtype,
) -> Iterator[_Part]:
    def cast_together(batch: list[list[str]]) -> _Part:
        part: dict[str, torch.Tensor] = {}
        for names in batch:
            part.update(dict.fromkeys(names, _cast(tensors[names[0]], dtype)))
        return borrow_values(part), {name: positions[name] for name in part if name in positions}

    batch: list[list[str]] = []
    size = 0
    for names in ties:
        batch.append(names)
        size += tensors[names[0]].nbytes
        if size >= PART_BYTES:
            yield cast_together(batch)
            batch, size = [], 0
    if batch:
        yield cast_together(batch)
