"""Tests the loader beside vLLM's default one, on the same checkpoint."""

import copy
import os
import shutil
import subprocess
import weakref
from pathlib import Path
from types import SimpleNamespace

import in_process
import pytest
import tiny_models
import torch
import transformers
from in_process import assert_equal, load, one_rank  # noqa: F401
from vllm.config import LoadConfig, SpeculativeConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.model_executor.model_loader.reload import weight_update_active
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.tokenizers import cached_tokenizer_from_config

import towline
from towline.integrations.vllm import model_folder
from towline.integrations.vllm.__main__ import main


@pytest.fixture
def configure(folder, address):
    def configure(load_format="towline", dtype="float32", **settings):
        extra = {"pool": address, **settings} if load_format != "auto" else {}
        return in_process.configure(
            folder, dtype=dtype, load_format=load_format, model_loader_extra_config=extra
        )

    return configure


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "towline.integrations.vllm._folder.envs", SimpleNamespace(VLLM_CACHE_ROOT=tmp_path)
    )


@pytest.fixture
def push(root, address, tmp_path):
    def push(name, model):
        path = tmp_path / name
        model.save_pretrained(path)
        command = [root / ".venv/bin/towline", "push", name, path, "--pool", address]
        subprocess.run(command, check=True)
        return str(path)

    return push


def stream(config):
    return get_model_loader(config.load_config).get_all_weights(config.model_config, None)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("batch_bytes", [1, 300_000, 1 << 30])
def test_the_model_equals_the_default_loaders(configure, dtype, batch_bytes):
    ours = load(configure(dtype=dtype, batch_bytes=batch_bytes))
    assert_equal(ours.state_dict(), load(configure("auto", dtype)).state_dict())


def test_tensors_that_are_kept_stay_as_they_were(configure, llama):
    assert_equal(dict(stream(configure(batch_bytes=300_000))), dict(llama.state_dict()))


def test_it_holds_one_batch_at_a_time(configure, monkeypatch):
    read, alive, held = towline.Weights.read, weakref.WeakSet(), []

    def counting(weights, into):
        alive.update(tensor.untyped_storage() for tensor in into.values())
        held.append(sum(storage.nbytes() for storage in alive))
        read(weights, into)

    monkeypatch.setattr(towline.Weights, "read", counting)
    for _, tensor in stream(configure(batch_bytes=300_000)):
        del tensor
    assert len(held) > 5
    assert max(held) <= 300_000


def test_a_load_stays_with_its_version(configure, pool, llama):
    first = dict(llama.state_dict())
    second = {name: tensor + 1 for name, tensor in first.items()}
    pool.publish("changing", first)
    under_way = stream(configure(name="changing", batch_bytes=1))
    begun = next(under_way)
    version = pool.publish("changing", second, keep=1)
    assert_equal(dict([begun, *under_way]), first)
    pool.publish("changing", first)
    assert_equal(dict(stream(configure(name="changing", version=version))), second)


def test_what_is_missing_is_named(configure, pool, llama):
    with pytest.raises(towline.NotFoundError, match="absent"):
        load(configure(name="absent"))
    partial = dict(llama.state_dict())
    del partial["model.norm.weight"]
    pool.publish("partial", partial)
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        load(configure(name="partial"))


def pooled(path, address, **settings):
    extra = {"pool": address, **settings.pop("extra", {})}
    return in_process.configure(
        path, load_format="towline", model_loader_extra_config=extra, **settings
    )


@pytest.mark.parametrize(
    ("kind", "settings", "whole"),
    [
        ("dense", {"tie_word_embeddings": True, "vocab_size": 250}, []),
        ("moe", {}, []),
        ("hybrid", {}, ["model.layers.0.mamba.A_log"]),  # vLLM's loader computes with this one.
    ],
)
def test_only_what_cannot_be_planned_is_read_whole(push, address, kind, settings, whole):
    path = push(f"planned-{kind}", tiny_models.build(kind, **settings))
    with in_process.whole_reads() as read:
        ours = load(pooled(path, address))
    assert read == whole
    assert_equal(ours.state_dict(), load(in_process.configure(path)).state_dict())


