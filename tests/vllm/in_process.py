"""Builds vLLM's models in the test's own process, as its only rank."""

import contextlib
import gc
from unittest import mock

import pytest
import tiny_models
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


def configure(folder, **settings):
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32"}
    return EngineArgs(str(folder), **defaults | settings).create_engine_config()


@pytest.fixture(autouse=True)
def one_rank(tmp_path):
    # vLLM makes the experts' group only if the model that it is started for has experts.
    model = tiny_models.build("moe")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path / "first")
    with set_current_vllm_config(configure(tmp_path / "first")):
        init_distributed_environment(1, 0, f"file://{tmp_path}/ranks", 0, "gloo")
        initialize_model_parallel()
    gc.freeze()  # Each load collects garbage twice, which would take seconds.
    yield
    gc.unfreeze()
    destroy_model_parallel()
    destroy_distributed_environment()


def load(config):
    with set_current_vllm_config(config):
        return get_model_loader(config.load_config).load_model(config, config.model_config)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@contextlib.contextmanager
def whole_reads():
    """Yields a list that gets the name of each tensor that is read whole, for `load_weights`."""
    read, names = towline.Weights.read, []

    def recording(weights, into):
        names.extend(into)
        read(weights, into)

    with mock.patch.object(towline.Weights, "read", recording):
        yield names
