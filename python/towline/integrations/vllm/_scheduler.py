"""Gathers the orders that vLLM's scheduler gives its workers, as prefill and as decode."""

import math
from dataclasses import asdict
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ._decode import DecodeSide
from ._engine_weights import EngineWeights
from ._messages import StepOrders, Tables, WorkerHandshake
from ._prefill import PrefillSide
from ._support import describe_cache, forgets_tokens, read_label


class SchedulerSide:
    """The scheduler's half of the connector. Only the engine's thread calls it."""

    def __init__(self, config: VllmConfig, caches: KVCacheConfig) -> None:
        self._config, self._caches = config, caches
        self._weights = EngineWeights(config.model_config, read_label(config))
        self._prefill = PrefillSide(config, caches, self._weights)
        self._decode = DecodeSide(config, caches, self._weights)
        self._orders = StepOrders()

    def set_workers(self, workers: list[WorkerHandshake]) -> None:
        orders = frozenset().union(*(worker.orders for worker in workers))
        encoding = describe_cache(self._config, self._caches, orders)
        self._prefill.encoding = self._decode.encoding = encoding
        self._prefill.granule = math.lcm(*(worker.granule for worker in workers))
        self._prefill.origins = {rank: worker.origins for rank, worker in enumerate(workers)}
        if self._weights.revisions:
            self._weights.epoch += 1  # The engine has slept, and may have dropped its weights.
        else:
            self._weights.epoch = 0
            self._weights.update({rank: worker.weights for rank, worker in enumerate(workers)})

    def admit(self, request: Request) -> None:
        # Any request makes the workers load its adapter, so this notes the files that they get.
        self._weights.adapter(request.lora_request)
        roles, params = self._config.kv_transfer_config, request.kv_transfer_params or {}
        if roles.is_kv_consumer and params.get("do_remote_prefill"):
            self._decode.admit(request)
            if forgets_tokens(self._caches):
                return
        if roles.is_kv_producer and params.get("do_remote_decode"):
            self._prefill.admit(request)

    def count_missing(self, request: Request, cached: int) -> int | None:
        """Counts the tokens to pull, or returns None if the request must wait a step."""
        prefills, decodes = self._prefill.has(request), self._decode.has(request)
        if (prefills or decodes) and not self._weights.known:
            self._orders.report_weights = True
            return None
        if prefills and not self._prefill.prepare(request):
            return None
        return self._decode.count_missing(request, cached) if decodes else 0

    def allocate(self, request: Request, blocks: KVCacheBlocks, missing: int) -> None:
        if missing:
            self._decode.order_pull(request, blocks.get_block_ids(), missing, self._orders)
        else:
            self._decode.release(request, self._orders)

    def finish(self, request: Request, tables: Tables) -> tuple[bool, dict[str, Any] | None]:
        """Returns whether the request's blocks are offered, and the parameters for decode."""
        self._decode.release(request, self._orders)
        offers = len(self._orders.offers)
        handoff = self._prefill.finish(request, tables, self._orders)
        if handoff is None:
            return False, None
        params = {"do_remote_prefill": True, "do_remote_decode": False, "towline": asdict(handoff)}
        return len(self._orders.offers) > offers, params

    def take_orders(self, computes: bool) -> StepOrders:
        orders, self._orders = self._orders, StepOrders()
        orders.epoch = self._weights.epoch
        if computes and not self._weights.known:
            self._weights.note_unchecked_step()
            # A prefill that is under way must not miss weights that are gone again by its end.
            orders.report_weights |= self._prefill.busy
        # Two engines that are full of offers to each other would otherwise wait for ever.
        if computes or not self._prefill.offering or self._decode.loading:
            self._decode.renew_leases(orders)
        return orders

    def receive(self, output: KVConnectorOutput, manager: KVCacheManager) -> None:
        for request_id in output.finished_sending or ():
            self._prefill.end_offer(request_id)
        if (reports := output.kv_connector_worker_meta) is None:
            return
        self._prefill.origins |= reports.origins
        changed = self._weights.update(reports.weights)
        if changed and self._config.kv_transfer_config.is_kv_producer:
            # The prefix cache cannot be emptied while requests hold blocks.
            emptied = manager.reset_prefix_cache()
            self._prefill.salt = "" if emptied else f" weights {self._weights.changed_in}"
