"""Keeps the ranks' schedulers alike under `external_launcher`, where each rank has its own."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from ._messages import StepOrders, WorkerHandshake, WorkerReports
from ._worker import WorkerSide

T = TypeVar("T")
_OUTCOMES = ("finished_sending", "finished_recving", "failed_recving")


class LaunchedWorker(WorkerSide):
    """Tells its scheduler what all ranks have done, as vLLM's other executors do.

    Schedulers that saw a load end at different steps would run different batches together.
    """

    def __init__(
        self, config: VllmConfig, caches: KVCacheConfig, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        super().__init__(config, caches, tensors)
        self._ranks = get_tp_group().cpu_group
        # A request has another id on each rank, so the ranks number their transfers.
        self._counter = itertools.count()
        self._numbers: dict[str, int] = {}
        self._counts: dict[str, Counter[int]] = {outcome: Counter() for outcome in _OUTCOMES}
        self._asked = False
        self._reports: WorkerReports | None = None

    def _gather(self, own: T) -> list[T]:
        gathered: list[Any] = [None] * self._ranks.size()
        torch.distributed.all_gather_object(gathered, own, group=self._ranks)
        return gathered

    def handshake(self) -> WorkerHandshake:
        first, *others = self._gather(super().handshake())
        return replace(first, later_ranks=tuple(others))

    def begin_step(self, orders: StepOrders) -> None:
        for transfers in (orders.offers, orders.pulls):
            self._numbers |= {order.request_id: next(self._counter) for order in transfers}
        self._asked = orders.report_weights
        super().begin_step(orders)

    def collect(self, finished: set[str]) -> KVConnectorTransferResults:
        own, results = super().collect(finished), KVConnectorTransferResults()
        if not (self._numbers or self._asked):
            return results
        ended = {name: [self._numbers[x] for x in getattr(own, name)] for name in _OUTCOMES}
        for theirs, report in self._gather((ended, super().take_report())):
            for outcome, numbers in theirs.items():
                self._counts[outcome].update(numbers)
            if report:
                self._reports = self._reports.aggregate(report) if self._reports else report
        sent, received, _ = self._counts.values()
        for request_id, number in list(self._numbers.items()):
            if sent[number] + received[number] == self._ranks.size():
                del self._numbers[request_id]
                for outcome, counts in self._counts.items():
                    if counts.pop(number, 0):
                        getattr(results, outcome).add(request_id)
        return results

    def take_report(self) -> WorkerReports | None:
        reports, self._reports = self._reports, None
        return reports
