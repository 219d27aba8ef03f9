"""Tests pools of several processes: replicas, etcd, publishers that die, mapping and fan-out."""

import contextlib
import json
import multiprocessing
import os
import re
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from launching import eventually, free_ports, run_script, torchrun
from tensors import assert_same, awkward

import towline

HERE = Path(__file__).parent


def filled(value):
    return {f"h.{i}.w": torch.full((100_000,), float(value)) for i in range(4)}


def test_ls_shows_the_nodes_and_what_is_short_of_replicas(start_node, command, tmp_path):
    first = start_node("--capacity", "10MB")
    others = [start_node("--capacity", "20MB", "--join", first.address) for _ in range(2)]
    at = "--pool", first.address
    towline.save(filled(1), tmp_path)
    assert command("push", "once", tmp_path, "--replicas", 1, *at).returncode == 0
    for _ in range(3):
        assert command("push", "twice", tmp_path, "--replicas", 2, "--keep", 1, *at).returncode == 0
    nodes = json.loads(command("ls", "--nodes", "--json", *at).stdout)
    assert {node["address"] for node in nodes} == {each.address for each in (first, *others)}
    for node in nodes:
        assert node["used"] / node["capacity"] == pytest.approx(3 * 1.6 / 50, rel=0.1)

    others[0].kill()

    def shown():
        return [line.split(None, 5)[::5] for line in command("ls", *at).stdout.splitlines()[1:]]

    eventually(lambda: shown() == [["once", "lost: 0 of 1"], ["twice", "2"]])
    assert command("pull", "twice", "-o", tmp_path / "out", *at).returncode == 0
    assert_same(towline.load(tmp_path / "out"), filled(1))
    refused = command("push", "thrice", tmp_path, "--replicas", 3, *at)
    assert "needs 3 nodes, one for each replica, and the pool has 2" in refused.stderr
    others[1].kill()
    eventually(lambda: shown()[1] == ["twice", "short: 1 of 2"])


def test_a_pool_in_etcd_outlives_a_member_and_a_node(start_etcd, start_node):
    members, address = start_etcd(3)
    nodes = [start_node("--join", address, "--peer-timeout", "5") for _ in range(3)]
    with towline.Pool(address, peer_timeout=5) as pool:
        tensors = awkward() | filled(1)
        pool.publish("w", filled(0), replicas=2)
        pinned = pool["w"]
        pool.publish("w", tensors, replicas=2, keep=1)
        assert towline.Pool(address + "/below").list() == []
        members[0].send_signal(signal.SIGSTOP)
        nodes[0].kill()
        time.sleep(8)  # The pin has now outlasted a lease.
        eventually(lambda: pool.list()[0].live_replicas == 2)
        model = filled(-1)
        towline.Reloader(model).reload(pinned)
        assert_same(model, filled(0))
        assert_same(pool.pull("w"), tensors)
        assert pool.publish("w", filled(2), replicas=2) == 3
        assert pool.wait("w", after=2).version == 3


def test_readers_racing_publishers_never_see_a_mixed_version(start_node, node):
    for _ in range(2):
        start_node("--join", node.address)
    publish = """if True:
        import sys, torch, towline
        pool = towline.Pool(sys.argv[1])
        for value in range(int(sys.argv[2]), 10**6, 2):
            tensors = {f"h.{i}.w": torch.full((100_000,), float(value)) for i in range(4)}
            pool.publish("w", tensors, replicas=2, keep=1)
    """
    with contextlib.ExitStack() as stack:
        for first in "01":
            process = subprocess.Popen([sys.executable, "-c", publish, node.address, first])
            stack.enter_context(process)
            stack.callback(process.kill)
        pool = stack.enter_context(towline.Pool(node.address))
        pool.wait("w", timeout=60)
        into, seen = filled(-1), set()
        while len(seen) < 100 or len({value % 2 for value in seen}) < 2:
            [value] = torch.cat([*pool.pull("w", into=into).values()]).unique().tolist()
            seen.add(value)
    # The publishers were killed at some point of a publish.
    with towline.Pool(node.address) as pool:
        listed = lambda: 2 * sum(info.nbytes for info in pool.list())  # noqa: E731
        eventually(lambda: sum(each.used for each in pool.nodes()) == listed())


def test_ranks_publish_and_pull_shards(node):
    printed = torchrun(HERE / "pool_on_ranks.py", node.address, ranks=4)
    assert printed.count("all as expected") == 4


