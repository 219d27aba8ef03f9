"""Layer streaming. The schedule is the engine's; this only checks arguments and installs hooks."""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from . import _arguments, _core
from ._arena import Arena, Tensors, borrow_values
from ._deferred import WorkQueue, checked_queue
from ._errors import InvalidArgumentError
from ._group import Group
from ._initialize import Init, initializer
from ._model import Blocks, choose_blocks, state_in_blocks
from ._pool import Pool, Weights
from ._wrappers import is_wrapper, rewrap, unwrap

Source = Weights | Tensors
Transform = Callable[[str, torch.Tensor], torch.Tensor]

_streamed: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


class Streamer:
    """Streams a model's blocks for as long as its hooks are on the model. See `offload`."""

    # The hooks keep this alive, out of the garbage collector's sight, so it holds the model weakly.

    def __init__(
        self,
        core: _core.Streamer,
        model: torch.nn.Module,
        blocks: Mapping[str, torch.nn.Module],
        came_from: torch.device | None,
        connections: set[Pool | Group],
    ) -> None:
        self._core = core
        self._model = weakref.ref(model)
        self._modules = weakref.WeakSet(blocks.values())
        self._came_from = came_from
        self._connections = connections
        self._hooks: list[RemovableHandle] = []
        self.blocks = list(blocks)
        _streamed.update(self._modules)
        for index, (path, block) in enumerate(blocks.items()):
            self._hook(block, *core.block_hooks(index, block, self))
            self._hook_state_dict(block, index, path)
        if core.has_source():
            self._hook(model, *core.pass_hooks(model, self))

    def _hook(self, module: torch.nn.Module, before: Any, after: Any) -> None:
        # Around the module's other hooks, which may use its weights.
        self._hooks.append(module.register_forward_pre_hook(before, prepend=True))
        self._hooks.append(module.register_forward_hook(after, always_call=True))

    def _hook_state_dict(self, block: torch.nn.Module, index: int, path: str) -> None:
        def fill(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
            own = {key: value for key, value in state.items() if key.startswith(prefix)}
            # With `keep_vars`, the caller wants the parameters themselves.
            wants_values = not any(isinstance(each, torch.nn.Parameter) for each in own.values())
            if module in self._modules and wants_values:
                copies = dict(self._core.copy_values(index))
                for key, value in own.items() if copies else ():
                    state[key] = rewrap(f"{path}.{key.removeprefix(prefix)}", value, copies)

        register: Any = block.register_state_dict_post_hook
        self._hooks.append(register(fill))

    @property
    def version(self) -> int | None:
        """The version in a pool that the model runs on, if it does."""
        return self._core.version()

    def update(self, source: Source) -> None:
        """Takes every tensor's values from `source` from now on. No pass sees both versions.

        Between passes on the thread that runs the model, it is done at once. Otherwise the model's
        next call does it.
        """
        if isinstance(source, Weights):
            self._connections.add(source._pool)
        self._core.update(_as_source(source))

    def stats(self) -> dict[str, Any]:
        """Memory held, bytes moved and seconds spent: in all, and under `by_block` for each."""
        return self._core.stats()

    def save_trace(self, path: _arguments.Path) -> None:
        """Writes the latest transfers, computes and stalls as JSON that Perfetto opens."""
        self._core.save_trace(_arguments.path(path))

    def detach(self, restore: bool = True) -> None:
        """Removes the hooks, and gives each tensor its values in a storage of its own.

        With `restore=False`, blocks that are not in host memory go to `meta` instead. They also do,
        with a warning, when their source is lost; `Pool.pull(name, into=model)` fills them again.
        """
        failure = self._core.detach(bool(restore))
        if self._hooks:
            self._bring_back_newcomers()
        while self._hooks:
            self._hooks.pop().remove()
        _streamed.difference_update(self._modules)
        self._modules.clear()
        self._connections.clear()
        if failure:
            warnings.warn(failure, RuntimeWarning, stacklevel=2)

    def _bring_back_newcomers(self) -> None:
        """Tensors that the model has been given since `offload`, where it ran."""
        model = self._model()
        if model is None or self._came_from is None or self._came_from.type != "cpu":
            return
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if tensor.is_cuda:
                tensor.data = tensor.data.cpu()

    def __enter__(self) -> "Streamer":
        return self

    def __exit__(self, *exception: object) -> None:
        # A model that came on meta may not fit in memory, so it goes back there.
        self.detach(restore=self._came_from is not None)


def offload(
    model: torch.nn.Module,
    source: Source | None = None,
    prefetch: int | None = None,
    *,
    blocks: Blocks | None = None,
    device: _arguments.Device | None = None,
    budget: int | str | None = None,
    host_budget: int | str | None = None,
    publish: tuple[Pool, str] | None = None,
    group: Group | None = None,
    all_gather: bool = False,
    init: Init | None = None,
    seed: int = 0,
    transform: Transform | None = None,
    adjacent: Iterable[Iterable[str]] = (),
    deferred: WorkQueue | None = None,
) -> Streamer:
    """Makes `model` run, forward and backward, with only some of its blocks in memory.

    Every tensor's values come from `source`: weights in a pool, or tensors in this process. The
    model's own may then be on `meta`. Without a source they are the model's, after any `init` (see
    `initialize`) and `transform(name, tensor)`. Its blocks then move to host memory, where they can
    be changed; or with `publish=(pool, name)`, to a new version in a pool.

    With `group`, each rank keeps a shard of every block and reads the others' when it likes; or
    with `all_gather`, in step with them. All ranks must call this, and `detach`.

    `blocks` are the submodules to stream, or their paths, in the order that they run. By default
    they are the model's repeated blocks. `prefetch` of them are fetched ahead, by default 1.
    A `budget` for the weights keeps as many resident as it can, and chooses the prefetch.
    `host_budget` caches remote blocks in host memory. `adjacent` is as for `Arena.pack`. Work in
    the `deferred` queue is run in place of waiting for a block.

    The model runs on `device`, by default where its parameters are. The tensors that are not
    streamed move there, and back on `detach`. If this raises, the model is unchanged.
    """
    options = _core.OffloadOptions()
    with _telling(group):
        chosen = choose_blocks(model, blocks)
        options.blocks = list(chosen)
        options.device = where = None if device is None else _arguments.device(device)
        _check_model(model, where, transform)
        state = state_in_blocks(model, chosen, initializing=init is not None)
        if source is not None:
            options.source = _as_source(source)
        if prefetch is not None:
            options.prefetch = _arguments.whole_number(prefetch, "prefetch")
        if budget is not None:
            options.budget = _arguments.size(budget, "budget")
        if host_budget is not None:
            options.host_budget = _arguments.size(host_budget, "host_budget")
        if publish is not None:
            options.publish = _as_publication(publish)
        if init is not None:
            options.init = initializer(model, chosen, init, seed)
        if transform is not None:
            options.transform = _checked_transform(transform)
        if deferred is not None:
            options.deferred = checked_queue(deferred)._core
        options.adjacent = _arguments.adjacent(adjacent)
        options.group = None if group is None else group._core
        options.all_gather = bool(all_gather)

    devices = [parameter.device for parameter in model.parameters()]
    came_from = None if not devices or torch.device("meta") in devices else devices[0]
    pool = source._pool if isinstance(source, Weights) else publish[0] if publish else None
    connections = {each for each in (pool, group) if each is not None}
    return Streamer(_core.Streamer(state, options), model, chosen, came_from, connections)


@contextlib.contextmanager
def _telling(group: Group | None) -> Iterator[None]:
    """The other ranks must hear of an `offload` that this one cannot even start."""
    if not isinstance(group, Group | None):
        raise InvalidArgumentError(f"expected a towline.Group, not {type(group).__name__}")
    try:
        yield
    except BaseException:
        if group is None:
            raise
        with group.round():  # In place of the engine's.
            raise


def _check_model(
    model: torch.nn.Module, device: torch.device | None, transform: Transform | None
) -> None:
    for path, module in model.named_modules():
        if module in _streamed:
            raise InvalidArgumentError(f"the block {path!r} is offloaded already (detach it first)")
    for name, parameter in model.named_parameters():
        moves = parameter.is_meta or device not in (None, parameter.device)
        if is_wrapper(parameter) and (moves or transform is not None):
            raise InvalidArgumentError(
                f"the parameter {name!r} is a {type(parameter).__name__}, so it must already be on "
                "the device where it is to run, and cannot be transformed"
            )


def _as_source(source: Source) -> _core.Source:
    if isinstance(source, Weights):
        return source._core
    if not isinstance(source, Mapping):
        raise InvalidArgumentError(
            f"a source is pool[name] or a mapping of tensors, not {type(source).__name__}"
        )
    return _core.Source(borrow_values(source if isinstance(source, Arena) else unwrap(source)))


def _as_publication(publish: object) -> _core.Publication:
    match publish:
        case (Pool() as pool, name):
            return _core.Publication(pool._core, _arguments.text(name, "a name"))
    raise InvalidArgumentError(f"`publish` is (pool, name), not {publish!r}")


def _checked_transform(transform: Transform) -> Transform:
    if not callable(transform):
        raise InvalidArgumentError(
            f"`transform` is a function of a name and a tensor: {transform!r}"
        )

    def checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
        result = transform(name, tensor)
        if not isinstance(result, torch.Tensor):
            raise InvalidArgumentError(f"`transform` gave {result!r} for {name!r}, not a tensor")
        return result

    return checked
