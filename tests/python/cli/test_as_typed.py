"""Tests addresses, sizes, paths and files as people type them, and a plain user's limits."""

import json
import os
import resource
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from launching import COMMAND
from tensors import assert_same

import towline


@pytest.mark.parametrize("form", ["localhost:{}", " 127.0.0.1:{}\n", "127.0.0.1:{}/", ":{}"])
def test_addresses(node, command, form):
    address = form.format(node.address.split(":")[1])
    assert towline.Pool(address).list() == []
    assert command("ls", "--pool", address).returncode == 0


@pytest.mark.parametrize("host", ["127.77.0.1", "::1", "[::1]"])
def test_a_missing_port_is_7700(start_node, command, host):
    bare = host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((bare, 7700), family=family).close()
    except OSError as error:
        pytest.skip(f"cannot listen there: {error}")
    node = start_node(listen=host)
    assert node.address == (f"[{bare}]:7700" if ":" in host else f"{host}:7700")
    assert towline.Pool(host).publish("m", torch.ones(3)) == 1
    assert command("doctor", host).returncode == 0


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [("20GiB", 20 << 30), ("20 gb", 20 * 10**9), ("1.5G", 3 << 29), ("4096", 4096)],
)
def test_sizes(start_node, size, nbytes):
    [node] = towline.Pool(start_node("--capacity", size).address).nodes()
    assert node.capacity == nbytes


def test_paths_with_a_trailing_slash(start_node, command, tmp_path, monkeypatch):
    tensors = {"w": torch.randn(3)}
    monkeypatch.setenv("HOME", str(tmp_path))
    towline.save(tensors, f"{tmp_path}/my model/")
    monkeypatch.setenv("TOWLINE_POOL", start_node("m=~/my model/").address)
    assert command("push", "m", f"{tmp_path}/my model//").returncode == 0
    assert command("pull", "m", "-o", f"{tmp_path}/new/out/").returncode == 0
    assert_same(towline.load(f"{tmp_path}/new/out/"), tensors)


@pytest.mark.parametrize("saved", [b"test\n", b"test\r\n", b"\xef\xbb\xbftest\r\n"])
def test_token_files(node, command, tmp_path, monkeypatch, saved):
    path = tmp_path / "towline/token"
    path.parent.mkdir()
    path.write_bytes(saved)
    monkeypatch.setenv("TOWLINE_TOKEN", "another")
    assert towline.Pool(node.address, token_file=path).list() == []
    monkeypatch.delenv("TOWLINE_TOKEN")
    assert command("ls", "--pool", node.address, TOWLINE_TOKEN_FILE=str(path)).returncode == 0
    path.chmod(0o600)
    assert command("ls", "--pool", node.address, XDG_CONFIG_HOME=str(tmp_path)).returncode == 0


def test_a_token_file_of_no_use_is_named(tmp_path):
    path = tmp_path / "secret"
    with pytest.raises(towline.NotFoundError, match="secret'"):
        towline.Agent(token_file=path)
    for saved, cause in [(b"\n", "is empty"), ("test".encode("utf-16"), "save it as UTF-8")]:
        path.write_bytes(saved)
        with pytest.raises(towline.FormatError, match=cause):
            towline.Agent(token_file=path)


def test_an_index_saved_on_windows(tmp_path):
    tensors = {"é": torch.randn(3), "b": torch.arange(5)}
    towline.save(tensors, tmp_path / "shards", max_shard_size=1)
    index = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())
    index["weight_map"] = {name: f"shards\\{file}" for name, file in index["weight_map"].items()}
    saved = json.dumps(index, indent=2, ensure_ascii=False)
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(saved, encoding="utf-8-sig", newline="\r\n")
    assert_same(towline.load(tmp_path), tensors)
    path.write_text(saved.replace("shards", ".."))
    with pytest.raises(towline.FormatError, match="outside its folder"):
        towline.load(tmp_path)
    path.write_text(saved, encoding="utf-16")
    with pytest.raises(towline.FormatError, match="save it as UTF-8"):
        towline.load(tmp_path)


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_plain_user_with_no_set_up(backend):
    def as_plain_user():
        limit = min(8 << 20, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] % (1 << 63))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
        if os.getuid() == 0:
            os.setuid(65534)

    tensors = {"w": torch.randn(8 << 20)}
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o777)
        command = shutil.copy(COMMAND, home)
        towline.save(tensors, f"{home}/in")
        how = {"env": {"HOME": home, "TOWLINE_BACKEND": backend}, "cwd": home, "text": True}
        how["preexec_fn"] = as_plain_user
        serve = [command, "serve", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, **how) as node:
            try:
                pool = ["--pool", node.stdout.readline().split()[-1]]
                for arguments in (["push", "m", "in"], ["pull", "m", "-o", "out"]):
                    printed = subprocess.check_output([command, *arguments, *pool], **how)
                    assert printed.endswith(f"over {backend}\n")
            finally:
                node.kill()
        assert_same(towline.load(f"{home}/out"), tensors)
