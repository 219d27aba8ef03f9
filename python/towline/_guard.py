"""The guard that keeps a model's requests and the changes to its weights apart.

Each model has one, which its reloaders and streamers share. This module says which calls are the
model's requests. The engine decides which of them must wait.
"""

import contextlib
import functools
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from . import _core
from ._errors import Error
from ._hooks import Hook
from ._model import is_callable, saved_tensors

# The engine's depths of a hold, and of a call of the whole model. A submodule's is greater.
HOLD, _MODEL = 0, 1

_lock = threading.RLock()
_guards: "weakref.WeakKeyDictionary[Module, Guard]" = weakref.WeakKeyDictionary()
# For each module that has weights, the first guard that covered it.
_covers: "weakref.WeakKeyDictionary[Module, Guard]" = weakref.WeakKeyDictionary()
# For each module or pipeline whose calls are requests, their depth in each guard that says so.
_depths: "weakref.WeakKeyDictionary[object, dict[Guard, int]]" = weakref.WeakKeyDictionary()
_gated_methods: set[object] = set()


def guard_of(model: Module) -> "Guard":
    with _lock:
        if model not in _guards:
            _guards[model] = Guard(model)
        guard = _guards[model]
        weighted = (each for each in model.modules() if each._parameters or each._buffers)
        others = {_covers.setdefault(each, guard) for each in weighted}
    for other in others:
        guard.core.share_with(other.core)
    return guard


class Guard:
    """Gates the model's calls while it has users, or holds parts of two versions."""

    def __init__(self, model: Module) -> None:
        self.core = _core.ModelGuard()
        self._model = weakref.ref(model)
        self._users = 0
        # The wrappers and pipelines through which the model is called.
        self._callers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._gated: weakref.WeakSet[Any] = weakref.WeakSet()
        self._repair: _Repair | None = None

    def attach(self, callers: Iterable[object] = ()) -> None:
        with _lock:
            self._users += 1
            self._callers.update(callers)
        self.refresh()

    def release(self) -> None:
        with _lock:
            self._users -= 1
        self.refresh()

    @contextlib.contextmanager
    def changing(self, callers: Iterable[object] = ()) -> Iterator[None]:
        """Around a call that has the engine change the weights."""
        self.attach(callers)
        try:
            yield
            self._note_parts_loaded()
        finally:
            self.release()

    def _note_parts_loaded(self) -> None:
        """Mends the guards of its submodules, and of deleted models that shared its weights."""
        model = self._model()
        modules = set(model.modules() if model is not None else ())
        with _lock:
            others = {table.get(each) for each in modules for table in (_guards, _covers)}
        for other in filter(None, others - {self}):
            if other._model() in (None, *modules):
                other.core.mark_whole()
                other.refresh()

    def refresh(self) -> None:
        """Puts the gates where they now belong. `Module.compile` may have taken one's place."""
        with _lock:
            model = self._model()
            if model is None:
                return
            is_torn = not self.core.is_whole()
            if self._repair is not None:
                self._repair.close()
            self._repair = _Repair(model, self) if is_torn else None
            wanted: dict[Any, int] = {}
            if self._users or is_torn:
                wanted = _entrances(model) | dict.fromkeys(self._callers, _MODEL)
            for gated in set(self._gated) - wanted.keys():
                del _depths[gated][self]
                _install(gated)
            for gated, depth in wanted.items():
                _depths.setdefault(gated, {})[self] = depth
            newly = [gated for gated in wanted if _install(gated) or gated not in self._gated]
            self._gated = weakref.WeakSet(wanted)
        _hold_for_calls_under_way(self.core, newly)


def _entrances(model: Module) -> dict[Any, int]:
    """The modules that programs call, each with its depth.

    Those are the model, its outermost parts, and the parts that hold a stack of blocks. A gate on
    every module would slow each pass.
    """
    found = {model: _MODEL}

    def visit(module: Module, depth: int, is_outermost: bool) -> bool:
        holds_stack = False
        for name, child in module.named_children():
            is_called = is_callable(child)
            is_block = name.isdigit()
            if is_block and not is_outermost:
                holds_stack = True
                continue
            has_stack = not (is_block and is_called) and visit(
                child, depth + 1, is_outermost and not is_called
            )
            if is_called and (is_outermost or has_stack) and _has_weights(child):
                found[child] = max(found.get(child, 0), depth + 1)
            holds_stack |= is_block or has_stack
        return holds_stack

    visit(model, _MODEL, True)
    return found


def _has_weights(module: Module) -> bool:
    return any(each._parameters or each._buffers for each in module.modules())


def _request_for(called: object) -> tuple[_core.ModelGuard, int, bool] | None:
    """The guard and the depth of a call of `called`, and whether it is some guard's whole model."""
    depths = dict(_depths.get(called, ()))
    if not depths:
        return None
    # Guards that have a module in common share their requests, so any of them will do.
    return next(iter(depths)).core, max(depths.values()), _MODEL in depths.values()


