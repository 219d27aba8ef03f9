"""Tests the connector under vLLM's scheduler. `Instance` checks the cache on every step."""

import random
from dataclasses import replace

import pytest
from handoffs import DECODED, PROMPT, RECOMPUTED, assert_policy_applied
from handoffs import policy as policy
from handoffs import start as start
from instance import run, settle
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, SlidingWindowManager
from vllm.v1.engine import FinishReason
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.request import RequestStatus

import towline
from towline.integrations.vllm import TowlineConnector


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
    assert not decode.failed_loads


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
    assert (decode.failed_loads, decode.computed["d"]) == ({"d"}, RECOMPUTED - 32)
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
    [
        {"tickets": [["nonsense"]]},
        {"tickets": [[1]]},
        {"tickets": ["flat"]},
        {"tickets": [[]]},
        {"tokens": -1},
        {"tokens": 99},
        {"prompt": None},
        {"lease": 0},
    ],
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
        specs = {name: replace(spec, **fields) for name, spec in group.kv_cache_specs.items()}
        return [replace(group, kv_cache_specs=specs)]

    def managed(manager, **params):
        return [replace(group, manager_config=manager.config(**params))]

    replayed = managed(SlidingWindowManager, sliding_window=32, bounded_replay=True)
    parallel = config.parallel_config
    for words, owner, field, value in [
        ("context", parallel, "decode_context_parallel_size", 2),
        ("load balancing.*`weights` label", parallel, "enable_eplb", True),
        ("CircularBuffer", plan, "kv_cache_groups", managed(CircularBufferManager)),
        ("rebuilds", plan, "kv_cache_groups", replayed),
        ("NVFP4", plan, "kv_cache_groups", changed(kv_quant_mode=KVQuantMode.NVFP4)),
        ("compressed", plan, "kv_cache_groups", changed(tokens_per_state=4)),
        ("packed heads", plan, "kv_cache_groups", changed(num_head_slots=4)),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, field, value)
            with pytest.raises(towline.InvalidArgumentError, match=words):
                TowlineConnector(config, KVConnectorRole.WORKER, plan)


@pytest.mark.parametrize("label", ["", 3])
def test_a_wrong_label_is_named_at_the_start(start, label):
    with pytest.raises(towline.InvalidArgumentError, match="`weights` is a label"):
        start("both", label=label)


@pytest.mark.parametrize("setting", [{"lease": None}, {"timeout": -1}, {"leese": 5}], ids=str)
def test_a_wrong_setting_is_named_at_the_start(start, setting):
    with pytest.raises(towline.InvalidArgumentError, match=next(iter(setting))):
        start("both", **setting)


def test_a_request_in_decodes_queue_keeps_its_lease(start):
    prefill, decode = start("producer", lease=1), start("consumer", ranks=2)
    decode.scheduler.max_num_active_reqs = 0
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    # Two offers that nobody renews lapse in turn meanwhile.
    for name in ("unclaimed", "later"):
        prefill.prefill(name, [1, 2, 3])
        run([prefill, decode], until=lambda name=name: name not in prefill.scheduler.requests)
    assert decode.scheduler.requests["d"].status == RequestStatus.WAITING
    decode.scheduler.max_num_active_reqs = 8
    settle(prefill, decode)
    assert (decode.failed_loads, decode.computed["d"]) == (set(), DECODED)


def test_engines_that_are_full_of_offers_to_each_other_do_not_wait_for_ever(start):
    one, other = (start("both", blocks=20, lease=0.5, policy="recompute") for _ in range(2))
    first, second = [1] * 200, [2] * 200
    params = one.prefill("p", first), other.prefill("p", second)
    other.add("d", first, params[0])
    one.add("d", second, params[1])
    settle(one, other)
    assert {each.finished["d"].finish_reason for each in (one, other)} == {FinishReason.LENGTH}


@pytest.mark.parametrize("overlap", [False, True])
def test_the_samples_of_one_request_share_one_hand_off(start, overlap):
    prefill, decode = start("producer"), start("consumer", overlap=overlap)
    params, *others = (prefill.prefill(f"{index}_p", PROMPT) for index in range(3))
    assert [each["towline"] for each in others] == [params["towline"]] * 2
    for index in range(4):
        decode.add(f"{index}_d", PROMPT, params)
    decode.abort("0_d")
    settle(prefill, decode)
    decode.add("4_d", PROMPT, params)  # This one comes after the offer has ended.
    settle(decode)
    assert not decode.failed_loads
    from_the_prefix_cache = len(PROMPT) % 16 + 2
    assert sorted(decode.computed.values()) == [DECODED] + [from_the_prefix_cache] * 3


