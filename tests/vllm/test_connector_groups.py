"""Tests hand-offs of windows, recurrent states, unlike layers and pipeline stages."""

import pytest
from fake_layers import Attention, Recurrent
from handoffs import DECODED, PROMPT, assert_policy_applied
from handoffs import policy as policy
from handoffs import start as start
from instance import run, settle

FULL, WINDOW = Attention(), Attention(window=24)
WINDOWED = [WINDOW, FULL, WINDOW, WINDOW, FULL, WINDOW]
HYBRID = [Recurrent(), FULL, Recurrent(), Recurrent()]
UNLIKE = [Attention(heads=4, head_size=16), Attention(heads=1, head_size=64), FULL]
UNCACHED = {"engine": {"enable_prefix_caching": False}}

CASES = {
    "windows": (WINDOWED, {}, {"ranks": 2}),
    "only a window": ([WINDOW, WINDOW], {"overlap": True}, {"overlap": True}),
    "chunks": ([Attention(chunk=32), FULL], {"ranks": 4}, {}),
    "states": (HYBRID, {"ranks": 2}, {}),
    "states, split": (HYBRID, {"overlap": True}, {"ranks": 4, "overlap": True}),
    "states, uncached": (HYBRID, {"ranks": 4, **UNCACHED}, {"ranks": 2, "block": 32, **UNCACHED}),
    "states by channel": ([Recurrent(groups=2, dim_first=True), FULL], {"ranks": 4}, {}),
    "states with scratch": ([Recurrent(scratch_blocks=2), FULL], {}, {"ranks": 2}),
    "only states": ([Recurrent(groups=2)], {}, {"ranks": 2}),
    "unlike heads": (UNLIKE, {"ranks": 4}, {"ranks": 2}),
    "unlike heads, split": (UNLIKE, {}, {"ranks": 2}),
    "stages": ([FULL] * 4, {"stages": [1, 3], "ranks": 2}, {"stages": [2, 1, 1]}),
    "stages of windows": (WINDOWED, {"stages": [1, 5]}, {"ranks": 2}),
    "stages of states": (HYBRID, {"ranks": 2}, {"stages": [2, 2]}),
}


@pytest.mark.parametrize("case", CASES)
def test_decode_gets_every_byte_and_computes_one_token_of_the_prompt(start, case):
    layers, there, here = CASES[case]
    prefill, decode = (
        start("producer", layers=layers, **there),
        start("consumer", layers=layers, **here),
    )
    # The second prompt finds a prefix of the first in both sides' caches.
    for name, prompt in {"short": PROMPT[:34], "long": PROMPT}.items():
        decode.add(name, prompt, prefill.prefill(name, prompt))
        settle(prefill, decode)
        assert decode.computed[name] == DECODED


@pytest.mark.parametrize("layers", [WINDOWED, HYBRID, [Attention(chunk=32)]], ids=len)
def test_prompts_end_anywhere_in_a_block_or_a_window(start, layers):
    prefill, decode = (start(role, layers=layers) for role in ("producer", "consumer"))
    assert prefill.prefill("one token", [1]) is None
    for length in (2, 16, 17, 18, 32, 33, 34, 39, 40, 41, 65):
        prompt = [length] * length
        decode.add(str(length), prompt, prefill.prefill(str(length), prompt))
        settle(prefill, decode)
        assert decode.computed[str(length)] == DECODED


@pytest.mark.parametrize("layers", [[FULL, FULL], WINDOWED], ids=len)
@pytest.mark.parametrize("method", ["ngram", "eagle"])
def test_decode_speculates_after_a_hand_off(start, folder, layers, method):
    speculation = {"method": method, "num_speculative_tokens": 2}
    speculation |= {"model": folder} if method == "eagle" else {"prompt_lookup_max": 2}
    here = {"layers": layers, "engine": {"speculative_config": speculation}}
    if method == "eagle":  # The drafter has a layer of its own, so prefill runs it too.
        here["layers"] = [*layers, Attention(draft=True)]
    prefill = start("producer", **here if method == "eagle" else {"layers": layers})
    decode = start("consumer", ranks=2, **here)
    for name, prompt in {"short": PROMPT[:48], "long": PROMPT}.items():
        decode.add(name, prompt, prefill.prefill(name, prompt), new_tokens=7)
        run([prefill, decode], until=lambda: decode.scheduler.running)
        assert decode.scheduler.requests[name].spec_token_ids
        settle(prefill, decode)
        # Each of three steps has two drafts. vLLM pads the step for the prompt's last token too.
        assert decode.computed[name] == 9


def test_prefill_stops_at_a_whole_block_if_its_backend_shuffles_them(start):
    options = {"layers": [WINDOW, FULL, Recurrent()], "attention": "CPU_ATTN"}
    prefill, decode = start("producer", **options), start("consumer", **options)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    settle(prefill, decode)
    assert (prefill.computed["p"], decode.computed["d"]) == (64, len(PROMPT) - 64 + 2)


def test_the_rest_of_the_last_block_has_no_other_groups_bytes(start):
    prefill, decode = (start(role, layers=HYBRID) for role in ("producer", "consumer"))
    cache = decode.workers[0].caches["model.layers.1.mixer"].fill_(float("nan"))
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    run([prefill, decode], until=lambda: decode.scheduler.finished_recving_kv_req_ids)
    group = decode.plan.transfer_group_index_by_layer["model.layers.1.mixer"]
    assert not cache[decode.scheduler.kv_cache_manager.get_block_ids("d")[group]].isnan().any()


@pytest.mark.parametrize(
    ("there", "here"),
    [
        ({"layers": WINDOWED}, {"layers": WINDOWED, "block": 32}),
        ({"layers": [WINDOW, FULL]}, {"layers": [Attention(window=48), FULL]}),
        ({"layers": [WINDOW, FULL]}, {"layers": [FULL, WINDOW]}),
        ({"layers": [Recurrent(dim_first=True)]}, {"layers": [Recurrent()]}),
        ({"layers": [FULL]}, {"layers": HYBRID}),
        ({"layers": [FULL]}, {"layers": [FULL, Attention(draft=True)]}),
    ],
    ids=["block size", "window", "order", "state's layout", "groups", "drafter"],
)
def test_unlike_groups_fail_the_load(start, policy, there, here):
    prefill, decode = (
        start("producer", lease=0.5, **there),
        start("consumer", policy=policy, **here),
    )
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    settle(prefill, decode)
    assert_policy_applied(decode, policy)


def test_the_token_of_a_prefill_that_stopped_short_is_refused(start):
    prefill, decode = (start(role, layers=HYBRID) for role in ("producer", "consumer"))
    decode.add("d", [*PROMPT, 7], prefill.prefill("p", PROMPT))
    settle(prefill, decode)
    assert_policy_applied(decode, "fail")


def test_losing_one_stage_fails_the_load_of_every_group(start, policy):
    prefill = start("producer", layers=HYBRID, stages=[1, 3], lease=0.5)
    decode = start("consumer", layers=HYBRID, policy=policy)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    prefill.workers[0].connector.shutdown()
    settle(prefill, decode)
    assert_policy_applied(decode, policy)
