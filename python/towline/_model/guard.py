"""Keeps one guard for each model, which the model's reloaders and streamers share.

The engine's guard decides which requests must wait. This module finds the guard of a model, links
the guards of models that have weights in common, and keeps the gates in place.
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
from . import gates
from .compiled import TensorIdentities, gate_graphs, leave_uncompiled
from .hooks import TransientHook

_lock = threading.RLock()
_guard_of_model: "weakref.WeakKeyDictionary[Module, ModuleGuard]" = weakref.WeakKeyDictionary()
# This has every guard with gates in place. The gates keep it alive, even after its model is gone.
_active: "weakref.WeakSet[ModuleGuard]" = weakref.WeakSet()
# This maps each gated module or pipeline to the guards that gate it, and to its depth in each.
_depths: "weakref.WeakKeyDictionary[object, dict[ModuleGuard, int]]" = weakref.WeakKeyDictionary()


def _locations_of(tensors: Iterable[torch.Tensor]) -> set[tuple[int, object]]:
    return {(_core.storage_id(each), each.storage_offset()) for each in tensors}


def _guards_with_any_of(locations: Callable[[], set[tuple[int, object]]]) -> list["ModuleGuard"]:
    with _lock:
        active = list(_active)
    storages = {storage for storage, _ in locations()} - {0} if active else set()
    return [each for each in active if not storages.isdisjoint(at for at, _ in each.locations())]


def _guards_of_inputs(inputs: Sequence[object]) -> list["ModuleGuard"]:
    with _lock:
        return [each for each in _active if each.tensors.any_among(inputs)]


def guard_of(model: Module) -> "ModuleGuard":
    with _lock:
        if model not in _guard_of_model:
            _guard_of_model[model] = ModuleGuard(model)
        return _guard_of_model[model]


class ModuleGuard:
    """Gates the model's calls while it has users, or holds parts of two versions."""

    def __init__(self, model: Module) -> None:
        self.core = _core.ModelGuard()
        self._model = weakref.ref(model)
        self._users = 0
        # This counts the users that are streamers, whose hooks already guard the blocks.
        self._streamers = 0
        # The model is called through these wrappers and pipelines.
        self._callers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._gated: weakref.WeakSet[Any] = weakref.WeakSet()
        # These guards belong to mappings that have some of the model's tensors.
        self.mapping_guards: set[_core.ModelGuard] = set()
        self._recovery: _Recovery | None = None
        self.tensors = TensorIdentities()
        # These are the ids of the inputs by which a graph knows each of the streamed blocks.
        self.block_tokens: frozenset[int] = frozenset()
        # This is true if a streamer's update may change more of the model than its tensors.
        self.updates_have_effects = False

    def is_pass(self, inputs: Sequence[object]) -> bool:
        """Returns true if a graph with these inputs runs a streamed model, not just one block."""
        tokens = self.block_tokens
        return bool(tokens) and len(tokens.intersection(map(id, inputs))) >= min(2, len(tokens))

    def locations(self) -> set[tuple[int, object]]:
        """Returns each tensor's storage and offset. A deleted model's live parts still count."""
        model = self._model()
        parts = [model] if model is not None else [*self._gated]
        modules = (each for each in parts if isinstance(each, Module))
        return _locations_of(tensor for each in modules for tensor in all_tensors(each).values())

    def is_whole(self) -> bool:
        return all(each.is_whole() for each in (self.core, *self.mapping_guards))

    def mark_whole(self) -> None:
        for each in (self.core, *self.mapping_guards):
            each.mark_whole()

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
            # Every reload ends here. Its start has just placed the gates, so refresh only after a
            # change.
            if self._needs() != needs_before or self._recovery or not self.is_whole():
                self.refresh()

    def _needs(self) -> tuple[bool, bool]:
        """Returns whether the model needs gates, and whether its blocks do too."""
        is_torn = self._recovery is not None
        return self._users > 0 or is_torn, self._users > self._streamers or is_torn

    def _overlapping(self) -> list["ModuleGuard"]:
        if len(_active) == (self in _active):
            return []
        return [each for each in _guards_with_any_of(self.locations) if each is not self]

    def mark_parts_whole(self) -> None:
        """Marks as whole the mappings and models whose tensors a full load has just rewritten.

        Call it at the end of that load, while requests are still kept out.
        """
        for mapping in self.mapping_guards.copy():
            mapping.mark_whole()
        for other in self._overlapping():
            if not other.is_whole() and other.locations() <= self.locations():
                other.mark_whole()

    def refresh(self) -> None:
        """Puts the gates where they now belong. `Module.compile` may have overwritten one."""
        with _lock:
            model = self._model()
            if model is None:
                return
            if self._recovery is not None:
                self._recovery.close()
            self._recovery = None if self.is_whole() else _Recovery(model, self)
            wanted: dict[Any, int] = {}
            needs_gates, with_blocks = self._needs()
            tensors = TensorIdentities(model.modules() if needs_gates else ())
            known, self.tensors = self.tensors, tensors
            if needs_gates:
                gate_graphs(_guards_of_inputs)
                for kind in (Module, type(model)):
                    gates.gate_method(kind, "load_state_dict", _load_between_requests)
                wanted = gates.entry_points(model, with_blocks=with_blocks)
                for each in self._callers:
                    wanted[each] = gates.WHOLE_MODEL if isinstance(each, Module) else gates.PIPELINE
            for called in set(self._gated) - wanted.keys():
                del _depths[called][self]
                _update_gate(called)
            for called, depth in wanted.items():
                _depths.setdefault(called, {})[self] = depth
            newly = list(filter(_update_gate, wanted))
            self._gated = weakref.WeakSet(wanted)
            (_active.add if wanted else _active.discard)(self)
            if newly or (wanted and not tensors.are_same_as(known)):
                gates.hold_for_ungated_calls(self.core, wanted, newly, tensors)

    def hold_for_ungated_calls(self) -> None:
        with _lock:
            gates.hold_for_ungated_calls(self.core, self._gated, (), TensorIdentities())


