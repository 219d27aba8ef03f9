"""Reads a model's checkpoint from a pool."""

import contextlib
import copy
import time
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import torch
from vllm.config import LoadConfig, ModelConfig, get_current_vllm_config_or_none
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from ..._common import arguments
from ..._common.errors import NotFoundError, RankError
from ..._pool.pool import Pool, Weights
from .._pools import default_address
from ._first_load import first_load
from ._folder import origin_of
from ._names import stored_tensors
from ._ranks import Ranks
from ._regions import DEFAULT_BATCH_BYTES, whole_tensors
from ._update import check_one_checkpoint, update

_CHOICES = ("pool", "name", "version", "draft_name", "draft_version")

# These are the versions that this process's target models began with, by pool and name.
_target_versions: dict[tuple[str, str], int] = {}


class TowlineLoader(DefaultModelLoader):
    """vLLM's default loader, with its checks, which reads from a pool instead of from files.

    `model_loader_extra_config` may have `pool`, `name`, `version`, `draft_name`, `draft_version`,
    `batch_bytes` and a `Pool`'s settings.
    """

    def __init__(self, load_config: LoadConfig) -> None:
        self.settings = dict(load_config.model_loader_extra_config)
        self._chosen = {key: self.settings.pop(key, None) for key in _CHOICES}
        self.batch_bytes = arguments.whole_number(
            self.settings.pop("batch_bytes", DEFAULT_BATCH_BYTES), "`batch_bytes`", least=1
        )
        self._config: Any = None
        plain = copy.copy(load_config)
        plain.model_loader_extra_config = {}
        super().__init__(plain)

    def address_for(self, model_config: ModelConfig) -> str:
        origin = origin_of(model_config.model)
        return self._chosen["pool"] or origin.get("pool") or default_address()

    def download_model(self, model_config: ModelConfig) -> None:
        """Does nothing, because the weights never go to disk."""

    def load_model(self, vllm_config: Any, model_config: ModelConfig, prefix: str = "") -> Any:
        self._config = vllm_config
        return super().load_model(vllm_config, model_config, prefix)

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        check_one_checkpoint(model, model_config)
        config = self._config or get_current_vllm_config_or_none()
        # A model that vLLM has processed may have other layouts than its checkpoint.
        if config is None or reloads_directly(model):
            super().load_weights(model, model_config)
            return
        # With elastic expert parallelism, data-parallel ranks may start at different times.
        spans_replicas = not config.parallel_config.enable_elastic_ep
        is_draft = _is_draft(config, model_config)
        ranks = Ranks(is_draft=is_draft, spans_replicas=spans_replicas)
        with self._opening(config, model_config, ranks, like_target=is_draft) as weights:
            if not is_draft:
                _target_versions[self.address_for(model_config), weights.name] = weights.version
            stored = stored_tensors(weights, model_config)
            loaded = first_load(model, config, weights, stored, self.batch_bytes, is_draft=is_draft)
        if model_config.quantization is None:
            self.track_weights_loading(model, loaded)

    def reload_model(
        self,
        vllm_config: Any,
        model_config: ModelConfig,
        model: torch.nn.Module,
        *,
        is_checkpoint_format: bool = True,
    ) -> None:
        if not is_checkpoint_format:
            super().reload_model(vllm_config, model_config, model, is_checkpoint_format=False)
            return
        # vLLM keeps this loader for the model, but `update_config` may have replaced its settings.
        current = vllm_config.load_config
        spec = vllm_config.speculative_config
        is_draft = _is_draft(vllm_config, model_config)
        if is_draft and spec.draft_load_config is not None:
            current = spec.draft_load_config
        loader = TowlineLoader(current)
        device = torch.device(current.device or vllm_config.device_config.device)
        ranks = Ranks(is_draft=is_draft)
        with loader._opening(vllm_config, model_config, ranks) as weights:
            update(model, model_config, device, weights, ranks, loader.batch_bytes)

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        check_one_checkpoint(model, model_config)
        self.counter_before_loading_weights = time.perf_counter()
        config = self._config or get_current_vllm_config_or_none()
        ranks = Ranks(is_draft=_is_draft(config, model_config))
        with self._opening(config, model_config, ranks) as weights:
            stored = stored_tensors(weights, model_config)
            yield from whole_tensors(weights, stored, self.batch_bytes)

    @contextlib.contextmanager
    def _opening(
        self, config: Any, model_config: ModelConfig, ranks: Ranks, *, like_target: bool = False
    ) -> Iterator[Weights]:
        name, version = self._name_and_version(config, model_config)
        path = model_config.model
        name = name or origin_of(path).get("name") or PurePath(path).name
        address = self.address_for(model_config)
        with contextlib.ExitStack() as stack:
            with ranks.failing_together():
                pool = stack.enter_context(Pool(address, **self.settings))
            weights = None
            if like_target and version is None and (address, name) in _target_versions:
                # If that version is gone, a newer draft only makes worse guesses.
                with contextlib.suppress(NotFoundError, RankError):
                    weights = ranks.open(pool, name, _target_versions[address, name])
            yield weights or ranks.open(pool, name, version)

    def _name_and_version(self, config: Any, model_config: ModelConfig) -> tuple[Any, Any]:
        """Returns what the settings say of this model. vLLM gives a draft its target's settings."""
        name, version = self._chosen["name"], self._chosen["version"]
        if not _is_draft(config, model_config):
            return name, version
        spec = config.speculative_config
        is_in_target = model_config.model == spec.target_model_config.model
        if self._chosen["draft_name"] or not (is_in_target or spec.draft_load_config):
            name, version = self._chosen["draft_name"], None
        return name, self._chosen["draft_version"] or version


def _is_draft(config: Any, model_config: ModelConfig) -> bool:
    """Returns true for a draft model's configuration, or for vLLM's copy of it."""
    spec = config and config.speculative_config
    if spec is None or spec.draft_model_config is None:
        return False
    if spec.draft_model_config is spec.target_model_config:  # The method has no model of its own.
        return False
    target = spec.target_model_config
    return model_config is spec.draft_model_config or (
        (model_config.model, model_config.architectures) != (target.model, target.architectures)
        and model_config.model == spec.draft_model_config.model
    )
