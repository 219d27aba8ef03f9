"""Tests the connector under vLLM's scheduler. `Instance` checks the cache on every step."""

import random
from dataclasses import replace

import pytest
from instance import LAYERS, Instance, run, settle
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.engine import FinishReason
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.request import RequestStatus

import towline
from towline.integrations.vllm import TowlineConnector

PROMPT = list(range(100, 175))
# The prompt's last token is always run again, and two of the three new ones are fed back.
DECODED = 3
RECOMPUTED = len(PROMPT) + 2


@pytest.fixture
def start(folder):
    started = []

    def start(role, **options):
        started.append(Instance(folder, f"kv_{role}", **options))
        return started[-1]

    yield start
    for instance in started:
        instance.close()


@pytest.fixture(params=["fail", "recompute"])
def policy(request):
    return request.param


def assert_policy_applied(decode, policy):
    assert decode.invalid_blocks
    outcome = decode.finished["d"].finish_reason, decode.computed["d"]
    expected = {"fail": (FinishReason.ERROR, 0), "recompute": (FinishReason.LENGTH, RECOMPUTED)}
    assert outcome == expected[policy]


@pytest.mark.parametrize(
    ("there", "here"),
    [
        ({}, {}),
        ({"backend": "tcp"}, {"backend": "tcp"}),
        ({"block": 16}, {"block": 64}),
        ({"block": 48}, {"block": 32}),
        ({"block": 64, "kernel_block": 16}, {"block": 64, "kernel_block": 32}),
        ({"layout": "LBNHC"}, {"layout": "BLHNC", "attention": "FLASHINFER"}),
        ({"ranks": 2}, {"ranks": 1}),
        ({"ranks": 1}, {"ranks": 2}),
        ({"ranks": 4}, {"ranks": 2, "block": 32}),
        ({"ranks": 2}, {"ranks": 4}),
        ({"latent": True, "ranks": 2}, {"latent": True, "ranks": 4}),
        ({"overlap": True}, {"overlap": True}),
    ],
    ids=str,
)
def test_decode_gets_every_byte_and_computes_none_of_the_prompt(start, there, here):
    prefill, decode = start("producer", **there), start("consumer", **here)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    assert prefill.blocks_in_use
    settle(prefill, decode)
    assert decode.computed["d"] == DECODED
    assert not decode.invalid_blocks


def test_prompts_of_any_length_go_both_ways(start):
    one, other = start("both"), start("both")
    for length in (1, 15, 16, 17, 64):
        prompt = [length] * length
        other.add(f"d{length}", prompt, one.prefill(f"p{length}", prompt))
        settle(one, other)
        assert other.computed[f"d{length}"] == DECODED
        one, other = other, one


def test_decode_may_be_given_the_token_that_prefill_sampled(start):
    prefill, decode = start("producer"), start("consumer")
    decode.add("d", [*PROMPT, 7], prefill.prefill("p", PROMPT))
    settle(prefill, decode)
    assert decode.computed["d"] == DECODED


def test_a_prefix_that_decode_has_cached_is_not_read(start):
    prefill, decode = start("producer"), start("consumer")
    decode.add("earlier", PROMPT[:40])
    settle(decode)
    params = prefill.prefill("p", PROMPT)
    [blocks] = prefill.scheduler.kv_cache_manager.get_block_ids("p")
    for cache in prefill.workers[0].caches.values():
        cache[blocks[:2]] = -1
    decode.add("d", PROMPT, params)
    settle(prefill, decode)
    assert decode.computed["d"] == DECODED


def test_blocks_that_a_backend_shuffles_move_only_whole(start):
    prefill, decode = (start(role, attention="CPU_ATTN") for role in ("producer", "consumer"))
    assert prefill.prefill("short", PROMPT[:15]) is None
    # The second time, decode has all that is offered, and only declines it.
    for name in ("first", "second"):
        decode.add(name, PROMPT, prefill.prefill(name, PROMPT))
        settle(prefill, decode)
        assert decode.computed[name] == len(PROMPT) % 16 + 2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("when", ["queued", "loading", "loaded"])
def test_an_abort_on_decode_frees_both_sides(start, when, ranks):
    prefill, decode = start("producer"), start("consumer", ranks=ranks)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    if when == "loading":
        decode.step()  # The pull cannot end, since prefill has yet to take a step.
        assert decode.scheduler.requests["d"].status == RequestStatus.WAITING_FOR_REMOTE_KVS
    elif when == "loaded":
        run([prefill, decode], until=lambda: decode.scheduler.finished_recving_kv_req_ids)
    decode.abort("d")
    assert bool(decode.blocks_in_use) == (when == "loading")
    settle(decode)
    settle(prefill)
    assert decode.computed["d"] == 0


def test_an_abort_on_prefill_lends_nothing(start):
    prefill = start("producer")
    prefill.add("p", PROMPT, {"do_remote_decode": True})
    prefill.step()
    prefill.abort("p")
    assert not prefill.blocks_in_use


