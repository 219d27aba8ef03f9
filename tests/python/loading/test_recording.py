"""Whatever a load hook does to its tensors, the record of it gives what running it gives."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensors import assert_same
from torch import nn

import towline


def filled(first, second):
    made = torch.empty(2, *first.shape, dtype=first.dtype)
    made[1], made[0] = first, second
    return made


def over_ones(tensor, write):
    made = torch.empty(2, *tensor.shape)
    write(made)
    made[0] = tensor
    return made


def edited(tensor, edit):
    tensor = tensor.clone()
    edit(tensor)
    return tensor


# Each move takes a tensor of at least one dimension, one of its dimensions, and a small number.
MOVES = [
    lambda t, dim, n: t.transpose(0, dim),
    lambda t, dim, n: t.narrow(dim, start := n % t.shape[dim], t.shape[dim] - start),
    lambda t, dim, n: t.chunk(2, dim)[-1],
    lambda t, dim, n: t.select(dim, n % t.shape[dim]).unsqueeze(0),
    lambda t, dim, n: torch.cat([t, t.narrow(dim, 0, 1)], dim),
    lambda t, dim, n: torch.stack([t, t.clone()], dim),
    lambda t, dim, n: t.contiguous(),
    lambda t, dim, n: filled(t, t),
]
OTHERS = [
    lambda t, dim, n: t.flatten(dim),
    lambda t, dim, n: t.reshape(-1)[n % t.numel() :: 2],
    lambda t, dim, n: t.expand(2, *t.shape),
    lambda t, dim, n: t.to([torch.bfloat16, torch.float32, torch.float16, torch.float64][n]),
    lambda t, dim, n: t.flip(dim) * 0.5 + n,
    lambda t, dim, n: nn.functional.pad(t, (n, 0)),
    lambda t, dim, n: t.sort(dim)[0],
    lambda t, dim, n: t[torch.tensor([0, 0, -1])],
    lambda t, dim, n: t + t[t > 0].numel() + t.flatten().tolist()[0],
    lambda t, dim, n: t.float().contiguous().view(torch.int32).bitwise_and(255).float(),
    lambda t, dim, n: filled(t, t.flatten()[0]),
    lambda t, dim, n: edited(t, lambda own: own.select(dim, -1).mul_(3)),
    lambda t, dim, n: edited(t, lambda own: own[::2].fill_(n)),
    lambda t, dim, n: edited(t, lambda own: torch.neg(own, out=own)),
    lambda t, dim, n: over_ones(t, lambda own: own.data.fill_(1)),
    lambda t, dim, n: over_ones(t, lambda own: own[1].numpy().__setitem__(..., 1)),
    lambda t, dim, n: torch._neg_view(t) * 2,
    lambda t, dim, n: copy.deepcopy(t) * 2,
]


def programs(steps):
    step = st.tuples(st.sampled_from(steps), st.integers(0, 7), st.integers(0, 3))
    return st.lists(step, min_size=1, max_size=6)


def outcome_of(program, first, second):
    tensor = torch.cat([first, second], 1) if program[0][2] % 2 else first
    for step, dim, number in program:
        tensor = step(tensor, dim % tensor.dim(), number)
    return tensor


class Computed(nn.Module):
    def __init__(self, program, like):
        super().__init__()
        self.program = program
        self.weight = nn.Parameter(torch.zeros(like.shape, dtype=like.dtype))

    def _load_from_state_dict(self, state, prefix, *rest):
        parts = (state.pop(f"{prefix}{name}") for name in "ab")
        state[f"{prefix}weight"] = outcome_of(self.program, *parts)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self):
        return self.weight.clone()


def streamed(program, **options):
    torch.manual_seed(0)
    source = {"0.a": torch.randn(3, 4, 2), "0.b": torch.randn(2, 5, 3).permute(2, 1, 0)}
    expected = outcome_of(program, *(each.contiguous() for each in source.values()))
    model = nn.Sequential(Computed(program, expected))
    towline.offload(model, source, **options)
    assert_same({"": model[0]().detach()}, {"": expected})
    return expected


@settings(max_examples=300, deadline=None)
@given(programs(MOVES + OTHERS))
def test_any_program_gives_its_own_result(program):
    streamed(program)


@settings(max_examples=150, deadline=None)
@given(programs(MOVES))
def test_views_and_joins_need_no_buffer(program):
    streamed(program, budget=-(-streamed(program).nbytes // 256) * 256)


def test_a_mask_of_a_negated_view_selects_by_the_negated_values():
    steps = [
        lambda t, d, n: t.chunk(2, d)[-1],
        lambda t, d, n: torch._neg_view(t) * 2,
        lambda t, d, n: t + t[t > 0].numel(),
    ]
    streamed([(step, 0, 0) for step in steps])


def test_random_values_are_drawn_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].register_load_state_dict_post_hook(lambda own, _: own.bias.normal_() is None or None)
    towline.offload(model, {name: each.clone() for name, each in model.state_dict().items()})
    assert_same(model.state_dict(), model.state_dict())


def test_what_cannot_be_recorded_is_refused():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_load_state_dict_post_hook(lambda own, _: own.weight.t_() is None or None)
    with pytest.raises(towline.InvalidArgumentError, match=r"cannot record.*aten\.t_"):
        towline.offload(model, nn.Sequential(nn.Linear(4, 4)).state_dict())
    assert model[0].weight.stride() == (4, 1)


def test_a_write_to_a_placeholder_through_numpy_is_refused():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_load_state_dict_post_hook(lambda own, _: own.bias.detach().numpy().fill(0))
    with pytest.raises(ValueError, match="read-only"):
        towline.offload(model, nn.Sequential(nn.Linear(4, 4)).state_dict())
