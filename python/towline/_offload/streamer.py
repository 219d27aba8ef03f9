"""Defines `Streamer`, which hooks a model's blocks. The engine schedules the transfers."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .. import _core
from .._common import arguments
from .._common.errors import InvalidArgumentError, NotFoundError
from .._loading.record import LoadRules
from .._loading.state_dict import has_own_loader
from .._model.gates import hold
from .._model.guard import ModuleGuard
from .._model.hooks import TransientHook
from .._model.pipelines import DiffusersPipeline, model_in
from .._pool.pool import Pool, Weights
from .._storage.arena import Arena, Tensors, borrow_values
from .._storage.modules import all_tensors
from .._storage.views import views_following
from .._storage.wrappers import follow_inner_tensors, rewrap, unwrap
from .._transport.group import Group
from .block_hooks import StreamedBlock, toggle_dict_types
from .outside_use import OutsideUseWatcher
from .update import Updater


@dataclasses.dataclass(frozen=True)
class FreshCheckpoint:
    """The checkpoint from which `from_pretrained` has just made a model."""

    core: _core.Source
    # This is the version, if the checkpoint is in a pool.
    weights: Weights | None


Source = Weights | Tensors | FreshCheckpoint

streamed_blocks: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()
_streamers: "weakref.WeakKeyDictionary[torch.nn.Module, Streamer]" = weakref.WeakKeyDictionary()


def as_source(source: Source) -> _core.Source:
    if isinstance(source, Weights):
        return source._core
    if isinstance(source, FreshCheckpoint):
        return source.core
    if not isinstance(source, Mapping):
        raise InvalidArgumentError(
            f"a source is pool[name] or a mapping of tensors, not {type(source).__name__}"
        )
    return _core.Source(borrow_values(source if isinstance(source, Arena) else unwrap(source)))


def rules_for(source: Source, rules: LoadRules) -> LoadRules:
    """Returns `rules`, with the facts about `source` that the engine's source does not carry."""
    return dataclasses.replace(
        rules,
        is_fresh=isinstance(source, FreshCheckpoint),
        is_checkpoint=isinstance(source, Arena) and source._is_checkpoint,
        metadata=getattr(source, "_metadata", None),
    )


def streamer_of(
    model: torch.nn.Module | DiffusersPipeline, component: str | None = None
) -> "Streamer":
    """Returns the streamer of `model`, or of the model it wraps. See `offload` for `component`.

    If `model` is a pipeline, each of its calls is one request from now on.
    """
    inner, callers = model_in(model, component)
    arguments.check_module(inner)
    for module in (model if isinstance(model, torch.nn.Module) else inner, *inner.modules()):
        if module in _streamers:
            if callers:
                _streamers[module]._guard.add_callers(callers)
            return _streamers[module]
    raise NotFoundError(f"this {type(model).__name__} is not being streamed")


def _check_load(model: torch.nn.Module, state: Any, prefix: str, metadata: Any, *_: object) -> None:
    """Refuses a `load_state_dict` early, which would otherwise fill resident tensors and fail."""
    if metadata.get("assign_to_params_buffers"):
        return
    for name, parameter in model.named_parameters(prefix.removesuffix(".")):
        if name in state and any(map(_core.is_streamed, unwrap({name: parameter}).values())):
            raise InvalidArgumentError(
                f"cannot load into {name!r}, which is streamed from elsewhere (call the "
                "streamer's `update`, or detach it)"
            )


