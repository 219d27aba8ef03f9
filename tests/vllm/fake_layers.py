"""Layers that have vLLM's own kinds of cache, and no arithmetic.

On each step, a layer writes values that depend on the weights and the whole prefix. Its `run`
returns whether the cache had the earlier tokens' values, bit for bit.
"""

import functools
import zlib
from dataclasses import dataclass, replace
from itertools import accumulate
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.mamba.mamba_utils import create_conv_temporal_state_spec
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec


@functools.lru_cache(4096)
def random_values(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def heads_of(total, rank, ranks):
    first = rank * total // ranks
    return slice(first, first + max(total // ranks, 1))


@dataclass(frozen=True)
class Attention:
    heads: int = 2
    head_size: int = 32
    latent: bool = False
    window: int | None = None
    chunk: int | None = None
    draft: bool = False

    def needs(self, config, ranks):
        spec = (MLAAttentionSpec if self.latent else AttentionSpec)(
            block_size=config.cache_config.block_size,
            num_kv_heads=max(self.heads // ranks, 1),
            head_size=self.head_size,
            dtype=torch.float32,
        )
        if self.window:
            return SlidingWindowManager.layer_config(spec, sliding_window=self.window)
        if self.chunk:
            return ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=self.chunk)
        return replace(FullAttentionManager.layer_config(spec), is_draft=self.draft)

    def run(self, spec, cache, table, seeds, count, share):
        size, old = spec.block_size, len(seeds) - count
        visible = max(old - self.window + 1, 0) if self.window else 0
        visible = old - old % self.chunk if self.chunk else visible
        # A block is checked from its start, since the prefix cache may hand out all of it.
        first = visible - visible % size
        slots = (torch.tensor(table)[:, None] * size + torch.arange(size)).flatten()
        slots = slots[first : len(seeds)]
        values = torch.stack([random_values(x, self.heads, cache.shape[3]) for x in seeds[first:]])
        values = values[:, heads_of(self.heads, *share)]
        pages, offsets = slots // cache.shape[2], slots % cache.shape[2]
        cache[pages[-count:], :, offsets[-count:]] = values[-count:]
        return torch.equal(cache[pages, :, offsets], values)


@dataclass(frozen=True)
class Recurrent:
    """A Mamba 2 layer. Its `groups` of B and C are copied if the ranks outnumber them."""

    heads: int = 4
    groups: int = 1
    dim_first: bool = False
    scratch_blocks: int = 0

    def needs(self, config, ranks):
        own_groups = max(self.groups // ranks, 1)
        parts = {"x": self.heads // ranks * 8, "B": own_groups * 4, "C": own_groups * 4}
        conv = sum(parts.values()), 3
        caching = config.cache_config.enable_prefix_caching
        spec = MambaSpec(
            block_size=config.cache_config.block_size if caching else 256,
            shapes=(conv if self.dim_first else conv[::-1], (self.heads // ranks, 8, 4)),
            dtypes=(torch.float32, torch.float32),
        )
        copied = dict.fromkeys("BC", self.groups)
        return MambaManager.layer_config(
            create_conv_temporal_state_spec(spec, parts, self.dim_first, copied),
            enable_prefix_caching=caching,
            num_speculative_blocks=self.scratch_blocks,
        )

    def state(self, seed, share):
        heads, groups = heads_of(self.heads, *share), heads_of(self.groups, *share)
        x = random_values(seed, self.heads, 8, 3)[heads]
        b, c = random_values(seed + 1, 2, self.groups, 4, 3)[:, groups]
        conv = torch.cat([each.flatten(0, 1) for each in (x, b, c)])
        return conv if self.dim_first else conv.T, random_values(seed + 2, self.heads, 8, 4)[heads]

    def run(self, spec, cache, table, seeds, count, share):
        states = spec.split_states(cache)

        def pairs(tokens):
            block = table[(tokens - 1) // spec.block_size]
            return zip(
                (x[block] for x in states), self.state(seeds[tokens - 1], share), strict=True
            )

        old = len(seeds) - count
        found = not old or all(torch.equal(held, expected) for held, expected in pairs(old))
        for held, new in pairs(len(seeds)):
            held.copy_(new)
        return found


class Model(torch.nn.Module):
    """One stage's layers, with a weight that all ranks have."""

    def __init__(self, layers, attention, seed):
        super().__init__()
        self.layers = layers
        self.weight = torch.nn.Parameter(random_values(seed, 64, 64).clone(), requires_grad=False)
        self.blocks = torch.nn.ModuleList(torch.nn.Module() for _ in layers)
        for block, layer in zip(self.blocks, layers.values(), strict=True):
            block.total_num_kv_heads = layer.heads
            block.attn = torch.nn.Module()
            block.attn.get_attn_backend = lambda: SimpleNamespace(get_name=lambda: attention)

    def attention_layers(self):
        return {name: block.attn for name, block in zip(self.layers, self.blocks, strict=True)}

    def seeds(self, tokens):
        """Returns a number for each prefix of `tokens`."""
        first = zlib.crc32(self.weight.numpy().tobytes())
        return list(accumulate(tokens, lambda s, t: zlib.crc32(bytes([t]), s), initial=first))[1:]
