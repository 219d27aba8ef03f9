"""Runs the README and the examples of the released commit, unchanged, on today's Towline."""

import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from guides import blocks_of
from hub import downloaded
from installed import run
from launching import torchrun
from tensors import assert_same

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
RELEASED = "c4ad334"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
    return folder


@pytest.fixture
def readmes_code(released):
    blocks = blocks_of((released / "README.md").read_text())
    return [code for language, code in blocks if language == "python"]


def test_the_readmes_code(readmes_code, start_node, tmp_path, monkeypatch):
    config = transformers.GPT2Config(n_layer=3, n_embd=16, n_head=2)
    resident = transformers.GPT2LMHeadModel(config).eval()
    resident.save_pretrained(tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)
    node = start_node("gpt2=gpt2/")
    names = {}
    for code in readmes_code[:-1]:
        exec(code.replace("127.0.0.1:7700", node.address), names)
    assert torch.equal(names["logits"], resident(torch.tensor([[15496, 995]])).logits)
    assert names["copy"].tolist() == [0, 1, 2, 3]
    assert_same(names["serving"].state_dict(), names["trained"].state_dict())
    assert torch.equal(names["mine"][:, :, :2], names["theirs"][:, :, [7, 3]])


def test_the_readmes_code_for_ranks(readmes_code, tmp_path, monkeypatch):
    vae = diffusers.AutoencoderKL(block_out_channels=[32])
    vae.save_pretrained(tmp_path / "vae")
    monkeypatch.chdir(tmp_path)
    report = "torch.save(image, __import__('os').environ['RANK'])"
    Path("rank.py").write_text(readmes_code[-1] + report)
    torchrun("rank.py", ranks=2)
    alone = vae.decode(torch.ones(1, 4, 32, 32)).sample
    for rank in "01":
        torch.testing.assert_close(torch.load(rank), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("stream_model", "equal the resident model's"), ("prefill_decode", "All 8 tokens are those")],
)
def test_an_example_with_gpt2(released, name, verdict):
    downloaded("openai-community/gpt2")
    assert verdict in run(sys.executable, released / f"examples/{name}.py", "--tokens", "8")


def test_the_examples_on_ranks(released, node, tmp_path):
    examples = released / "examples"
    assert torchrun(examples / "ranks.py").count("gathered 6 values, sum 3") == 3
    printed = torchrun(examples / "update_workers.py", "--pool", node.address, ranks=5)
    assert printed.count("is bit-equal") == 9
    arguments = "--output", tmp_path / "vae.png", "--model", tmp_path, "--size", "160"
    assert "exact: relative error" in torchrun(examples / "decode_vae.py", *arguments, ranks=2)


def test_the_cpp_examples(released, tmp_path):
    run("cmake", "--install", ROOT / "build/dev", "--prefix", tmp_path / "towline")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(released CXX)\nset(TOWLINE_TORCH ON)\n"
        f"find_package(towline REQUIRED)\nadd_subdirectory({released}/examples examples)\n"
    )
    found = [f"-DCMAKE_PREFIX_PATH={tmp_path}/towline", f"-DLibTorch_ROOT={torch.__path__[0]}"]
    run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build", *found)
    run("cmake", "--build", tmp_path / "build", "--parallel", "2")
    programs = tmp_path / "build/examples"
    assert "pass 3: output equal" in run(programs / "stream_module")
    assert torchrun("--no-python", programs / "ranks").count("gathered 6 values, sum 3") == 3
    assert "exact" in torchrun("--no-python", programs / "decode_vae", ranks=2)
