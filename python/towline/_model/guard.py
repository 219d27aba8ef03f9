"""Each model's guard, which its reloaders and streamers share.

The engine's guard decides which requests must wait. This module finds the one that belongs to a
model, links those of models that have weights in common, and keeps the gates in place.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module

from .. import _core
from .._common.errors import IncompleteError
from .._storage.modules import all_tensors, saved_tensors
from .compiled import OwnTensors, gate_graphs, leave_uncompiled
from .gates import (
    PIPELINE,
    WHOLE_MODEL,
    Request,
    entrances,
    gate_method,
    hold_for_ungated_calls,
    planning,
    set_gate,
)
from .hooks import Hook

_lock = threading.RLock()
_guard_of_model: "weakref.WeakKeyDictionary[Module, Guard]" = weakref.WeakKeyDictionary()
# Every guard that has gates in place. Those keep it alive, even if its model has been deleted.
_active: "weakref.WeakSet[Guard]" = weakref.WeakSet()
# For each module or pipeline that has a gate, its depth in each guard that wants one there.
_depths: "weakref.WeakKeyDictionary[object, dict[Guard, int]]" = weakref.WeakKeyDictionary()


def _places_of(tensors: Iterable[torch.Tensor]) -> set[tuple[int, object]]:
    return {(_core.storage_id(each), each.storage_offset()) for each in tensors}


def _guards_with_any_of(places: Callable[[], set[tuple[int, object]]]) -> list["Guard"]:
    with _lock:
        active = list(_active)
    storages = {storage for storage, _ in places()} - {0} if active else set()
    return [each for each in active if not storages.isdisjoint(at for at, _ in each.places())]


def _guards_of_inputs(inputs: Sequence[object]) -> list[_core.ModelGuard]:
    with _lock:
        return [each.core for each in _active if each.tensors.any_among(inputs)]


def guard_of(model: Module) -> "Guard":
    with _lock:
        if model not in _guard_of_model:
            _guard_of_model[model] = Guard(model)
        return _guard_of_model[model]


class Guard:
    """Gates the model's calls while it has users, or holds parts of two versions."""

    def __init__(self, model: Module) -> None:
        self.core = _core.ModelGuard()
        self._model = weakref.ref(model)
        self._users = 0
        # How many of those are streamers, whose hooks already look after the blocks.
        self._streamers = 0
        # The wrappers and pipelines through which the model is called.
        self._callers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._gated: weakref.WeakSet[Any] = weakref.WeakSet()
        # The guards of mappings that have some of its tensors.
        self.of_mappings: set[_core.ModelGuard] = set()
        self._repair: _Repair | None = None
        self.tensors = OwnTensors()

    def places(self) -> set[tuple[int, object]]:
        """Where its tensors lie. If the model has been deleted, those of the parts that live on."""
        model = self._model()
        parts = [model] if model is not None else [*self._gated]
        modules = (each for each in parts if isinstance(each, Module))
        return _places_of(tensor for each in modules for tensor in all_tensors(each).values())

    def is_whole(self) -> bool:
        return all(each.is_whole() for each in (self.core, *self.of_mappings))

    def attach(self, callers: Iterable[object] = (), *, is_streamer: bool = False) -> None:
        with _lock:
            self._users += 1
            self._streamers += is_streamer
        self.add_callers(callers)

    def add_callers(self, callers: Iterable[object]) -> None:
        with _lock:
            self._callers.update(callers)
            self.refresh()
            model = self._model()
            shared = [*self._callers, *(model.modules() if model is not None else ())]
            others = {guard for each in shared for guard in _depths.get(each, ())}
        for other in others.union(self._overlapping()):
            self.core.share_with(other.core)

    def release(self, *, is_streamer: bool = False) -> None:
        with _lock:
            needs_before = self._needs()
            self._users -= 1
            self._streamers -= is_streamer
            # A reload ends here, and its start has just put the gates in place.
            if self._needs() != needs_before or self._repair or not self.is_whole():
                self.refresh()

    def _needs(self) -> tuple[bool, bool]:
        """Whether the model needs gates, and whether its blocks do too."""
        is_torn = self._repair is not None
        return self._users > 0 or is_torn, self._users > self._streamers or is_torn

    def _overlapping(self) -> list["Guard"]:
        if len(_active) == (self in _active):
            return []
        return [each for each in _guards_with_any_of(self.places) if each is not self]

    def mend_parts(self) -> None:
        """For the end of a load of all its tensors, while requests are still kept out."""
        for mapping in self.of_mappings.copy():
            mapping.mark_whole()
        for other in self._overlapping():
            if not other.is_whole() and other.places() <= self.places():
                for core in (other.core, *other.of_mappings):
                    core.mark_whole()

    def refresh(self) -> None:
        """Puts the gates where they now belong. `Module.compile` may have taken one's place."""
        with _lock:
            model = self._model()
            if model is None:
                return
            if self._repair is not None:
                self._repair.close()
            self._repair = None if self.is_whole() else _Repair(model, self)
            wanted: dict[Any, int] = {}
            needs_gates, with_blocks = self._needs()
            tensors = OwnTensors(model.modules() if needs_gates else ())
            known, self.tensors = self.tensors, tensors
            if needs_gates:
                gate_graphs(_guards_of_inputs)
                for kind in (Module, type(model)):
                    gate_method(kind, "load_state_dict", _load_between_requests)
                wanted = entrances(model, with_blocks=with_blocks)
                for each in self._callers:
                    wanted[each] = WHOLE_MODEL if isinstance(each, Module) else PIPELINE
            for called in set(self._gated) - wanted.keys():
                del _depths[called][self]
                _update_gate(called)
            for called, depth in wanted.items():
                _depths.setdefault(called, {})[self] = depth
            newly = list(filter(_update_gate, wanted))
            self._gated = weakref.WeakSet(wanted)
            (_active.add if wanted else _active.discard)(self)
            if newly or (wanted and not tensors.are_same_as(known)):
                hold_for_ungated_calls(self.core, wanted, newly, tensors)

    def hold_for_ungated_calls(self) -> None:
        with _lock:
            hold_for_ungated_calls(self.core, self._gated, (), OwnTensors())


