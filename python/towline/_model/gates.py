"""Puts gates on modules and pipelines, so that each of their calls is a request."""

import contextlib
import functools
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .. import _core
from .._storage.modules import is_callable
from .compiled import ANY_PART, TensorIdentities, graph_inputs, leave_uncompiled

# These are the engine's depths for a hold, a pipeline's call, and a call of the whole model. Each
# level of submodules adds two, since a module's `generate` is one less deep than its call.
HOLD, PIPELINE, WHOLE_MODEL = 0, 1, 3


class RequestKind(NamedTuple):
    """The guard and the depth of the request that a call opens."""

    guard: _core.ModelGuard
    depth: int
    # True if the request first applies a streamer's update that is waiting.
    makes_deferred: bool

    def open(self) -> contextlib.closing[_core.OpenRequest]:
        return contextlib.closing(_core.OpenRequest(*self))


_requests: "weakref.WeakKeyDictionary[object, RequestKind]" = weakref.WeakKeyDictionary()
_gated_methods: set[object] = set()


class _Planning(threading.local):
    """Tells whether this thread is recording a model's loader."""

    is_under_way = False


planning = _Planning()


@contextlib.contextmanager
def planning_a_load() -> Iterator[None]:
    """Lets this thread call `state_dict` and `load_state_dict` past the gates."""
    before, planning.is_under_way = planning.is_under_way, True
    try:
        yield
    finally:
        planning.is_under_way = before


def hold(guard: _core.ModelGuard) -> contextlib.closing[_core.OpenRequest]:
    return RequestKind(guard, HOLD, makes_deferred=True).open()


def as_one_request(called: Module) -> contextlib.AbstractContextManager[object]:
    """Opens the request that a call of `called` would be, if it is gated."""
    request = _requests.get(called)
    return contextlib.nullcontext() if request is None else request.open()


def entry_points(model: Module, *, with_blocks: bool) -> dict[Any, int]:
    """Returns the modules to gate, with their depths. Gating every module would slow a pass.

    They are the model, its outermost callable parts, and the parts that hold blocks. An outermost
    part that is itself a block is included only if `with_blocks` is true.
    """
    paths: dict[tuple[str, ...], Module] = {(): model}
    unopened = [((), model)]
    holders: set[tuple[str, ...]] = set()
    while unopened:
        path, module = unopened.pop()
        for name, child in module.named_children():
            if name.isdigit():
                holders.update(path[:end] for end in range(len(path) + 1))
            paths[(*path, name)] = child
            if not (name.isdigit() and is_callable(child)):  # Nothing inside a block is gated.
                unopened.append(((*path, name), child))  # type: ignore[arg-type]

    def is_outermost(path: tuple[str, ...]) -> bool:
        return not any(is_callable(paths[path[:end]]) for end in range(1, len(path)))

    return {model: WHOLE_MODEL} | {
        module: WHOLE_MODEL + 2 * len(path)
        for path, module in paths.items()
        if path and is_callable(module) and (path in holders or is_outermost(path))
        if with_blocks or not path[-1].isdigit()
        if any(each._parameters or each._buffers for each in module.modules())
    }


class _GatedCall:
    """Makes each call of a module a request that includes the module's hooks.

    It is stored where `Module.compile` stores its wrapper, which copies and pickles leave out.
    Forward hooks would not do, because they miss the end of a call that Ctrl-C stops.
    """

    def __init__(self, request: RequestKind, module: Module, compiled: Any) -> None:
        self.compiled = compiled
        self._module = weakref.ref(module)
        self._call = functools.partial(_core.call_module, *request, self._module, compiled)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        # Dynamo comes this way if the module has hooks. The graph as a whole is then the request.
        if torch.compiler.is_dynamo_compiling():
            return self._module()._call_impl(*arguments, **keywords)  # type: ignore[union-attr]
        return self._call(*arguments, **keywords)


