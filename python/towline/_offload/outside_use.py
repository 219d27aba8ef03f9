"""Finds the streamed weights that a model uses outside their blocks, as RWKV and DiT do."""

import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from .. import _core
from .._model.compiled import leave_uncompiled, runs_while_tracing
from .._model.hooks import TransientHook, surround
from .._storage.modules import is_callable, saved_tensors
from .block_hooks import StreamedBlock

_log = logging.getLogger("towline")

# This maps the id of each watched storage to the function that makes its tensors resident.
_on_first_use: dict[int, Callable[[torch.Tensor], None]] = {}
# This maps each watcher that is watching a call to that call's thread.
_watching: "weakref.WeakKeyDictionary[OutsideUseWatcher, int]" = weakref.WeakKeyDictionary()


@runs_while_tracing
def _trace_again_unwatched() -> None:
    """Ends the watch of a call that has reached Dynamo, whose graph must suit later calls too."""
    watchers = [each for each, thread in _watching.items() if thread == threading.get_ident()]
    for watcher in watchers:
        watcher._stop_watching()
    if watchers:
        raise torch._dynamo.exc.UnspecializeRestartAnalysis(restart_reason="weights were watched")


def _is_compiled(module: torch.nn.Module) -> bool:
    """Returns true if `torch.compile` is in charge of the call of `module` that is under way."""
    if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
        return True
    forward = inspect.unwrap(module.forward, stop=lambda each: hasattr(each, "get_compiler_config"))
    return hasattr(forward, "get_compiler_config")


class _WatchedTensor(torch.Tensor):
    """A streamed weight or a view of one. A call that needs its values makes it resident."""

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _trace_again_unwatched()
        keywords = keywords or {}
        with torch._C.DisableTorchFunctionSubclass():
            try:
                result = function(*arguments, **keywords)
            except RuntimeError as error:
                absent = list(filter(_is_absent, tree_leaves((arguments, keywords))))
                if not absent:
                    raise
                for tensor in absent:
                    if _is_absent(tensor):
                        _on_first_use[_core.storage_id(tensor)](tensor)
                del error
                return function(*arguments, **keywords)
        for each in filter(_is_absent, tree_leaves(result)):
            if type(each) is torch.Tensor:
                each.__class__ = _WatchedTensor
        return result


class _WatchedParameter(_WatchedTensor, torch.nn.Parameter):
    pass


def _is_absent(each: object) -> bool:
    is_watched = isinstance(each, torch.Tensor) and _core.storage_id(each) in _on_first_use
    return is_watched and _core.is_streamed(each)  # type: ignore[arg-type]


_WATCHED: dict[Any, Any] = {torch.nn.Parameter: _WatchedParameter, torch.Tensor: _WatchedTensor}
_ORDINARY = {watched: ordinary for ordinary, watched in _WATCHED.items()}


class OutsideUseWatcher:
    """Watches the first call of each module that holds blocks, so later calls cost nothing.

    A weight that is used outside its block is made resident when it is first needed. A compiled
    call is not watched, since its graph shows such a use. The watcher holds the model weakly.
    """

    def __init__(
        self,
        core: _core.Streamer,
        model: torch.nn.Module,
        blocks: Mapping[str, torch.nn.Module],
        hooked: Sequence[StreamedBlock],
    ) -> None:
        self._core = core
        self._blocks = [weakref.ref(block) for block in blocks.values()]
        self._paths = list(blocks)
        self._has_warned = False
        self._weights = [
            {name: each for name, each in saved_tensors(block).items() if _core.is_streamed(each)}
            for block in blocks.values()
        ]
        self._hooked = list(map(weakref.ref, hooked))
        for index, block in enumerate(hooked):
            for name, weight in self._weights[index].items():
                storage = _core.storage_id(weight)
                block.keep_resident[storage] = TransientHook(self._keep_resident, index, name)
                StreamedBlock.by_storage[storage] = block
        # These are the paths of the modules that have had a call watched.
        self._watched: set[str] = set()
        # These are the path of the module whose call is watched, and the hooks that last for that
        # call.
        self._caller: str | None = None
        self._block_hooks: list[RemovableHandle] = []
        self._hooks: dict[str, list[RemovableHandle]] = {}
        holders = {path[:end] for path in blocks for end, dot in enumerate(path) if dot == "."}
        for path in {"", *holders}:
            if is_callable(holder := model.get_submodule(path)):
                self._hooks[path] = surround(holder, self._begin, self._end, path)

    def _begin(self, path: str, module: torch.nn.Module, _arguments: object) -> None:
        if torch.compiler.is_compiling() or path in self._watched:
            return
        if _is_compiled(module):
            self._stop_watching()
            return
        if self._caller not in (None, path):
            return
        self._stop_watching()  # Ctrl-C may have ended the last call.
        self._caller = path
        _watching[self] = threading.get_ident()
        for index, block in enumerate(self._blocks):
            self._block_hooks += surround(block(), self._release, self._watch, index)
            self._watch(index)

    def _end(self, path: str, module: torch.nn.Module, _arguments: object, result: object) -> None:
        if torch.compiler.is_compiling() or path in self._watched:
            return
        if self._caller == path:
            self._stop_watching()
        # The result is None after an exception, and the next call is then watched too.
        if result is None or _is_compiled(module):
            return
        self._watched.add(path)
        # A graph that was traced through the hooks would be compiled again without them.
        if not any(getattr(each(), "has_run_in_graph", False) for each in self._hooked):
            for hook in self._hooks.pop(path, ()):
                hook.remove()

    def _watch(self, block: int, *_: object) -> None:
        for name, weight in self._weights[block].items():
            if type(weight) in _WATCHED and _core.is_streamed(weight):
                weight.__class__ = _WATCHED[type(weight)]
                _on_first_use[_core.storage_id(weight)] = TransientHook(
                    self._keep_resident, block, name
                )

    def _release(self, block: int, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            _trace_again_unwatched()
        for weight in self._weights[block].values():
            weight.__class__ = _ORDINARY.get(type(weight), type(weight))
            _on_first_use.pop(_core.storage_id(weight), None)

    def _keep_resident(self, block: int, name: str, tensor: torch.Tensor) -> None:
        self._core.keep_resident(block, tensor)
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%r is used outside its block. It and any like it are resident from now on, "
                "outside any budget (to have them counted, name them in `resident`)",
                f"{self._paths[block]}.{name}",
            )

    def _stop_watching(self) -> None:
        while self._block_hooks:
            self._block_hooks.pop().remove()
        for block in range(len(self._blocks)) if self._caller is not None else ():
            self._release(block)
        self._caller = None
        _watching.pop(self, None)

    def close(self) -> None:
        self._stop_watching()
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()


# `_is_compiled` must see whether Dynamo is on, so it stays on in the functions that lead there.
leave_uncompiled(OutsideUseWatcher._begin, OutsideUseWatcher._end, _is_compiled)
leave_uncompiled(
    OutsideUseWatcher._watch,
    OutsideUseWatcher._release,
    OutsideUseWatcher._stop_watching,
    _WatchedTensor.__torch_function__,
    with_callees=True,
)
