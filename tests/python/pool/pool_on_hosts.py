"""Runs three nodes in network namespaces, of which one is lost in the middle of a read."""

import concurrent.futures
import copy
import sys
import time
from pathlib import Path

import setting
import torch
from network import Network
from tensors import assert_same
from torch import nn

import towline

if not setting.is_isolated():
    sys.exit(f"it needs a network namespace: {setting.isolate()}")

resident = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).requires_grad_(False)
inputs = torch.rand(2, 512)


def pull(pool):
    return lambda: assert_same(pool.pull("model"), resident.state_dict())


def streamed_pass(pool):
    model = copy.deepcopy(resident)
    streamer = towline.offload(model, pool["model"])

    def run():
        assert torch.equal(model(inputs), resident(inputs))
        assert streamer.stats()["bytes_fetched"] > 8_000_000

    return run


def sent_to_switch(number):
    [line] = [
        each for each in Path("/proc/net/dev").read_text().splitlines() if f"port{number}:" in each
    ]
    return int(line.split(":")[1].split()[0])


def lose_one(network, hosts, job, victim, unplugged=False):
    first = network.serve(hosts[0], "--peer-timeout", "3")
    nodes = [first, *(network.serve(host, "--join", first[1]) for host in hosts[1:])]
    with towline.Pool(first[1], "tcp", peer_timeout=3, connect_timeout=3) as pool:
        for host in hosts:
            host.limit(1000)
        pool.publish("model", resident.state_dict(), replicas=2)
        for host in hosts:
            host.limit(40)
        # The slow link keeps the node from finishing its part before it is lost.
        hosts[victim].limit(2)
        before = sent_to_switch(victim + 1)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            reading = threads.submit(job(pool))
            while sent_to_switch(victim + 1) < before + 150_000:
                assert not reading.done(), reading.exception()
                time.sleep(0.002)
            hosts[victim].plug(False) if unplugged else nodes[victim][0].kill()
            assert not reading.done()
            reading.result()
        assert pool.agent.stats()["transfers_failed"] > 0
    for process, _ in nodes:
        process.kill()
        process.wait()
    hosts[victim].plug(True)
    print("unchanged")


with Network() as network:
    hosts = [network.add_host(1000) for _ in range(3)]
    for job in (pull, streamed_pass):
        for victim in range(3):
            lose_one(network, hosts, job, victim)
        lose_one(network, hosts, job, 1, unplugged=True)
