"""Tests the initial values of models on `meta`."""

import pickle

import pytest
import torch
from models import NAMES, Stack, build, reset, run
from tensors import assert_same
from torch import nn

import towline


def on_meta(name):
    with torch.device("meta"):
        model = build(name)
    return model, (reset if name == "flux" else model._init_weights)


@pytest.mark.parametrize("name", NAMES)
def test_initialising_gives_the_same_model_wherever_it_is_kept(pool, name):
    first, init = on_meta(name)
    state = torch.get_rng_state()
    arena = towline.initialize(first, init, seed=5)
    assert torch.equal(state, torch.get_rng_state())
    ((start, size),) = arena.regions
    assert all(0 <= each.data_ptr() - start < size for each in first.parameters())
    for ours, usual in zip(first.parameters(), build(name).parameters(), strict=True):
        assert ours.float().norm().item() == pytest.approx(usual.float().norm().item(), rel=0.7)

    for options in ({}, {"publish": (pool, "m")}, {"budget": size * 9 // 10}):
        model, init = on_meta(name)
        towline.offload(model, init=init, seed=5, **options)
        assert_same(model.state_dict(), first.state_dict())
        assert torch.equal(run(model), run(first))


def test_a_blocks_first_values_depend_on_the_seed_and_its_path_alone():
    def initialised(layers, seed):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(100, 100) for _ in range(layers)))
        model[0] = nn.Linear(100, 100)
        kept = model[0].weight.clone()
        towline.initialize(model, reset, seed)
        assert torch.equal(model[0].weight, kept)
        return model

    three, five, other = initialised(3, 1), initialised(5, 1), initialised(3, 2)
    assert torch.equal(three[2].weight, five[2].weight)
    assert not torch.equal(three[2].weight, three[1].weight)
    assert not torch.equal(three[2].weight, other[2].weight)
    assert three[2].weight.std().item() == pytest.approx(0.1 / 3**0.5, rel=0.05)


def test_first_values_that_are_assigned_end_up_in_the_arena_too():
    def assign(module):
        reset(module)
        for parameter in module.parameters(recurse=False):
            parameter.data = torch.full_like(parameter, 7)

    with torch.device("meta"):
        model = Stack()
    arena = towline.initialize(model, assign)
    for name, parameter in model.named_parameters():
        assert parameter.data_ptr() == arena[name].data_ptr()
        assert parameter.eq(7).all()


def test_a_failed_publication_leaves_no_version(pool):
    def init(module):
        reset(module)
        if module is model.blocks[2]:
            raise KeyError("no values")

    with torch.device("meta"):
        model = Stack()
    with pytest.raises(KeyError, match="no values"):
        towline.offload(model, init=init, publish=(pool, "m"))
    assert pool.list() == []
    assert all(each.is_meta for each in model.state_dict().values())


def test_a_tensor_that_init_passes_over_or_replaces_is_named():
    model, _ = on_meta("llama")
    with pytest.raises(
        towline.InvalidArgumentError, match=r"not fill '.*0\.input_layernorm\.weight"
    ):
        towline.offload(model, init=reset)

    def replace(module):
        reset(module)
        if module is stack.first:
            module.bias = nn.Parameter(torch.ones(8))

    with torch.device("meta"):
        stack = Stack()
    with pytest.raises(towline.InvalidArgumentError, match=r"did not fill 'first\.bias'"):
        towline.initialize(stack, replace)
    assert all(each.is_meta for each in [*model.parameters(), *stack.blocks.parameters()])
    with pytest.raises(towline.InvalidArgumentError, match="none of the model's tensors"):
        towline.offload(Stack(), init=reset)


def test_layers_that_defer_are_initialised_and_pickled_as_they_were():
    plain, deferring = (on_meta("gpt2")[0] for _ in range(2))
    towline.DeferredLinear.convert(deferring, towline.WorkQueue())
    for model in (plain, deferring):
        towline.offload(model, init=model._init_weights)
    assert_same(deferring.state_dict(), plain.state_dict())
    assert torch.equal(run(pickle.loads(pickle.dumps(deferring))), run(plain))
