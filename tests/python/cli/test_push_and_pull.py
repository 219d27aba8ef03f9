"""Tests the commands that move checkpoints: progress, checksums, signals and leftover files."""

import contextlib
import os
import pty
import re
import resource
import signal

import pytest
import safetensors.torch as reference
import torch
from launching import eventually
from relay import Relay
from tensors import assert_same


@pytest.fixture
def tensors():
    return {"w": torch.randn(4 << 20), "b": torch.arange(3)}


@pytest.fixture
def checkpoint(tensors, tmp_path):
    reference.save_file(tensors, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


@pytest.fixture
def node(start_node, checkpoint):
    return start_node(f"m={checkpoint}")


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(
    node, start_command, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TOWLINE_POOL", node.address)

    def run(arguments, stderr):
        process = start_command(*arguments, **stderr)
        first = process.stdout.readline()
        if arguments[0] == "serve":
            process.terminate()
        assert process.wait() == 0
        assert re.fullmatch(r"(pushed|pulled|listening) [ -~]+\n", first)
        return process

    for arguments, steps in [
        (["serve", f"m={checkpoint}", "--listen", "127.0.0.1:0"], ["loading"]),
        (["push", "m", checkpoint], ["pushing"]),
        (["pull", "m", "-o", tmp_path / "out"], ["pulling"]),
    ]:
        assert run(arguments, {}).stderr.read() == ""
        screen, terminal = pty.openpty()
        run(arguments, {"stderr": terminal})
        os.close(terminal)
        shown = b""
        with open(screen, "rb", 0) as file, contextlib.suppress(OSError):
            while chunk := file.read(4096):
                shown += chunk
        ended = re.findall(r"(\w+) +\[#{20}\] 100% of 16.0 MiB, .*?/s\x1b\[K\r\n", shown.decode())
        assert ended == steps


def test_a_flipped_bit_fails_a_pull_and_keeps_the_old_file(node, command, over_tcp, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors").write_text("old")
    with Relay(node.address, flip=True) as relay:
        result = command("pull", "m", "-o", tmp_path / "out", "--pool", relay.address)
    assert (result.returncode, result.stdout) == (1, "")
    assert "checksums differ" in result.stderr
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["old"]


def test_a_flipped_bit_is_read_again_from_a_replica(
    node, start_node, pool, command, tensors, over_tcp, tmp_path
):
    start_node("--join", node.address)
    pool.publish("twice", tensors, replicas=2)
    with Relay(node.address, flip=True) as relay:
        result = command("pull", "twice", "-o", tmp_path / "out", "--pool", relay.address)
    assert result.returncode == 0, result.stderr
    assert "checksums differ" in result.stderr
    assert_same(reference.load_file(tmp_path / "out/model.safetensors"), tensors)


def test_a_flipped_bit_publishes_nothing(node, pool, command, checkpoint, over_tcp):
    with Relay(node.address, flip=True) as relay:
        result = command("push", "new", checkpoint, "--pool", relay.address)
    assert result.returncode == 1
    assert "checksums differ" in result.stderr
    assert "new" not in pool


def test_a_full_disk_leaves_no_file(node, start_command, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    out = tmp_path / "out"
    pull = start_command("pull", "m", "-o", out, "--pool", node.address, preexec_fn=limit_files)
    assert pull.wait() == 1
    assert "model.safetensors': File too large" in pull.stderr.read()
    assert list(out.iterdir()) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("verb", ["push", "pull"])
def test_a_signal_ends_a_stalled_transfer(
    node, pool, start_command, checkpoint, tmp_path, verb, stop
):
    arguments = ["new", checkpoint] if verb == "push" else ["m", "-o", tmp_path / "out"]
    settings = ["--backend", "tcp", "--peer-timeout", 600]
    with Relay(node.address, hold=True) as relay:
        process = start_command(verb, *arguments, "--pool", relay.address, *settings)
        assert relay.reached.wait(60)
        process.send_signal(stop)
        assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == -stop
    assert [info.name for info in pool.list()] == ["m"]
    assert not (tmp_path / "out").exists()


def test_ctrl_c_ends_a_pull_from_a_frozen_node(node, start_command, tmp_path):
    settings = ["--backend", "tcp", "--peer-timeout", 600]
    with Relay(node.address, hold=True) as relay:
        pull = start_command(
            "pull", "m", "-o", tmp_path / "out", "--pool", relay.address, *settings
        )
        assert relay.reached.wait(60)
        node.freeze()
        pull.send_signal(signal.SIGINT)
        assert pull.wait(60) == -signal.SIGINT


def test_ctrl_c_while_shards_are_written_leaves_none(pool, node, start_command, tmp_path):
    pool.publish("many", {str(index): torch.zeros(1) for index in range(20_000)})
    out = tmp_path / "out"
    pull = start_command("pull", "many", "-o", out, "--max-shard-size", 1, "--pool", node.address)
    eventually(lambda: out.exists() and any(out.iterdir()))
    pull.send_signal(signal.SIGINT)
    assert pull.wait(60) == -signal.SIGINT
    assert list(out.iterdir()) == []
