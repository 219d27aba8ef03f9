"""Tests engines under `external_launcher`, where each rank has a scheduler. Ranks are threads."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from handoffs import DECODED, PROMPT, assert_policy_applied
from handoffs import policy as policy
from handoffs import start as start
from instance import run, settle

import towline

LAUNCHED = {"distributed_executor_backend": "external_launcher"}


class Launched:
    """Two ranks, which run the same program and must schedule the same batches."""

    def __init__(self, start, role, **options):
        shared = {"barrier": threading.Barrier(2, timeout=10), "slots": [b""] * 2}
        groups = [SimpleNamespace(rank=rank, size=lambda: 2, **shared) for rank in range(2)]
        self.ranks = [start(role, ranks=2, parallel=LAUNCHED, group=x, **options) for x in groups]
        self.each(lambda rank: rank.shake_hands())

    def each(self, function):
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(function, self.ranks))

    def add(self, name, *arguments, **options):
        # vLLM gives a request another id on each rank.
        for rank, suffix in zip(self.ranks, ["", "-other"], strict=True):
            rank.add(name + suffix, *arguments, **options)

    def step(self):
        self.each(lambda rank: rank.step())
        one, other = self.ranks
        assert {f"{name}-other": count for name, count in one.computed.items()} == other.computed
        assert one.blocks_in_use == other.blocks_in_use

    @property
    def idle(self):
        return all(rank.idle for rank in self.ranks)

    @property
    def blocks_in_use(self):
        return sum(rank.blocks_in_use for rank in self.ranks)


@pytest.fixture(autouse=True)
def gather_between_threads(monkeypatch):
    def gather(gathered, own, group):
        group.slots[group.rank] = pickle.dumps(own)
        group.barrier.wait()
        gathered[:] = map(pickle.loads, group.slots)
        group.barrier.wait()

    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    # vLLM keeps this in a global, which the threads would otherwise take from each other.
    monkeypatch.setattr("vllm.v1.worker.gpu.kv_connector.is_forward_context_available", lambda: 1)
    monkeypatch.setattr("vllm.v1.worker.gpu.kv_connector.get_forward_context", lambda: None)


@pytest.mark.parametrize("settings", [{}, {"label": "v1"}, {"overlap": True}], ids=str)
def test_both_sides_hand_off_before_and_after_an_update(start, settings):
    prefill, decode = (Launched(start, role, **settings) for role in ("producer", "consumer"))
    for first in (0, 3):
        for number in range(first, first + 3):
            name, prompt = f"r{number}", [number, *PROMPT]
            prefill.add(name, prompt, {"do_remote_decode": True}, new_tokens=1)
            run([prefill, decode], until=lambda name=name: name in prefill.ranks[0].finished)
            params = prefill.ranks[0].finished[name].kv_transfer_params
            assert params == prefill.ranks[1].finished[f"{name}-other"].kv_transfer_params
            decode.add(name, prompt, params)
        settle(prefill, decode)
        for side in (prefill, decode):
            for rank in side.ranks:
                rank.apply_model(lambda model: model.weight.data.mul_(2))
    assert list(decode.ranks[0].computed.values()) == [DECODED] * 6


def test_a_load_that_fails_early_on_one_rank_fails_on_both(start, policy):
    prefill, decode = start("producer", ranks=2), Launched(start, "consumer", policy=policy)
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    decode.step()
    connector = decode.ranks[1].workers[0].connector
    connector.unregister_kv_caches()  # This cancels the rank's pull.
    connector.restore_kv_caches()
    for _ in range(3):
        decode.step()
    settle(prefill, decode)
    assert_policy_applied(decode.ranks[0], policy)


def test_data_parallel_engines_of_one_rank_hand_off(start):
    parallel = LAUNCHED | {"data_parallel_size": 2, "world_size": 2}
    prefill, decode = (start(role, parallel=parallel) for role in ("producer", "consumer"))
    decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    settle(prefill, decode)
    assert decode.computed["d"] == DECODED


def test_pipeline_stages_are_refused(start):
    with pytest.raises(towline.InvalidArgumentError, match="external_launcher"):
        start("consumer", stages=[1, 1], parallel=LAUNCHED)