def _update_gate(called: object) -> bool:
    """Returns whether it has a gate now and had none before."""
    depths = _depths[called]
    if not depths:
        set_gate(called, None)
        return False
    is_outermost = min(depths.values()) <= WHOLE_MODEL
    # Guards that gate the same call share their requests, so any of them will do.
    request = Request(next(iter(depths)).core, max(depths.values()), is_outermost)
    return set_gate(called, request)


@contextlib.contextmanager
def changing_model(model: Module, callers: Iterable[object] = ()) -> Iterator[Guard]:
    """Around a call that has the engine change the model's weights."""
    guard = guard_of(model)
    try:
        guard.attach(callers)
        yield guard
    finally:
        guard.release()


@contextlib.contextmanager
def changing_tensors(
    core: _core.ModelGuard, tensors: Callable[[], Iterable[torch.Tensor]]
) -> Iterator[None]:
    """The same for a mapping whose guard is `core`. Its tensors may be those of guarded models.

    `tensors` lists them, and is called only if some model is guarded.
    """
    with contextlib.ExitStack() as attached:
        for guard in _guards_with_any_of(lambda: _places_of(tensors())):
            guard.of_mappings.add(core)
            guard.core.share_with(core)
            attached.callback(guard.release)
            guard.attach()
        yield


def _guards_reached_by(module: Module) -> list[Guard]:
    """Those of the module, of its parts and of the models that have any of its tensors."""
    if not _active:
        return []
    modules, tensors = list(module.modules()), [*module.parameters(), *module.buffers()]
    with _lock:
        guards = {guard for each in modules for guard in _depths.get(each, ())}
        guards.update(each for each in _active if each.tensors.any_among(tensors))
    return sorted(guards, key=id)  # Two threads must pause them in the same order.


def _pause(guard: Guard) -> contextlib.AbstractContextManager[object]:
    """Keeps the model's requests out, unless this thread is doing so already."""
    if guard.core.is_changed_by_this_thread():
        return contextlib.nullcontext()
    guard.hold_for_ungated_calls()
    return contextlib.closing(_core.Pause(guard.core))


def _load_between_requests(
    _owner: object, _name: str, load: Any, module: Module, /, *arguments: Any, **keywords: Any
) -> Any:
    """Stands for `load_state_dict`. Afterwards the weights are no longer a version of a pool."""
    reached = [] if planning.is_under_way else _guards_reached_by(module)
    guards = [each for each in reached if not each.core.is_changed_by_this_thread()]
    with contextlib.ExitStack() as paused:
        for guard in guards:
            paused.enter_context(_pause(guard))
        try:
            return load(module, *arguments, **keywords)
        finally:  # PyTorch copies the tensors that match before it reports those that do not.
            for guard in filter(Guard.is_whole, guards):
                for core in (guard.core, *guard.of_mappings):
                    core.mark_whole()


leave_uncompiled(_load_between_requests, with_callees=True)


class _Repair:
    """Lets a torn model run again once `load_state_dict` has rewritten all of its tensors."""

    def __init__(self, model: Module, guard: Guard) -> None:
        self._guard = guard
        self._counts = self._count_changes(model)
        self._hook = model.register_load_state_dict_post_hook(_RepairHook(self._check))

    @staticmethod
    def _count_changes(model: Module) -> dict[str, tuple[int, int]]:
        tensors = saved_tensors(model).items()
        return {k: (id(v), v._version) for k, v in tensors if not torch.is_inference(v)}

    def _check(self, model: Module, keys: Any) -> None:
        counts = self._count_changes(model)
        has_uncounted = len(counts) < len(saved_tensors(model))
        if self._guard.is_whole() or (has_uncounted and keys.missing_keys):
            return
        if self._counts.items().isdisjoint(counts.items()):
            with _pause(self._guard):
                self._guard.core.mark_whole()
                self._guard.mend_parts()

    def close(self) -> None:
        self._hook.remove()


class _RepairHook(Hook):
    def __reduce__(self) -> tuple[Any, ...]:
        if not self.func.__self__._guard.is_whole():  # type: ignore[attr-defined]
            raise IncompleteError(
                "the model holds parts of two versions, so it cannot be copied (load it again)"
            )
        return super().__reduce__()


def _after_fork() -> None:
    """A model that was being changed at the fork is torn in the child."""
    _lock.release()
    for guard in list(_active):
        if not guard.is_whole():
            guard.refresh()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)
