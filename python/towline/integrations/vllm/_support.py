"""Decides which of vLLM's caches can be handed off, and what the two sides must have in common."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
)

from ..._common.errors import InvalidArgumentError

# These attention backends store a token where the cache's shape says. Others, such as the CPU's,
# may reorder a block.
_BY_TOKEN = frozenset(
    {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"}
    | {"FLASH_ATTN_MLA", "FLASHINFER_MLA", "TRITON_MLA", "CUTLASS_MLA", "FLASHMLA"}
)
BY_TOKEN = "by token"
LABEL_ADVICE = "give both sides the same `weights` label in `kv_connector_extra_config`"
_WINDOWS = (SlidingWindowManager, ChunkedLocalAttentionManager)


def _unsupported_features(config: VllmConfig, caches: KVCacheConfig) -> Iterator[str]:
    parallel = config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        yield "context parallelism"
    if not read_label(config) and parallel.enable_eplb:
        yield f"comparing weights under expert load balancing ({LABEL_ADVICE})"
    if has_scheduler_per_rank(config) and parallel.pipeline_parallel_size > 1:
        yield "pipeline parallelism under `external_launcher`"
    if not caches.kv_cache_groups:
        yield "a model with no KV cache"
    for group in caches.kv_cache_groups:
        if group.manager_cls not in (FullAttentionManager, MambaManager, *_WINDOWS):
            yield f"blocks that a {group.manager_cls.__name__} keeps"
        if not group.enable_kv_transfer or (
            group.manager_cls in _WINDOWS and not group.prefix_cacheable
        ):
            yield "a cache that vLLM rebuilds after a load"
        for name, spec in group.kv_cache_specs.items():
            if type(spec) is MambaSpec and group.manager_cls is MambaManager:
                continue
            if type(spec) not in (AttentionSpec, MLAAttentionSpec):
                yield f"the {type(spec).__name__} of {name}"
            elif spec.cache_role is not None or spec.tokens_per_state != 1:
                yield f"the sparse or compressed cache of {name}"
            elif spec.kv_quant_mode not in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR):
                yield f"a cache that is quantized as {spec.kv_quant_mode.name}"
            elif spec.num_heads != spec.num_kv_heads:
                yield f"the packed heads of {name}"


def check_supported(config: VllmConfig, caches: KVCacheConfig) -> None:
    for feature in _unsupported_features(config, caches):
        raise InvalidArgumentError(f"TowlineConnector does not support {feature}")


def read_seconds(config: VllmConfig, name: str) -> float:
    """Returns the connector's `lease` or `timeout`."""
    default = {"lease": 30.0, "timeout": 60.0}[name]
    value = config.kv_transfer_config.kv_connector_extra_config.get(name, default)
    if not isinstance(value, int | float) or not value > 0:
        raise InvalidArgumentError(f"`{name}` is a positive number of seconds, not {value!r}")
    return value


def read_label(config: VllmConfig) -> str | None:
    """Returns the user's name for the weights, which takes the place of their fingerprint."""
    label = config.kv_transfer_config.kv_connector_extra_config.get("weights")
    if label is None or (isinstance(label, str) and label):
        return label
    raise InvalidArgumentError(f"`weights` is a label of one or more characters, not {label!r}")


def has_scheduler_per_rank(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    ranks: int = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    return ranks > 1 and parallel.distributed_executor_backend == "external_launcher"


def is_data_parallel(config: VllmConfig) -> bool:
    # vLLM tells each engine of a dense model that it is alone, but marks its id.
    marked = re.search(r"_dp\d+$", config.kv_transfer_config.engine_id)
    return bool(marked or config.parallel_config.data_parallel_size > 1)


def forgets_tokens(caches: KVCacheConfig) -> bool:
    """Returns whether a request's blocks serve only the point that it has reached.

    A window drops its oldest blocks, and a recurrent state cannot be wound back.
    """
    return any(group.manager_cls is not FullAttentionManager for group in caches.kv_cache_groups)


def order_layers(caches: KVCacheConfig, group: KVCacheGroup) -> list[str]:
    """Lists a group's layers so that each pipeline stage has a run of them."""
    stages = caches.pipeline_stages
    return [name for stage in stages for name in group.layer_names if name in stage.layers]


def describe_block(layer: Any, page_size: int) -> str:
    """Says how an attention layer's backend arranges the bytes of a block."""
    backend = layer.get_attn_backend().get_name()
    if backend in _BY_TOKEN:
        return BY_TOKEN
    packing = f" for {layer.isa}" if hasattr(layer, "isa") else ""
    return f"in {backend}'s blocks of {page_size}{packing}"


def describe_cache(config: VllmConfig, caches: KVCacheConfig, orders: Iterable[str]) -> str:
    """Returns the encoding that both sides must share."""
    # Each kind of FP8 is held as plain bytes, so the tensors' dtypes would not tell them apart.
    dtype = config.cache_config.cache_dtype
    if dtype == "auto":
        dtype = str(config.model_config.dtype).removeprefix("torch.")
    groups = ", ".join(_describe_group(caches, group) for group in caches.kv_cache_groups)
    return f"{dtype} {' and '.join(sorted(orders))} ({groups})"


def _describe_group(caches: KVCacheConfig, group: KVCacheGroup) -> str:
    names = order_layers(caches, group)
    kind = group.manager_cls.__name__.removesuffix("Manager")
    text = (
        f"{len(names)} layers {hashlib.sha256(' '.join(names).encode()).hexdigest()[:8]} of {kind}"
    )
    if group.manager_cls in _WINDOWS:
        # Decode must fill each block that it keeps, so both sides must drop the same tokens.
        reach = getattr(group.manager_config.params, "attention_chunk_size", None)
        return f"{text} over {reach or group.sliding_window_reach} in blocks of {group.block_size}"
    if group.manager_cls is MambaManager:
        return f"{text} in {group.kv_cache_specs[names[0]].dtypes}"
    return text
