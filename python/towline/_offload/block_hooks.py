"""Defines the hooks that bring a block in for its run, or mark that run in a compiled graph."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.utils.hooks import RemovableHandle

from .. import _core
from .._common.errors import InvalidArgumentError
from .._model.compiled import leave_uncompiled, runs_while_tracing
from .._model.hooks import surround


def _refuse_marker(_token: torch.Tensor) -> None:
    raise InvalidArgumentError(
        "a graph with streamed blocks can be run only by `torch.compile` (detach the streamer)"
    )


# These operators mark where a block's run begins and ends. They never run, since `piecewise.py`
# cuts the graph at them.
_library = torch.library.Library("towline", "FRAGMENT")
for _name in ("enter_block", "leave_block"):
    _library.define(f"{_name}(Tensor token) -> ()")
    _library.impl(_name, _refuse_marker, "CompositeExplicitAutograd")
    _library.impl(_name, lambda _token: None, "Meta")
ENTER = torch.fx.has_side_effect(torch.ops.towline.enter_block.default)
LEAVE = torch.fx.has_side_effect(torch.ops.towline.leave_block.default)


class StreamedBlock:
    """One block of one streamer. The block's hooks own it, and it keeps the streamer alive."""

    by_token: ClassVar["_Blocks"] = weakref.WeakValueDictionary()
    # This has the blocks whose weights are absent between runs, by the ids of those storages.
    by_storage: ClassVar["_Blocks"] = weakref.WeakValueDictionary()

    def __init__(self, core: _core.Streamer, index: int, owner: object) -> None:
        self.enter, self.leave = core.block_hooks(index, owner)
        # A graph learns its blocks from these inputs, so it can serve every model of one class.
        with torch.inference_mode(False):
            self.token = torch.empty((), dtype=torch.uint8, device="cpu")
        self.has_run_in_graph = False
        # Each of these makes one weight resident. They are listed by the id of its storage.
        self.keep_resident: dict[int, Callable[[torch.Tensor], None]] = {}
        self.by_token[id(self.token)] = self

    def hook(self, module: torch.nn.Module) -> list[RemovableHandle]:
        return surround(module, _before, _after, self)


_Blocks = weakref.WeakValueDictionary[int, StreamedBlock]


def _before(block: StreamedBlock, module: object, arguments: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        block.enter(module, arguments)
    elif obstacle := _prepare_to_cut():
        torch._dynamo.graph_break(msg=obstacle)
    else:
        ENTER(block.token)


def _after(block: StreamedBlock, module: object, arguments: object, result: object) -> None:
    if torch.compiler.is_dynamo_compiling():
        LEAVE(block.token)
    else:
        block.leave(module, arguments, result)


leave_uncompiled(_before, _after, with_callees=True)


@runs_while_tracing
def _prepare_to_cut() -> str:
    from . import piecewise  # It imports Dynamo, which a program that compiles nothing is spared.

    return piecewise.prepare_to_cut()


def _reduce_to_dict(members: "weakref.ref[Any]", _protocol: int) -> tuple[Any, ...]:
    return dict, (), None, None, iter(members().items())  # type: ignore[union-attr]


def _ordered(members: dict[str, Any]) -> dict[str, Any]:
    """Returns an OrderedDict whose copies and pickles are dicts, as a resident model's are."""
    # Dynamo does not find a module's members in a subclass, so the method is the instance's.
    ordered = collections.OrderedDict(members)
    vars(ordered)["__reduce_ex__"] = functools.partial(_reduce_to_dict, weakref.ref(ordered))
    return ordered


_OTHER_DICT: dict[type, Any] = {dict: _ordered, collections.OrderedDict: dict}


def toggle_dict_types(block: torch.nn.Module) -> None:
    """Makes Dynamo refuse the graphs that it traced through `block`, or through one like it.

    Dynamo does not check that a module still has no hooks, so a graph of a resident model would run
    a streamed one without fetching its blocks. It does check the types of the dicts that lead to
    the weights. A second call undoes the first.
    """
    for name in ("_modules", "_parameters", "_buffers"):
        members = vars(block).get(name)
        if type(members) in _OTHER_DICT:
            vars(block)[name] = _OTHER_DICT[type(members)](members)
