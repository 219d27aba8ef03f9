"""The scheduler's half of the connector: what to lend, what to fill, and what to give back."""

import itertools
from dataclasses import asdict
from typing import Any, NamedTuple

from vllm.config import KVTransferConfig
from vllm.v1.request import Request, RequestStatus

from ..._common.errors import FormatError
from ..._kv.cache import KvCache
from ._messages import Fill, Greeting, Handoff, Lend, Orders, digest_prompt

_PREFILLED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class _Claim(NamedTuple):
    """A hand-off that no worker has been told of yet."""

    tickets: list[str]
    tokens: int
    refusal: str | None = None
    start: int = 0


class SchedulerSide:
    """It belongs to the engine's thread."""

    def __init__(self, config: KVTransferConfig) -> None:
        self._config = config
        self._workers: list[Greeting] = []
        self._numbers = itertools.count(1)
        self._claims: dict[str, _Claim] = {}
        self._orders = Orders()

    def meet(self, workers: list[Greeting]) -> None:
        self._workers = workers

    def admit(self, request: Request) -> None:
        if self._config.is_kv_consumer and _asks(request, "do_remote_prefill"):
            self._claims[request.request_id] = self._read_claim(request)

    def _read_claim(self, request: Request) -> _Claim:
        # What cannot be used becomes a load that fails, so that vLLM's policy decides the rest.
        prompt = request.num_prompt_tokens
        try:
            handoff = Handoff.parse(request.kv_transfer_params.get("towline"))
        except FormatError as error:
            return _Claim([], prompt, str(error))
        encoding = self._workers[0].encoding
        if handoff.encoding != encoding:
            refusal = f"prefill's cache is {handoff.encoding}, and this one is {encoding}"
        elif handoff.tokens > prompt or handoff.prompt != digest_prompt(request, handoff.tokens):
            refusal = "prefill was given another prompt or adapter"
        else:
            return _Claim(handoff.tickets, handoff.tokens)
        return _Claim(handoff.tickets, prompt, refusal)

    def count_missing(self, request: Request, cached: int) -> int:
        """vLLM may ask many times. The last answer is the one that it allocates for."""
        claim = self._claims.get(request.request_id)
        if claim is None:
            return 0
        self._claims[request.request_id] = claim._replace(start=cached)
        return max(claim.tokens - cached, 0)

    def fill(self, request: Request, blocks: list[int], missing: int) -> None:
        if not missing:
            self._decline(request)
            return
        tickets, _, refusal, start = self._claims.pop(request.request_id)
        fill = Fill(request.request_id, tickets, blocks, start, start + missing, refusal)
        self._orders.fills.append(fill)

    def _decline(self, request: Request) -> None:
        if claim := self._claims.pop(request.request_id, None):
            self._orders.declines.append(claim.tickets)

    def finish(self, request: Request, blocks: list[int]) -> dict[str, Any] | None:
        """The parameters for decode, if the request's blocks are now lent."""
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
        self._orders.lends.append(Lend(request.request_id, number, blocks, tokens))
        tickets = [KvCache.ticket(each.origin, number) for each in self._workers if each.origin]
        handoff = Handoff(tickets, tokens, first.encoding, digest_prompt(request, tokens))
        return {"do_remote_prefill": True, "do_remote_decode": False, "towline": asdict(handoff)}

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders


def _asks(request: Request, flag: str) -> bool:
    return bool((request.kv_transfer_params or {}).get(flag))
