"""Runs the offers and pulls of one rank's caches, in a vLLM worker."""

import contextlib
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..._common.errors import Error, InvalidArgumentError, MismatchError
from ..._core import KvOffer, KvPull
from ..._kv.cache import KvCache
from ..._transport.agent import Agent
from ._fingerprint import RankFingerprint
from ._groups import find_groups
from ._messages import OfferOrder, PullOrder, StepOrders, Tickets, WorkerHandshake, WorkerReports
from ._support import BY_TOKEN, read_label, read_seconds

# vLLM prints only the loggers whose names are under `vllm`.
_log = init_logger("vllm.towline")


def _find_model() -> torch.nn.Module:
    """Returns the model of the runner that is calling, since vLLM shows a connector only layers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if hasattr(runner := frame.f_locals.get("self"), "get_model"):
            return runner.get_model()  # type: ignore[no-any-return, union-attr]
    raise InvalidArgumentError("TowlineConnector cannot find the model whose weights it compares")


def _first_error(events: Iterable[KvOffer | KvPull]) -> Error | None:
    try:
        for event in events:
            if event.done():
                event.wait()
    except Error as error:
        return error
    return None


@dataclass
class _Load:
    """One request's pulls, which are one for each group."""

    order: PullOrder
    pulls: list[KvPull] = field(default_factory=list)
    error: Error | None = None


class WorkerSide:
    """A worker's half of the connector. Only the thread that runs the model calls it.

    A request's failure is logged and reported to vLLM, and is never raised.
    """

    def __init__(
        self, config: VllmConfig, caches: KVCacheConfig, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        self._is_producer = config.kv_transfer_config.is_kv_producer
        self._lease, self._timeout = read_seconds(config, "lease"), read_seconds(config, "timeout")
        extra = config.kv_transfer_config.kv_connector_extra_config
        self._settings = {x: extra[x] for x in extra.keys() - {"lease", "timeout", "weights"}}
        if not self._is_producer:
            self._settings["listen"] = None
        ranks = config.parallel_config.tensor_parallel_size
        self._rank: int = get_pp_group().rank_in_group * ranks + get_tensor_model_parallel_rank()

        model = _find_model()
        self._groups = find_groups(config, caches, tensors, model)
        peers = None
        if read_label(config):
            model = torch.nn.Module()  # No weight is read.
        elif config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe:
            peers = get_dp_group().cpu_group
        self._weights = RankFingerprint(model, config.model_config.dtype, peers)
        self._offers: dict[str, list[KvOffer]] = {}
        self._loads: dict[str, _Load] = {}
        self._declines: list[KvPull] = []
        self._agent: Agent | None = None
        self.open()
        self._reported = self._weights.report, self._origins

    def open(self) -> None:
        if self._agent is None:
            self._agent = Agent(**self._settings)
            for group in self._groups.values():
                group.open(self._agent)
            groups = self._groups.items() if self._is_producer else ()
            self._origins = {index: group.cache.origin for index, group in groups}

    def close(self) -> None:
        """Ends every transfer and drops every registration, so that the memory can be unmapped."""
        if self._agent is not None:
            for group in self._groups.values():
                group.cache.close()
            self._agent.close()
            self._agent = None

    def handshake(self) -> WorkerHandshake:
        groups = self._groups.values()
        return WorkerHandshake(
            self._origins,
            frozenset().union(*(group.orders for group in groups)),
            math.lcm(*(group.page_size for group in groups if group.orders - {BY_TOKEN})),
            self._weights.report,
        )

    def begin_step(self, orders: StepOrders) -> None:
        # The weights are read only for a request that needs them, since they may be asleep.
        self._weights.epoch = orders.epoch
        if orders.report_weights or orders.offers or orders.pulls:
            self._weights.refresh()
        # The offers are made now, so that decode does not also wait for this step's forward pass.
        for order in orders.offers:
            self._offer(order)
        for tickets in orders.renewals:
            for cache, own in self._by_cache(tickets):
                with contextlib.suppress(Error):
                    cache.renew(own)

    def start_loads(self, orders: StepOrders) -> None:
        for order in orders.pulls:
            self._pull(order)
        for tickets in orders.declines:
            self._decline(tickets)

    def _by_cache(self, tickets: Tickets) -> Iterator[tuple[KvCache, list[str]]]:
        for index, group in self._groups.items():
            if index < len(tickets):
                yield group.cache, tickets[index]

    def _check_weights(self, order: OfferOrder | PullOrder) -> None:
        if order.revisions[self._rank] != self._weights.report.revision:
            raise MismatchError("this engine's weights changed during the request")

    def _offer(self, order: OfferOrder) -> None:
        offers = self._offers[order.request_id] = []
        try:
            self._check_weights(order)
            for index, group in self._groups.items():
                offers.append(
                    group.offer(order.tables[index], order.tokens, self._lease, order.number)
                )
        except Error as error:
            _log.warning("Cannot offer the blocks of %s: %s", order.request_id, error)
            for offer in offers:
                offer.cancel()
            # An empty offer that has ended fails decode's pull, which would otherwise wait.
            for group in self._groups.values():
                with contextlib.suppress(Error):
                    group.cache.offer([], 0, number=order.number).cancel()

    def _pull(self, order: PullOrder) -> None:
        load = self._loads[order.request_id] = _Load(order)
        try:
            if order.refusal:
                raise MismatchError(order.refusal)
            self._check_weights(order)
            for index, group in self._groups.items():
                tickets, table = order.tickets[index], order.tables[index]
                load.pulls.append(
                    group.pull(tickets, table, order.start, order.tokens, self._timeout)
                )
        except Error as error:
            load.error = error

    def _decline(self, tickets: Tickets) -> None:
        for cache, own in self._by_cache(tickets):
            # An offer that cannot be declined ends when its lease does.
            with contextlib.suppress(Error):
                self._declines.append(cache.pull(own, [], tokens=0, timeout=self._timeout))

    def collect(self, finished: set[str]) -> KVConnectorTransferResults:
        """Returns the requests whose offers or pulls have all ended."""
        self._declines = [pull for pull in self._declines if not pull.done()]
        results = KVConnectorTransferResults()
        for request_id, offers in list(self._offers.items()):
            if all(offer.done() for offer in offers):
                del self._offers[request_id]
                results.finished_sending.add(request_id)
                if error := _first_error(offers):
                    _log.warning("The blocks of %s were not pulled: %s", request_id, error)

        ended = [x for name, x in self._loads.items() if self._has_ended(x, name in finished)]
        if any(not load.error for load in ended):
            self._weights.refresh()
        for load in ended:
            request_id = load.order.request_id
            del self._loads[request_id]
            results.finished_recving.add(request_id)
            try:
                if load.error:
                    raise load.error
                self._check_weights(load.order)
            except Error as error:
                _log.warning("Cannot load the blocks of %s: %s", request_id, error)
                results.failed_recving.add(request_id)
                self._decline(load.order.tickets)  # A pull may not have reached prefill.
        return results

    @staticmethod
    def _has_ended(load: _Load, aborted: bool) -> bool:
        ended = all(pull.done() for pull in load.pulls)
        load.error = load.error or _first_error(load.pulls)
        if load.error or aborted:
            for pull in load.pulls:
                pull.request_stop()
        return ended

    def take_report(self) -> WorkerReports | None:
        # An update that borrows the cache's memory changes the origins, and no handshake follows.
        if self._reported == (self._weights.report, self._origins):
            return None
        self._reported = self._weights.report, self._origins
        return WorkerReports({self._rank: self._weights.report}, {self._rank: self._origins})