class _GatedAttribute(functools.partial[Any]):
    """Gates a method that was set on the instance, such as a compiled `forward`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.args[-1],)


def set_gate(called: Any, request: RequestKind | None) -> bool:
    """Gates `called`, or ungates it if `request` is None. Returns true if it had no gate."""
    had_request = _requests.pop(called, None) if request is None else _requests.get(called)
    if request is not None:
        _requests[called] = request
    if not isinstance(called, Module):
        gate_method(type(called), "__call__", _call_as_request)
        return had_request is None

    module: Any = called
    current = module._compiled_call_impl
    was_gated = isinstance(current, _GatedCall)
    compiled = current.compiled if was_gated else current
    # Only a call of the whole model applies a waiting update.
    is_model = request is not None and request.makes_deferred
    if request is not None:
        compiled = _GatedCall(request, module, compiled)
        gate_method(type(module), "generate", _call_as_request)
        gate_method(type(module), "state_dict", _call_as_request)
    # PyTorch's own classes are not patched. They are used everywhere, and Dynamo recognises their
    # `forward` by its file.
    if is_model and not _owner_of(type(module), "forward").__module__.startswith("torch."):
        gate_method(type(module), "forward", _call_as_request)
    module._compiled_call_impl = compiled
    _gate_attribute(module, "generate", is_wanted=request is not None)
    # PyTorch's compilers keep objects of their own there, and expect to find them again.
    if not type(module).__module__.startswith(("torch.jit.", "torch._dynamo.")):
        _gate_attribute(module, "forward", is_wanted=is_model)
    return not was_gated


def _gate_attribute(module: Module, name: str, *, is_wanted: bool) -> None:
    own = vars(module).get(name)
    own = own.args[-1] if isinstance(own, _GatedAttribute) else own
    if not callable(own):
        return
    if is_wanted:
        gated = _GatedAttribute(_call_as_request, weakref.ref(module), name, own)
        own = functools.update_wrapper(gated, own, updated=())
    vars(module)[name] = own


def _owner_of(kind: type, name: str) -> type:
    """Returns the class that defines the attribute, or else `object`."""
    return next((each for each in kind.__mro__ if name in vars(each)), object)


def gate_method(kind: type, name: str, gate: Callable[..., Any]) -> None:
    """Routes the method's calls through `gate`, which must ignore instances that are not gated.

    `gate` gets a weak reference to the instance, the name, the method and then its arguments. The
    class is patched, because `__call__` cannot be overridden on an instance, and because that
    leaves copies and pickles of the instance unchanged.

    The class is the one place where that can be done for `__call__`, and where it leaves copies and
    pickles of the instance as they were.
    """
    owner = _owner_of(kind, name)
    method = vars(owner).get(name)
    if not isinstance(method, types.FunctionType) or method in _gated_methods:
        return
    is_dynamo_compiling, weak_reference = torch.compiler.is_dynamo_compiling, weakref.ref
    _gate, _name, _method = gate, name, method

    def gated(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():  # The graph as a whole is the request.
            return _method(self, *arguments, **keywords)
        return _gate(weak_reference(self), _name, _method, self, *arguments, **keywords)

    # TorchScript reads the method's source, but looks up its names in the wrapper's globals and
    # closure. So the wrapper gets the method's globals, and keeps its own names out of the way.
    wrapper = types.FunctionType(gated.__code__, method.__globals__, closure=gated.__closure__)
    leave_uncompiled(wrapper)
    _gated_methods.add(wrapper)
    setattr(owner, name, functools.update_wrapper(wrapper, method))


def _request_of_method(called: object, name: str) -> RequestKind | None:
    request = None if called is None else _requests.get(called)
    if request is None:
        return None
    # `generate` is less deep than a call, so that the calls it makes join it on any thread.
    if name == "generate":
        return request._replace(depth=request.depth - 1)
    if name == "state_dict":
        is_part_of_load = planning.is_under_way or request.guard.is_changed_by_this_thread()
        return None if is_part_of_load else request._replace(depth=ANY_PART)
    return request


def _call_as_request(
    owner: Callable[[], object], name: str, function: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    request = None if torch.compiler.is_dynamo_compiling() else _request_of_method(owner(), name)
    if request is None:
        return function(*arguments, **keywords)
    # This avoids `with`, because Dynamo would examine a context manager's frames when it compiles.
    opened, result = _core.OpenRequest(*request), None
    try:
        result = function(*arguments, **keywords)
    finally:
        if not isinstance(result, types.GeneratorType):
            opened.close()
    is_generator = isinstance(result, types.GeneratorType)
    return _generator_as_request(opened, request, result) if is_generator else result


def _generator_as_request(
    opened: _core.OpenRequest, request: RequestKind, steps: Generator[Any, Any, Any]
) -> Generator[Any, Any, Any]:
    """Keeps the request of a `generate` that yields open to its end, on whichever threads."""
    resume: Callable[[Any], Any] = steps.send
    sent: Any = None
    with contextlib.closing(opened), contextlib.closing(steps):
        while True:
            with contextlib.closing(_core.OpenRequest.joining(request.guard, request.depth)):
                try:
                    item = resume(sent)
                except StopIteration as end:
                    return end.value
            try:
                resume, sent = steps.send, (yield item)
            except Exception as error:
                resume, sent = steps.throw, error


leave_uncompiled(_GatedCall.__call__, _call_as_request, _generator_as_request)
leave_uncompiled(_request_of_method, with_callees=True)


def _frames_on(thread: int) -> Iterator[types.FrameType]:
    """Yields a thread's frames, from the innermost to the outermost."""
    top = sys._current_frames().get(thread)
    return (frame for frame, _ in (traceback.walk_stack(top) if top else ()))


def hold_for_ungated_calls(
    guard: _core.ModelGuard,
    gated: Iterable[object],
    newly: Iterable[object],
    tensors: TensorIdentities,
) -> None:
    """Holds the guard until the ungated calls that are running on other threads have ended.

    A call is ungated in three cases: it began before the objects in `newly` got their gates; it is
    of a `generate` that was looked up before its class was gated; or it is a graph that got
    `tensors` before they were known. A short-lived thread keeps the hold.
    """
    new, every = set(map(id, newly)), set(map(id, gated))
    selves = dict.fromkeys(("_wrapped_call_impl", "__call__", "forward", "gated"), new)
    selves["generate"] = every
    calls = []
    for thread in sys._current_frames().keys() - {threading.get_ident()}:
        for frame in reversed(list(_frames_on(thread))):
            if frame.f_code is _call_as_request.__code__ and frame.f_locals.get("request"):
                break
            ids = selves.get(frame.f_code.co_name)
            is_ungated = ids and id(frame.f_locals.get("self")) in ids
            if is_ungated or tensors.any_among(graph_inputs(frame)):
                calls.append((thread, frame))
    if not calls:
        return
    is_held = threading.Event()

    def keep_hold() -> None:
        with contextlib.closing(_core.OpenRequest.joining(guard, HOLD)):
            is_held.set()
            while any(frame in _frames_on(thread) for thread, frame in calls):
                time.sleep(0.005)

    threading.Thread(target=keep_hold, name="towline-hold", daemon=True).start()
    is_held.wait()
