"""Updates whole engines from a trainer of two ranks, and compares their tokens to transformers'."""

import copy
import re

import pytest
import torch
from tiny_models import KINDS, ON_STAND_INS, build, reference_tokens
from trainer import Trainer
from vllm import LLM, SamplingParams
from vllm.distributed.weight_transfer import LLMWeightSyncClient

PROMPT = list(range(3, 80))


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    ranks = Trainer(tmp_path_factory.mktemp("trainer") / "store")
    yield ranks
    ranks.close()


@pytest.fixture
def start(tmp_path, request, monkeypatch):
    monkeypatch.setenv("TOWLINE_BACKEND", "tcp")  # Changes are always faster on this path.

    def start(model, **settings):
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(tmp_path / "model")
        engine = LLM(
            str(tmp_path / "model"),
            skip_tokenizer_init=True,
            weight_transfer_config={"backend": "towline"},
            worker_extension_cls="probe.Probe",
            **ON_STAND_INS | settings,
        )
        request.addfinalizer(engine.llm_engine.engine_core.shutdown)
        return engine

    return start


def tokens_of(engine):
    engine.reset_prefix_cache()
    sampling = SamplingParams(temperature=0, max_tokens=8)
    [output] = engine.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    return list(output.outputs[0].token_ids)


def from_pool(address, name):
    return {"load_format": "towline", "model_loader_extra_config": {"pool": address, "name": name}}


@torch.no_grad()
def stepped(model):
    """Returns a copy with about one element in a hundred changed, enough to give other tokens."""
    changed = copy.deepcopy(model)
    for parameter in changed.parameters():
        parameter.add_(torch.randn_like(parameter) * (torch.rand_like(parameter) < 0.01))
    assert reference_tokens(changed, PROMPT) != reference_tokens(model, PROMPT)
    return changed


def test_a_source_that_gathers_keeps_its_ranks_in_step(trainer, pool, address):
    for rank in range(2):
        errors = trainer.errors_of("publish_gathered", address, "gathered", rank)
        assert all("injected" in error for error in errors)
    assert "gathered" not in pool
    trainer.run("publish_gathered", address, "gathered", None)
    shared = {"a": [0, 1], "b": [10, 11], "c": [20, 21], "d": [30, 31]}
    published = {name: each.tolist() for name, each in pool.pull("gathered").items()}
    assert published == {"scale": 7, "own": [1, 1], **shared}


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_follow_three_updates(start, trainer, pool, address, capfd, kind):
    model, name = build(kind), f"two-ranks-{kind}"
    size = sum(each.nbytes for each in model.parameters())
    pool.publish(name, model.state_dict())
    engine = start(model, tensor_parallel_size=2, **from_pool(address, name))
    assert tokens_of(engine) == reference_tokens(model, PROMPT)
    held = engine.collective_rpc("bytes_held")
    assert max(held) < 0.52 * size
    loaded = re.findall(r"Loaded version 1 of \S+ with (\d+) bytes", capfd.readouterr().out)
    # The hybrid's ranks each read the other's half of one small vector.
    assert list(map(int, loaded)) == pytest.approx(held, abs=16)

    trainer.client = LLMWeightSyncClient(engine)
    trainer.run("begin", address, name, kind, kind == "moe")
    received = []
    for version in range(2, 5):
        model = stepped(model)
        trainer.run("send", model.state_dict())
        assert tokens_of(engine) == reference_tokens(model, PROMPT)
        assert engine.get_weight_version() == str(version)
        received.append(engine.collective_rpc("bytes_received"))
    assert received[0] == pytest.approx(held, abs=16)
    if kind != "moe":  # The CPU's kernel reorders experts, so changes cannot be added to those.
        assert max(received[1] + received[2]) < size / 50

    pool.publish(name, (model := build(kind, seed=1)).state_dict())
    assert engine.collective_rpc("bytes_to_reload") == pytest.approx(held, abs=16)
    assert tokens_of(engine) == reference_tokens(model, PROMPT)


def test_engines_fail_leave_and_join_between_updates(start, trainer, pool, address):
    model = build("moe")
    first = start(model, load_format="dummy", pipeline_parallel_size=2)
    trainer.client = LLMWeightSyncClient(first)
    trainer.run("begin", address, "changing-workers", "moe", False)

    first.collective_rpc("fail_once", args=(1,))
    errors = trainer.errors_of("send", model.state_dict())
    assert all("injected" in error for error in errors)
    # Finishing may run collectives, so the rank that did not fail must not have begun it.
    assert first.collective_rpc("reloads_finished") == [0, 0]
    trainer.run("update_workers")
    assert tokens_of(first) == reference_tokens(model, PROMPT)

    pool.publish("changing-workers", (model := build("moe", seed=1)).state_dict())
    first.collective_rpc("open_older_once", args=(0,))
    first.start_weight_update()
    first.update_weights({"update_info": {"name": "changing-workers"}})
    first.finish_weight_update()
    assert tokens_of(first) == reference_tokens(model, PROMPT)

    first.llm_engine.engine_core.shutdown()
    model = stepped(model)
    assert all("EngineDead" in error for error in trainer.errors_of("send", model.state_dict()))

    # This engine is sharded in another way, and started after the trainer.
    second = start(model, load_format="dummy", tensor_parallel_size=2, enable_expert_parallel=True)
    second.collective_rpc("route_to_own_experts")
    trainer.client = LLMWeightSyncClient(second)
    trainer.run("update_workers")
    assert second.collective_rpc("bytes_received") == second.collective_rpc("bytes_held")
    assert tokens_of(second) == reference_tokens(model, PROMPT)
    trainer.run("send", (model := stepped(model)).state_dict())
    assert tokens_of(second) == reference_tokens(model, PROMPT)
