"""Tests the weights' fingerprint on vLLM's own layers, which each rank fills by their loaders."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.plugins import load_general_plugins

from towline.integrations.vllm import _shard_map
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
@pytest.mark.parametrize("probe_rows", [5, 512])
def test_it_does_not_depend_on_the_ranks_or_the_kernels(dtype, probe_rows, monkeypatch):
    monkeypatch.setattr(_shard_map, "_PROBE_ROWS", probe_rows)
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


@pytest.mark.parametrize("shape", [(4, 6, 10), (4, 300, 256), (600, 256), (2, 70_000)], ids=str)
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


def test_what_an_mla_layer_derives_on_each_rank_is_left_out():
    def total(weight, ranks):
        terms = set()
        for rank in range(ranks):
            with as_rank(rank, ranks):
                layer = MLAAttention.__new__(MLAAttention)
                torch.nn.Module.__init__(layer)
                layer.kv_b_proj = linear.ColumnParallelLinear(16, 4 * 8, bias=False)
                layer.kv_b_proj.weight.weight_loader(layer.kv_b_proj.weight, weight)
                for name in ("q", "k", "v", "prob"):
                    layer.register_buffer(f"_{name}_scale", torch.ones(()))
                vars(layer).update(
                    dict.fromkeys(["dcp_q_replicate", "dcp_manager", "quant_config"]),
                    is_amx_bmm_enabled=False,
                    is_aiter_triton_fp4_bmm_enabled=False,
                    is_aiter_triton_fp8_bmm_enabled=False,
                    impl=mock.Mock(),
                    act_dtype=torch.float32,
                    kv_lora_rank=16,
                    num_heads=4 // ranks,
                    qk_nope_head_dim=4,
                    v_head_dim=4,
                )
                layer.process_weights_after_loading()
                assert {"W_UV", "W_UK_T"} <= dict(layer.named_parameters()).keys()
                terms |= RankFingerprint(layer, torch.float32).report.terms
        return sum(term for _, term in terms) % 2**64

    weight = torch.randn(32, 16)
    assert total(weight, 1) == total(weight, 2) == total(weight, 4) != total(-weight, 1)


class LargestAllocation(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("shard", [None, 0])
@pytest.mark.parametrize("shape", [(2, 1024, 512), (2, 1, 1 << 19)], ids=str)
def test_no_copy_of_a_whole_expert_is_made(shape, shard):
    for experts in (torch.randn(shape), torch.randn(shape).mT.contiguous().mT):
        with LargestAllocation() as largest:
            _term(Piece("w13", experts, {}, unordered_shard=shard))
        assert 0 < largest.nbytes <= experts[0].nbytes // 4


@pytest.fixture
def hidden_layer():
    with as_rank(0, 1):
        layer = linear.ColumnParallelLinear(512, 1024, bias=False)
        layer.weight.data.normal_()
        hand_to_a_kernel(layer)
        yield layer


def test_no_copy_of_a_hidden_matrix_is_made(hidden_layer, monkeypatch):
    monkeypatch.setattr(_shard_map, "_PROBE_ROWS", 32)
    with LargestAllocation() as largest:
        for piece in _shard_map.find_pieces(hidden_layer, torch.float32):
            _term(piece)
    assert 0 < largest.nbytes <= 512 * 1024


def test_a_probe_that_fails_is_logged_unless_memory_ran_out(hidden_layer):
    hidden_layer.cpu_linear = mock.Mock(side_effect=torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError):
        RankFingerprint(hidden_layer, torch.float32)
    hidden_layer.cpu_linear = mock.Mock(side_effect=AttributeError("fused away"))
    with mock.patch.object(_shard_map, "_log") as log:
        RankFingerprint(hidden_layer, torch.float32)
    assert "fused away" in str(log.warning_once.call_args)
