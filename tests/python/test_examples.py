"""Runs the demo, the examples and the benchmarks as a user would."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
from launching import torchrun


@pytest.fixture(autouse=True)
def deprecated_calls_fail(monkeypatch):
    kinds = ("DeprecationWarning", "FutureWarning")
    monkeypatch.setenv("PYTHONWARNINGS", ",".join(f"error::{kind}:__main__" for kind in kinds))


def run_demo(root, *arguments, **environment):
    command = [sys.executable, root / "examples/stream_model.py", "--tokens", "8", *arguments]
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True
    )


def test_a_chat_model_streams_bit_for_bit_within_its_memory_bound(root):
    result = run_demo(root)
    if "there seems to be no network" in result.stderr and "TOWLINE_TEST_STRICT" not in os.environ:
        pytest.skip("cannot download SmolLM2")
    assert result.returncode == 0, result.stderr
    assert "deprecated" not in result.stderr
    assert "A towline is a" in result.stdout
    assert re.search(r"logits +equal the resident model's", result.stdout)
    assert "2 slots of 7, and 54 outside the blocks" in result.stdout
    [growth] = re.findall(r"process grew by +(\d+) MiB", result.stdout)
    assert 2 * 7 + 54 <= int(growth) <= 2 * 7 + 54 + 64


def test_without_a_network_the_demo_says_so(root, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{unused.getsockname()[1]}"
        result = run_demo(root, HF_ENDPOINT=hub, HF_HOME=str(tmp_path))
    assert result.returncode == 1
    assert "no network" in result.stderr
    assert "./dev demo FOLDER" in result.stderr
    assert "Traceback" not in result.stderr


def test_fsdp2_trainers_update_three_workers_at_each_step(root, node):
    printed = torchrun(root / "examples/update_workers.py", "--pool", node.address, ranks=5)
    updates = sorted(re.findall(r"worker (\d): version (\d) is bit-equal", printed))
    assert updates == [(worker, version) for worker in "012" for version in "123"]


def test_gpt2_decodes_what_another_process_prefilled(root):
    command = [sys.executable, root / "examples/prefill_decode.py", "--tokens", "8"]
    result = subprocess.run(command, capture_output=True, text=True)
    if "couldn't connect" in result.stderr and "TOWLINE_TEST_STRICT" not in os.environ:
        pytest.skip("cannot download GPT-2")
    assert result.returncode == 0, result.stderr
    assert "deprecated" not in result.stderr  # transformers also logs some deprecations.
    assert "All 8 tokens are those that one process generates" in result.stdout


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "last_row"),
    [
        ("handoff", "As they"),
        ("transferqueue", "`tcp`"),
        ("growth", "Revoking"),
        ("restarts", "One bare sync"),
        ("transposing", "Images to channels-last, fp32 | `tcp`"),
    ],
)
def test_the_serving_benchmarks_run(root, name, last_row):
    command = [sys.executable, root / f"bench/{name}.py", "--samples", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    if "needs a network namespace" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    assert last_row in done.stdout


@pytest.mark.full
def test_the_benchmark_runs_and_says_which_peers_are_missing(root, tmp_path):
    (tmp_path / "dev").symlink_to(root / "build/dev")
    # The folders are empty, and exist so that neither peer is downloaded.
    for peer in ("NIXL", "Mooncake"):
        (tmp_path / "peers" / peer).mkdir(parents=True)
    command = [sys.executable, root / "bench/run.py", "--build", tmp_path]
    subprocess.run([*command, "ping", "--path", "tcp", "--samples", "1"], check=True)

    [heat] = json.loads((tmp_path / "bench/results.json").read_text())["heats"]
    assert list(heat["figures"]) == ["Towline", "Gloo", "bare sockets"]
    assert all(figure["median"] > 0 for figure in heat["figures"].values())
    assert heat["verdicts"]["Towline"]["met"] is None
    table = (tmp_path / "bench/results.md").read_text()
    for peer in ("NIXL", "Mooncake"):
        assert re.search(f"{peer} is missing from .*(No module named|network namespace)", table)
    assert "Loopback TCP" in (tmp_path / "bench/results.svg").read_text()
