"""Presents one rank's part of each of vLLM's KV cache groups as a `KvCache`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheSpec,
    MLAAttentionSpec,
    MultiComponentSpec,
)

from ..._core import KvOffer, KvPull
from ..._kv.cache import KvCache
from ..._transport.agent import Agent
from ._support import describe_block, order_layers

_NULL_BLOCK = 0


class CacheGroup:
    """The layers of one group that this rank holds. Subclasses map blocks and tokens to pages."""

    cache: KvCache
    orders: frozenset[str] = frozenset()
    page_size = 1
    _layers: list[Any]
    _heads: list[Any]

    def __init__(self, config: VllmConfig, caches: KVCacheConfig, index: int) -> None:
        group = caches.kv_cache_groups[index]
        every_name = order_layers(caches, caches.global_kv_cache_groups[index])
        self._specs = {x: group.kv_cache_specs[x] for x in every_name if x in group.kv_cache_specs}
        self._first_layer = every_name.index(next(iter(self._specs)))
        self._total_layers = len(every_name)
        self._block_size: int = group.block_size
        self._rank = get_tensor_model_parallel_rank()
        self._ranks: int = config.parallel_config.tensor_parallel_size

    def open(self, agent: Agent) -> None:
        self.cache = KvCache(
            agent,
            self._layers,
            layout="phtd",
            rank=self._rank,
            ranks=self._ranks,
            heads=self._heads,
            first_layer=self._first_layer,
            total_layers=self._total_layers,
        )

    def offer(self, table: list[int], tokens: int, lease: float, number: int) -> KvOffer:
        raise NotImplementedError

    def pull(
        self, tickets: list[str], table: list[int], start: int, tokens: int, timeout: float
    ) -> KvPull:
        raise NotImplementedError


class _AttentionGroup(CacheGroup):
    def __init__(
        self,
        config: VllmConfig,
        caches: KVCacheConfig,
        index: int,
        tensors: Mapping[str, torch.Tensor],
        model: torch.nn.Module,
    ) -> None:
        super().__init__(config, caches, index)
        modules = config.compilation_config.static_forward_context
        parents = {child: parent for parent in model.modules() for child in parent.children()}
        self._layers = [tensors[name] for name in self._specs]
        self._heads = [
            self._count_heads(spec, parents.get(modules[name]))
            for name, spec in self._specs.items()
        ]
        self.page_size = self._layers[0].shape[2]
        self.orders = frozenset(describe_block(modules[x], self.page_size) for x in self._specs)
        self._needs_zeroing: bool = caches.needs_kv_cache_zeroing

    def _count_heads(self, spec: Any, parent: torch.nn.Module | None) -> int:
        """Returns a layer's heads over all ranks, counting copies once.

        If the model does not say, no rank is taken for a copy. Two sides of equal size can then
        hand off, and others fail with a mismatch.
        """
        if isinstance(spec, MLAAttentionSpec):
            return 1
        for module in [parent, *parent.children()] if parent is not None else []:
            total = getattr(module, "total_num_kv_heads", None)
            if isinstance(total, int) and max(total // self._ranks, 1) == spec.num_kv_heads:
                return total
        return int(spec.num_kv_heads * self._ranks)

    def _pages(self, blocks: list[int]) -> list[int]:
        # If a kernel needs smaller blocks than the scheduler's, each block is several pages in a
        # row.
        count = self._block_size // self.page_size
        return [block * count + index for block in blocks for index in range(count)]

    def offer(self, table: list[int], tokens: int, lease: float, number: int) -> KvOffer:
        return self.cache.offer(self._pages(table), tokens, lease=lease, number=number)

    def pull(
        self, tickets: list[str], table: list[int], start: int, tokens: int, timeout: float
    ) -> KvPull:
        dropped = table.count(_NULL_BLOCK) * self._block_size  # These lie before the window.
        start = min(max(start, dropped), tokens)
        if self._needs_zeroing and start < tokens and tokens % self._block_size:
            # vLLM leaves this to the load. Another group's old bytes could be read as NaN.
            pages = self._pages([table[tokens // self._block_size]])
            for layer in self._layers:
                layer[pages[0] : pages[-1] + 1].zero_()
        return self.cache.pull(
            tickets, self._pages(table), start=start, tokens=tokens, timeout=timeout
        )


class _RecurrentGroup(CacheGroup):
    """A request has one state, which moves as one page of one token."""

    def __init__(
        self,
        config: VllmConfig,
        caches: KVCacheConfig,
        index: int,
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        super().__init__(config, caches, index)
        self._layers, self._heads = [], []
        for name, spec in self._specs.items():
            parts = self._parts(spec, tensors[name].view(torch.uint8), spec.tp_replicated)
            views, heads = zip(*parts, strict=True)
            self._layers.append(views)
            self._heads.append(heads)

    def _parts(
        self, spec: KVCacheSpec, pages: torch.Tensor, copied: bool
    ) -> Iterator[tuple[torch.Tensor, int]]:
        """Yields each part that the ranks divide by itself, and its heads over all ranks."""
        if isinstance(spec, MultiComponentSpec):
            views = spec.split(pages)
            for name, component in spec.components.items():
                yield from self._parts(component, views[name], copied)
            return
        # A convolution's inputs at one step may lie together, or else those of one channel do.
        for view in [pages] if pages[0].is_contiguous() else pages.unbind(2):
            total = 1 if copied else spec.max_tp_shards or spec.num_heads * self._ranks
            yield view.view(len(view), max(total // self._ranks, 1), 1, -1), total

    def _page(self, table: list[int], tokens: int) -> list[int]:
        # Later blocks are scratch space for speculation.
        return [table[(tokens - 1) // self._block_size]]

    def offer(self, table: list[int], tokens: int, lease: float, number: int) -> KvOffer:
        return self.cache.offer(self._page(table, tokens), 1, lease=lease, number=number)

    def pull(
        self, tickets: list[str], table: list[int], start: int, tokens: int, timeout: float
    ) -> KvPull:
        return self.cache.pull(tickets, self._page(table, tokens), tokens=1, timeout=timeout)


def find_groups(
    config: VllmConfig,
    caches: KVCacheConfig,
    tensors: Mapping[str, torch.Tensor],
    model: torch.nn.Module,
) -> dict[int, CacheGroup]:
    """Returns, by index, the groups that have layers in this rank's pipeline stage."""
    return {
        index: _RecurrentGroup(config, caches, index, tensors)
        if group.manager_cls is MambaManager
        else _AttentionGroup(config, caches, index, tensors, model)
        for index, group in enumerate(caches.kv_cache_groups)
        if group.kv_cache_specs
    }