def _update_gate(called: object) -> bool:
    """Updates the gate of `called`. Returns true if it has one now and had none before."""
    depths = _depths[called]
    if not depths:
        gates.set_gate(called, None)
        return False
    is_outermost = min(depths.values()) <= gates.WHOLE_MODEL
    # Guards that gate the same call share their requests, so any of them will do.
    request = gates.RequestKind(next(iter(depths)).core, max(depths.values()), is_outermost)
    return gates.set_gate(called, request)


@contextlib.contextmanager
def changing_model(model: Module, callers: Iterable[object] = ()) -> Iterator[ModuleGuard]:
    """Keeps the model gated while the caller has the engine change its weights."""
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
    """Keeps gated each model that shares tensors with a mapping, while the mapping changes.

    `core` is the mapping's guard. `tensors` lists its tensors, and is called only if some model is
    guarded.
    """
    with contextlib.ExitStack() as attached:
        for guard in _guards_with_any_of(lambda: _locations_of(tensors())):
            guard.mapping_guards.add(core)
            guard.core.share_with(core)
            attached.callback(guard.release)
            guard.attach()
        yield


def _guards_reached_by(module: Module) -> list[ModuleGuard]:
    """Returns the guards of the module, of its parts, and of models that share its tensors."""
    if not _active:
        return []
    modules, tensors = list(module.modules()), [*module.parameters(), *module.buffers()]
    with _lock:
        guards = {guard for each in modules for guard in _depths.get(each, ())}
        guards.update(each for each in _active if each.tensors.any_among(tensors))
    return sorted(guards, key=id)  # Two threads must pause them in the same order.


def _pause(guard: ModuleGuard) -> contextlib.AbstractContextManager[object]:
    """Keeps the model's requests out, unless this thread is doing so already."""
    if guard.core.is_changed_by_this_thread():
        return contextlib.nullcontext()
    guard.hold_for_ungated_calls()
    return contextlib.closing(_core.Pause(guard.core))


def _load_between_requests(
    _owner: object, _name: str, load: Any, module: Module, /, *arguments: Any, **keywords: Any
) -> Any:
    """Runs `load_state_dict` between requests. The weights then count as no version of a pool."""
    reached = [] if gates.planning.is_under_way else _guards_reached_by(module)
    guards = [each for each in reached if not each.core.is_changed_by_this_thread()]
    with contextlib.ExitStack() as paused:
        for guard in guards:
            paused.enter_context(_pause(guard))
        try:
            return load(module, *arguments, **keywords)
        finally:  # PyTorch copies the tensors that match before it reports those that do not.
            for guard in filter(ModuleGuard.is_whole, guards):
                guard.mark_whole()


leave_uncompiled(_load_between_requests, with_callees=True)


class _Recovery:
    """Lets a torn model run again once `load_state_dict` has rewritten all of its tensors."""

    def __init__(self, model: Module, guard: ModuleGuard) -> None:
        self._guard = guard
        self._counts = self._count_changes(model)
        self._hook = model.register_load_state_dict_post_hook(_RecoveryHook(self._check))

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
                self._guard.mark_parts_whole()

    def close(self) -> None:
        self._hook.remove()


class _RecoveryHook(TransientHook):
    def __reduce__(self) -> tuple[Any, ...]:
        if not self.func.__self__._guard.is_whole():  # type: ignore[attr-defined]
            raise IncompleteError(
                "the model holds parts of two versions, so it cannot be copied (load it again)"
            )
        return super().__reduce__()


def _after_fork() -> None:
    """Refreshes the gates in a child, where a model that was being changed at the fork is torn."""
    _lock.release()
    for guard in list(_active):
        if not guard.is_whole():
            guard.refresh()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)
