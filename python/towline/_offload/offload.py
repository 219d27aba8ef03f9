"""Defines `offload`, which checks its arguments and sets up the engine's streamer on a model."""

import contextlib
from collections.abc import Callable, Iterable, Mapping

import torch

from .. import _core
from .._common import arguments
from .._common.errors import InvalidArgumentError
from .._loading.names import ModelNames
from .._loading.record import LoadRecord, LoadRules
from .._loading.state_dict import has_extra_state
from .._model.guard import changing_model
from .._model.pipelines import DiffusersPipeline, model_in
from .._pool.pool import Pool, Weights
from .._storage.aliases import watch_data_aliases, watch_numpy_views
from .._storage.modules import Blocks, check_unsaved, choose_blocks, tensors_in_blocks
from .._storage.views import views_following
from .._storage.wrappers import follow_inner_tensors, is_dtensor, is_wrapper, unwrap
from .._transport.group import Group, failing_on_every_rank
from .deferred import WorkQueue
from .host_gradients import HostGradients
from .initialize import Init, initializer
from .streamer import FreshCheckpoint, Source, Streamer, as_source, rules_for, streamed_blocks

Transform = Callable[[str, torch.Tensor], torch.Tensor]


def offload(
    model: torch.nn.Module | DiffusersPipeline,
    source: Source | None = None,
    prefetch: int | None = None,
    *,
    blocks: Blocks | None = None,
    resident: Iterable[str] = (),
    device: arguments.Device | None = None,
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
    cast: bool = False,
    strict: bool = True,
    component: str | None = None,
) -> Streamer:
    """Makes `model` run, forward and backward, with only some of its blocks in memory.

    The model gets from `source` what its own loader would give it. The source is a version in a
    pool, or tensors in this process, and the model's own tensors may then be on `meta`. `cast` and
    `strict` are as in `Pool.pull`. Without a source, the model keeps its own values, after any
    `init` (see `initialize`) and `transform(name, tensor)`. Its blocks then move to host memory,
    where they can be changed. With `publish=(pool, name)`, they move to a new version in a pool
    instead.

    With `group`, each rank keeps a shard of every block, and reads the other shards independently.
    With `all_gather` too, the ranks fetch each block in step. All ranks must call this, and
    `detach`.

    `blocks` are the submodules to stream, or their paths, in the order that they run. By default
    they are the members of its stacks. `resident` names tensors or submodules in them that are
    not to be streamed. `prefetch` blocks are fetched ahead, by default 1.
    A `budget` for the weights keeps as many resident as it can, and chooses the prefetch.
    `host_budget` caches remote blocks in host memory. `adjacent` is as for `Arena.pack`. Work in
    the `deferred` queue is run in place of waiting for a block.

    A model whose blocks are in host memory also keeps its gradients and its optimiser's state
    there, if it runs on a GPU or has a `budget`.

    The model runs on `device`, by default where its parameters are. The tensors that are not
    streamed move there, and back on `detach`. If this raises, the model is unchanged.

    Given a diffusers pipeline, this streams its transformer or UNet, or the named `component`.
    """
    if group is not None:
        arguments.check_instance(group, Group)
    options = _core.OffloadOptions()
    rules = LoadRules(cast=bool(cast), strict=bool(strict), has_whole_tensors=False)
    with (
        contextlib.ExitStack() as guarding,
        contextlib.ExitStack() as rollback,
        contextlib.ExitStack() as following,
    ):
        with failing_on_every_rank(group):
            inner, callers = model_in(model, component)
            model = model if isinstance(model, torch.nn.Module) else inner
            chosen = choose_blocks(model, blocks)
            options.blocks = list(chosen)
            options.resident = arguments.names(resident, "`resident`")
            options.device = where = None if device is None else arguments.device(device)
            _check_model(model, where, transform)
            options.prefetch = arguments.optional_number(prefetch, "prefetch")
            if budget is not None:
                options.budget = arguments.size(budget, "budget")
            if host_budget is not None:
                options.host_budget = arguments.size(host_budget, "host_budget")
            if publish is not None:
                options.publish = _as_publication(publish)
            if init is not None:
                options.init = initializer(model, chosen, init, seed)
            if transform is not None:
                options.transform = _checked_transform(transform)
            if deferred is not None:
                arguments.check_instance(deferred, WorkQueue)
                options.deferred = deferred._core
            options.adjacent = arguments.adjacent(adjacent)
            options.group = None if group is None else group._core
            options.all_gather = bool(all_gather)

            guard = guarding.enter_context(changing_model(inner, callers))
            # The model's values will change, so requests must wait.
            if any(each is not None for each in (source, init, transform)):
                guarding.enter_context(contextlib.closing(_core.Pause(guard.core)))
            record = finish = None
            if source is not None:
                stored = as_source(source)
                record = LoadRecord(model, stored, rules_for(source, rules), rollback)
            parameters, buffers, unsaved = tensors_in_blocks(model, chosen)
            if init is None:
                check_unsaved(unsaved)
            tensors = parameters | buffers | unsaved
            if record is not None:
                for kind in (parameters, buffers):
                    unsaved.update({name: kind.pop(name) for name in record.kept & kind.keys()})
                options.source = record.lower(parameters | buffers).source(stored)
                finish = record.prepare_effects()
            elif publish is not None:
                buffers |= _extra_states(model)
            if source is not None or publish is not None:
                # An adapter's weights stay resident, to be trained and to outlast a new version of
                # the base.
                options.resident += filter(ModelNames(model, ()).is_adapter, parameters)
            # A mapping may be the model's own state dict, which must keep its values.
            staying = unwrap(source).values() if isinstance(source, Mapping) else ()
            following.enter_context(
                views_following(tensors, staying=staying, may_reshape=bool(transform))
            )

        devices = [parameter.device for parameter in model.parameters()]
        original_device = None if not devices or torch.device("meta") in devices else devices[0]
        state = _core.ModelState(parameters, buffers, unsaved, True, guard.core)
        core = _core.Streamer(state, options)
        rollback.pop_all()
        following.close()
        follow_inner_tensors(model)
        weights = source.weights if isinstance(source, FreshCheckpoint) else source
        pool = weights._pool if isinstance(weights, Weights) else publish[0] if publish else None
        connections = {each for each in (pool, group) if each is not None}
        is_writable = source is None and not connections
        watch_numpy_views()
        if not (is_writable or all(each.is_cpu for each in tensors.values())):
            watch_data_aliases()
        streamer = Streamer(
            core, model, chosen, original_device, connections, is_writable, tensors, rules, guard
        )
        if is_writable and (budget is not None or any(each.is_cuda for each in model.parameters())):
            streamer._hooks.append(HostGradients(model))
        if finish is not None:
            finish()
            guard.mark_parts_whole()
    return streamer


def _extra_states(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns copies of the extra states that are tensors, under their keys in a state dict."""
    modules = {path: each for path, each in model.named_modules() if has_extra_state(each)}
    states = {path: module.get_extra_state() for path, module in modules.items()}
    return {
        f"{path}._extra_state".lstrip("."): state.detach().clone()
        for path, state in states.items()
        if isinstance(state, torch.Tensor)
    }


def _check_model(
    model: torch.nn.Module, device: torch.device | None, transform: Transform | None
) -> None:
    for path, module in model.named_modules():
        if module in streamed_blocks:
            raise InvalidArgumentError(f"the block {path!r} is offloaded already (detach it first)")
    for name, parameter in model.named_parameters():
        moves = parameter.is_meta or device not in (None, parameter.device)
        if is_wrapper(parameter) and (transform is not None or (moves and is_dtensor(parameter))):
            raise InvalidArgumentError(
                f"the parameter {name!r} is a {type(parameter).__name__}, so it must already be on "
                "the device where it is to run, and cannot be transformed"
            )


def _as_publication(publish: object) -> _core.Publication:
    match publish:
        case (Pool() as pool, name):
            return _core.Publication(pool._core, arguments.text(name, "a name"))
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
