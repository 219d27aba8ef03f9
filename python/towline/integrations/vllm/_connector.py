"""Implements vLLM's connector interface, by passing each call to the scheduler or worker side."""

from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ._launched_worker import LaunchedWorker
from ._messages import StepOrders, Tables, WorkerHandshake, WorkerReports
from ._scheduler import SchedulerSide
from ._support import check_supported, has_scheduler_per_rank
from ._worker import WorkerSide


class TowlineConnector(KVConnectorBase_V1, SupportsHMA):
    """Prefill offers a finished request's blocks, and decode pulls them between its steps.

    `kv_connector_extra_config` may have `lease`, `timeout`, `weights` and an `Agent`'s settings.
    """

    _cache_hit_source = CacheHitSource.P2P
    _worker: WorkerSide

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerSide(vllm_config, kv_cache_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        # These two ask for CUDA IPC, which cannot share vLLM's extensible cache.
        if kv_transfer_config.kv_connector_extra_config.get("gpu_path") in ("any_ipc", "direct"):
            return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC
        return KVCacheAccess.REGISTERS

    @property
    def supports_transfer_polling(self) -> bool:
        return not has_scheduler_per_rank(self._vllm_config)

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()

    # vLLM calls the next methods in the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], WorkerHandshake]
    ) -> None:
        heard = [metadata[place] for place in sorted(metadata)]
        self._scheduler.set_workers([x for each in heard for x in (each, *each.later_ranks)])

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        missing = self._scheduler.count_missing(request, num_computed_tokens)
        return missing, bool(missing)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocate(request, blocks, num_external_tokens)

    def request_finished_all_groups(
        self, request: Request, block_ids: Tables
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, block_ids)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, (block_ids,))

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepOrders:
        return self._scheduler.take_orders(scheduler_output.total_num_scheduled_tokens > 0)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.receive(connector_output, self._kv_cache_manager)

    # vLLM calls the next methods in each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        side = LaunchedWorker if has_scheduler_per_rank(self._vllm_config) else WorkerSide
        self._worker = side(self._vllm_config, self._kv_cache_config, kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.close()

    def restore_kv_caches(self) -> None:
        self._worker.open()

    def get_handshake_metadata(self) -> WorkerHandshake:
        return self._worker.handshake()

    def bind_connector_metadata(self, connector_metadata: StepOrders) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.collect(finished_req_ids)

    def build_connector_worker_meta(self) -> WorkerReports | None:
        return self._worker.take_report()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, because a request runs only once all of its layers have arrived."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Does nothing, because blocks are offered in place."""

    def wait_for_save(self) -> None:
        """Does nothing, because nothing is saved."""