@_disable_dynamo
def _check_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Refuses a step early, which would otherwise change the resident weights and then fail."""
    for streamer in list(_streamers.values()):
        names = streamer._read_only_names
        for each in (each for group in optimizer.param_groups if names for each in group["params"]):
            if id(each) in names and each.grad is not None and _core.is_streamed(each):
                raise InvalidArgumentError(
                    f"cannot train {names[id(each)]!r}, which is streamed from elsewhere (offload "
                    "with no source, keep it `resident`, or freeze it and train an adapter)"
                )


@functools.cache
def _check_every_step() -> None:
    register_optimizer_step_pre_hook(_check_step)


def _checked_apply(
    model: "weakref.ref[torch.nn.Module]", convert: Any, *args: Any, **kwargs: Any
) -> Any:
    """Replaces `Module._apply`, to refuse a cast or a move before it changes any tensor."""
    module: Any = model()
    streamed = {name: each for name, each in all_tensors(module).items() if _core.is_streamed(each)}
    for name, tensor in {each.dtype: (name, each) for name, each in streamed.items()}.values():
        probe = torch.empty(1, dtype=tensor.dtype, device=tensor.device)
        converted = convert(probe)
        if (converted.dtype, converted.device) != (probe.dtype, probe.device):
            raise InvalidArgumentError(
                f"cannot cast or move {name!r}, which is streamed from elsewhere (choose the dtype "
                "and the device when the model is loaded, or detach the streamer)"
            )
    return type(module)._apply(module, convert, *args, **kwargs)


class Streamer:
    """Streams a model's blocks for as long as its hooks are on the model. See `offload`."""

    # The hooks keep this object alive where the garbage collector cannot see, so it holds the model
    # weakly.

    def __init__(
        self,
        core: _core.Streamer,
        model: torch.nn.Module,
        blocks: Mapping[str, torch.nn.Module],
        original_device: torch.device | None,
        connections: set[Pool | Group],
        writable: bool,
        tensors: Mapping[str, torch.Tensor],
        rules: LoadRules,
        guard: ModuleGuard,
    ) -> None:
        self._core = core
        self._guard = guard
        guard.attach(is_streamer=True)
        self._model = weakref.ref(model)
        self._modules = weakref.WeakSet(blocks.values())
        self._original_device = original_device
        self._compute_device = next((each.device for each in model.parameters()), original_device)
        self._connections = connections
        self._hooks: list[RemovableHandle] = []
        self._rules = dataclasses.replace(rules, dtypes={k: v.dtype for k, v in tensors.items()})
        self._streamed = {name: each for name, each in tensors.items() if _core.is_streamed(each)}
        self._read_only_names = {} if writable else {id(v): k for k, v in self._streamed.items()}
        self._updater = Updater(model, self._streamed) if core.has_source() else None
        # This is the prefix of the last block that went into a state dict.
        self._last_filled = ""
        self.blocks = list(blocks)
        _streamers[model] = self
        streamed_blocks.update(self._modules)
        hooked = [StreamedBlock(core, index, self) for index in range(len(blocks))]
        guard.block_tokens = frozenset(id(each.token) for each in hooked)
        for index, block in enumerate(blocks.values()):
            self._hooks += hooked[index].hook(block)
            toggle_dict_types(block)
            after_state_dict: Any = block.register_state_dict_post_hook
            self._hooks.append(after_state_dict(TransientHook(self._fill_state_dict, index)))
        self._outside_use = None if writable else OutsideUseWatcher(core, model, blocks, hooked)
        if not writable:
            self._hooks.append(model.register_load_state_dict_pre_hook(TransientHook(_check_load)))
            _check_every_step()
            vars(model)["_apply"] = functools.partial(_checked_apply, self._model)

    def _fill_state_dict(
        self, block: int, _module: object, state: dict[str, Any], prefix: str, _metadata: object
    ) -> None:
        # The block's entries are the newest, except for any that a hook has added under other
        # names. Stopping at the previous block's entries spares each block a search of the whole
        # dict.
        keys = []
        for key in reversed(state):
            if key.startswith(prefix):
                keys.append(key)
            elif self._last_filled and key.startswith(self._last_filled):
                break
        if keys:
            self._last_filled = prefix
        own = {
            key: value
            for key in reversed(keys)
            # With `keep_vars`, the caller wants the parameters themselves.
            if isinstance(value := state[key], torch.Tensor)
            and not isinstance(value, torch.nn.Parameter)
        }
        if copies := dict(self._core.copy_values(block, list(unwrap(own).items()))):
            state.update({key: rewrap(key, value, copies) for key, value in own.items()})

    @property
    def version(self) -> int | None:
        """The pool version that the model runs on, or None if its source is not a pool."""
        return self._core.version()

    def update(self, source: Source) -> None:
        """Gives the model what its loader would from `source`. No request sees both versions.

        On the thread that runs the model, the update happens at once if no request is open.
        Otherwise it happens at the model's next request or `state_dict`.
        """
        if self._updater is None:
            raise InvalidArgumentError("only a model that streams from a source can change it")
        stored = as_source(source)
        if not self._hooks:
            raise InvalidArgumentError("the streamer has been detached")
        self._guard.refresh()
        prepare = self._updater.check(stored, rules_for(source, self._rules))
        model = self._model()
        self._guard.updates_have_effects = model is not None and has_own_loader(model)
        self._guard.hold_for_ungated_calls()
        if isinstance(source, Weights):
            self._connections.add(source._pool)
        self._core.update(prepare)

    @contextlib.contextmanager
    def hold(self) -> Iterator[int | None]:
        """Makes several calls one request, as `Reloader.hold` does, and yields the `version`."""
        with hold(self._guard.core):
            yield self.version

    def stats(self) -> dict[str, Any]:
        """Returns memory held, bytes moved and seconds spent, in total and under `by_block`."""
        return self._core.stats()

    def save_trace(self, path: arguments.Path) -> None:
        """Writes the latest transfers, computes and stalls as JSON that Perfetto opens."""
        self._core.save_trace(arguments.path(path))

    def detach(self, restore: bool = True) -> None:
        """Removes the hooks, and gives each tensor its values in a storage of its own.

        With `restore=False`, blocks that are not in host memory go to `meta` instead. So do blocks
        whose source is lost, with a warning. `Pool.pull(name, into=model)` fills them again.
        """
        model = self._model() if self._hooks else None
        if self._outside_use is not None:
            self._outside_use.close()
        with views_following(self._weights_to_move(model), may_refuse=False):
            failure = self._core.detach(bool(restore))
            if model is not None:
                self._move_back_new_tensors(model)
        if model is not None:
            follow_inner_tensors(model)
            _streamers.pop(model, None)
            vars(model).pop("_apply", None)
        if self._hooks:
            self._guard.block_tokens = frozenset()
            self._guard.updates_have_effects = False
            self._guard.release(is_streamer=True)
        while self._hooks:
            self._hooks.pop().remove()
        for block in self._modules:
            toggle_dict_types(block)
        streamed_blocks.difference_update(self._modules)
        self._modules.clear()
        self._connections.clear()
        if failure:
            warnings.warn(failure, RuntimeWarning, stacklevel=2)

    def _weights_to_move(self, model: torch.nn.Module | None) -> dict[str, torch.Tensor]:
        """Returns the weights that `detach` moves. A parameter rebound to a view is not one."""
        streamed, self._streamed = self._streamed, {}
        own = {} if model is None else all_tensors(model)
        resident = {name: each for name, each in own.items() if not _core.is_streamed(each)}
        return resident | {k: v for k, v in streamed.items() if _core.is_streamed(v)}

    def _move_back_new_tensors(self, model: torch.nn.Module) -> None:
        """Moves tensors that the model got after `offload` back to its original device."""
        if self._original_device in (None, self._compute_device):
            return
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if tensor.device == self._compute_device:
                tensor.data = tensor.data.to(self._original_device)

    def __repr__(self) -> str:
        return f"<towline.Streamer of {len(self.blocks)} blocks>"

    def __enter__(self) -> "Streamer":
        return self

    def __exit__(self, *exception: object) -> None:
        # A model that came on meta may not fit in memory, so it goes back there.
        self.detach(restore=self._original_device is not None)
