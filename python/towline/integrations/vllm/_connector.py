"""Implements vLLM's connector interface, by passing each call to the scheduler or worker side."""

from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from ._messages import StepOrders, WorkerHandshake
from ._scheduler import SchedulerSide
from ._support import check_supported
from ._worker import WorkerSide


class TowlineConnector(KVConnectorBase_V1):
    """Prefill offers a finished request's blocks, and decode pulls them between its steps.

    `kv_connector_extra_config` may have `lease`, `timeout` and an `Agent`'s settings.
    """

    _cache_hit_source = CacheHitSource.P2P
    _worker: WorkerSide

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerSide(vllm_config.kv_transfer_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()

    # vLLM calls the next methods in the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, WorkerHandshake]) -> None:
        self._scheduler.set_workers(list(metadata.values()))

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        missing = self._scheduler.count_missing(request, num_computed_tokens)
        return missing, missing > 0

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        table = blocks.get_block_ids()[0] if num_external_tokens else []
        self._scheduler.order_pull(request, table, num_external_tokens)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finish(request, block_ids)
        return params is not None, params

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepOrders:
        return self._scheduler.take_orders()

    # vLLM calls the next methods in each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker = WorkerSide(self._vllm_config, self._kv_cache_config, kv_caches)

    def get_handshake_metadata(self) -> WorkerHandshake:
        return self._worker.handshake

    def bind_connector_metadata(self, connector_metadata: StepOrders) -> None:
        super().bind_connector_metadata(connector_metadata)
        # The offers are made now, so that decode does not also wait for this step's forward pass.
        for order in connector_metadata.offers:
            self._worker.offer(order)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        orders: StepOrders = self._get_connector_metadata()
        for order in orders.pulls:
            self._worker.pull(order)
        for tickets in orders.declines:
            self._worker.decline(tickets)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        return self._worker.collect(finished_req_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, because a request runs only once all of its layers have arrived."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Does nothing, because blocks are offered in place."""

    def wait_for_save(self) -> None:
        """Does nothing, because nothing is saved."""
