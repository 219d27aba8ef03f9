"""Reads a model's checkpoint from a pool."""

import copy
import math
import os
import time
from collections.abc import Iterator
from pathlib import PurePath

import torch
from vllm.config import LoadConfig, ModelConfig
from vllm.distributed import get_tp_group, model_parallel_is_initialized
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ..._common import arguments
from ..._common.errors import InvalidArgumentError
from ..._pool.pool import Pool, Weights

_log = init_logger("vllm.towline")


class TowlineLoader(DefaultModelLoader):
    """vLLM's default loader, with its checks, which reads from a pool instead of from files.

    `model_loader_extra_config` may have `pool`, `name`, `version`, `batch_bytes` and a `Pool`'s
    settings.
    """

    def __init__(self, load_config: LoadConfig) -> None:
        settings = dict(load_config.model_loader_extra_config)
        self._address = settings.pop("pool", os.environ.get("TOWLINE_POOL", "127.0.0.1:7700"))
        self._name = settings.pop("name", None)
        self._version = settings.pop("version", None)
        self._batch_bytes = arguments.whole_number(
            settings.pop("batch_bytes", 256 << 20), "`batch_bytes`", least=1
        )
        self._settings = settings
        plain = copy.copy(load_config)
        plain.model_loader_extra_config = {}
        super().__init__(plain)

    def download_model(self, model_config: ModelConfig) -> None:
        """Does nothing, because the weights never go to disk."""

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        if getattr(model, "secondary_weights", None):
            raise InvalidArgumentError(
                f"cannot load {model_config.model} from a pool: it has several checkpoints"
            )
        self.counter_before_loading_weights = time.perf_counter()
        with Pool(self._address, **self._settings) as pool:
            weights = self._open(pool, self._name or PurePath(model_config.model).name)
            _log.info("Loading version %d of %r", weights.version, weights.name)
            for batch in self._empty_batches(weights):
                weights.read(batch)
                for name in list(batch):
                    yield name, batch.pop(name)

    def _open(self, pool: Pool, name: str) -> Weights:
        if self._version is not None or not model_parallel_is_initialized():
            return pool.open(name, self._version)
        # The first rank chooses the version, because one that was published meanwhile could give
        # the ranks different ones.
        group = get_tp_group()
        if not group.is_first_rank:
            return pool.open(name, group.broadcast_object())
        weights = pool.open(name)
        group.broadcast_object(weights.version)
        return weights

    def _empty_batches(self, weights: Weights) -> Iterator[dict[str, torch.Tensor]]:
        """Yields batches to read into. Each tensor has its own memory, since vLLM may keep it."""
        batch: dict[str, torch.Tensor] = {}
        room = self._batch_bytes
        # Sorting by name keeps a layer's tensors together, so a reload can finish the layer and
        # free them.
        for name, (dtype, shape) in sorted(weights.specs().items()):
            nbytes = math.prod(shape) * dtype.itemsize
            if batch and nbytes > room:
                yield batch
                batch, room = {}, self._batch_bytes
            batch[name] = torch.empty(shape, dtype=dtype, device="cpu")
            room -= nbytes
        yield batch
