"""Layer streaming. The schedule is the engine's; this only installs hooks."""

import warnings
from collections.abc import Iterable, Mapping

import torch
from torch.utils.hooks import RemovableHandle

from . import _arguments, _core
from ._arena import Tensors, borrow_values
from ._errors import InvalidArgumentError
from ._model import find_blocks, is_callable, state_of
from ._pool import Weights


class Streamer:
    """Streams a model's blocks for as long as its hooks are on the model. See `offload`."""

    def __init__(
        self,
        core: _core.Streamer,
        blocks: Mapping[str, torch.nn.Module],
        source: object,
        had_values: bool,
    ) -> None:
        self._core = core
        self._source = source
        self._had_values = had_values
        self._hooks: list[RemovableHandle] = []
        self.blocks = list(blocks)
        for index, block in enumerate(blocks.values()):
            self._hook(index, block)

    def _hook(self, index: int, block: torch.nn.Module) -> None:
        def enter(*_: object) -> None:
            self._core.enter(index)

        def leave(*_: object) -> None:
            torch.clear_autocast_cache()  # It would keep a cast copy of every block.
            self._core.leave(index)

        # Around the block's other hooks, which may use its weights.
        self._hooks.append(block.register_forward_pre_hook(enter, prepend=True))
        self._hooks.append(block.register_forward_hook(leave, always_call=True))

    def stats(self) -> dict[str, float]:
        """Memory held, bytes fetched, and seconds spent transferring and stalled."""
        return self._core.stats()

    def detach(self, restore: bool = True) -> None:
        """Removes the hooks, and gives the blocks their values back.

        With `restore=False`, blocks that have a source go to `meta` instead. They also do, with a
        warning, when the source is lost; `Pool.pull(name, into=model)` fills them again.
        """
        failure = self._core.detach(restore)
        while self._hooks:
            self._hooks.pop().remove()
        self._source = None
        if failure:
            warnings.warn(failure, RuntimeWarning, stacklevel=2)

    def __enter__(self) -> "Streamer":
        return self

    def __exit__(self, *exception: object) -> None:
        # A model that came on meta may not fit in memory, so it goes back there.
        self.detach(restore=self._had_values)


def offload(
    model: torch.nn.Module,
    source: Weights | Tensors | None = None,
    prefetch: int = 1,
    *,
    blocks: Iterable[str | torch.nn.Module] | None = None,
    device: _arguments.Device | None = None,
) -> Streamer:
    """Makes `model` run with only `prefetch + 1` of its blocks in memory.

    Every tensor's values come from `source`: weights in a pool, or tensors in this process. The
    model's own may then be on `meta`. Without a source, the blocks' values move to host memory.

    `blocks` are the submodules to stream, or their paths, in the order that they run. By default
    they are the model's repeated blocks. If this raises, the model is unchanged.

    The model runs on `device`, by default where its parameters are. The tensors that are not
    streamed move there, and back on `detach`.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"expected a torch.nn.Module, not {type(model).__name__}")
    chosen = _name_blocks(model, find_blocks(model) if blocks is None else blocks)
    had_values = not any(parameter.is_meta for parameter in model.parameters())
    core = _core.Streamer(
        state_of(model),
        _as_source(source),
        _arguments.whole_number(prefetch, "prefetch"),
        [path for path, _ in chosen],
        None if device is None else _arguments.device(device),
    )
    return Streamer(core, dict(chosen), source, had_values)


def _as_source(source: Weights | Tensors | None) -> _core.Source | None:
    if source is None:
        return None
    if isinstance(source, Weights):
        return source._core
    if not isinstance(source, Mapping):
        raise InvalidArgumentError(
            f"a source is pool[name] or a mapping of tensors, not {type(source).__name__}"
        )
    return _core.Source(borrow_values(source))


def _name_blocks(
    model: torch.nn.Module, blocks: Iterable[str | torch.nn.Module]
) -> list[tuple[str, torch.nn.Module]]:
    modules = dict(model.named_modules())
    paths = {module: path for path, module in modules.items()}
    if isinstance(blocks, str):  # The path of a container of blocks.
        if blocks not in modules:
            raise InvalidArgumentError(f"the model has no submodule {blocks!r}")
        blocks = modules[blocks].children()
    if not isinstance(blocks, Iterable):
        raise InvalidArgumentError(f"`blocks` lists submodules or their paths; it is {blocks!r}")
    chosen = []
    for block in blocks:
        path = block if isinstance(block, str) else paths.get(block)
        if not path or path not in modules:
            spelled = repr(block) if isinstance(block, str) else type(block).__name__
            raise InvalidArgumentError(f"the block {spelled} is not a submodule of the model")
        if not is_callable(modules[path]):
            raise InvalidArgumentError(f"{path!r} is never called: pass the blocks that it holds")
        chosen.append((path, modules[path]))
    return chosen
