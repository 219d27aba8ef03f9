import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import towline

ROOT = Path(__file__).parents[2]


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("TOWLINE_")]:
        if not name.startswith("TOWLINE_TEST_"):
            del os.environ[name]
    os.environ["TOWLINE_TOKEN"] = "test"


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.2,  # This makes the output depend on the whole prompt.
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "llama"
    llama.save_pretrained(path)
    return str(path)


@pytest.fixture(scope="session")
def address(folder):
    """Gives the address of a pool that has the checkpoint as `llama`."""
    command = [ROOT / ".venv/bin/towline", "serve", f"llama={folder}", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
        yield node.stdout.readline().split()[-1]
        node.kill()


@pytest.fixture
def pool(address):
    with towline.Pool(address) as client:
        yield client
