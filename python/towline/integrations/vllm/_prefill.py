"""Decides in vLLM's scheduler which finished requests' blocks to offer."""

import itertools
from dataclasses import dataclass, replace

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from ..._kv.cache import KvCache
from ._engine_weights import EngineWeights
from ._messages import Handoff, OfferOrder, StepOrders, Tables
from ._prompts import digest_prompt, find_parent, rehash_blocks, rename_media, shorten_prompt
from ._support import forgets_tokens, read_seconds

_log = init_logger("vllm.towline")
_PREFILLED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Prefill:
    tokens: int
    prompt: str
    prompt_tokens: int
    cache_salt: str | None
    epoch: int  # The request was admitted in this epoch.
    # The request started to run with these weights and this adapter.
    revisions: tuple[int, ...] = ()
    adapter: str | None = None


class PrefillSide:
    """Follows the requests that asked for `do_remote_decode`."""

    def __init__(self, config: VllmConfig, caches: KVCacheConfig, weights: EngineWeights) -> None:
        self._config, self._weights = config, weights
        self._lease = read_seconds(config, "lease")
        self._forgets = forgets_tokens(caches)
        self._numbers = itertools.count(1)
        self._requests: dict[str, _Prefill] = {}
        self._by_parent: dict[str, Handoff] = {}
        self.offering: dict[str, str | None] = {}  # This has each offering request's parent.
        self.origins: dict[int, dict[int, str]] = {}  # These are by rank, and then by group.
        self.encoding = ""
        self.granule = 1
        # This keeps hand-offs from the blocks that earlier weights left in the prefix cache.
        self.salt = ""

    def admit(self, request: Request) -> None:
        length = request.num_prompt_tokens
        # Decode runs the last token itself, so a cache that forgets must stop short of it. A
        # drafter's pages for the last few tokens may not be final.
        tokens = length - max(int(self._forgets), self._config.num_reprefillable_tokens)
        tokens -= tokens % self.granule
        if tokens <= 0 or (self._forgets and not _can_shorten(request, tokens)):
            return
        prompt = digest_prompt(self._config, request, length)
        weights = self._weights
        self._requests[request.request_id] = _Prefill(
            tokens, prompt, length, request.cache_salt, weights.epoch
        )
        # The encoder's cache may have outputs of earlier weights, and is not safe to empty here.
        # An encoder in another engine is found by the names that the items came with.
        since = weights.changed_in if weights.known else weights.epoch
        if since and request.mm_features and self._config.ec_transfer_config is None:
            rename_media(request, f" weights {since}")
        if self._forgets:
            shorten_prompt(request, tokens)
        if self._weights.known:
            self.prepare(request)

    def has(self, request: Request) -> bool:
        return request.request_id in self._requests

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def prepare(self, request: Request) -> bool:
        """Notes the weights that a request is about to start with.

        Returns False if its hashes have changed, so that vLLM must look in its prefix cache again.
        """
        prefill = self._requests[request.request_id]
        prefill.revisions = self._weights.revisions
        prefill.adapter = self._weights.adapter(request.lora_request)
        # vLLM's own hashes tell adapters apart only by name and path.
        salt = f"{prefill.cache_salt or ''}{self.salt}{prefill.adapter or ''}" or None
        if salt == (request.cache_salt or None):
            return True
        request.cache_salt = salt
        rehash_blocks(request)
        return False

    def finish(self, request: Request, tables: Tables, orders: StepOrders) -> Handoff | None:
        """Returns what decode needs, and orders an offer unless a sibling has made the same."""
        prefill = self._requests.pop(request.request_id, None)
        if prefill is None or request.status not in _PREFILLED:
            return None
        if reason := self._find_fault(request, prefill):
            _log.warning("The blocks of %s are not offered: %s", request.request_id, reason)
            return None
        handoff = Handoff(
            tickets=[],
            tokens=prefill.tokens,
            lease=min(self._lease, 3600),  # JSON has no infinity.
            encoding=self.encoding,
            weights=self._weights.digests,
            adapter=prefill.adapter or "",
            prompt=prefill.prompt,
            prompt_tokens=prefill.prompt_tokens,
        )
        # A response has room for one hand-off, however many samples it has.
        parent = find_parent(request)
        sibling = self._by_parent.get(parent or "")
        if sibling and replace(sibling, tickets=[]) == handoff:
            return sibling
        # The response leaves now, and the workers hear of it on the next step.
        number = next(self._numbers)
        orders.offers.append(
            OfferOrder(request.request_id, number, tables, prefill.tokens, prefill.revisions)
        )
        tickets = [
            [KvCache.ticket(each[group], number) for each in self.origins.values() if group in each]
            for group in range(len(tables))
        ]
        handoff = replace(handoff, tickets=tickets)
        self.offering[request.request_id] = parent
        if parent:
            self._by_parent[parent] = handoff
        return handoff

    def _find_fault(self, request: Request, prefill: _Prefill) -> str | None:
        if prefill.revisions != self._weights.revisions:
            return "the weights changed during it"
        if request.mm_features and self._weights.changed_in > prefill.epoch:
            return "the weights changed after it arrived, so its media may have been encoded before"
        adapter = self._weights.adapter(request.lora_request)
        if adapter is None or adapter != prefill.adapter:
            return "its adapter's files are missing, or changed after they were loaded"
        computed = request.num_computed_tokens
        if computed < prefill.tokens or (self._forgets and computed != prefill.tokens):
            return f"it stopped at token {computed}, not {prefill.tokens}"
        return None

    def end_offer(self, request_id: str) -> None:
        self._by_parent.pop(self.offering.pop(request_id, None) or "", None)


def _can_shorten(request: Request, tokens: int) -> bool:
    places = [feature.mm_position for feature in request.mm_features]
    # A request for the prompt's log-probabilities needs all of it, and decode would load nothing.
    return not request.skip_reading_external_kv and all(
        x.offset + x.length <= tokens for x in places
    )