class Choke(socketserver.ThreadingTCPServer):
    """Forwards to a node, and holds up any connection that has sent it a megabyte."""

    daemon_threads = True

    def __init__(self, node):
        self.choked, self.released = threading.Semaphore(0), threading.Event()
        self.node = "127.0.0.1", int(node.address.rpartition(":")[2])
        super().__init__(("127.0.0.1", 0), lambda near, *_: self.join(near))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def join(self, near):
        with socket.create_connection(self.node) as far, contextlib.suppress(OSError):
            ends, carried = {near: far, far: near}, 0
            while data := (ready := select.select(ends, [], [])[0][0]).recv(2**16):
                ends[ready].sendall(data)
                if (carried := carried + len(data)) > 2**20:
                    self.choked.release()
                    self.released.wait()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_as_it_writes_leaves_nothing(node, pool, victim):
    publish = """if True:
        import sys, torch, towline
        group = towline.Group.from_torch()
        shard = towline.Shard(torch.ones(1, 2**22), (group.rank, 0), (2, 2**22))
        towline.Pool(sys.argv[1], "tcp").publish("w", {"w": shard}, group=group)
    """
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1))}
    with Choke(node) as choke, contextlib.ExitStack() as stack:
        stack.callback(choke.shutdown)
        ranks = []
        for rank in "01":
            command = [sys.executable, "-c", publish, f"127.0.0.1:{choke.server_address[1]}"]
            environment = {**os.environ, **meeting, "RANK": rank}
            ranks.append(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        assert choke.choked.acquire(timeout=120)
        assert pool.nodes()[0].used == 2**25
        ranks[victim].kill()
        choke.released.set()
        complaint = ranks[1 - victim].communicate(timeout=60)[1].decode()
    assert re.search(rf"towline\.\w+Error: .*(rank {victim}|cannot publish 'w')", complaint)
    assert pool.list() == []
    eventually(lambda: pool.nodes()[0].used == 0)


def test_a_restart_with_a_checkpoint_keeps_the_later_versions(start_node, command, tmp_path):
    towline.save(filled(1), tmp_path)
    first = start_node(f"w={tmp_path}")
    other = start_node("--join", first.address)
    assert f"of the pool at {first.address}" in command("ls", "--pool", other.address).stderr
    with towline.Pool(first.address) as pool:
        for value in (2, 3):
            pool.publish("w", filled(value), replicas=2)
        first.kill()
        start_node(f"w={tmp_path}", listen=first.address)
        eventually(lambda: [info.version for info in pool.list()] == [1, 2, 3])
        for value in (1, 2, 3):
            assert_same(pool.pull("w", value), filled(value))


def test_processes_map_one_copy(start_node, node, pool):
    start_node("--join", node.address)
    tensors = awkward() | {"large": torch.arange(2.0**21)}
    pool.publish("w", tensors)
    mapped = pool["w"].map()
    assert_same(mapped, tensors)
    inode = """if True:
        def inode(tensor):
            for line in open("/proc/self/maps"):
                first, past = (int(end, 16) for end in line.split()[0].split("-"))
                if first <= tensor.data_ptr() < past:
                    return line.split()[4]
    """
    scope = {}
    exec(inode, scope)
    theirs = """
        import sys, towline
        large = towline.Pool(sys.argv[1])["w"].map()["large"]
        assert inode(large) == sys.argv[2] != "0"
        large.zero_()
    """
    run_script(inode + theirs, node.address, scope["inode"](mapped["large"]))
    node.kill()
    assert_same(mapped, tensors)


def test_fan_out_serves_each_shard_from_a_reader_that_has_it(start_node, over_tcp):
    directory = start_node("--capacity", "0")
    holder = start_node("--join", directory.address)
    pools = [towline.Pool(directory.address, listen="127.0.0.1:0") for _ in range(4)]
    whole = torch.rand(500, 1001)
    pools[0].publish("w", {"w": whole})
    assert_same(pools[0].pull("w", fan_out=True), {"w": whole})
    versions = [pool["w"] for pool in pools]

    def follow(index):
        rank = index % 2
        model = {"mine": torch.zeros(500, 501 - rank, dtype=torch.float16)}
        slices = {"mine": towline.Slice("w").split(1, rank, 2)}
        towline.Reloader(model, slices=slices, cast=True, fan_out=True).reload(versions[index])
        assert torch.equal(model["mine"], whole.chunk(2, 1)[rank].half())

    follow(0)
    follow(1)
    holder.kill()
    follow(2)
    follow(3)
    with pytest.raises(towline.ConnectionError, match=holder.address):
        pools[0].pull("w", fan_out=True)


def test_closing_ends_a_wait_and_a_forked_child_is_told(node, pool):
    pool.publish("w", filled(1))
    weights = pool["w"]

    def child():
        with pytest.raises(towline.InvalidArgumentError, match="parent process"):
            pool.list()
        pool.close()
        assert towline.Pool(node.address)["w"].version == weights.version
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert_same(pool.pull("w"), filled(1))
    threading.Timer(0.2, pool.close).start()
    with pytest.raises(towline.CancelledError):
        pool.wait("w", after=1)


def test_losing_any_of_three_hosts_changes_no_output(root):
    command = [sys.executable, HERE / "pool_on_hosts.py"]
    environment = {**os.environ, "PYTHONPATH": f"{root}/bench:{root}/tests/python/support"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if "needs a network namespace" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("unchanged") == 8
