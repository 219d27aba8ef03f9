"""Tests nodes and directories that stop, crash and come back."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
from launching import eventually, free_ports
from tensors import assert_same

import towline

HERE = Path(__file__).parent
BRISK = "--peer-timeout", "3", "--drain-timeout", "1"


def step(value):
    return {
        "weight": torch.full((512, 512), float(value)),
        "bias": torch.full((512,), float(value)),
    }


def numbers(pool):
    return [info.version for info in pool.list()]


class Cluster:
    """Nodes on fixed ports, and so with data folders. Without etcd, the first has the directory."""

    def __init__(self, start_node, etcd):
        self.start_node, self.address, self.etcd = start_node, etcd, etcd
        self.nodes, self.lines = [], []

    def add(self, *arguments):
        listen = f"127.0.0.1:{free_ports(1)[0]}"
        self.lines.append([*arguments, *BRISK, *(["--join", self.address] if self.address else [])])
        self.nodes.append(self.start_node(*self.lines[-1], listen=listen))
        self.address = self.address or listen
        return self

    def start(self, index):
        self.nodes[index] = self.start_node(*self.lines[index], listen=self.nodes[index].address)

    def restart(self, index, how=signal.SIGTERM):
        assert self.nodes[index].stop(how) == (-how if how == signal.SIGKILL else 0)
        self.start(index)

    def connect(self):
        return towline.Pool(self.address, peer_timeout=3)


@pytest.fixture(params=["embedded", "etcd"])
def cluster(request, start_node, start_etcd):
    return Cluster(start_node, start_etcd(1)[1] if request.param == "etcd" else None)


@pytest.fixture
def embedded(start_node):
    return Cluster(start_node, None)


def test_a_node_that_stops_for_good_hands_over(cluster):
    with cluster.add().add().add("--data-dir", "none").connect() as pool:
        for value in range(10):
            pool.publish(f"m{value}", step(value), replicas=1)
        assert cluster.nodes[2].stop(signal.SIGINT) == 0
        for value in range(10):
            assert_same(pool.pull(f"m{value}"), step(value))


def test_a_rolling_restart_is_invisible_to_a_streamer(cluster):
    with cluster.add().add().add().connect() as pool:
        for replicas in (None, 1, 2, 3):
            pool.publish("m", step(replicas or 0), replicas=replicas)
        model = torch.nn.Sequential(torch.nn.Linear(512, 512))
        pool.publish("streamed", model.state_dict(), replicas=1)
        inputs = torch.rand(512)
        with torch.no_grad():
            expected = model(inputs)
            towline.offload(model, pool["streamed"])
            for index in (2, 1, 0):
                cluster.restart(index)
                assert torch.equal(model(inputs), expected)
        eventually(lambda: all(info.live_replicas >= info.replicas for info in pool.list()))
        for number in range(4):
            assert_same(pool.pull("m", number + 1), step(number))


def test_numbers_go_on_after_a_crash(cluster):
    with cluster.add().connect() as pool:
        for value in (1, 2, 3):
            pool.publish("m", step(value), keep=2, durable=value == 2)
    cluster.restart(0, signal.SIGKILL)
    with cluster.connect() as pool:
        assert [(info.version, info.live_replicas) for info in pool.list()] == [(2, 1), (3, 0)]
        assert "m" not in pool
        with pytest.raises(towline.TimeoutError, match="no running node holds all of version 3"):
            pool.wait("m", after=2, timeout=0.1)
        assert_same(pool.pull("m", 2), step(2))
        assert pool.publish("m", step(4)) == 4


def test_a_worker_gets_the_next_version_when_everything_is_lost(embedded):
    model = torch.nn.Linear(512, 512)
    reloader = towline.Reloader(model)
    with embedded.add("--data-dir", "none").connect() as worker:
        for value in range(1, 6):
            embedded.connect().publish("m", step(value), keep=2)
        reloader.reload(worker.wait("m"))
        embedded.restart(0, signal.SIGKILL)
        for value in (6, 7):
            assert embedded.connect().publish("m", step(value)) == value - 5
            reloader.reload(worker.wait("m", after=reloader.version, timeout=60))
            assert model.bias[0] == value
        with pytest.raises(towline.TimeoutError):
            worker.wait("m", after=reloader.version, timeout=0.1)


@pytest.mark.parametrize("data_dir", [[], ["--data-dir", "none"]])
def test_a_push_just_after_the_first_nodes_restart_drops_nothing(embedded, data_dir):
    embedded.add(*data_dir).add().add()
    for value in (1, 2, 3):
        embedded.connect().publish("m", step(value), replicas=2)
    for node in embedded.nodes[1:]:
        node.freeze()
    embedded.restart(0, signal.SIGKILL)
    with embedded.connect() as pool:
        assert pool.publish("m", step(4)) == (1 if data_dir else 4)
        for node in embedded.nodes[1:]:
            node.thaw()
        eventually(
            lambda: (
                [(i.version, i.live_replicas) for i in pool.list()]
                == [(n, 2) for n in (1, 2, 3, 4)]
            )
        )
        for value in (1, 2, 3, 4):
            assert_same(pool.pull("m", value), step(value))


@pytest.mark.parametrize("data_dir", [[], ["--data-dir", "none"]])
def test_what_was_removed_while_a_holder_was_paused_stays_removed(embedded, data_dir):
    with embedded.add(*data_dir).add().add().connect() as pool:
        for value in (1, 2):
            pool.publish("m", step(value), replicas=3)
        embedded.nodes[2].freeze()
        pool.remove("m", 2)
        eventually(lambda: len(pool.nodes()) == 2)
        embedded.restart(0, signal.SIGKILL)
        eventually(lambda: numbers(pool) == [1])
        embedded.nodes[2].thaw()
        size = pool.list()[0].nbytes
        eventually(lambda: [node.used for node in pool.nodes()] == [size] * 3)
        assert numbers(pool) == [1]
    assert embedded.connect().publish("m", step(3)) == 3


@pytest.mark.parametrize("data_dir", [[], ["--data-dir", "none"]])
def test_the_same_command_line_publishes_nothing_new(cluster, state_home, tmp_path, data_dir):
    base = tmp_path / "base"
    towline.save(step(0), base)
    with cluster.add().add(f"m={base}", *data_dir).connect() as pool:
        pinned = pool["m"]
        cluster.restart(1)
        into = step(-1)
        pinned.read(into)
        assert_same(into, step(0))
        assert numbers(pool) == [1]
        assert not list(state_home.glob("towline/*/shares/*")), "it is read again, not copied"
        del pinned

        for value in (100, 200):
            pool.publish("m", step(value), replicas=2, keep=2)
        cluster.restart(1)
        assert numbers(pool) == [2, 3]

        # Other files make a new version, and so do the first files when they come back.
        for number, value in ((4, 300), (5, 0)):
            cluster.nodes[1].kill()
            towline.save(step(value), base)
            cluster.start(1)
            assert numbers(pool) == [2, 3, number]
            assert_same(pool.pull("m"), step(value))


def test_a_checkpoint_whose_files_have_gone_is_kept_like_any_version(embedded, tmp_path):
    towline.save(step(1), tmp_path / "base")
    embedded.add(f"m={tmp_path / 'base'}")
    towline.save(step(2), tmp_path / "base")
    embedded.restart(0)
    with embedded.connect() as pool:
        for value in (1, 2):
            assert_same(pool.pull("m", value), step(value))


def test_a_stop_that_loses_a_version_names_it_and_fails(start_node):
    node = start_node(stderr=subprocess.PIPE)
    with towline.Pool(node.address) as pool:
        pool.publish("m", step(1))
    assert node.stop() == 1
    with node.process.stderr as log:
        assert (
            "version 1 of 'm', and it cannot be kept here: the node has no data folder"
            in log.read()
        )


def test_a_stop_may_exceed_the_default_disk_capacity(embedded):
    with embedded.add("--capacity", "2.5MiB").connect() as pool:
        for value in (1, 2, 3, 4):
            pool.publish("m", step(value), durable=value <= 2)
    embedded.restart(0)
    with embedded.connect() as pool:
        for value in (1, 2, 3, 4):
            assert_same(pool.pull("m", value), step(value))


def test_a_terminal_that_closes_loses_nothing(start_node, tmp_path):
    def as_without_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    node = start_node("--data-dir", tmp_path, stderr=subprocess.PIPE, preexec_fn=as_without_nohup)
    with towline.Pool(node.address) as pool:
        pool.publish("m", step(1))
    node.process.stderr.close()
    node.process.send_signal(signal.SIGHUP)
    assert node.stop(signal.SIGHUP) == 0
    with towline.Pool(start_node("--data-dir", tmp_path).address) as pool:
        assert_same(pool.pull("m"), step(1))


def test_the_default_folder_is_named_for_the_address_and_private(embedded, state_home, command):
    port = embedded.add().address.rpartition(":")[2]
    [folder] = (state_home / "towline").iterdir()
    assert (folder.name, folder.stat().st_mode & 0o777) == (f"127.0.0.1-{port}", 0o700)
    refused = command("serve", "--listen", "127.0.0.1:0", "--data-dir", folder)
    assert refused.returncode == 1
    assert "in use by another node" in refused.stderr


def test_push_durable_and_the_readers_token(embedded, command, tmp_path):
    at = "--pool", embedded.add().address
    towline.save(step(1), tmp_path / "in")
    assert command("push", "m", tmp_path / "in", "--durable", *at).returncode == 0
    embedded.restart(0, signal.SIGKILL)
    token = command("reader-token").stdout.strip()
    assert token == embedded.connect().reader_token()
    assert "1 on disk" in command("ls", *at, TOWLINE_TOKEN=token).stdout
    assert command("pull", "m", "-o", tmp_path / "out", *at, TOWLINE_TOKEN=token).returncode == 0
    assert_same(towline.load(tmp_path / "out"), step(1))
    for words in (["rm", "m"], ["push", "m", tmp_path / "in"]):
        assert "the readers' token cannot" in command(*words, *at, TOWLINE_TOKEN=token).stderr


def test_a_directory_that_the_first_release_wrote_to_etcd_opens(start_etcd, start_node, command):
    """The keys are those of commit c4ad334 with a node running, after it had published "policy"
    three times with `keep` 2, and published and removed "a/b" twice."""
    address = start_etcd(1)[1]

    def ask(verb, key, **fields):
        encoded = {"key": base64.b64encode(f"/towline/tests:/{key}".encode()).decode(), **fields}
        url = f"http://{address.split('/')[2]}/v3/kv/{verb}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(url, json.dumps(encoded).encode()).close()

    stored = json.loads((HERE / "etcd_records_2.json").read_text())
    for key, value in stored.items():
        ask("put", key, value=value)
    refused = command("serve", "--listen", "127.0.0.1:0", "--join", address)
    assert "stop the pool's older nodes first" in refused.stderr
    [old_node] = [key for key in stored if key.startswith("nodes/")]
    ask("deleterange", old_node)

    start_node("--join", address)
    with towline.Pool(address) as pool:
        assert [(info.name, info.version, info.tensors) for info in pool.list()] == [
            ("policy", 2, 2),
            ("policy", 3, 2),
        ]
        assert pool.publish("policy", step(4), keep=2) == 4
        assert pool.publish("a/b", step(1)) == 3
        assert numbers(pool) == [3, 3, 4]
        assert_same(pool.pull("policy"), step(4))


@pytest.mark.parametrize("directory", ["embedded", "etcd"])
def test_a_short_soak(root, directory):
    if directory == "etcd" and not shutil.which("etcd") and "TOWLINE_TEST_STRICT" not in os.environ:
        pytest.skip("etcd is not installed")
    soak = [sys.executable, root / "tests/soak/pool_soak.py", directory, "16", "1"]
    result = subprocess.run(soak, capture_output=True, text=True)
    if "needs a mount namespace" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "16 faults" in result.stdout
