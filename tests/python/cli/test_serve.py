"""Tests a node in service: metrics, the health check and draining."""

import http.client
import os
import signal
import socket

import pytest
import safetensors.torch as reference
import torch
from launching import eventually
from prometheus_client.parser import text_string_to_metric_families
from relay import Relay
from tensors import assert_same

import towline


@pytest.fixture
def start_watched(start_node):
    def start(*arguments):
        node = start_node("--metrics", "127.0.0.1:0", *arguments)
        node.metrics = node.process.stdout.readline().removeprefix("metrics on ").strip()
        return node

    return start


@pytest.fixture
def node(start_watched):
    return start_watched("--capacity", "64MiB", "--drain-timeout", "600")


def ask(node, path, method="GET"):
    connection = http.client.HTTPConnection(node.metrics, timeout=60)
    connection.request(method, path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def scrape(node):
    families = text_string_to_metric_families(ask(node, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    found = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert len(found) == len(samples)
    return found


def begin_draining(node, how=signal.SIGTERM):
    node.process.send_signal(how)
    eventually(lambda: ask(node, "/health") == (503, "the node is draining\n"))


def test_metrics_follow_what_the_node_holds(node, pool):
    assert scrape(node)["towline_node_used_bytes",] == 0
    for _ in range(2):
        pool.publish("m", torch.zeros(1 << 20))
    found = scrape(node)
    assert found["towline_node_capacity_bytes",] == 64 << 20
    assert found["towline_node_used_bytes",] == found["towline_node_name_bytes", "m"] == 8 << 20
    assert found["towline_node_healthy",] == 1
    assert found["towline_agent_peers_accepted_total",] == 1
    assert found["towline_agent_peers_gone_total",] == 0
    pool.remove("m")
    pool.close()
    eventually(lambda: ("towline_node_name_bytes", "m") not in scrape(node))
    eventually(lambda: scrape(node)["towline_agent_peers_gone_total",] == 1)


def test_a_name_stays_one_label(node, command, tmp_path):
    towline.save(torch.zeros(64), tmp_path)
    for name in ['a"} 1\nforged{x="\\é', os.fsdecode(b"\xff"), os.fsdecode(b"\xfe")]:
        assert command("push", name, tmp_path, "--pool", node.address).returncode == 0
    found = scrape(node)
    named = {key[1]: value for key, value in found.items() if len(key) > 1}
    assert named == {'a"} 1\\x0aforged{x="\\é': 256, "\ufffd": 512}


def test_other_requests_and_idle_callers_harm_nothing(node):
    host, port = node.metrics.split(":")
    idle = [socket.create_connection((host, port)) for _ in range(100)]
    idle[-1].sendall(b"\x00\xff" * 100)
    idle[-2].sendall(b"GET /" + b"a" * 20_000)
    assert ask(node, "/health?verbose") == (200, "ok\n")
    assert ask(node, "/health", "HEAD") == (200, "")
    assert ask(node, "/")[0] == 404
    assert ask(node, "/metrics", "POST")[0] == 405
    node.process.terminate()
    assert node.process.wait(60) == 0
    for each in idle:
        each.close()


def test_a_metrics_port_in_use_is_named(node, command):
    result = command("serve", "--listen", "127.0.0.1:0", "--metrics", node.metrics)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot listen on {node.metrics}" in result.stderr


def test_a_node_is_unhealthy_while_the_directory_is_out(node, start_node, start_watched):
    joined = start_watched("--join", node.address)
    node.kill()
    eventually(lambda: ask(joined, "/health")[0] == 503)
    assert "cannot reach the pool's directory" in ask(joined, "/health")[1]
    assert scrape(joined)["towline_node_healthy",] == 0
    start_node(listen=node.address)
    eventually(lambda: ask(joined, "/health")[0] == 200)


def test_sigterm_lets_a_pull_finish(start_watched, start_command, over_tcp, tmp_path):
    node = start_watched("--data-dir", tmp_path / "data", "--drain-timeout", "600")
    tensors = {"w": torch.randn(4 << 20)}
    with towline.Pool(node.address) as pool:
        pool.publish("m", tensors)
    with Relay(node.address, hold=True) as relay:
        pull = start_command("pull", "m", "-o", tmp_path, "--pool", relay.address)
        assert relay.reached.wait(60)
        begin_draining(node)
        relay.released.set()
        assert pull.wait(60) == 0
        assert node.process.wait(60) == 0
    assert_same(reference.load_file(tmp_path / "model.safetensors"), tensors)


@pytest.mark.parametrize("directory", ["embedded", "etcd"])
def test_a_draining_node_takes_nothing_new(
    start_node, start_watched, start_etcd, command, tmp_path, directory
):
    address = start_etcd(1)[1] if directory == "etcd" else None
    staying = start_node(*(["--join", address] if address else []))
    address = address or staying.address
    old, new = torch.randn(1 << 20), torch.randn(1 << 20)
    towline.save(old, tmp_path / "old")
    # Only this node has the checkpoint, so a reader of the checkpoint keeps the node in use.
    leaving = start_watched(f"m={tmp_path / 'old'}", "--join", address, "--drain-timeout", "600")
    with towline.Pool(address) as pool:
        pinned = pool["m"]
        begin_draining(leaving)
        eventually(
            lambda: [each.address for each in pool.nodes() if each.draining] == [leaving.address]
        )
        assert command("ls", "--nodes", "--pool", address).stdout.count("draining") == 1
        assert scrape(leaving)["towline_node_draining",] == 1
        pool.publish("m", new)
        elsewhere = pool["m"]
        into = torch.zeros_like(old)
        pinned.read(into)
        assert torch.equal(into, old)
        del pinned
        assert leaving.process.wait(60) == 0
        elsewhere.read(into)
        assert torch.equal(into, new)


@pytest.mark.parametrize("how", ["its timeout", "a second signal", "Ctrl-C twice", "no directory"])
def test_a_node_that_stays_in_use_can_still_stop(node, pool, start_watched, tmp_path, how):
    timeout = "0.2" if how == "its timeout" else "600"
    towline.save(torch.zeros(1 << 20), tmp_path)
    joined = start_watched(f"m={tmp_path}", "--join", node.address, "--drain-timeout", timeout)
    pinned = pool["m"]
    if how == "its timeout":
        assert joined.stop() == 0
    elif how == "no directory":
        node.kill()
        begin_draining(joined)
        pinned.read(torch.ones(1 << 20))
        pool.close()
        assert joined.process.wait(60) == 0
    else:
        number = signal.SIGINT if how == "Ctrl-C twice" else signal.SIGTERM
        begin_draining(joined, number)
        assert joined.stop(number) == -number


def test_metrics_show_repair_and_the_disk(node, pool, start_watched, tmp_path):
    joined = [
        start_watched("--join", node.address, "--data-dir", tmp_path / str(n)) for n in range(2)
    ]
    pool.publish("m", torch.zeros(1 << 20), replicas=2, durable=True)
    assert scrape(joined[0])["towline_node_disk_used_bytes",] == 4 << 20
    joined.pop().kill()
    eventually(lambda: scrape(joined[0])["towline_node_short_versions",] == 1)
    newcomer = start_watched("--join", node.address, "--data-dir", tmp_path / "new")
    eventually(lambda: scrape(joined[0])["towline_node_short_versions",] == 0)
    found = scrape(newcomer)
    assert (
        found["towline_node_copied_bytes_total",]
        == found["towline_node_disk_used_bytes",]
        == 4 << 20
    )
    assert found["towline_node_repairing_bytes",] == 0


def test_a_frozen_directory_does_not_outlast_the_drain_timeout(node, start_node):
    joined = start_node("--join", node.address, "--drain-timeout", "0.2", "--peer-timeout", "600")
    node.freeze()
    joined.process.terminate()
    assert joined.process.wait(60) == 0


def test_a_background_job_goes_on_ignoring_ctrl_c(start_command):
    def ignore():
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    process = start_command("serve", "--listen", "127.0.0.1:0", preexec_fn=ignore)
    address = process.stdout.readline().split()[-1]
    process.send_signal(signal.SIGINT)
    assert towline.Pool(address).publish("m", torch.ones(1)) == 1
