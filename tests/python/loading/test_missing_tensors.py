"""A tensor that gets no value is an error, however the model hides that from its loader."""

import peft
import pytest
import torch
from loads import OFF_META, on_every_path
from models import build
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import towline


class Head(nn.Module):
    """A module with a child of the name that PEFT's wrappers use."""

    def __init__(self):
        super().__init__()
        self.base_layer, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.base_layer(x))


class ReturnsNothing(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict(state, strict)


class CopiesByHand(nn.Sequential):
    def load_state_dict(self, state, **_):
        for name, parameter in self.named_parameters():
            if name in state:
                parameter.data.copy_(state[name])


def stack(blocks=3, kind=nn.Sequential, wrap=lambda block: block):
    return kind(*(wrap(Head()) for _ in range(blocks)))


MODELS = {
    "plain": stack,
    "checkpointed": lambda: stack(wrap=checkpoint_wrapper),
    "returns nothing": lambda: stack(kind=ReturnsNothing),
    "copies by hand": lambda: stack(kind=CopiesByHand),
}


@on_every_path
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_tensor_that_the_source_lacks_is_named(pool, load, make):
    state = stack().state_dict()
    pool.publish("whole", state)
    pool.publish("short", {k: v for k, v in state.items() if k != "1.head.weight"})
    with pytest.raises(towline.NotFoundError, match=r"head\.weight"):
        load(pool, "short", make())
    load(pool, "whole", model := make())
    assert all(map(torch.equal, model.state_dict().values(), state.values()))


@on_every_path
def test_more_blocks_are_noticed_though_the_loader_returns_nothing(pool, load):
    pool.publish("deep", stack(5).state_dict())
    with pytest.raises(towline.MismatchError, match=r"'3\."):
        load(pool, "deep", stack(kind=ReturnsNothing))


def with_lora(model, *targets, **options):
    config = peft.LoraConfig(target_modules=list(targets), **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("load", OFF_META)
def test_an_adapter_that_is_on_meta_or_partly_in_the_source_is_refused(pool, load):
    pool.publish("base", build("llama").state_dict())
    pool.publish("part", with_lora(build("llama"), "q_proj").state_dict())
    with pytest.raises(towline.NotFoundError, match=r"v_proj\.lora_"):
        load(pool, "part", with_lora(build("llama"), "q_proj", "v_proj"))
    with towline.meta_parameters():
        model = with_lora(build("llama"), "q_proj")
    with pytest.raises(towline.NotFoundError, match=r"q_proj\.lora_"):
        load(pool, "base", model)


@on_every_path
@pytest.mark.parametrize("is_trained", [False, True])
@torch.no_grad()
def test_a_head_that_peft_copied_follows_the_base_until_it_is_trained(pool, load, is_trained):
    state = {name: each + 1 for name, each in build("llama").state_dict().items()}
    pool.publish("base", state)
    model = with_lora(build("llama"), "q_proj", modules_to_save=["lm_head"])
    head = model.lm_head.modules_to_save["default"].weight
    expected = head.mul_(2).clone() if is_trained else state["lm_head.weight"]
    load(pool, "base", model)
    assert torch.equal(head, expected)
