"""Tests that prefill and decode share pages only if their weights and their inputs are the same."""

import hashlib
from types import SimpleNamespace

import pytest
import torch
from handoffs import DECODED, PROMPT, assert_policy_applied
from handoffs import policy as policy
from handoffs import start as start
from instance import run, settle
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.engine.core import EngineCore


def one_element(model):
    model.weight.data[5, 6] += 1


def swap_rows(model):
    model.weight.data[[1, 2]] = model.weight.data[[2, 1]]


def hand_off(prefill, decode, name, there=None, here=None):
    """Returns whether decode used prefill's pages."""
    decode.scheduler.reset_prefix_cache()
    decode.add(name, PROMPT, prefill.prefill(name, PROMPT, **there or {}), **here or {})
    settle(prefill, decode)
    return decode.computed[name] == DECODED


@pytest.mark.parametrize(
    "here", [{"weights": 1}, {"engine": {"hf_overrides": {"rms_norm_eps": 0.1}}}], ids=str
)
def test_another_model_fails_the_load(start, policy, here):
    prefill, decode = start("producer", ranks=2), start("consumer", policy=policy, **here)
    assert not hand_off(prefill, decode, "d")
    assert_policy_applied(decode, policy)


@pytest.mark.parametrize("change", [one_element, swap_rows])
@pytest.mark.parametrize("overlap", [False, True])
def test_pages_are_shared_again_once_both_sides_are_updated(start, change, overlap):
    prefill = start("producer", ranks=2, overlap=overlap)
    decode = start("consumer", stages=[1, 1], overlap=overlap)
    assert hand_off(prefill, decode, "before")
    prefill.apply_model(change)  # Its prefix cache is not reset, and has the prompt.
    assert not hand_off(prefill, decode, "between")
    decode.apply_model(change)
    assert hand_off(prefill, decode, "after")
    assert decode.failed_loads == {"between"}


def test_a_change_to_one_ranks_copy_is_seen(start):
    prefill, decode = start("producer", ranks=2), start("consumer")
    prefill.apply_model(lambda model: model is prefill.workers[1].model and one_element(model))
    assert not hand_off(prefill, decode, "d")


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_update_that_bypasses_the_engine_is_seen(start, side, in_place):
    sides = start("producer", ranks=2), start("consumer", ranks=2)

    def update(instance):
        for worker in instance.workers:
            weight = worker.model.weight
            weight.data = weight.data.mul_(2) if in_place else weight.data * 2

    update(sides[side])
    assert not hand_off(*sides, "between")
    sides[1 - side].apply_model(lambda model: model.weight.data.mul_(2))
    assert hand_off(*sides, "after")


@pytest.mark.parametrize("when", ["sent", "queued", "loading"])
def test_an_update_between_the_prefill_and_the_pull_fails_the_load(start, policy, when):
    prefill, decode = start("producer"), start("consumer", policy=policy, ranks=2)
    params = prefill.prefill("p", PROMPT)
    if when == "sent":
        prefill.step()
        prefill.apply_model(one_element)
    else:
        decode.add("d", PROMPT, params)
    if when == "loading":
        decode.step()
    decode.apply_model(one_element)
    if when == "sent":
        decode.add("d", PROMPT, params)
    settle(decode, prefill)
    assert_policy_applied(decode, policy)


@pytest.mark.parametrize("noticed", [False, True])
def test_a_prefill_that_spans_an_update_gives_decode_nothing(start, noticed):
    prefill, decode = start("producer"), start("consumer", policy="recompute")
    prefill.checks = False
    prompt = PROMPT * 3
    prefill.add("p", prompt, {"do_remote_decode": True}, new_tokens=1)
    prefill.step()
    prefill.apply_model(one_element)
    if noticed:
        prefill.add("other", [1, 2], {"do_remote_decode": True}, new_tokens=1)
        prefill.scheduler.connector.get_num_new_matched_tokens(
            prefill.scheduler.requests["other"], 0
        )
    run([prefill], until=lambda: "p" in prefill.finished)
    decode.add("d", prompt, prefill.finished["p"].kv_transfer_params)
    run([prefill, decode], until=lambda: "d" in decode.finished)
    assert decode.computed["d"] == len(prompt) + 2


def test_blocks_of_earlier_weights_are_not_offered_while_the_prefix_cache_is_in_use(start):
    prefill, decode = start("producer"), start("consumer")
    held = prefill.prefill("held", PROMPT)
    prefill.step()
    for side in (prefill, decode):
        side.apply_model(one_element)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    decode.add("late", PROMPT[:5], held)
    settle(prefill, decode)
    assert (decode.computed["d"], decode.failed_loads) == (DECODED, {"late"})


def image(name, pixel=0, offset=3):
    data = MultiModalKwargsItem.dummy(8)
    data["dummy"].data.fill_(pixel)
    place = PlaceholderRange(offset=offset, length=4)
    return {"mm_features": [MultiModalFeatureSpec(data, "image", name, place)]}


def embeddings(value):
    values = torch.zeros(len(PROMPT), 8)
    values[70, 3] = value
    return {"prompt_embeds": values}


CAT, DOG = (hashlib.sha256(name).hexdigest() for name in (b"cat", b"dog"))
INPUTS = {
    "image": (image(CAT), image(DOG)),
    "image's place": (image(CAT), image(CAT, offset=4)),
    "no image": (image(CAT), {}),
    "images of one name": (image("renderer-mm-0-image-0"), image("renderer-mm-0-image-0", 1)),
    "embeddings": (embeddings(1), embeddings(2)),
    "salt": ({"cache_salt": "one"}, {"cache_salt": "two"}),
}


@pytest.mark.parametrize("case", INPUTS)
def test_other_inputs_with_the_same_tokens_fail_the_load(start, case):
    prefill, decode = start("producer"), start("consumer")
    for side in (prefill, decode):  # The model has no encoder to run.
        side.scheduler._try_schedule_encoder_inputs = lambda _, __, count, budget, *___, **____: (
            [],
            count,
            budget,
            [],
            [],
        )
    one, other = INPUTS[case]
    assert hand_off(prefill, decode, "same", one, one)
    assert not hand_off(prefill, decode, "d", one, other)
    assert_policy_applied(decode, "fail")


def test_adapters_are_told_apart_by_their_files(start, tmp_path):
    prefill, decode = start("producer"), start("consumer")

    def adapter(folder, number, content=None, **options):
        if content:
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / "adapter_model.safetensors").write_text(content)
        return {"lora_request": LoRARequest("sql", number, str(tmp_path / folder), **options)}

    first = adapter("first", 1, "one")
    assert hand_off(prefill, decode, "copy", first, adapter("copy", 2, "one"))
    assert not hand_off(prefill, decode, "other", first, adapter("other", 3, "two"))
    assert not hand_off(prefill, decode, "absent", adapter("absent", 4), adapter("absent", 4))

    # Decode loaded this one before its file was replaced.
    core = SimpleNamespace(model_executor=SimpleNamespace(add_lora=lambda _: True))
    EngineCore.add_lora(core, adapter("replaced", 5, "old")["lora_request"])
    assert not hand_off(prefill, decode, "stale", first, adapter("replaced", 5, "one"))
    assert hand_off(prefill, decode, "reloaded", first, adapter("replaced", 5, load_inplace=True))

    # Prefill's prefix cache has blocks from the file's earlier content.
    again = adapter("first", 6, "three")
    assert hand_off(prefill, decode, "again", again, again)
    assert prefill.computed["again"] == len(PROMPT)
