"""The arguments of layer streaming."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch

from . import _arguments, _core
from ._deferred import WorkQueue, checked_queue
from ._errors import InvalidArgumentError, NotFoundError
from ._group import Group
from ._initialize import Init, initializer
from ._model import Blocks, choose_blocks, state_in_blocks
from ._pool import Pool, Weights
from ._streamer import Source, Streamer, as_source, streamed_blocks
from ._wrappers import is_wrapper

Transform = Callable[[str, torch.Tensor], torch.Tensor]

# diffusers' DiT calls this part of its first block again after the last.
_USED_OUTSIDE_ITS_BLOCK = "transformer_blocks.0.norm1.emb"


def offload(
    model: torch.nn.Module,
    source: Source | None = None,
    prefetch: int | None = None,
    *,
    blocks: Blocks | None = None,
    resident: Iterable[str] = (),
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
    they are the model's repeated blocks. `resident` names tensors or submodules in them that are
    not to be streamed. `prefetch` blocks are fetched ahead, by default 1.
    A `budget` for the weights keeps as many resident as it can, and chooses the prefetch.
    `host_budget` caches remote blocks in host memory. `adjacent` is as for `Arena.pack`. Work in
    the `deferred` queue is run in place of waiting for a block.

    The model runs on `device`, by default where its parameters are. The tensors that are not
    streamed move there, and back on `detach`. If this raises, the model is unchanged.
    """
    if not isinstance(group, Group | None):
        raise InvalidArgumentError(f"expected a towline.Group, not {type(group).__name__}")
    options = _core.OffloadOptions()
    with _failing_on_every_rank(group):
        chosen = choose_blocks(model, blocks)
        options.blocks = list(chosen)
        options.resident = _resident(model, resident)
        options.device = where = None if device is None else _arguments.device(device)
        _check_model(model, where, transform)
        state = state_in_blocks(model, chosen, initializing=init is not None)
        if source is not None:
            options.source = as_source(source)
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
    try:
        core = _core.Streamer(state, options)
    except NotFoundError as error:
        if "the source has no tensor" not in str(error) or not hasattr(model, "from_pretrained"):
            raise
        raise NotFoundError(
            f"{error}. If from_pretrained renames or fuses this checkpoint's tensors, load it that "
            "way once and publish the model"
        ) from None
    return Streamer(core, model, chosen, came_from, connections, source is None and not connections)


def _resident(model: torch.nn.Module, patterns: Iterable[str]) -> list[str]:
    listed = _arguments.names(patterns, "`resident`")
    if _USED_OUTSIDE_ITS_BLOCK in dict(model.named_modules()):
        listed.append(_USED_OUTSIDE_ITS_BLOCK)
    return listed


@contextlib.contextmanager
def _failing_on_every_rank(group: Group | None) -> Iterator[None]:
    """The other ranks must hear of an `offload` that this one cannot even start."""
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
        if module in streamed_blocks:
            raise InvalidArgumentError(f"the block {path!r} is offloaded already (detach it first)")
    for name, parameter in model.named_parameters():
        moves = parameter.is_meta or device not in (None, parameter.device)
        if is_wrapper(parameter) and (moves or transform is not None):
            raise InvalidArgumentError(
                f"the parameter {name!r} is a {type(parameter).__name__}, so it must already be on "
                "the device where it is to run, and cannot be transformed"
            )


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
