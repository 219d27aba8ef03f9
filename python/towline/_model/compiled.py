"""Makes each run of a `torch.compile` graph a request of the models whose tensors it uses.

Dynamo traces a module's `forward` into its caller's graph, and so bypasses the module's gate. A
call that does not fit in one graph is left to Python, and passes the gate as usual. So it is enough
to gate the graphs.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from .. import _core
from .cuda_graphs import without_cuda_graphs

# A call at this depth may join any open request, on any thread. It is deeper than every submodule.
ANY_PART = 1 << 20
# A compiled function calls its graph through a global variable whose name starts with this.
_GRAPH_PREFIX = "__compiled_fn"
_DYNAMO = "torch._dynamo"


class Guard(Protocol):
    """What the gate of a graph needs of a `ModuleGuard`."""

    core: _core.ModelGuard
    block_tokens: frozenset[int]
    updates_have_effects: bool

    def is_pass(self, inputs: Sequence[object]) -> bool: ...


# Such a function returns the guards of the models that own any of a graph's inputs.
FindGuards = Callable[[Sequence[object]], Sequence[Guard]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_is_gating = False
# This has the streamed models that each compiled function has run, by the function's callback.
_passes: "weakref.WeakKeyDictionary[object, weakref.WeakSet[Guard]]" = weakref.WeakKeyDictionary()


class _ThisThread(threading.local):
    # This is the entry in `_passes` of the compiled function that the thread entered last.
    passes: "weakref.WeakSet[Guard] | None" = None


_this_thread = _ThisThread()


def leave_uncompiled(*functions: Callable[..., Any], with_callees: bool = False) -> None:
    """Stops Dynamo from starting a graph in these functions. It can still trace through them.

    Unlike `torch.compiler.disable`, this does not import Dynamo.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if with_callees else default)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, strategy)


def runs_while_tracing(function: _Function) -> _Function:
    """Makes Dynamo call `function` where it would trace it, and take its result as a constant.

    Unlike `torch.compiler.assume_constant_result`, this does not import Dynamo.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def gate_graphs(find_guards: FindGuards) -> None:
    """Gates every graph in the process, permanently. After a failure, the next call tries again."""
    if _is_gating:
        return
    if _DYNAMO in sys.modules:
        _gate_graphs(find_guards)
    elif not any(isinstance(each, _AfterImport) for each in sys.meta_path):
        # Importing Dynamo takes seconds, which a program that compiles nothing should not pay.
        sys.meta_path.insert(0, _AfterImport(functools.partial(_gate_graphs, find_guards)))


def _gate_graphs(find_guards: FindGuards) -> None:
    global _is_gating
    from torch._dynamo import eval_frame, output_graph, utils

    if _is_gating:  # Another thread was importing Dynamo, and has gated the graphs.
        return

    def gated(name: str, value: Any) -> Any:
        if not name.startswith(_GRAPH_PREFIX):
            return value

        def run_graph(*inputs: Any, **keywords: Any) -> Any:
            return _run_as_request(find_guards(inputs), value, inputs, keywords)

        return torch.compiler.disable(run_graph)

    def enter_function(callback: Any) -> Any:
        if callback:
            _update_known_models(callback)
        return choose_callback(callback)

    def compile_graph(output: Any, graph: Any, inputs: Sequence[object], *rest: Any) -> Any:
        is_streamed = any(each.block_tokens for each in find_guards(inputs))
        with without_cuda_graphs(output, graph) if is_streamed else contextlib.nullcontext():
            return call_backend(output, graph, inputs, *rest)

    # A compiled function calls this as it begins, before Dynamo looks for a graph.
    frames: Any = eval_frame
    leave_uncompiled(enter_function, with_callees=True)
    choose_callback, frames._callback_from_stance = frames._callback_from_stance, enter_function
    outputs: Any = output_graph.OutputGraph
    call_backend, outputs.call_user_compiler = outputs.call_user_compiler, compile_graph

    hooks: Any = utils.CleanupHook
    install = hooks.create
    hooks.create = staticmethod(lambda scope, name, value: install(scope, name, gated(name, value)))
    for of_function in list(utils.CleanupManager.instance.values.values()):
        for each in of_function:
            if each.name in each.scope:
                each.scope[each.name] = gated(each.name, each.scope[each.name])
    _is_gating = True


def _make_waiting_update(guard: Guard) -> None:
    _core.OpenRequest(guard.core, ANY_PART, True).close()


def _update_known_models(callback: object) -> None:
    """Makes the waiting updates that the function's graphs cannot make. See `_run_as_request`."""
    passes = _passes.get(callback)
    if passes is None:
        passes = _passes[callback] = weakref.WeakSet()
    _this_thread.passes = passes
    guards = list(passes) if passes else ()
    if any(each.updates_have_effects for each in guards):
        for guard in guards:
            _make_waiting_update(guard)