def test_layerwise_mode_reads_whole_tensors(configure, llama, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    with in_process.whole_reads() as read:
        ours = load(configure())
    assert read == sorted(llama.state_dict())
    assert_equal(ours.state_dict(), load(configure("auto")).state_dict())


def test_a_model_that_keeps_a_tensor_gets_its_values(configure, llama, monkeypatch):
    kind = type(load(configure()))
    load_weights = kind.load_weights

    def keeping(model, weights):
        weights = dict(weights)
        model.kept = weights["model.norm.weight"]
        return load_weights(model, weights.items())

    monkeypatch.setattr(kind, "load_weights", keeping)
    assert_equal(load(configure()).kept, llama.model.norm.weight.data)


def test_a_reload_takes_the_newest_version(push, pool, address):
    config = pooled(push("reloaded", tiny_models.build("moe")), address)
    model = load(config)
    newer = push("reloaded", tiny_models.build("moe", seed=1))
    with in_process.whole_reads() as read, set_current_vllm_config(config):
        reload_weights(config, model, None, None, True)
    assert read == []
    assert_equal(model.state_dict(), load(in_process.configure(newer)).state_dict())


def load_draft(config, path, **speculative):
    # The CPU's runner refuses speculation, so the draft is loaded here as the GPU's runner does.
    config.speculative_config = SpeculativeConfig(
        model=path,
        method="draft_model",
        num_speculative_tokens=2,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
        **speculative,
    )
    drafting = copy.copy(config)
    drafting.model_config = config.speculative_config.draft_model_config
    with set_current_vllm_config(drafting):
        return get_model(
            vllm_config=drafting, prefix="draft", load_config=get_draft_load_config(drafting)
        )


def test_a_draft_of_the_same_name_takes_its_targets_version(push, pool, address):
    path = push("shared", tiny_models.build("hybrid"))
    config = pooled(path, address, extra={"draft_name": "shared"})
    target = load(config)
    newer = push("shared", tiny_models.build("hybrid", seed=1))
    with in_process.whole_reads() as read:
        assert_equal(load_draft(config, path).state_dict(), target.state_dict())
    # The hybrid needs `load_weights` for one tensor, so a draft is given all in that one call.
    assert len(read) == len(pool["shared"].specs())
    pool.remove("shared", 1)
    config = pooled(path, address, extra={"draft_name": "shared"})
    expected = load(in_process.configure(newer))
    assert_equal(load_draft(config, path).state_dict(), expected.state_dict())


def test_a_first_load_is_not_taken_for_an_update(configure, monkeypatch):
    kind = type(load(configure()))
    load_weights, seen = kind.load_weights, []

    def noting(model, weights):
        seen.append(weight_update_active())
        return load_weights(model, weights)

    monkeypatch.setattr(kind, "load_weights", noting)
    load(configure())
    assert seen == [False]


def test_a_model_that_replaces_parameters_is_told_the_way_out(configure, llama, monkeypatch):
    kind = type(load(configure()))
    load_weights = kind.load_weights

    def packing(model, weights):
        loaded = load_weights(model, weights)
        model.lm_head.weight.data = model.lm_head.weight.data.clone()
        del model.model.norm.weight
        return loaded

    monkeypatch.setattr(kind, "load_weights", packing)
    with pytest.raises(towline.InvalidArgumentError, match="VLLM_RELOAD_MODE=layerwise"):
        load(configure())
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    assert_equal(load(configure()).lm_head.weight.data, llama.lm_head.weight.data)


@pytest.mark.parametrize("chosen_by", ["folder", "draft_name", "draft_load_config"])
def test_a_draft_gets_its_own_checkpoint(push, pool, address, folder, chosen_by):
    path = push("small", tiny_models.build("dense", seed=1))
    other = push("other-small", tiny_models.build("dense", seed=2))
    extra, speculative = {"name": "llama", "version": 1}, {}
    if chosen_by == "draft_name":
        extra["draft_name"] = "other-small"
    elif chosen_by == "draft_load_config":
        own = {"pool": address, "name": "other-small"}
        speculative[chosen_by] = LoadConfig(load_format="towline", model_loader_extra_config=own)
    config = pooled(folder, address, extra=extra)
    draft = load_draft(config, path, **speculative)
    expected = load(in_process.configure(path if chosen_by == "folder" else other))
    assert_equal(draft.state_dict(), expected.state_dict())
    assert_equal(load(config).state_dict(), load(in_process.configure(folder)).state_dict())


def test_configuration_and_tokenizer_come_from_the_pool(push, pool, address, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["TOWLINE_TEST_GPT2"])
    tokenizer.save_pretrained(tmp_path / "complete")
    model = tiny_models.build("dense")
    # vLLM finds the head in the checkpoint's header, and then does not believe this setting.
    model.config.tie_word_embeddings = True
    path = push("complete", model)
    expected = load(in_process.configure(path)).state_dict()
    assert not torch.equal(expected["lm_head.weight"], expected["model.embed_tokens.weight"])
    shutil.rmtree(path)
    pool.publish("complete", model.state_dict())  # The newest version has no files.

    link = tmp_path / "link"
    for _ in range(2):
        main(["complete", str(link), "--pool", address])
    config = in_process.configure(str(link), load_format="towline", skip_tokenizer_init=False)
    assert_equal(load(config).state_dict(), expected)
    assert cached_tokenizer_from_config(config.model_config).encode(
        "A towline"
    ) == tokenizer.encode("A towline")


def test_the_folder_needs_a_configuration_and_replaces_nothing(pool, address, llama, folder):
    pool.publish("bare", llama.state_dict())
    with pytest.raises(towline.NotFoundError, match="'bare' with a configuration"):
        model_folder("bare", address)
    before = {path: path.read_bytes() for path in Path(folder).iterdir()}
    with pytest.raises(SystemExit, match="is not a link that this command made"):
        main(["llama", folder, "--pool", address])
    assert {path: path.read_bytes() for path in Path(folder).iterdir()} == before