@pytest.mark.parametrize("steps", [0, 1])
def test_aborting_all_samples_frees_prefill(start, steps):
    prefill, decode = start("producer"), start("consumer")
    params = prefill.prefill("p", PROMPT)
    for index in range(3):
        decode.add(f"{index}_d", PROMPT, params)
    for _ in range(steps):
        decode.step()
    for index in (1, 0, 2):
        decode.abort(f"{index}_d")
    settle(prefill, decode)


def data_parallel_engines(start, **options):
    """Starts two of decode's engines, with the ids that vLLM gives them for a dense model."""
    return [start("consumer", engine_id=f"decode_dp{rank}", **options) for rank in range(2)]


@pytest.mark.parametrize("first", [0, 1])
def test_only_the_first_sample_pulls_under_data_parallelism(start, first):
    prefill, engines = start("producer"), data_parallel_engines(start)
    params = prefill.prefill("p", PROMPT)
    for rank in (first, 1 - first):
        for index in (rank, rank + 2):
            engines[rank].add(f"{index}_d", PROMPT, params)
        run([prefill, engines[rank]], until=lambda rank=rank: engines[rank].idle)
    settle(prefill, *engines)
    assert [each.failed_loads for each in engines] == [set(), set()]
    assert engines[0].computed == {"0_d": DECODED, "2_d": len(PROMPT) % 16 + 2}
    assert engines[1].computed["1_d"] == RECOMPUTED


def test_only_the_first_sample_declines_under_data_parallelism(start):
    prefill, (one, other) = start("producer"), data_parallel_engines(start)
    params = prefill.prefill("p", PROMPT)
    other.add("1_d", PROMPT, params)
    other.abort("1_d")
    other.add("2_d", PROMPT[::-1], params)
    run([prefill, other], until=lambda: other.idle)
    one.add("0_d", PROMPT, params)
    settle(prefill, one)
    assert (other.failed_loads, one.computed["0_d"]) == ({"2_d"}, DECODED)

    params = prefill.prefill("q", PROMPT)
    for index in range(2):
        one.add(f"{index}_e", PROMPT, params)
    one.abort("0_e")
    settle(prefill, one)


@pytest.mark.parametrize("settings", [{}, {"label": "v1"}], ids=str)
def test_prefill_hands_off_after_an_update_has_borrowed_its_cache(start, settings):
    prefill = start("producer", ranks=2, stages=[1, 1], **settings)
    decode = start("consumer", **settings)

    def borrow(model):
        [connector] = (each.connector for each in prefill.workers if each.model is model)
        connector.unregister_kv_caches()
        connector.restore_kv_caches()

    prefill.apply_model(borrow)  # vLLM makes no handshake after this.
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    settle(prefill, decode)
    assert (decode.failed_loads, decode.computed["d"]) == (set(), DECODED)


def test_both_sides_hand_off_after_sleeping(start):
    prefill, decode = start("producer", ranks=2), start("consumer")
    earlier = prefill.prefill("earlier", PROMPT)
    for instance in (prefill, decode):
        instance.step()
        for worker in instance.workers:
            for _ in range(2):
                worker.connector.unregister_kv_caches()
        settle(instance)
        for worker in instance.workers:
            for _ in range(2):
                worker.connector.restore_kv_caches()
        instance.shake_hands()
    decode.add("stale", PROMPT, earlier)
    settle(decode)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    settle(prefill, decode)
    assert (decode.failed_loads, decode.computed["d"]) == ({"stale"}, DECODED)


def test_a_pull_is_found_by_polling_between_steps(start):
    prefill, decode = start("producer"), start("consumer")
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    decode.step()
    [worker] = decode.workers
    assert worker.runner._polls
    run([prefill], until=lambda: worker.runner.poll() or worker.runner._held_results)
    settle(prefill, decode)
    assert decode.computed["d"] == DECODED