def _run_as_request(
    guards: Sequence[Guard], graph: Any, inputs: Sequence[object], keywords: dict[str, Any]
) -> Any:
    """Runs a graph as a request of each guard. A pass of a streamed model makes its waiting update.

    Dynamo has chosen the graph by the model's attributes, so it is too late for an update that may
    set them. Such an update is made as the compiled function begins, once the function is known to
    run the model. On the first call it is made after the graph, unless a backward may follow.
    """
    passes = [each for each in guards if each.is_pass(inputs)]
    known = _this_thread.passes
    new = [each for each in passes if known is None or each not in known]
    if new and known is not None:
        known.update(new)
    # Guards that share their requests make each other's updates.
    has_effects = any(each.updates_have_effects for each in guards)
    with contextlib.ExitStack() as requests:
        for guard in guards:
            makes_deferred = guard in passes and not has_effects
            requests.callback(_core.OpenRequest(guard.core, ANY_PART, makes_deferred).close)
        results = graph(*inputs, **keywords)
    if new and has_effects and not any(getattr(v, "grad_fn", None) for v in tree_leaves(results)):
        for guard in new:
            _make_waiting_update(guard)
    return results


def graph_inputs(frame: types.FrameType) -> Sequence[object]:
    """Returns the graph's inputs if `frame` is a call of a graph, and otherwise nothing."""
    # Dynamo wraps each graph in a function that takes `*args`.
    names = frame.f_back.f_code.co_names if frame.f_back and frame.f_code.co_name == "_fn" else ()
    is_graph = any(name.startswith(_GRAPH_PREFIX) for name in names)
    inputs: Sequence[object] = frame.f_locals.get("args", ()) if is_graph else ()
    return inputs


class TensorIdentities:
    """Recognises a model's parameters and buffers, and keeps neither them nor the model alive."""

    def __init__(self, modules: Iterable[torch.nn.Module] = ()) -> None:
        # A weak reference to a tensor would make `swap_tensors` refuse it.
        self._holders = {
            id(tensor): (weakref.ref(module), name)
            for module in modules
            for tensors in (module._parameters, module._buffers)
            for name, tensor in tensors.items()
            if tensor is not None
        }

    def are_same_as(self, other: "TensorIdentities") -> bool:
        return self._holders.keys() == other._holders.keys()

    def any_among(self, inputs: Sequence[object]) -> bool:
        for number in filter(self._holders.__contains__, map(id, inputs)):
            # A tensor that was replaced may have left its id to another.
            holder, name = self._holders[number]
            module = holder()
            if module is not None and id(getattr(module, name, None)) == number:
                return True
        return False


class _AfterImport(importlib.abc.MetaPathFinder):
    """An import hook that makes one call after Dynamo is imported, and then removes itself."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._call = call

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec: Any = (
            importlib.machinery.PathFinder.find_spec(name, path) if name == _DYNAMO else None
        )
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: types.ModuleType) -> None:
            execute(module)
            # Another thread may be iterating over the list, so it is not changed in place.
            sys.meta_path = [each for each in sys.meta_path if each is not self]
            self._call()

        spec.loader.exec_module = execute_and_call
        found: importlib.machinery.ModuleSpec = spec
        return found
