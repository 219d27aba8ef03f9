"""A vLLM plugin with plain PyTorch in place of the CPU kernels, which the CUDA wheel lacks.

It is enough for greedy decoding of a dense model with `enforce_eager`.
"""

from itertools import pairwise

import torch


def spans(rows, query_starts):
    """Pairs each request's row in the runner's tables with its tokens' place in the batch."""
    return zip(rows.tolist(), pairwise(query_starts.tolist()), strict=False)


def gather_block_table_cpu(table, output, rows, _lengths, _padded):
    output[: len(rows)] = table[rows]


def compute_slot_mapping_cpu(table, slots, rows, query_starts, positions, size, _enabled, padding):
    slots.fill_(padding)
    for row, (first, end) in spans(rows, query_starts):
        at = positions[first:end]
        slots[first:end] = table[row, at // size] * size + at % size


def prepare_prefill_inputs_cpu(inputs, _following, rows, query_starts, tokens, prompts, computed):
    for row, (first, end) in spans(rows, query_starts):
        if computed[row] < prompts[row]:
            inputs[first:end] = tokens[row, computed[row] :][: end - first]


def prepare_pos_seq_lens_cpu(rows, query_starts, computed, positions, lengths):
    lengths.zero_()
    for index, (row, (first, end)) in enumerate(spans(rows, query_starts)):
        positions[first:end] = computed[row] + torch.arange(end - first)
        lengths[index] = computed[row] + end - first


def combine_sampled_and_draft_tokens_cpu(inputs, rows, sampled, query_starts, lengths, prompts, *_):
    for index, (row, (_first, end)) in enumerate(spans(rows, query_starts)):
        if lengths[index] > prompts[row]:
            inputs[end - 1] = sampled[row].item()
    return query_starts[1 : len(rows) + 1].long() - 1


def post_update_cpu(
    rows, computed, last, _bins, sampled, counts, _rejected, starts, tokens, totals
):
    for index, (row, (first, end)) in enumerate(spans(rows, starts)):
        if row < 0:
            continue
        computed[row] += end - first
        if counts[index]:
            last[row] = tokens[row, totals[row]] = sampled[index, 0]
            totals[row] += 1


def gumbel_sample_cpu(logits, rows, temperatures, *_):
    assert not temperatures[rows].any()
    return logits.argmax(-1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def by_token(keys):
    """Transposes the keys, so that copying part of a block by its declared shape is wrong."""
    return keys.view(*keys.shape[:2], keys.shape[3], keys.shape[2]).transpose(2, 3)


def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    [used] = torch.where(slots >= 0)
    blocks, offsets = slots[used] // keys.shape[2], slots[used] % keys.shape[2]
    by_token(keys)[blocks, :, offsets] = key[used]
    values[blocks, :, offsets] = value[used]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for index, (first, end) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[index])
        blocks = block_table[index, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (by_token(key_cache), value_cache)
        )
        visible = torch.ones(end - first, length, dtype=torch.bool).tril(length - (end - first))
        output[first:end] = torch.nn.functional.scaled_dot_product_attention(
            query[first:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def install():
    from vllm import _cpu_ops
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # On x86, vLLM insists on Triton for the CPU. Elsewhere it has a runner that needs none.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    torch.ops._C.gelu_new = None  # vLLM looks this up even with custom operators off.
    for name, kernel in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            assert hasattr(_cpu_ops, name)
            setattr(_cpu_ops, name, kernel)
