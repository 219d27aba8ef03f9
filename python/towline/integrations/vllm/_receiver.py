"""Defines the worker's half of vLLM's weight transfer."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from ..._common import arguments
from ..._common.errors import IncompleteError, InvalidArgumentError
from ..._pool.pool import Pool
from .._pools import default_address
from ._loader import TowlineLoader
from ._ranks import Ranks
from ._regions import DEFAULT_BATCH_BYTES
from ._update import check_whole, update


@dataclass
class TowlineInitInfo(WeightTransferInitInfo):
    """Names a pool to connect to ahead of the first update."""

    pool: str | None = None


@dataclass
class TowlineUpdateInfo(WeightTransferUpdateInfo):
    """Names the version to load. That is enough for a worker that has only just started."""

    name: str
    version: int | None = None
    pool: str | None = None


class TowlineWeightTransferEngine(WeightTransferEngine):
    """Reads this rank's part of a version from a pool.

    The whole update happens in `receive_weights`, so no step of the engine falls inside it, and a
    version that cannot be opened changes nothing. `bytes_received` counts the last update's.
    """

    init_info_cls = TowlineInitInfo
    update_info_cls = TowlineUpdateInfo

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        self.bytes_received = 0
        self._has_updated = False
        self._address: str | None = None
        self._pool: Pool | None = None
        self._settings, self._batch_bytes = {}, DEFAULT_BATCH_BYTES
        if vllm_config.load_config.load_format == "towline":
            loader = TowlineLoader(vllm_config.load_config)
            self._settings, self._batch_bytes = loader.settings, loader.batch_bytes
            self._address = loader.address_for(vllm_config.model_config)

    def init_transfer_engine(self, init_info: TowlineInitInfo) -> None:
        self._connect(init_info.pool).nodes()

    def start_weight_update(self) -> None:
        self._has_updated = False

    def receive_weights(self, update_info: TowlineUpdateInfo) -> None:
        shares_experts = self.model_config.is_moe and self.parallel_config.data_parallel_size > 1
        if shares_experts and update_info.version is None:
            raise InvalidArgumentError(
                "give a `version`: data-parallel ranks share experts, and each could otherwise "
                "take another version for the newest"
            )
        ranks = Ranks(is_draft=self.model is not self._default_model)
        with ranks.failing_together():
            pool = self._connect(update_info.pool)
        weights = ranks.open(pool, update_info.name, update_info.version)
        try:
            self.bytes_received = update(
                self.model, self.model_config, self.device, weights, ranks, self._batch_bytes
            )
            self._has_updated = True
        finally:
            # The client keeps the parameters registered, and so sleep could not free them.
            if self.vllm_config.model_config.enable_sleep_mode:
                self.shutdown()

    def finish_weight_update(self) -> None:
        """Raises unless there was an update, since vLLM would go on to report a new version."""
        check_whole(self.model)
        if not self._has_updated:
            raise IncompleteError("no weights have arrived since the update was started")

    def shutdown(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None

    def _connect(self, address: str | None) -> Pool:
        address = arguments.text(address or self._address or default_address(), "`pool`")
        if self._pool is None or address != self._address:
            self.shutdown()
            self._pool, self._address = Pool(address, **self._settings), address
        return self._pool
