"""Runs the offers and pulls of one rank's cache, in a vLLM worker."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig, MLAAttentionSpec

from ..._common.errors import Error, InvalidArgumentError, MismatchError
from ..._core import KvOffer, KvPull
from ..._kv.cache import KvCache
from ..._transport.agent import Agent
from ._messages import OfferOrder, PullOrder, WorkerHandshake
from ._support import describe_blocks

# vLLM prints only the loggers whose names are under `vllm`.
_log = init_logger("vllm.towline")


def _take_seconds(settings: dict[str, Any], name: str, default: float) -> float:
    value = settings.pop(name, default)
    if not isinstance(value, int | float) or not value > 0:
        raise InvalidArgumentError(f"`{name}` is a positive number of seconds, not {value!r}")
    return value


class WorkerSide:
    """A worker's half of the connector. Only the thread that runs the model calls it.

    A request's failure is logged and reported to vLLM, and is never raised.
    """

    def __init__(
        self, config: VllmConfig, caches: KVCacheConfig, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        is_producer = config.kv_transfer_config.is_kv_producer
        settings = dict(config.kv_transfer_config.kv_connector_extra_config)
        self._lease = _take_seconds(settings, "lease", 30.0)
        self._timeout = _take_seconds(settings, "timeout", 60.0)
        if not is_producer:
            settings["listen"] = None

        [group] = caches.kv_cache_groups
        # `tensors` also has the layers that only share another's cache.
        names = sorted(group.layer_names)
        layers = [tensors[name] for name in names]
        latent = isinstance(group.kv_cache_specs[names[0]], MLAAttentionSpec)
        page_size = layers[0].shape[2]
        self._block_size: int = group.block_size
        # If a kernel needs smaller blocks than the scheduler's, each block is several pages in a
        # row.
        self._pages_per_block = self._block_size // page_size

        self._agent = Agent(**settings)
        self._cache = KvCache(
            self._agent,
            layers,
            layout="phtd",
            rank=get_tensor_model_parallel_rank(),
            ranks=config.parallel_config.tensor_parallel_size,
            heads=1 if latent else config.model_config.get_total_num_kv_heads(),
        )
        origin = self._cache.origin if is_producer else None
        self.handshake = WorkerHandshake(origin, *describe_blocks(config, names, page_size))

        self._offers: dict[str, KvOffer] = {}
        self._pulls: dict[str, tuple[PullOrder, KvPull]] = {}
        self._declines: list[KvPull] = []
        self._offers_ended: set[str] = set()
        self._pulls_ended: set[str] = set()
        self._invalid: set[int] = set()

    def _pages(self, blocks: list[int]) -> list[int]:
        count = self._pages_per_block
        return [block * count + index for block in blocks for index in range(count)]

    def offer(self, order: OfferOrder) -> None:
        try:
            self._offers[order.request_id] = self._cache.offer(
                self._pages(order.blocks), order.tokens, lease=self._lease, number=order.number
            )
        except Error as error:
            _log.warning("Cannot offer the blocks of %s: %s", order.request_id, error)
            self._offers_ended.add(order.request_id)

    def pull(self, order: PullOrder) -> None:
        try:
            if order.refusal:
                raise MismatchError(order.refusal)
            pull = self._cache.pull(
                order.tickets,
                self._pages(order.blocks),
                start=order.start,
                tokens=order.tokens,
                timeout=self._timeout,
            )
        except Error as error:
            self._fail(order, error)
        else:
            self._pulls[order.request_id] = order, pull

    def decline(self, tickets: list[str]) -> None:
        # An offer that cannot be declined ends when its lease does.
        with contextlib.suppress(Error):
            self._declines.append(self._cache.pull(tickets, [], tokens=0, timeout=self._timeout))

    def _fail(self, order: PullOrder, error: Error) -> None:
        _log.warning("Cannot load the blocks of %s: %s", order.request_id, error)
        self._invalid.update(order.blocks[order.start // self._block_size :])
        self._pulls_ended.add(order.request_id)
        self.decline(order.tickets)  # The pull may have failed before it reached prefill.

    def collect(self, finished: set[str]) -> tuple[set[str], set[str]]:
        """Returns the ids of the requests whose offers have ended, and whose pulls have ended."""
        self._declines = [pull for pull in self._declines if not pull.done()]
        for request_id, offer in list(self._offers.items()):
            if offer.done():
                del self._offers[request_id]
                self._offers_ended.add(request_id)
                try:
                    offer.wait()
                except Error as error:
                    _log.warning("The blocks of %s were not pulled: %s", request_id, error)
        for request_id, (order, pull) in list(self._pulls.items()):
            if request_id in finished:
                pull.request_stop()
            if pull.done():
                del self._pulls[request_id]
                self._pulls_ended.add(request_id)
                try:
                    pull.wait()
                except Error as error:
                    self._fail(order, error)
        ended = self._offers_ended, self._pulls_ended
        self._offers_ended, self._pulls_ended = set(), set()
        return ended

    def take_invalid_blocks(self) -> set[int]:
        invalid, self._invalid = self._invalid, set()
        return invalid

    def close(self) -> None:
        self._cache.close()
        self._agent.close()
