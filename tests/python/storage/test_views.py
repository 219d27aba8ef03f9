"""A view of a weight follows it to wherever it moves, or the move is refused."""

import gc

import numpy as np
import pytest
import torch
from loads import OFF_META
from torch import nn

import towline

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 8, groups=8, bias=False)
        self.taps = self.conv.weight.view(8, 8)
        self.rows = {"last": [self.conv.weight.detach()[7, 0]]}
        self.register_buffer("column", self.conv.weight.data[:, 0, 3], persistent=False)

    def forward(self, x):
        return torch.tanh(x @ self.taps) + self.rows["last"][0] * self.column


def make(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block() for _ in range(3)))


MOVES = {
    "offload": towline.offload,
    "detach": lambda model: towline.offload(model).detach(),
    "adopt": towline.Arena.adopt,
    "adopt, then offload": lambda model: (towline.Arena.adopt(model), towline.offload(model)),
    "adjacent": lambda model: towline.Arena.adopt(
        model, adjacent=[("0.conv.weight", "1.conv.weight")]
    ),
}


@pytest.mark.parametrize("move", MOVES)
@torch.no_grad()
def test_views_follow_wherever_they_are_held(move):
    model, other = make(1), make(2)
    state, bits = model.state_dict(), model[1].conv.weight.detach().view(torch.int16)[2:]
    _kept = MOVES[move](model)
    assert torch.equal(model(X), make(1)(X))
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(X), other(X))
    assert torch.equal(state["1.conv.weight"], other[1].conv.weight)
    assert torch.equal(bits, other[1].conv.weight.view(torch.int16)[2:])


@pytest.mark.parametrize("load", OFF_META)
def test_views_follow_off_meta_and_pass_gradients_on(pool, load):
    reference = make(1)
    pool.publish("m", reference.state_dict())
    with towline.meta_parameters():
        model = make(2)
    load(pool, "m", model)
    for each in (model, reference):
        each(X).sum().backward()
    assert torch.equal(model[0].conv.weight.grad, reference[0].conv.weight.grad)


@torch.no_grad()
def test_views_follow_a_new_version_and_a_detach(pool):
    model = make(1)
    streamer = towline.offload(model, publish=(pool, "m"))
    with pytest.raises(RuntimeError, match="is offloaded"):
        model[0].taps.sum()
    streamer.update(make(2).state_dict())
    assert torch.equal(model(X), make(2)(X))
    streamer.detach()
    model.load_state_dict(make(3).state_dict())
    assert torch.equal(model(X), make(3)(X))


@torch.no_grad()
def test_views_follow_when_the_collector_is_frozen():
    model = make(1)
    held = {"view": next(model.parameters()).detach()[0]}
    gc.freeze()
    try:
        towline.Arena.adopt(model)
        assert not any(each is held for each in gc.get_objects())
    finally:
        gc.unfreeze()
    model.load_state_dict(make(2).state_dict())
    assert torch.equal(held["view"], next(make(2).parameters())[0])
    assert torch.equal(model(X), make(2)(X))


@pytest.mark.parametrize("move", [towline.offload, towline.Arena.adopt])
@pytest.mark.parametrize("kind", ["flat", "numpy", "dlpack"])
@torch.no_grad()
def test_a_view_that_cannot_follow_is_named(move, kind):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    if kind == "flat":
        held = nn.utils.parameters_to_vector(model[1].parameters())
        nn.utils.vector_to_parameters(held, model[1].parameters())
    elif kind == "dlpack":
        held = np.from_dlpack(model[1].weight.detach())
    else:
        held = model[1].weight.detach().numpy()
    expected, address = model(X), model[1].weight.data_ptr()
    with pytest.raises(towline.InvalidArgumentError, match=r"'1\.weight'.*could not follow"):
        move(model)
    assert model[1].weight.data_ptr() == address
    del held
    move(model)
    assert torch.equal(model(X), expected)


def test_a_transform_is_refused_a_weight_with_a_view_of_a_part():
    with pytest.raises(towline.InvalidArgumentError, match=r"'\d\.conv\.weight' shares memory"):
        towline.offload(make(1), transform=lambda _, weight: weight.half())


def test_an_old_graph_and_a_source_keep_the_values_that_they_have():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    output, source = model(X), model.state_dict()
    expected = source["1.weight"].clone()
    towline.offload(model, source)
    assert torch.equal(source["1.weight"], expected)
    assert torch.equal(model(X), output)
