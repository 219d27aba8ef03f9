"""A vLLM plugin with plain PyTorch in place of the CPU kernels, which the CUDA wheel lacks.

It is enough for greedy decoding of the models in `tiny_models`, with `enforce_eager`.
"""

from collections import defaultdict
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
    if starts is None:  # An earlier pipeline stage has counted its computed tokens already.
        starts = torch.zeros(len(rows) + 1, dtype=torch.int)
    for index, (row, (first, end)) in enumerate(spans(rows, starts)):
        if row < 0:
            continue
        computed[row] += end - first
        if counts[index]:
            last[row] = tokens[row, totals[row]] = sampled[index, 0]
            totals[row] += 1


def gumbel_sample_cpu(logits, rows, temperatures, *_):
    # With `top_k=1` there is one choice at any temperature.
    assert not temperatures[rows].any() or logits.isfinite().sum() == len(logits)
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
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    sliding_window,
    **_,
):
    for index, (first, end) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[index])
        blocks = block_table[index, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (by_token(key_cache), value_cache)
        )
        visible = torch.ones(end - first, length, dtype=torch.bool).tril(length - (end - first))
        if sliding_window > 0:
            visible = visible.triu(length - (end - first) - sliding_window + 1)
        output[first:end] = torch.nn.functional.scaled_dot_product_attention(
            query[first:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def cpu_prepack_moe_weight(weight, _isa):
    """Reorders the bytes, as the real kernel does, so a write to packed weights is wrong."""
    return weight.mT.contiguous().view(weight.shape)


def unpacked(weight):
    return weight.view(weight.mT.shape).mT


def cpu_fused_moe(out, hidden, w13, w2, w13_bias, w2_bias, shares, experts, act, _isa, weighted):
    assert (w13_bias, w2_bias, act, weighted) == (None, None, "silu", False)
    total = torch.zeros_like(hidden)
    for expert, (inward, outward) in enumerate(zip(unpacked(w13), unpacked(w2), strict=True)):
        tokens, choices = torch.where(experts == expert)
        gate, up = (hidden[tokens] @ inward.T).chunk(2, -1)
        made = (torch.nn.functional.silu(gate) * up) @ outward.T
        total.index_add_(0, tokens, (made * shares[tokens, choices, None]).to(total.dtype))
    out.copy_(total)


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, _starts, padding):
    assert activation == "silu"
    out = x.clone()
    for token, slot in enumerate(slots.reshape(len(x)).tolist()):
        if slot != padding:
            window = torch.cat([states[slot], x[token, :, None]], -1)
            states[slot] = window[:, 1:]
            out[token] = torch.nn.functional.silu((window * weight).sum(-1) + bias)
    return out


def mamba_step(state, x, dt, a, b, c, d):
    """Advances `state`, which is [heads, width, size], by one token, and returns the output."""
    b, c = (each.repeat_interleave(len(x) // len(each), 0)[:, None] for each in (b, c))
    state.copy_(state * torch.exp(dt[..., None] * a) + (dt * x)[..., None] * b)
    return (state * c).sum(-1) + d * x


def mamba_chunk_scan_fwd_cpu(out, states, x, dt, a, b, c, d, z, starts, chunk_states, chunks):
    assert z is None
    ends = [] if chunk_states is None else chunks.tolist()[1:]
    a, d = a[:, None, None], d[:, None]
    for state, (first, end) in zip(states, pairwise(starts.tolist()), strict=True):
        for at in range(first, end):
            out[at] = mamba_step(state, x[at], dt[at, :, None], a, b[at], c[at], d)
            if at + 1 in ends:
                chunk_states[ends.index(at + 1)] = state


def selective_state_update_cpu(
    states, x, dt, a, b, c, d, z, bias, softplus, slots, new_slots, padding, out, accepted, _starts
):
    assert (z, softplus, accepted) == (None, True, None)
    dt = torch.nn.functional.softplus(dt + bias)
    for at, (old, new) in enumerate(zip(slots.flatten(), new_slots.flatten(), strict=True)):
        if old != padding:
            states[new] = states[old].clone()
            out[at] = mamba_step(states[new], x[at], dt[at], a, b[at], c[at], d)


def store_checkpoints(x, windows, saved, states, starts, offsets, slots, rows, _tokens, *rest):
    """Stores each request's recurrent state at a block's end, for the prefix cache."""
    width, _, _, no_slot, has_states, has_rows, has_tokens, _ = rest[-8:]
    assert not has_tokens
    for index, (offset, slot) in enumerate(zip(offsets.tolist(), slots.tolist(), strict=True)):
        if slot != no_slot and offset > 0:
            end = starts[index] + offset
            windows[slot, :, :width] = x[end - width : end].T
            if has_states:
                states[slot] = saved[rows[index] if has_rows else index]


def all_gatherv(communicator, tensors, dim, sizes):
    gathered = [None] * len(sizes)
    torch.distributed.all_gather_object(gathered, tensors, communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def reduce_scatterv(communicator, tensor, dim, sizes):
    total = tensor.clone()
    torch.distributed.all_reduce(total, group=communicator.cpu_group)
    return total.split(sizes, dim)[communicator.rank_in_group]


def install():
    from vllm import _cpu_ops
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # On x86, vLLM insists on Triton for the CPU. Elsewhere it has a runner that needs none.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    torch.ops._C.gelu_new = None  # vLLM looks this up even with custom operators off.

    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.mamba import checkpoint

    # Data-parallel experts need these collectives, which vLLM lacks for the CPU.
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    # A Triton kernel is indexed by its grid before it is called.
    checkpoint.store_cache_checkpoints_kernel = defaultdict(lambda: store_checkpoints)
    for name, kernel in globals().items():
        if name.startswith("cpu_") or name.endswith(("_cpu", "_cpu_vec")):
            assert hasattr(_cpu_ops, name)
            setattr(_cpu_ops, name, kernel)
