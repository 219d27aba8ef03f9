import json
import signal

import pytest
import safetensors.torch as reference
import torch
from tensors import assert_same

import towline


@pytest.fixture
def checkpoint(tmp_path):
    path = tmp_path / "a b=c.safetensors"
    reference.save_file({"w": torch.randn(100, 10), "b": torch.arange(3)}, path)
    return path


def test_serve_push_ls_pull_rm(start_node, command, checkpoint, tmp_path):
    node = start_node(f"first={checkpoint}")

    def ask(*arguments):
        result = command(*arguments, "--pool", node.address, "--json")
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    assert ask("push", "first", checkpoint, "--backend", "tcp")["version"] == 2
    assert [(v["name"], v["version"], v["tensors"]) for v in ask("ls")] == [
        ("first", 1, 2),
        ("first", 2, 2),
    ]
    assert ask("pull", "first", "-o", tmp_path / "out", "--version", 1)["version"] == 1
    assert_same(
        reference.load_file(tmp_path / "out/model.safetensors"), reference.load_file(checkpoint)
    )
    assert len(ask("rm", "first", "--version", 1)) == len(ask("rm", "first")) == 1
    assert ask("ls") == []

    node.process.send_signal(signal.SIGTERM)
    assert node.process.wait(30) == 0


def test_a_name_stays_text(node, command, checkpoint):
    name = "../x\n\x1b[2J$(id) é"
    assert command("push", name, checkpoint, TOWLINE_POOL=node.address).returncode == 0
    _, row = command("ls", TOWLINE_POOL=node.address).stdout.splitlines()
    assert row.startswith(r"../x\x0a\x1b[2J$(id) é")
    assert json.loads(command("ls", "--json", TOWLINE_POOL=node.address).stdout)[0]["name"] == name


def test_each_failure_is_one_line_with_its_cause(start_node, command, checkpoint, tmp_path):
    node = start_node("--capacity", "1KiB")
    cut = tmp_path / "cut.safetensors"
    cut.write_bytes(checkpoint.read_bytes()[:-1])
    for arguments, environment, cause in [
        (["pull", "ghost", "-o", tmp_path / "out"], {}, "the pool has no 'ghost'"),
        (["rm", "ghost"], {}, "the pool has no 'ghost'"),
        (["push", "m", cut], {}, "cut.safetensors': it is cut short"),
        (["push", "m", checkpoint], {}, "the pool is full"),
        (["ls"], {"TOWLINE_TOKEN": "wrong"}, "refused the token"),
        (["ls", "--backend", "pigeon"], {}, "no backend 'pigeon'"),
        (["serve", f"m={cut}"], {}, "cut short"),
        (["serve", checkpoint.parent], {}, "is not NAME=PATH"),
        (["serve", "--listen", node.address], {}, "already in use"),
    ]:
        result = command(*arguments, TOWLINE_POOL=node.address, **environment)
        mistyped = cause in ("no backend 'pigeon'", "is not NAME=PATH")
        assert (result.returncode, result.stdout) == (2 if mistyped else 1, "")
        [line] = result.stderr.splitlines()
        assert cause in line
    assert not (tmp_path / "out").exists()


def test_usage(command):
    assert command().returncode == command("pull", "m").returncode == 2
    assert "--backend" in command("pull", "--help").stdout


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_bench_measures_the_path_to_a_listener(start_node, command, backend):
    listener = start_node("--size", "8MiB", verb="bench")
    report = json.loads(command("bench", listener.address, "--backend", backend, "--json").stdout)
    assert report["backend"] == backend
    sizes = {name: result["bytes"] for name, result in report["results"].items()}
    assert sizes == {"read": 8 << 20, "write": 8 << 20, "pages": 2 << 20, "ping": 4096}
    assert all(0 < r["least"] <= r["seconds"] <= r["most"] for r in report["results"].values())
    assert f"over {backend}, " in command("bench", listener.address, "--backend", backend).stdout


def test_bench_says_what_is_wrong(node, command):
    assert "but not a `towline bench`" in command("bench", node.address).stderr
    assert "at least 1 MiB" in command("bench", "--size", "5").stderr
    assert "excludes" in command("bench", node.address, "--size", "8MiB").stderr

    with towline.Agent() as impostor:
        impostor.expose("towline.bench.rows", torch.tensor([[256] * 512], dtype=torch.uint64))
        impostor.expose("towline.bench.source", torch.zeros(256, 512, dtype=torch.uint64))
        result = command("bench", impostor.address)
    assert (result.returncode, result.stdout) == (1, "")
    assert "wrong bytes" in result.stderr


def test_the_pool_flag_wins_over_the_variable(start_node, command, tmp_path):
    named, other = start_node(), start_node()
    towline.save(torch.ones(1), tmp_path / "in")
    out = tmp_path / "out"
    for words in (
        ["push", "m", tmp_path / "in"],
        ["ls", "m"],
        ["pull", "m", "-o", out],
        ["rm", "m"],
    ):
        assert command(*words, "--pool", named.address, TOWLINE_POOL=other.address).returncode == 0
        assert "no 'm'" in command("ls", "m", TOWLINE_POOL=other.address).stderr