@pytest.mark.parametrize("ranks", [1, 2])
def test_after_a_lapsed_lease_no_other_request_is_read(start, policy, ranks):
    prefill, decode = start("producer", lease=0.05), start("consumer", policy=policy, ranks=ranks)
    params = prefill.prefill("p", PROMPT)
    settle(prefill)
    for cache in prefill.workers[0].caches.values():
        cache.fill_(-1)
    decode.add("d", PROMPT, params)
    settle(decode)
    assert_policy_applied(decode, policy)
    assert not any((cache == -1).any() for cache in decode.workers[0].caches.values())


@pytest.mark.parametrize("during", [False, True])
def test_losing_one_prefill_rank_fails_the_load(start, policy, during):
    prefill, decode = start("producer", ranks=2, lease=0.5), start("consumer", policy=policy)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    if during:
        decode.step()
    prefill.workers[1].connector.shutdown()
    settle(decode)
    assert_policy_applied(decode, policy)
    settle(prefill)


def test_a_stalled_prefill_costs_the_timeout_and_not_the_cached_prefix(start):
    prefill, decode = start("producer"), start("consumer", policy="recompute", timeout=0.1)
    decode.add("earlier", PROMPT[:40])
    settle(decode)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    settle(decode)
    assert (len(decode.invalid_blocks), decode.computed["d"]) == (3, RECOMPUTED - 32)
    settle(prefill)


@pytest.mark.parametrize(
    ("there", "here", "prompt"),
    [
        ({}, {}, PROMPT[::-1]),
        ({}, {}, [*PROMPT, 1]),
        ({"attention": "CPU_ATTN"}, {}, PROMPT),
        ({"attention": "CPU_ATTN"}, {"attention": "CPU_ATTN", "block": 32}, PROMPT),
        ({"latent": True, "lease": 0.5}, {}, PROMPT),
    ],
    ids=["prompt", "longer prompt", "backend", "shuffled blocks", "model"],
)
def test_a_mismatch_fails_the_load_and_frees_prefill(start, policy, there, here, prompt):
    prefill, decode = start("producer", **there), start("consumer", policy=policy, **here)
    decode.add("d", PROMPT, prefill.prefill("p", prompt))
    settle(prefill, decode)
    assert_policy_applied(decode, policy)


@pytest.mark.parametrize(
    "damage",
    [{"tickets": ["nonsense"]}, {"tickets": [1]}, {"tokens": -1}, {"prompt": None}],
    ids=str,
)
def test_damaged_parameters_fail_only_their_request(start, policy, damage):
    prefill, decode = start("producer"), start("consumer", policy=policy)
    params = prefill.prefill("p", PROMPT)
    decode.add("d", PROMPT, params | {"towline": params["towline"] | damage})
    decode.add("other", [1, 2, 3])
    settle(decode)
    assert_policy_applied(decode, policy)
    assert decode.finished["other"].finish_reason == FinishReason.LENGTH


@pytest.mark.parametrize("overlap", [False, True])
def test_a_crowd_with_random_aborts_leaks_and_corrupts_nothing(start, overlap):
    prefill = start("producer", ranks=2, overlap=overlap)
    decode = start("consumer", ranks=4, overlap=overlap)
    dice = random.Random(0)
    for number in range(60):
        prompt = PROMPT[: dice.randrange(50)] + list(dice.randbytes(dice.randrange(1, 60)))
        run([prefill, decode], until=lambda: prefill.blocks_in_use < 50)
        decode.add(str(number), prompt, prefill.prefill(str(number), prompt))
        for _ in range(dice.randrange(3)):
            dice.choice([prefill, decode]).step()
        if dice.random() < 0.5:
            decode.abort(str(number - dice.randrange(3)))
    settle(prefill, decode)
    assert len(decode.finished) > 20
    assert {each.finish_reason for each in decode.finished.values()} == {FinishReason.LENGTH}
    assert max(decode.computed.values()) == DECODED


def test_what_is_not_supported_is_refused_at_the_start(start, monkeypatch):
    instance = start("both")
    config, plan = instance.config, instance.plan
    [group] = plan.kv_cache_groups

    def changed(**fields):
        specs = dict.fromkeys(LAYERS, replace(instance.spec, **fields))
        return [replace(group, kv_cache_specs=specs)]

    window = replace(group, manager_config=SlidingWindowManager.config(sliding_window=32))
    parallel = config.parallel_config
    for words, owner, field, value in [
        ("pipeline", parallel, "pipeline_parallel_size", 2),
        ("context", parallel, "decode_context_parallel_size", 2),
        ("speculative", config, "speculative_config", object()),
        ("2 KV cache groups", plan, "kv_cache_groups", [group, group]),
        ("SlidingWindow", plan, "kv_cache_groups", [window]),
        ("NVFP4", plan, "kv_cache_groups", changed(kv_quant_mode=KVQuantMode.NVFP4)),
        ("compressed", plan, "kv_cache_groups", changed(tokens_per_state=4)),
        ("packed heads", plan, "kv_cache_groups", changed(num_head_slots=4)),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, field, value)
            with pytest.raises(towline.InvalidArgumentError, match=words):
                TowlineConnector(config, KVConnectorRole.WORKER, plan)


@pytest.mark.parametrize("setting", [{"lease": None}, {"timeout": -1}, {"leese": 5}], ids=str)
def test_a_wrong_setting_is_named_at_the_start(start, setting):
    with pytest.raises(towline.InvalidArgumentError, match=next(iter(setting))):
        start("both", **setting)
