"""Decides in vLLM's scheduler which offers to pull, to keep alive and to decline."""

import time
from collections import OrderedDict
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from ..._common.errors import FormatError
from ._engine_weights import EngineWeights
from ._messages import UNKNOWN_WEIGHTS, Handoff, PullOrder, StepOrders, Tables
from ._prompts import digest_prompt, find_parent
from ._support import LABEL_ADVICE, forgets_tokens, is_data_parallel

_RENEWALS_PER_LEASE = 4
_FAMILIES_REMEMBERED = 4096


@dataclass
class _Pending:
    """A hand-off whose request has not started to run."""

    handoff: Handoff | None
    refusal: str | None
    # The samples of a request with `n` above 1 have the same family, and share one offer.
    family: str | None
    follows: bool = False  # True for a sample that must leave the offer to its family's first.
    renew_at: float = 0.0
    start: int = 0
    revisions: tuple[int, ...] = ()
    verdict: str | None = None  # This is `refusal`, or a reason that depends on the weights.
    ordered: bool = False


class DecodeSide:
    """Follows the requests that asked for `do_remote_prefill`.

    An unusable hand-off becomes a load that fails, so that vLLM's policy decides what happens next.
    """

    def __init__(self, config: VllmConfig, caches: KVCacheConfig, weights: EngineWeights) -> None:
        self._config, self._weights = config, weights
        self._forgets = forgets_tokens(caches)
        self._data_parallel = is_data_parallel(config)
        self._groups = len(caches.kv_cache_groups)
        self._pending: dict[str, _Pending] = {}
        # This maps a family to the sample that pulls for it, and to None once its offer is spent.
        self._pullers: OrderedDict[str, str | None] = OrderedDict()
        self.encoding = ""

    def admit(self, request: Request) -> None:
        try:
            handoff = Handoff.parse(request.kv_transfer_params.get("towline"))
        except FormatError as error:
            self._pending[request.request_id] = _Pending(None, str(error), None)
            return
        parent = find_parent(request)
        family = parent and f"{parent} {handoff.tickets[0][0]}"
        refusal = self._compare_requests(request, handoff)
        # Data-parallel engines may each get some of the samples, and cannot elect one together.
        follows = bool(family) and self._data_parallel and not request.request_id.startswith("0_")
        self._pending[request.request_id] = _Pending(handoff, refusal, family, follows)

    def _compare_requests(self, request: Request, handoff: Handoff) -> str | None:
        if handoff.encoding != self.encoding or len(handoff.tickets) != self._groups:
            return f"prefill's cache is {handoff.encoding}, and this one is {self.encoding}"
        length = handoff.prompt_tokens
        if length > request.num_prompt_tokens or handoff.prompt != digest_prompt(
            self._config, request, length
        ):
            return "prefill was given another prompt, image, embedding, cache salt or adapter"
        if self._forgets and length != request.num_prompt_tokens:
            return "prefill stops short of this model's prompts, so its token must be discarded"
        return None

    def _compare_weights(self, request: Request, handoff: Handoff) -> str | None:
        if UNKNOWN_WEIGHTS in handoff.weights or UNKNOWN_WEIGHTS in self._weights.digests:
            return (
                "one side's weights are unknown, because it had no memory to read them, or shares "
                "experts by data parallelism and has had a `collective_rpc` or a sleep (restart "
                f"it, or {LABEL_ADVICE})"
            )
        for name, digest in self._weights.digests.items():
            if (theirs := handoff.weights.get(name, digest)) != digest:
                return (
                    f"prefill's weights or configuration differ: {theirs} there, {digest} here "
                    f"(update the side that is behind; if they are the same model, {LABEL_ADVICE})"
                )
        if handoff.adapter != self._weights.adapter(request.lora_request):
            return "prefill's adapter has other files, or these changed after they were loaded"
        return None

    def has(self, request: Request) -> bool:
        pending = self._pending.get(request.request_id)
        return pending is not None and not pending.ordered

    def count_missing(self, request: Request, cached: int) -> int | None:
        """Counts the tokens to pull. vLLM may ask many times, and allocates for the last answer."""
        pending = self._pending[request.request_id]
        handoff, pending.verdict = pending.handoff, pending.refusal
        pending.start, pending.revisions = cached, self._weights.revisions
        if handoff and not pending.verdict:
            pending.verdict = self._compare_weights(request, handoff)
        if handoff is None or pending.verdict:
            return int(request.num_prompt_tokens - cached)
        if pending.follows:
            return None if self._may_pull(pending.family) else 0
        if pending.family:
            # One sample pulls. The others wait, and then find its blocks in the prefix cache.
            puller = self._pullers.setdefault(pending.family, request.request_id)
            if puller != request.request_id:
                return None if puller else 0
        return max(handoff.tokens - cached, 0)

    def _may_pull(self, family: str | None) -> bool:
        return any(x.family == family and not x.follows for x in self._pending.values())

    def order_pull(
        self, request: Request, tables: Tables, missing: int, orders: StepOrders
    ) -> None:
        pending = self._pending[request.request_id]
        pending.ordered = True
        handoff, refusal, tokens = pending.handoff, pending.verdict, pending.start + missing
        if handoff and not refusal and self._forgets and tokens != handoff.tokens:
            refusal = f"vLLM asked for {tokens} tokens, and prefill stopped at {handoff.tokens}"
        tickets = handoff.tickets if handoff and not pending.follows else []
        orders.pulls.append(
            PullOrder(
                request.request_id,
                tickets,
                tables,
                pending.start,
                tokens,
                pending.revisions,
                refusal,
            )
        )

    def release(self, request: Request, orders: StepOrders) -> None:
        """Forgets a request that has started to run or has ended, and declines an unused offer."""
        pending = self._pending.pop(request.request_id, None)
        if pending is None or pending.handoff is None or pending.follows:
            return
        if family := pending.family:
            if self._pullers.get(family, request.request_id) != request.request_id:
                return
            if not pending.ordered and self._may_pull(family):
                self._pullers.pop(family, None)  # A sibling may still want the offer.
                return
            self._pullers[family] = None
            self._pullers.move_to_end(family)
            while len(self._pullers) > _FAMILIES_REMEMBERED + len(self._pending):
                self._pullers.popitem(last=False)
        if not pending.ordered:
            orders.declines.append(pending.handoff.tickets)

    @property
    def loading(self) -> bool:
        return any(pending.ordered for pending in self._pending.values())

    def renew_leases(self, orders: StepOrders) -> None:
        now = time.monotonic()
        for pending in self._pending.values():
            handoff = pending.handoff
            if handoff and pending.renew_at <= now and not (pending.ordered or pending.refusal):
                pending.renew_at = now + handoff.lease / _RENEWALS_PER_LEASE
                orders.renewals.append(handoff.tickets)
