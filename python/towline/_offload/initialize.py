"""Gives memory and initial values to a model that is on `meta`."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

import torch

from .. import _core
from .._common import arguments
from .._common.errors import InvalidArgumentError
from .._storage.arena import Arena
from .._storage.modules import Blocks, choose_blocks, leaving_meta, tensors_in_blocks

Init = Callable[[torch.nn.Module], object]


def initializer(
    model: torch.nn.Module, blocks: Mapping[str, torch.nn.Module], init: Init, seed: int
) -> _core.Initializer:
    if not callable(init):
        raise InvalidArgumentError(f"`init` is a function of a module, not {init!r}")
    groups: dict[str, list[torch.nn.Module]] = {}
    taken: set[torch.nn.Module] = set()
    for path, root in [*blocks.items(), ("", model)]:
        modules: list[torch.nn.Module] = []
        root.apply(modules.append)
        groups[path] = [each for each in dict.fromkeys(modules) if each not in taken]
        taken.update(modules)
    wanted = {module for module in model.modules() if _has_meta_tensor(module)}
    if not wanted:
        raise InvalidArgumentError("none of the model's tensors is on meta, for `init` to fill")
    check = _FillCheck(model)
    last = ["", *blocks][-1]

    def fill(path: str) -> None:
        check.mark_materialized(path)
        for module in groups[path]:
            if module in wanted:
                init(module)
        if path:
            check.expect_filled(path)
        # The outer tensors are checked last, since a block's `init` may fill buffers and shared
        # weights.
        if path == last:
            check.expect_filled("")

    return _core.Initializer(fill, arguments.whole_number(seed, "seed"))


class _FillCheck:
    """Finds floating-point tensors that `init` replaced, or that kept a NaN first element."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        named = itertools.chain(model.named_parameters(), model.named_buffers())
        self._waiting = {
            name: each
            for name, each in named
            if each.is_meta and each.is_floating_point() and each.itemsize > 1 and each.numel()
        }
        self._marked: dict[str, dict[str, torch.Tensor]] = {}

    def mark_materialized(self, path: str) -> None:
        self._marked[path] = {k: v for k, v in self._waiting.items() if not v.is_meta}
        for name, tensor in self._marked[path].items():
            del self._waiting[name]
            tensor[(0,) * tensor.dim()] = math.nan

    def expect_filled(self, path: str) -> None:
        for name, tensor in self._marked.pop(path).items():
            if attrgetter(name)(self._model) is not tensor or tensor[(0,) * tensor.dim()].isnan():
                raise InvalidArgumentError(f"`init` did not fill {name!r} (it must, in place)")


def _has_meta_tensor(module: torch.nn.Module) -> bool:
    return any(each.is_meta for each in itertools.chain(module.parameters(), module.buffers()))


def initialize(
    model: torch.nn.Module,
    init: Init,
    seed: int = 0,
    *,
    blocks: Blocks | None = None,
    adjacent: Iterable[Iterable[str]] = (),
    device: arguments.Device | None = None,
    pinned: bool = False,
    shared: bool = False,
) -> Arena:
    """Gives the model's tensors that are on `meta` a place in one new arena, and fills them there.

    `init` is called as by `model.apply`, for each module with such a tensor in it: first for those
    outside the `blocks`, and then block by block. A block's values depend only on `seed` and its
    path, and the program's random numbers are left as they were.
    """
    chosen = choose_blocks(model, blocks)
    state = _core.ModelState(*tensors_in_blocks(model, chosen), True, None)
    fill = initializer(model, chosen, init, seed)
    where = arguments.location(device, pinned, shared), arguments.adjacent(adjacent)
    with leaving_meta(model):
        return Arena(_core.initialize(state, list(chosen), fill, *where))
