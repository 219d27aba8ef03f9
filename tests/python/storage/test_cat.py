"""Tests concatenation with no copy, and the layouts that allow it."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import gradients
from tensors import assert_same
from torch import nn

import towline


def is_view(result, first):
    return result.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()


@st.composite
def strided(draw):
    """Draws a tensor with gaps, an offset and any order of dimensions, and one dimension."""
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    whole = torch.randn([2 * size + 1 for size in shape])
    steps = [draw(st.integers(1, 2)) for _ in shape]
    tensor = whole[
        tuple(slice(1, 1 + n * step, step) for n, step in zip(shape, steps, strict=True))
    ]
    order = draw(st.permutations(range(len(shape))))
    return tensor.permute(order), draw(st.integers(-len(shape), len(shape) - 1))


@given(strided(), st.data())
def test_the_pieces_of_any_tensor_are_joined_in_place(case, data):
    tensor, dim = case
    cuts = sorted(data.draw(st.lists(st.integers(0, tensor.size(dim)), max_size=4)))
    joined = towline.cat(tensor.tensor_split(cuts, dim), dim, copy=False)
    assert joined.data_ptr() == tensor.data_ptr()
    assert torch.equal(joined, tensor)


@given(strided(), st.data())
def test_any_pieces_give_pytorchs_values_and_gradients(case, data):
    tensor, dim = case
    starts = data.draw(st.lists(st.integers(0, tensor.size(dim) - 1), min_size=1, max_size=3))
    lengths = [data.draw(st.integers(0, tensor.size(dim) - start)) for start in starts]
    pieces = [
        tensor.narrow(dim, start, length).detach().requires_grad_()
        for start, length in zip(starts, lengths, strict=True)
    ]
    ours, theirs = towline.cat(pieces, dim), torch.cat(pieces, dim)
    assert torch.equal(ours, theirs)
    weights = torch.randn_like(theirs)
    found, expected = (torch.autograd.grad(each, pieces, weights) for each in (ours, theirs))
    assert all(map(torch.equal, found, expected))


BASE = torch.randn(6, 4, dtype=torch.complex64)


@pytest.mark.parametrize(
    ("pieces", "why"),
    [
        ([BASE[2:4], BASE[:2]], "tensor 1 does not start where"),
        ([BASE[:1], BASE[2:3]], "tensor 1 does not start where"),
        ([BASE[:2], BASE[:2]], "tensor 1 does not start where"),
        ([BASE[:2], BASE[2:].clone()], "another storage"),
        ([BASE[:2], BASE[2:].conj()], "conjugated"),
        ([BASE[:2], BASE[2:].t()], "other strides"),
        ([BASE[:2], BASE[2:].view(torch.float64)], "another dtype"),
        ([BASE[:2].to_sparse(), BASE[2:].to_sparse()], "plain strided"),
    ],
)
def test_tensors_that_are_not_neighbours_are_copied_or_refused(pieces, why):
    assert torch.equal(towline.cat(pieces).to_dense(), torch.cat(pieces).to_dense())
    with pytest.raises(towline.InvalidArgumentError, match=f"without a copy: .*{why}"):
        towline.cat(pieces, copy=False)


def test_a_view_keeps_the_conjugate_bit_and_a_copy_can_be_asked_for():
    pieces = BASE[1:].conj().split(2)
    assert torch.equal(towline.cat(pieces, copy=False), BASE[1:].conj())
    assert not is_view(towline.cat(pieces, copy=True), BASE)
    assert towline.cat([BASE[0, :, None], BASE[1, :, None]], 1, copy=False).stride() == (1, 4)


@pytest.mark.parametrize(
    "arguments", [([],), (BASE,), ([BASE, 3],), ([BASE, BASE[0]],), ([BASE], 2)]
)
def test_what_cannot_be_joined_is_an_error_of_ours(arguments):
    with pytest.raises(towline.InvalidArgumentError):
        towline.cat(*arguments)


def test_a_view_never_gives_a_stale_gradient():
    first, second = (each.data.requires_grad_() for each in torch.randn(4, 3).split(2))
    joined = towline.cat([first, second], copy=False)
    with pytest.raises(RuntimeError, match="modified inplace"):
        joined.mul_(2)
    loss = joined.square().sum()
    second.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Attention(nn.Module):
    def __init__(self, copy):
        super().__init__()
        self.copy = copy
        self.v, self.out, self.q, self.k = (nn.Linear(7, rows) for rows in (3, 7, 1, 3))

    def forward(self, x):
        weight = towline.cat([self.q.weight, self.k.weight, self.v.weight], copy=self.copy)
        bias = towline.cat([self.q.bias, self.k.bias, self.v.bias], copy=self.copy)
        return self.out(nn.functional.linear(x, weight, bias).tanh())


QKV = [[f"{layer}.{kind}" for layer in "qkv"] for kind in ("weight", "bias")]


@pytest.mark.parametrize("how", ["adopted", "host", "pool", "budget"])
def test_separate_weights_are_one_fused_matrix(pool, how):
    resident = nn.Sequential(*(Attention(copy=True) for _ in range(4)))
    model = copy.deepcopy(resident)
    for block in model:
        block.copy = False
    pool.publish("m", resident.state_dict())
    if how == "adopted":
        towline.Arena.adopt(model, adjacent=QKV)
    else:
        options = {"host": {}, "pool": {"source": pool["m"]}, "budget": {"budget": 3500}}[how]
        towline.offload(model, adjacent=QKV, **options)
    x = torch.randn(5, 7)
    for each in (model, resident):
        each(x).square().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(resident))
    assert_same(model.state_dict(), resident.state_dict())


def test_adjacent_tensors_keep_their_order_in_memory():
    tensors = {"b": torch.randn(3, 5).t(), "other": torch.ones(9), "a": torch.randn(2, 5).t()}
    arena = towline.Arena.pack({**tensors, "tied": tensors["b"]}, adjacent=[("a", "b")])
    joined = towline.cat([arena["a"], arena["tied"]], dim=1, copy=False)
    assert torch.equal(joined, torch.cat([tensors["a"], tensors["b"]], 1))
    assert joined.untyped_storage().nbytes() == joined.nbytes

    specs = {"x.a": (torch.half, [3]), "x.none": (torch.half, [0]), "x.b": (torch.half, [4])}
    empty = towline.Arena.empty(specs, adjacent=[("b", "none", "a")])
    assert towline.cat([empty["x.b"], empty["x.none"], empty["x.a"]], copy=False).shape == (7,)


@pytest.mark.parametrize(
    ("adjacent", "cause"),
    [
        ([("a", "half")], "cannot put 'half' beside 'a': their dtypes differ"),
        ([("a", "a")], "in the list twice"),
        ([("a", "b"), ("b", "a")], "other neighbours already"),
        ([("a", "whole")], "overlaps another tensor"),
        ([("alf", "a")], "no tensor's name ends in 'alf'"),
        ([("a",)], "two names"),
    ],
)
def test_tensors_that_cannot_be_adjacent_are_named(adjacent, cause):
    whole = torch.ones(4)
    tensors = {"a": torch.ones(2), "b": torch.ones(2), "half": torch.ones(2).half()}
    with pytest.raises(towline.Error, match=cause):
        towline.Arena.pack({**tensors, "whole": whole, "part": whole[1:]}, adjacent=adjacent)


@pytest.mark.parametrize("frozen", ["before packing", "after packing"])
def test_a_change_to_any_frozen_part_gives_no_wrong_gradient(frozen):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in "qk"})
    model.requires_grad_(frozen != "before packing")
    towline.Arena.adopt(model, adjacent=[("q.weight", "k.weight")])
    parts = list(model.requires_grad_(False).parameters())
    inputs, expected = torch.ones(2, requires_grad=True), torch.cat(parts).sum(0)
    loss = (towline.cat(parts) @ inputs).sum()
    parts[1].add_(1)
    if frozen == "before packing":
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    else:
        loss.backward()
        assert torch.equal(inputs.grad, expected)
