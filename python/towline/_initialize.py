"""First values for a model that is on `meta`."""

import itertools
from collections.abc import Callable, Iterable, Mapping

import torch

from . import _arguments, _core
from ._arena import Arena
from ._errors import InvalidArgumentError
from ._model import Blocks, choose_blocks, state_in_blocks

Init = Callable[[torch.nn.Module], object]


def initializer(
    model: torch.nn.Module, blocks: Mapping[str, torch.nn.Module], init: Init, seed: int
) -> _core.Initializer:
    if not callable(init):
        raise InvalidArgumentError(f"`init` is a function of a module, not {init!r}")
    groups: dict[str, list[torch.nn.Module]] = {}
    for path, root in [*blocks.items(), ("", model)]:
        taken = set(itertools.chain.from_iterable(groups.values()))
        modules: list[torch.nn.Module] = []
        root.apply(modules.append)
        groups[path] = [each for each in dict.fromkeys(modules) if each not in taken]
    wanted = {module for module in model.modules() if _has_meta_tensor(module)}

    def fill(path: str) -> None:
        for module in groups[path]:
            if module in wanted:
                init(module)

    return _core.Initializer(fill, _arguments.whole_number(seed, "seed"))


def _has_meta_tensor(module: torch.nn.Module) -> bool:
    return any(each.is_meta for each in itertools.chain(module.parameters(), module.buffers()))


def initialize(
    model: torch.nn.Module,
    init: Init,
    seed: int = 0,
    *,
    blocks: Blocks | None = None,
    adjacent: Iterable[Iterable[str]] = (),
    device: _arguments.Device | None = None,
    pinned: bool = False,
    shared: bool = False,
) -> Arena:
    """Gives the model's tensors that are on `meta` a place in one new arena, and fills them there.

    `init` is called as by `model.apply`, for each module with such a tensor in it: first for those
    outside the `blocks`, and then block by block. A block's values depend only on `seed` and its
    path, and the program's random numbers are left as they were.
    """
    chosen = choose_blocks(model, blocks)
    return Arena(
        _core.initialize(
            state_in_blocks(model, chosen, initializing=True),
            list(chosen),
            initializer(model, chosen, init, seed),
            _arguments.location(device, pinned, shared),
            _arguments.adjacent(adjacent),
        )
    )
