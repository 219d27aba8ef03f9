"""Moves a model that has been loaded to another version, in place."""

import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import check_plannable, finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import (
    _check_update_complete,
    direct_reload_active,
    mark_loaded,
    reloads_directly,
    track_loaded_params,
)
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from ..._common.errors import IncompleteError, InvalidArgumentError, MismatchError, NotFoundError
from ..._pool.pool import Weights
from ._cpu_experts import packing_cpu_experts
from ._names import Stored, stored_tensors
from ._ranks import Ranks
from ._refusals import StateBefore, feed, rehearse
from ._regions import Regions, whole_tensors

_log = init_logger("vllm.towline")


@dataclass
class _History:
    """What one model's updates leave for the next."""

    regions: Regions | None = None
    # vLLM could not plan for this layout, so it is not asked again.
    unplannable: Mapping[str, Stored] | None = None
    accepted: Mapping[str, Stored] | None = None
    is_guarded: bool = False


_histories: "weakref.WeakKeyDictionary[torch.nn.Module, _History]" = weakref.WeakKeyDictionary()


def check_one_checkpoint(model: torch.nn.Module, model_config: Any) -> None:
    if getattr(model, "secondary_weights", None):
        raise InvalidArgumentError(
            f"cannot load {model_config.model} from a pool: it has several checkpoints"
        )


@torch.no_grad()
def update(
    model: torch.nn.Module,
    model_config: Any,
    device: torch.device,
    weights: Weights,
    ranks: Ranks,
    batch_bytes: int,
) -> int:
    """Gives the model `weights`, and returns the number of bytes that this rank received.

    A version that does not fit is refused before any write, where vLLM allows. If any rank fails
    once the weights are changing, the model runs on none of them until an update has succeeded.
    """
    began = time.perf_counter()
    history = _histories.setdefault(model, _History())
    with ranks.failing_together():
        check_one_checkpoint(model, model_config)
        for module in model.modules():
            if isinstance(module, WeightReloadValidator):
                module.validate_weight_reload()
        stored = stored_tensors(weights, model_config)
        # Only a layout that the model has not taken before can turn out not to fit it.
        is_new = reloads_directly(model) and history.accepted != stored
        before = StateBefore(model) if is_new else None
    try:
        with packing_cpu_experts(model, device):
            with ranks.failing_together():
                start_reload(model)
                _plan(model, history, weights, stored, batch_bytes)
                if before is not None:
                    _check_covered(model, model_config, history.regions, weights)
            before = None
            with ranks.failing_together():
                received = _fill(model, history.regions, weights, stored, batch_bytes)
                _check_matrices_loaded(model, model_config, weights)
            # This may run collectives of its own, so no rank begins it unless all can.
            with ranks.failing_together():
                finish_reload(model, model_config, device)
    except BaseException:
        # A reloader would resume where it stopped, but vLLM may clear what it has written.
        history.regions = history.accepted = history.unplannable = None
        if before is not None and before.restore():
            raise
        _stop_serving(model, history)
        if not reloads_directly(model):
            _abandon_layers(model, model_config, device)
        raise
    model.__dict__.pop("_direct_reload_begun", None)
    history.accepted = stored
    seconds = time.perf_counter() - began
    _log.info(
        "Updated to version %d of %r with %d bytes, in %.2f s",
        *(weights.version, weights.name, received, seconds),
    )
    return received


def _plan(
    model: torch.nn.Module,
    history: _History,
    weights: Weights,
    stored: Mapping[str, Stored],
    batch_bytes: int,
) -> None:
    if history.regions is not None and not history.regions.fits(model, stored):
        history.regions = None
    if history.regions is not None or history.unplannable == stored:
        return
    try:
        check_plannable(model)
        history.regions = Regions(model, stored, batch_bytes)
    except RuntimeError as error:
        if error.__cause__ is not None:
            # The trace raised. If a load of real tensors does so too, the version is at fault.
            rehearse(model, weights, stored)
        _log.info("Each rank reads whole tensors, since vLLM cannot plan: %s", error)
        history.unplannable = stored


def _check_covered(
    model: Any, model_config: Any, regions: Regions | None, weights: Weights
) -> None:
    """Makes the checks for missing parameters now, that would otherwise follow the load."""
    if regions is None:
        return
    for name in regions.filled:
        mark_loaded(model, name)
    if regions.rest:
        try:
            rehearse(model, weights, regions.rest)
        except MismatchError:
            return  # The plan has accepted these, so the loader must need their values.
    _check_matrices_loaded(model, model_config, weights)
    _check_update_complete(model, model_config)
    track_loaded_params(model)  # The check has used up the list, and vLLM will make it again.


def _fill(
    model: torch.nn.Module,
    regions: Regions | None,
    weights: Weights,
    stored: Mapping[str, Stored],
    batch_bytes: int,
) -> int:
    received = 0
    if regions is not None:
        received, stored = regions.read(model, weights), regions.rest
    if stored:
        feed(model, weights, whole_tensors(weights, stored, batch_bytes))
    return received + sum(each.nbytes for each in stored.values())


def _check_matrices_loaded(model: Any, model_config: Any, weights: Weights) -> None:
    """Checks the first update of a model that began with dummy weights, which vLLM does not."""
    loaded = model.__dict__.get("_loaded_params")
    is_first = reloads_directly(model) and model._required_params == set()
    if not is_first or loaded is None or model_config.quantization is not None:
        return
    parameters = dict(model.named_parameters(remove_duplicate=False))
    covered = {id(parameters[name]) for name in loaded if name in parameters}
    missing = [
        name
        for name, each in parameters.items()
        if each.dim() > 1 and each.numel() > 0 and id(each) not in covered
        if getattr(each, "_ckpt", [None])[0] is model._ckpt_owner
    ]
    if missing:
        raise NotFoundError(
            f"version {weights.version} of {weights.name!r} has nothing for {len(missing)} of the "
            f"model's parameters, such as {missing[0]!r}"
        )


def _abandon_layers(model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
    """Ends a layerwise reload. vLLM would count the tensors that it holds toward the next one."""
    for info in map(get_layerwise_info, model.modules()):
        info.loaded_weights.clear()
        info.load_numel = 0
    finish_reload(model, model_config, device)


def check_whole(model: torch.nn.Module) -> None:
    """Raises if the model's last update failed halfway."""
    if direct_reload_active(model):
        raise IncompleteError(
            "the model holds parts of two versions, since an update failed (update it again)"
        )


def _stop_serving(model: Any, history: _History) -> None:
    """Makes the model raise until it is reloaded, since vLLM would go on generating with it."""
    # This is vLLM's own mark, so any direct reload that succeeds removes it.
    model._direct_reload_begun = True
    if history.is_guarded:
        return
    history.is_guarded = True
    model.register_forward_pre_hook(lambda module, _inputs: check_whole(module))
    # A CUDA graph's replay runs no hooks, but logits are computed outside the graph.
    if compute_logits := getattr(model, "compute_logits", None):

        def guarded(*arguments: Any, **keywords: Any) -> Any:
            check_whole(model)
            return compute_logits(*arguments, **keywords)

        model.compute_logits = guarded
