"""Fills a model that has just been built, by the plan that vLLM makes for updates."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import direct, lifecycle
from vllm.model_executor.model_loader.reload.trace import TraceTensor

from ..._common.errors import InvalidArgumentError
from ..._pool.pool import Weights
from ._names import Stored
from ._overriding import overriding
from ._refusals import feed
from ._regions import Regions, whole_tensors

_log = init_logger("vllm.towline")


@torch.no_grad()
def first_load(
    model: Any,
    config: Any,
    weights: Weights,
    stored: Mapping[str, Stored],
    batch_bytes: int,
    *,
    is_draft: bool,
) -> set[str] | None:
    """Fills the model, and returns what its `load_weights` would for the whole checkpoint."""
    loaded: set[str] | None
    try:
        regions = _plan(model, config, stored, batch_bytes)
        if is_draft and regions.rest:
            # A draft borrows from its target whatever the last `load_weights` did not give it.
            raise RuntimeError("the draft needs a second call of load_weights")
    except RuntimeError as error:
        _log.info("Each rank reads whole tensors, since vLLM cannot plan: %s", error)
        received = 0
        loaded = feed(model, weights, whole_tensors(weights, stored, batch_bytes))
    else:
        received, stored = regions.read(model, weights), regions.rest
        more: set[str] | None = set()
        if stored:
            # Some models refuse a part of a checkpoint, except during an update.
            with overriding(lifecycle, _weight_update_active=True):
                more = feed(model, weights, whole_tensors(weights, stored, batch_bytes))
        loaded = None if more is None or not regions.is_reported else {*more, *regions.filled}
    received += sum(each.nbytes for each in stored.values())
    _log.info("Loaded version %d of %r with %d bytes", weights.version, weights.name, received)
    return loaded


def _plan(model: Any, config: Any, stored: Mapping[str, Stored], batch_bytes: int) -> Regions:
    """Raises `RuntimeError` if the model cannot be planned, as vLLM's planner does."""
    if envs.VLLM_RELOAD_MODE == "layerwise":
        raise RuntimeError("VLLM_RELOAD_MODE is layerwise")
    if refusal := direct.direct_reload_refusal(config) or direct._module_refusal(model):
        raise RuntimeError(refusal)
    if type(model).__module__.startswith("vllm.models.flint."):
        raise RuntimeError("the model repacks its experts as soon as it has seen their names")
    tensors = [tensor for _, tensor in direct.loadable_tensors(model)]
    if any(tensor.is_meta for tensor in tensors):
        raise RuntimeError("the model gets its memory as it loads")
    # vLLM plans only inside a reload, which puts the model back in its checkpoint's layout. A new
    # model is in that layout already, so it needs only the marks that a reload would leave.
    with contextlib.ExitStack() as marks:
        marks.enter_context(overriding(model, _ckpt_param_names=(), _direct_reload_begun=True))
        for tensor in tensors:
            marks.enter_context(overriding(tensor, _ckpt=None))
        regions = Regions(model, stored, batch_bytes)
    for path, module in model.named_modules():
        held = vars(module) | module._parameters | module._buffers
        if any(isinstance(value, TraceTensor) for value in held.values()):
            raise RuntimeError(f"module {path!r} keeps a tensor that it was given")
    if not regions.lie_in(model):
        raise InvalidArgumentError(
            f"{type(model).__name__} replaced parameters while its loading was being planned "
            "(set VLLM_RELOAD_MODE=layerwise, and each rank reads whole tensors with no plan)"
        )
    return regions