def as_one_request(called: Module) -> contextlib.AbstractContextManager[object]:
    """Opens the request that a call of `called` would be, if it is gated."""
    request = _request_for(called)
    if request is None:
        return contextlib.nullcontext()
    return contextlib.closing(_core.OpenRequest(*request))


class _Gate(functools.partial[Any]):
    """Makes each call of a module a request, hooks and all.

    It goes where `Module.compile` puts its own wrapper, which copies and pickles leave out. Hooks
    of its own would miss the end of a call that Ctrl-C stops.
    """


def _install(called: Any) -> bool:
    """Gates `called` as `_depths` says. Returns whether its calls had no gate until now."""
    request = _request_for(called)
    if not isinstance(called, Module):
        _gate_method(type(called), "__call__")
        return False
    current: Any = called._compiled_call_impl
    was_gated = isinstance(current, _Gate)
    compiled = current.args[-1] if was_gated else current
    if request is None:
        called._compiled_call_impl = compiled
        return False
    called._compiled_call_impl = _Gate(_core.call_module, *request, weakref.ref(called), compiled)
    if callable(getattr(type(called), "generate", None)):
        _gate_method(type(called), "generate")
    if callable(own := vars(called).get("generate")) and not isinstance(own, _OwnGenerate):
        called.generate = functools.update_wrapper(  # type: ignore[assignment]
            _OwnGenerate(_call_as_request, weakref.ref(called), own), own, updated=()
        )
    return not was_gated


def _gate_method(kind: type, name: str) -> None:
    """Makes the method a request on the instances that are gated, and leaves the others alone.

    The class is the one place where that can be done for `__call__`, and where it leaves copies and
    pickles of the instance as they were.
    """
    owner = next(each for each in kind.__mro__ if name in vars(each))
    method = vars(owner)[name]
    if method in _gated_methods or not isinstance(method, types.FunctionType):
        return

    @functools.wraps(method)
    def gated(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return _call_as_request(lambda: self, method, self, *arguments, **keywords)

    _gated_methods.add(gated)
    setattr(owner, name, gated)


class _OwnGenerate(functools.partial[Any]):
    """Stands for a `generate` that was set on the instance, as transformers sets a custom one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.args[1],)


def _call_as_request(owner: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    called = owner()
    request = None if called is None else _request_for(called)
    if request is None:
        return function(*arguments, **keywords)
    with contextlib.closing(_core.OpenRequest(*request)):
        result = function(*arguments, **keywords)
    return _held(request[0], result) if isinstance(result, types.GeneratorType) else result


def _held(core: _core.ModelGuard, steps: Any) -> Any:
    """A `generate` that yields its tokens may be resumed on any thread, so it takes a hold."""
    with contextlib.closing(_core.OpenRequest(core, HOLD, True)):
        return (yield from steps)


def _frames_on(thread: int) -> Iterator[types.FrameType]:
    top = sys._current_frames().get(thread)
    return (frame for frame, _ in (traceback.walk_stack(top) if top else ()))


def _hold_for_calls_under_way(core: _core.ModelGuard, gated: list[Any]) -> None:
    """Calls that began before the gates were there get a hold, which a thread keeps for them."""
    identities = set(map(id, gated))
    others = sys._current_frames().keys() - {threading.get_ident()} if gated else ()
    calls = [
        (thread, frame)
        for thread in others
        for frame in _frames_on(thread)
        if frame.f_code.co_name in ("_wrapped_call_impl", "generate", "__call__")
        and id(frame.f_locals.get("self")) in identities
    ]
    if not calls:
        return
    asked = threading.Event()

    def hold() -> None:
        # A torn model refuses the hold, and has no version to keep.
        with contextlib.suppress(Error), contextlib.ExitStack() as holding:
            holding.callback(asked.set)
            holding.callback(_core.OpenRequest(core, HOLD, False).close)
            asked.set()
            while any(frame in _frames_on(thread) for thread, frame in calls):
                time.sleep(0.005)

    threading.Thread(target=hold, name="towline-hold", daemon=True).start()
    asked.wait()


class _Repair:
    """Lets a torn model run again once `load_state_dict` has rewritten all of its tensors."""

    def __init__(self, model: Module, guard: Guard) -> None:
        self._guard = guard
        self._counts = self._count_changes(model)
        self._hook = model.register_load_state_dict_post_hook(Hook(self._check))

    @staticmethod
    def _count_changes(model: Module) -> dict[str, tuple[int, int]]:
        tensors = saved_tensors(model).items()
        return {k: (id(v), v._version) for k, v in tensors if not torch.is_inference(v)}

    def _check(self, model: Module, _keys: object) -> None:
        if self._counts.items().isdisjoint(self._count_changes(model).items()):
            self._guard.core.mark_whole()

    def close(self) -> None:
        self._hook.remove()
