"""Tests the loader beside vLLM's default one, on the same checkpoint."""

import weakref

import pytest
import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.model_executor.model_loader import get_model_loader

import towline


@pytest.fixture
def configure(folder, address):
    def configure(load_format="towline", dtype="float32", **settings):
        return EngineArgs(
            folder,
            skip_tokenizer_init=True,
            enforce_eager=True,
            dtype=dtype,
            load_format=load_format,
            model_loader_extra_config={"pool": address, **settings}
            if load_format != "auto"
            else {},
        ).create_engine_config()

    return configure


@pytest.fixture(autouse=True)
def one_rank(configure, tmp_path):
    with set_current_vllm_config(configure()):
        init_distributed_environment(1, 0, f"file://{tmp_path}/ranks", 0, "gloo")
        initialize_model_parallel()
    yield
    destroy_model_parallel()
    destroy_distributed_environment()


def load(config):
    with set_current_vllm_config(config):
        return get_model_loader(config.load_config).load_model(config, config.model_config)


def stream(config):
    return get_model_loader(config.load_config).get_all_weights(config.model_config, None)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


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
