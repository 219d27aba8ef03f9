"""Decides which of vLLM's caches can be handed off, and in what pieces."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVQuantMode, MLAAttentionSpec

from ..._common.errors import InvalidArgumentError

# These attention backends store a token where the cache's shape says. Others, such as the CPU's,
# may reorder a block.
_BY_TOKEN = frozenset(
    {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"}
    | {"FLASH_ATTN_MLA", "FLASHINFER_MLA", "TRITON_MLA", "CUTLASS_MLA", "FLASHMLA"}
)


def _unsupported_features(config: VllmConfig, caches: KVCacheConfig) -> Iterator[str]:
    parallel = config.parallel_config
    if parallel.pipeline_parallel_size > 1:
        yield "pipeline parallelism"
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        yield "context parallelism"
    if config.speculative_config is not None:
        yield "speculative decoding"
    if len(caches.kv_cache_groups) != 1:
        yield f"a model with {len(caches.kv_cache_groups)} KV cache groups"
    for group in caches.kv_cache_groups:
        if group.manager_cls is not FullAttentionManager:
            yield f"blocks that a {group.manager_cls.__name__} keeps"
        for name, spec in group.kv_cache_specs.items():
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


def describe_blocks(config: VllmConfig, layers: list[str], page_size: int) -> tuple[str, int]:
    """Returns the encoding that both sides must share, and how many tokens must move together."""
    orders = set()
    for name in layers:
        layer = config.compilation_config.static_forward_context[name]
        backend = layer.get_attn_backend().get_name()
        if backend in _BY_TOKEN:
            orders.add("by token")
        else:
            packing = f" for {layer.isa}" if hasattr(layer, "isa") else ""
            orders.add(f"in {backend}'s blocks of {page_size}{packing}")
    # Each kind of FP8 is held as plain bytes, so the tensors' dtypes would not tell them apart.
    dtype = config.cache_config.cache_dtype
    if dtype == "auto":
        dtype = str(config.model_config.dtype).removeprefix("torch.")
    return f"{dtype} {' and '.join(sorted(orders))}", 1 if orders == {"by token"} else page_size
