"""Decides in vLLM's scheduler which blocks to offer and to pull, and which offers to decline."""

import itertools
from dataclasses import asdict
from typing import Any, NamedTuple

from vllm.config import KVTransferConfig
from vllm.v1.request import Request, RequestStatus

from ..._common.errors import FormatError
from ..._kv.cache import KvCache
from ._messages import Handoff, OfferOrder, PullOrder, StepOrders, WorkerHandshake, digest_prompt

_PREFILLED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class _PendingHandoff(NamedTuple):
    """A hand-off that no worker has been told of yet."""

    tickets: list[str]
    tokens: int
    refusal: str | None = None
    start: int = 0


class SchedulerSide:
    """The scheduler's half of the connector. Only the engine's thread calls it."""

    def __init__(self, config: KVTransferConfig) -> None:
        self._config = config
        self._workers: list[WorkerHandshake] = []
        self._numbers = itertools.count(1)
        self._pending: dict[str, _PendingHandoff] = {}
        self._orders = StepOrders()

    def set_workers(self, workers: list[WorkerHandshake]) -> None:
        self._workers = workers

    def admit(self, request: Request) -> None:
        if self._config.is_kv_consumer and _asks(request, "do_remote_prefill"):
            self._pending[request.request_id] = self._read_handoff(request)

    def _read_handoff(self, request: Request) -> _PendingHandoff:
        # An unusable hand-off becomes a load that fails, so that vLLM's policy decides what happens
        # next.
        prompt = request.num_prompt_tokens
        try:
            handoff = Handoff.parse(request.kv_transfer_params.get("towline"))
        except FormatError as error:
            return _PendingHandoff([], prompt, str(error))
        encoding = self._workers[0].encoding
        if handoff.encoding != encoding:
            refusal = f"prefill's cache is {handoff.encoding}, and this one is {encoding}"
        elif handoff.tokens > prompt or handoff.prompt != digest_prompt(request, handoff.tokens):
            refusal = "prefill was given another prompt or adapter"
        else:
            return _PendingHandoff(handoff.tickets, handoff.tokens)
        return _PendingHandoff(handoff.tickets, prompt, refusal)

    def count_missing(self, request: Request, cached: int) -> int:
        """Counts the tokens to pull. vLLM may ask many times, and allocates for the last answer."""
        pending = self._pending.get(request.request_id)
        if pending is None:
            return 0
        self._pending[request.request_id] = pending._replace(start=cached)
        return max(pending.tokens - cached, 0)

    def order_pull(self, request: Request, blocks: list[int], missing: int) -> None:
        if not missing:
            self._decline(request)
            return
        tickets, _, refusal, start = self._pending.pop(request.request_id)
        order = PullOrder(request.request_id, tickets, blocks, start, start + missing, refusal)
        self._orders.pulls.append(order)

    def _decline(self, request: Request) -> None:
        if pending := self._pending.pop(request.request_id, None):
            self._orders.declines.append(pending.tickets)

    def finish(self, request: Request, blocks: list[int]) -> dict[str, Any] | None:
        """Offers a prefilled request's blocks, and returns decode's parameters if it did."""
        self._decline(request)
        wanted = self._config.is_kv_producer and _asks(request, "do_remote_decode")
        if not wanted or request.status not in _PREFILLED:
            return None
        first = self._workers[0]
        tokens = min(request.num_computed_tokens, request.num_prompt_tokens)
        tokens -= tokens % first.granule
        if not tokens:
            return None
        # The response leaves now, and the workers hear of it on the next step.
        number = next(self._numbers)
        self._orders.offers.append(OfferOrder(request.request_id, number, blocks, tokens))
        tickets = [KvCache.ticket(each.origin, number) for each in self._workers if each.origin]
        handoff = Handoff(tickets, tokens, first.encoding, digest_prompt(request, tokens))
        return {"do_remote_prefill": True, "do_remote_decode": False, "towline": asdict(handoff)}

    def take_orders(self) -> StepOrders:
        orders, self._orders = self._orders, StepOrders()
        return orders


def _asks(request: Request, flag: str) -> bool:
    return bool((request.kv_transfer_params or {}).get(flag))
