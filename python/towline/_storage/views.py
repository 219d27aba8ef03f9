"""Makes the views of a model's tensors follow those tensors when they move to other memory."""

import bisect
import contextlib
import gc
import itertools
import sys
import traceback
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from .. import _core
from .._common.errors import InvalidArgumentError
from .aliases import exported, watch_dlpack_views

# This holds each live arena, by id. An arena's tensors never follow a move.
arenas: "weakref.WeakValueDictionary[int, Mapping[str, torch.Tensor]]" = (
    weakref.WeakValueDictionary()
)
# This maps each agent or prepared read to the storages that it may write, by the grant's name.
writers: "weakref.WeakKeyDictionary[object, dict[str, set[int]]]" = weakref.WeakKeyDictionary()

watch_dlpack_views()


def note_writer(holder: object, name: str, tensors: Iterable[torch.Tensor]) -> None:
    writers.setdefault(holder, {})[name] = set(map(_core.storage_id, tensors))


def _find_written(weights: Mapping[str, torch.Tensor]) -> list[tuple[torch.Tensor, str]]:
    """Finds a weight that a grant or a prepared read would go on writing at its old address."""
    held = [item for grants in list(writers.values()) for item in list(grants.items())]
    return [
        (weight, f"{name!r} is held for writing by the grant or prepared read {grant!r}")
        for grant, storages in held
        for name, weight in weights.items()
        if _core.storage_id(weight) in storages
    ][:1]


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def parameter_if(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Returns `new`, as a parameter with the same `requires_grad` if `old` is a parameter."""
    is_parameter = isinstance(old, torch.nn.Parameter)
    return torch.nn.Parameter(new, old.requires_grad) if is_parameter else new


def view_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """Returns a key that is equal for tensors that are the same view of one storage."""
    storage = _core.storage_id(tensor) or id(tensor)
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the offsets in its storage of the tensor's first byte and past its last."""
    start = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = start + reach + 1 if tensor.numel() else start
    return start * tensor.itemsize, end * tensor.itemsize


def is_dense(tensor: torch.Tensor) -> bool:
    start, end = byte_range(tensor)
    return end - start == tensor.nbytes


def dense_like(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor on `meta` with no gaps, and with the same order of dimensions in memory."""
    return meta_like(tensor) if is_dense(tensor) else torch.empty_like(meta_like(tensor))


@dataclass
class _Follower:
    view: torch.Tensor
    weight: torch.Tensor
    # This is the view's offset from the weight in bytes, or None if it has the weight's own layout.
    distance: int | None

    def follow(self) -> None:
        start = byte_range(self.weight)[0]
        if self.distance is None:
            _core.rebind_view(self.view, self.weight, start // self.weight.itemsize, True)
        else:
            offset = (start + self.distance) // self.view.itemsize
            _core.rebind_view(self.view, self.weight, offset, False)
        _core.watch_alias(self.view)


def _find_views(storages: set[int]) -> list[tuple[torch.Tensor, bool]]:
    """Finds views even among objects that the program has frozen with `gc.freeze`, as vLLM does."""
    # Python freezes a few hundred objects itself. Whoever freezes a tensor freezes all of PyTorch.
    if gc.get_freeze_count() < 10_000:
        return _core.find_views(storages)
    gc.unfreeze()
    try:
        gc.collect()  # Garbage would otherwise be frozen with the rest.
        return _core.find_views(storages)
    finally:
        gc.freeze()


def _is_local_variable(tensor: torch.Tensor) -> bool:
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    frames = (frame for stack in stacks for frame, _ in stack if frame.f_globals is not globals())
    return any(each is tensor for frame in frames for each in frame.f_locals.values())


class _RangeIndex:
    """Indexes the weights in one storage, which may be thousands, by their byte ranges."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._ranges = sorted(
            (*byte_range(weight), position, name)
            for position, (name, weight) in enumerate(weights.items())
        )
        self._furthest = list(itertools.accumulate((each[1] for each in self._ranges), max))

    def overlapping(self, start: int, end: int) -> list[str]:
        """Returns the names of the weights that overlap the range, in their given order."""
        first = bisect.bisect_right(self._furthest, start)
        near = self._ranges[first : bisect.bisect_left(self._ranges, (end,))]
        return [
            name for _, name in sorted((at, name) for _, high, at, name in near if start < high)
        ]


def _classify_views(
    weights: Mapping[str, torch.Tensor], staying: set[int], may_reshape: bool
) -> tuple[list[_Follower], list[tuple[torch.Tensor, str]]]:
    """Returns the views that can follow their weights, and the others with a reason for each."""
    by_storage: dict[int, dict[str, torch.Tensor]] = {}
    for name, weight in weights.items():
        if storage := _core.storage_id(weight):
            by_storage.setdefault(storage, {})[name] = weight
    found = {id(view): (view, unseen) for view, unseen in _find_views(set(by_storage))}
    for view in list(exported.values()):
        if _core.storage_id(view) in by_storage:
            found[id(view)] = view, True
    indices = {storage: _RangeIndex(named) for storage, named in by_storage.items()}
    followers, stuck = [], []
    for view, has_unseen_holder in (found[key] for key in found.keys() - staying):
        names = indices[_core.storage_id(view)].overlapping(*byte_range(view))
        if not names:
            continue
        # NumPy makes the storage unresizable, and holds a view where the collector cannot see.
        is_fixed = has_unseen_holder and not view.untyped_storage().resizable()
        if id(view) in exported:
            stuck.append((view, f"{names[0]!r} has a DLPack view"))
        elif is_fixed and not _is_local_variable(view):
            stuck.append((view, f"{names[0]!r} has a NumPy view"))
        elif follower := _follower(view, [weights[name] for name in names], may_reshape):
            followers.append(follower)
        else:
            shape = list(view.shape)
            stuck.append((view, f"{names[0]!r} shares memory with a tensor of shape {shape}"))
    return followers, stuck


def _follower(
    view: torch.Tensor, weights: list[torch.Tensor], may_reshape: bool
) -> _Follower | None:
    start, end = byte_range(view)
    for weight in weights:
        low, high = byte_range(weight)
        layouts = {(each.shape, each.stride(), each.dtype) for each in (view, weight)}
        if start == low and len(layouts) == 1:
            return _Follower(view, weight, None)
        is_aligned = (start - low) % view.itemsize == 0
        if low <= start and end <= high and is_aligned and is_dense(weight) and not may_reshape:
            return _Follower(view, weight, start - low)
    return None


@contextlib.contextmanager
def views_following(
    weights: Mapping[str, torch.Tensor],
    *,
    staying: Iterable[torch.Tensor] = (),
    may_reshape: bool = False,
    may_refuse: bool = True,
) -> Iterator[None]:
    """Rebinds the views of `weights`, after the caller has given the weights other storages.

    If a view could not follow, this raises on entry; if `may_refuse` is false, it warns on exit
    instead. With `may_reshape`, the caller may also change a weight's layout.
    """
    followers: list[_Follower] = []
    stuck: list[tuple[torch.Tensor, str]] = []
    if _core.has_other_users(list(weights.values())):
        apart = {*map(id, weights.values()), *map(id, staying)}
        for arena in list(arenas.values()):
            apart.update(map(id, arena._tensors.values()))  # type: ignore[attr-defined]
        followers, stuck = _classify_views(weights, apart, may_reshape)
        if stuck:
            followers, stuck = [], []
            gc.collect()  # The views that cannot follow may be garbage.
            followers, stuck = _classify_views(weights, apart, may_reshape)
    stuck += _find_written(weights)
    if stuck and may_refuse:
        raise InvalidArgumentError(
            f"{stuck[0][1]}, which could not follow it to other memory (drop or clone that first)"
        )
    try:
        yield
    finally:  # A call that failed may still have moved some weights.
        for follower in followers:
            follower.follow()
    for _, why in stuck:
        message = f"{why}, which cannot follow it and no longer shows its values"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
