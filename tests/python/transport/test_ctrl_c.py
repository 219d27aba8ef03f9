"""Each wait would last for ten minutes or more, and ends on Ctrl-C."""

import contextlib
import copy
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
import torch
from launching import free_ports
from torch import nn

import towline

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(autouse=True)
def patient(monkeypatch, over_tcp):
    for name in ("PEER", "CONNECT"):
        monkeypatch.setenv(f"TOWLINE_{name}_TIMEOUT", "600")


@contextlib.contextmanager
def ended_by_ctrl_c():
    key = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    key.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        key.cancel()


def test_waits_of_an_agent(node):
    with towline.Agent() as agent:
        peer = agent.connect(node.address)
        node.freeze()
        for wait in [
            towline.Event().wait,
            agent.next_notice,
            lambda: agent.connect(node.address),
            lambda: peer.read("w", torch.zeros(1)).wait(),
            lambda: peer.prepare_read("w", torch.zeros(1)),
        ]:
            with ended_by_ctrl_c():
                wait()


@pytest.mark.parametrize(
    "call",
    [
        "list",
        "nodes",
        "open",
        "wait",
        "remove",
        "publish",
        "read",
        "map",
        "offload",
        "reload",
        "forward",
        "close",
    ],
)
def test_waits_for_a_frozen_pool(node, pool, call):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    pool.publish("m", model.state_dict())
    weights, streamed = pool["m"], copy.deepcopy(model)
    towline.offload(streamed, weights)
    calls = {
        "close": pool.close,
        "list": pool.list,
        "nodes": pool.nodes,
        "open": lambda: pool["m"],
        "wait": lambda: pool.wait("m", after=1),
        "remove": lambda: pool.remove("m"),
        "publish": lambda: pool.publish("m", model.state_dict()),
        "read": lambda: weights.read(model.state_dict()),
        "map": weights.map,
        "offload": lambda: towline.offload(model, weights) and model(torch.zeros(64)),
        "reload": lambda: towline.Reloader(model).reload(weights),
        "forward": lambda: streamed(torch.zeros(64)),
    }
    node.freeze()
    with ended_by_ctrl_c():
        calls[call]()
    pool.close()


def test_waits_for_a_silent_etcd():
    with socket.create_server(("127.0.0.1", 0)) as silent, ended_by_ctrl_c():
        towline.Pool(f"etcd://127.0.0.1:{silent.getsockname()[1]}")


def test_waits_of_a_hand_off():
    with towline.Agent() as agent:
        cache = towline.KvCache(agent, torch.zeros(2, 4, 2, 8), "ptd")
        offer = cache.offer([0], 2, layerwise=True, lease=600)
        pull = cache.pull(offer.ticket, [1])
        for wait in (offer.wait, pull.wait, pull.layer(0).wait):
            with ended_by_ctrl_c():
                wait()


def test_a_reload_that_waits_for_a_pass(pool):
    model = nn.Linear(2, 2)
    pool.publish("m", model.state_dict())
    reloader, inside, over = towline.Reloader(model), threading.Event(), threading.Event()

    def serve():
        with reloader.hold():
            inside.set()
            over.wait()

    threading.Thread(target=serve, daemon=True).start()
    inside.wait()
    with ended_by_ctrl_c():
        reloader.reload(pool["m"])
    over.set()
    model(torch.zeros(2))


@pytest.mark.parametrize("ranks", ["0", "1", "01"])
def test_a_group_that_never_forms_and_a_collective_that_a_rank_never_joins(ranks):
    script = """if True:
        import os, signal, sys, threading, torch, towline
        wait = towline.Group.from_torch
        if sys.argv[1] == "01":
            group = towline.Group.from_torch()
            wait = sys.stdin.read if group.rank else lambda: group.all_reduce(torch.zeros(1))
        if os.environ["RANK"] == sys.argv[1][0]:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            wait()
        except KeyboardInterrupt:
            print("interrupted")
    """
    launched = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        started = []
        for rank in ranks:
            environment = {**os.environ, **launched, "RANK": rank}
            process = subprocess.Popen(
                [sys.executable, "-c", script, ranks], env=environment, **pipes
            )
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert started[0].communicate()[0] == "interrupted\n"


def test_a_save_leaves_no_file(tmp_path):
    arena = towline.Arena.empty({str(index): (torch.uint8, [1]) for index in range(50_000)})
    with ended_by_ctrl_c():
        towline.save(arena, tmp_path, max_shard_size=1)
    assert list(tmp_path.iterdir()) == []


def test_a_name_server_that_never_answers(tmp_path):
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")
    script = """if True:
        import os, signal, socket, threading, towline
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind(("127.0.0.1", 53))
        try:
            towline.Agent(None, connect_timeout=0.2).connect("slow.test:1")
        except towline.ConnectionError as error:
            print(error)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            towline.Agent(None).connect("slow.test:1")
        except KeyboardInterrupt:
            print("interrupted")
    """
    apart = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec"]
    setup = 'ip link set lo up; mount --bind "$0" /etc/resolv.conf; exec "$@"'
    apart += [setup, tmp_path / "resolv.conf"]
    if subprocess.run([*apart, "true"]).returncode != 0:
        pytest.skip("needs namespaces of its own")
    printed = subprocess.check_output([*apart, sys.executable, "-c", script], text=True)
    assert "name was not resolved within 0.2 s" in printed
    assert printed.endswith("interrupted\n")
