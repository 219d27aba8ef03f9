"""Tests the weights' fingerprint on vLLM's own layers, which each rank fills by their loaders."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.plugins import load_general_plugins

from towline.integrations.vllm._fingerprint import RankFingerprint, _term
from towline.integrations.vllm._shard_map import Piece

SHAPES = {
    "embed": (100, 16),
    "q": (16, 16),
    "k": (8, 16),
    "v": (8, 16),
    "gate": (32, 16),
    "up": (32, 16),
    "down": (16, 32),
    "norm": (16,),
}


def checkpoint(dtype):
    torch.manual_seed(0)
    return {name: torch.randn(shape).to(dtype) for name, shape in SHAPES.items()}


@contextlib.contextmanager
def as_rank(rank, ranks):
    load_general_plugins()
    group = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    with mock.patch.object(parallel_state, "_TP", group), set_current_vllm_config(VllmConfig()):
        yield


def load(weights):
    plain = {"bias": False, "params_dtype": weights["q"].dtype}
    model = torch.nn.Module()
    model.embed = VocabParallelEmbedding(100, 16, params_dtype=weights["q"].dtype)
    model.qkv = linear.QKVParallelLinear(16, 4, 4, 2, **plain)
    model.gate_up = linear.MergedColumnParallelLinear(16, [32, 32], **plain)
    model.down = linear.RowParallelLinear(32, 16, **plain)
    model.norm = torch.nn.Parameter(weights["norm"])
    for layer, name, *part in [
        (model.embed, "embed"),
        *((model.qkv, name, name) for name in "qkv"),
        (model.gate_up, "gate", 0),
        (model.gate_up, "up", 1),
        (model.down, "down"),
    ]:
        layer.weight.weight_loader(layer.weight, weights[name], *part)
    return model


def hand_to_a_kernel(layer):
    """Does what vLLM's CPU kernels do, which keep a weight where no parameter shows it."""
    held = layer.weight.data
    layer.cpu_linear = lambda inputs, _weight, bias: torch.nn.functional.linear(inputs, held, bias)
    layer.weight = torch.nn.Parameter(held.new_empty(0))


def fingerprint(weights, ranks, hidden=False):
    terms = set()
    for rank in range(ranks):
        with as_rank(rank, ranks):
            model = load(weights)
            for layer in (model.qkv, model.gate_up, model.down) if hidden else ():
                hand_to_a_kernel(layer)
            terms |= RankFingerprint(model, weights["q"].dtype).report.terms
    return sum(term for _, term in terms) % 2**64


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_does_not_depend_on_the_ranks_or_the_kernels(dtype):
    weights = checkpoint(dtype)
    found = {fingerprint(weights, ranks, hidden) for ranks in (1, 2, 4) for hidden in (False, True)}
    assert len(found) == 1


@pytest.mark.parametrize(("ranks", "hidden"), [(1, False), (4, True)])
def test_any_bit_and_any_exchange_changes_it(ranks, hidden):
    weights = checkpoint(torch.bfloat16)
    variants = [weights, weights | {"gate": weights["up"], "up": weights["gate"]}]
    for name, weight in weights.items():
        nudged = weight.clone()
        nudged.view(torch.int16).view(-1)[-1] ^= 1
        halves = [weight.roll(size // 2, dim) for dim, size in enumerate(weight.shape)]
        variants += [weights | {name: each} for each in (nudged, -weight, *halves)]
    assert len({fingerprint(each, ranks, hidden) for each in variants}) == len(variants)


@pytest.mark.parametrize("shape", [(4, 6, 10), (4, 300, 256), (600, 256)], ids=str)
def test_the_terms_of_a_large_weights_parts_add_up(shape):
    whole = torch.randn(shape)
    for dim, size in enumerate(shape):
        parts = zip(whole.chunk(2, dim), torch.arange(size).chunk(2), strict=True)
        total = sum(_term(Piece("w", part, {dim: places})) for part, places in parts)
        assert total % 2**64 == _term(Piece("w", whole, {}))


def test_experts_are_compared_in_any_order_within_each():
    def term(experts, places=None, shard=0):
        return _term(Piece("w13", experts, places or {}, unordered_shard=shard))

    whole = torch.randn(4, 300, 256)
    divided = {term(part.mT, shard=rank) for rank, part in enumerate(whole.chunk(2, 1))}
    dealt = {term(whole[rank::2], {0: torch.arange(4)[rank::2]}) for rank in range(2)}
    assert sum(divided) % 2**64 == sum(dealt) % 2**64 == term(whole)
    assert term(whole.flip(0)) != term(whole)
    before = term(whole)
    whole.view(torch.int32)[3, 299, 255] ^= 1
    assert term(whole) != before
