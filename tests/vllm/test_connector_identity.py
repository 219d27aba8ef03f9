"""Tests that prefill and decode share pages only if their weights and their inputs are the same."""

import hashlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from handoffs import DECODED, PROMPT, assert_policy_applied
from handoffs import policy as policy
from handoffs import start as start
from instance import run, settle
from vllm.config import ModelConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.engine.core import EngineCore

from towline.integrations.vllm import _engine_weights, _fingerprint, _worker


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


@pytest.mark.parametrize("in_use", [False, True])
def test_blocks_of_weights_that_came_and_went_are_not_offered(start, in_use):
    prefill, decode = start("producer"), start("consumer")
    if in_use:
        held = prefill.prefill("held", [1, 2, 3])
        prefill.step()
    prefill.apply_model(swap_rows)
    prefill.add("plain", PROMPT)
    run([prefill], until=lambda: "plain" in prefill.finished)
    prefill.apply_model(swap_rows)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    if in_use:
        decode.add("late", [1, 2, 3], held)
    settle(prefill, decode)
    assert (prefill.computed["p"], decode.computed["d"]) == (len(PROMPT), DECODED)


@pytest.mark.parametrize("changes", [False, True])
def test_a_prefill_that_spans_two_calls_is_offered_only_if_neither_changed_a_weight(start, changes):
    prefill = start("producer")
    prefill.checks = False
    prefill.add("p", PROMPT * 3, {"do_remote_decode": True}, new_tokens=1)
    for _ in range(2):
        prefill.step()
        prefill.apply_model(swap_rows if changes else id)
    run([prefill], until=lambda: "p" in prefill.finished)
    assert (prefill.finished["p"].kv_transfer_params is None) == changes


def test_calls_that_change_nothing_keep_the_prefix_cache(start):
    prefill, decode = start("producer"), start("consumer")
    assert hand_off(prefill, decode, "first")
    for _ in range(2):
        prefill.apply_model(id)
    assert hand_off(prefill, decode, "second")
    assert prefill.computed["second"] == len(PROMPT) % 16


def warnings_of(log):
    return " ".join(str(part) for call in log.warning.call_args_list for part in call.args)


def test_a_label_takes_the_fingerprints_place(start):
    def add_a_tower(model):
        model.tower = torch.nn.Linear(2, 2)

    def shared(there, here):
        prefill, decode = start("producer", label=there), start("consumer", label=here)
        prefill.apply_model(add_a_tower)
        with mock.patch.object(_worker, "_log") as log:
            pulled = hand_off(prefill, decode, "d")
        assert pulled or "`weights` label" in warnings_of(log)
        return pulled

    assert shared("v1", "v1")
    assert not any(
        shared(*pair) for pair in [(None, None), ("v1", "v2"), ("v1", None), (None, "1")]
    )


@pytest.mark.parametrize("parallel", [{"enable_eplb": True}, {"data_parallel_size": 2}], ids=str)
def test_labelled_engines_whose_experts_cannot_be_compared_hand_off(start, parallel):
    with mock.patch.object(ModelConfig, "is_moe", True):
        sides = [start(role, label="v1", parallel=parallel) for role in ("producer", "consumer")]
    assert hand_off(*sides, "before")
    for side in sides:
        side.apply_model(one_element)  # Prefill's prefix cache is not reset, and has the prompt.
    assert hand_off(*sides, "after")


def test_a_reading_that_runs_out_of_memory_fails_only_hand_offs(start):
    prefill, decode = start("producer"), start("consumer")
    with mock.patch.object(_fingerprint, "_term", side_effect=torch.OutOfMemoryError):
        for side in (prefill, decode):
            side.apply_model(id)
        assert not hand_off(prefill, decode, "d")
    assert_policy_applied(decode, "fail")
    for side in (prefill, decode):
        side.apply_model(id)
    assert hand_off(prefill, decode, "later")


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


def skip_encoders(*sides):
    """The model has no encoder to run, so this only lists the names that its cache is asked for."""
    names = {}

    def schedule(request, _, count, budget, *__, **___):
        names[request.request_id] = [each.identifier for each in request.mm_features]
        return [], count, budget, [], []

    for side in sides:
        side.scheduler._try_schedule_encoder_inputs = schedule
    return names


def test_prefill_does_not_use_what_earlier_weights_made_of_an_image(start):
    prefill, decode = start("producer"), start("consumer")
    names = skip_encoders(prefill)
    skip_encoders(decode)
    assert hand_off(prefill, decode, "before", image(CAT), image(CAT))
    prefill.add("queued", PROMPT, {"do_remote_decode": True}, new_tokens=1, **image(CAT))
    for side in (prefill, decode):
        side.apply_model(one_element)
    for name in ("after", "again"):
        assert hand_off(prefill, decode, name, image(CAT), image(CAT))
    assert [CAT] == names["before"] != names["after"] == names["again"]
    assert prefill.finished["queued"].kv_transfer_params is None


@pytest.mark.parametrize("case", INPUTS)
def test_other_inputs_with_the_same_tokens_fail_the_load(start, case):
    prefill, decode = start("producer"), start("consumer")
    skip_encoders(prefill, decode)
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


def write_adapter(folder, content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_model.safetensors").write_text(content)


def test_an_adapter_that_a_plain_request_loaded_is_not_taken_for_its_later_files(start, tmp_path):
    prefill = start("producer")
    adapter = LoRARequest("sql", 1, str(tmp_path))
    write_adapter(tmp_path, "one")
    prefill.add("plain", [1, 2, 3], lora_request=adapter)
    settle(prefill)
    write_adapter(tmp_path, "another")
    assert prefill.prefill("p", PROMPT, lora_request=adapter) is None


def test_a_hub_is_asked_once_for_an_adapter_and_a_later_snapshot_is_seen(start, tmp_path):
    def download(commit):
        write_adapter(tmp_path / "snapshots" / commit, commit)
        (tmp_path / "refs").mkdir(exist_ok=True)
        (tmp_path / "refs/main").write_text(commit)
        return str(tmp_path / "snapshots" / commit)

    prefill, decode = start("producer"), start("consumer")
    adapter = {"lora_request": LoRARequest("sql", 1, "someone/sql")}
    first = download("a")
    with mock.patch.object(_engine_weights, "get_adapter_absolute_path", return_value=first) as hub:
        assert hand_off(prefill, decode, "one", adapter, adapter)
        assert hand_off(prefill, decode, "two", adapter, adapter)
        download("b")  # A worker does this when it loads an adapter that it has evicted.
        assert prefill.prefill("p", PROMPT, **adapter) is None
    assert hub.call_count == 2
