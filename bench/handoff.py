"""Measures how much of a KV hand-off is left when prefill ends, on a link as slow as prefill."""

import argparse
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection

import setting
import torch
from figures import spread
from network import Host, Network
from workloads import KV_PAGE, WORKLOADS, Workload

import towline

MEGABITS = 2000


def prefill(host: Host, work: Workload, orders: Connection) -> None:
    """Simulates prefill. The layers are ready beforehand, and it waits as long as a GPU would."""
    host.enter()
    assert work.remote_rows is not None
    layers = [layer.view(-1, *KV_PAGE) for layer in work.contents().values()]
    cache = towline.KvCache(towline.Agent(f"{host.ip}:0", "tcp"), layers, "ptd")
    while True:
        seconds, layerwise = orders.recv()
        offer = cache.offer(work.remote_rows, len(work.remote_rows) * KV_PAGE[0], layerwise=True)
        orders.send(offer.ticket)
        began = time.monotonic()
        for layer in range(len(layers)):
            time.sleep(max(0, began + seconds * (layer + 1) / len(layers) - time.monotonic()))
            if layerwise:
                offer.announce(layer)
        ended = time.monotonic()
        for layer in range(0 if layerwise else len(layers)):
            offer.announce(layer)
        orders.send(ended)


def measure(network: Network, samples: int) -> None:
    work = WORKLOADS["kv"]()
    assert work.local_rows is not None
    orders, theirs = multiprocessing.Pipe()
    arguments = network.add_host(MEGABITS), work, theirs
    multiprocessing.get_context("fork").Process(target=prefill, args=arguments, daemon=True).start()
    into, pages = work.buffers(), work.local_rows
    layers = [layer.view(-1, *KV_PAGE) for layer in into.values()]
    cache = towline.KvCache(towline.Agent(None, "tcp"), layers, "ptd")

    def left_after(seconds: float, layerwise: bool) -> float:
        orders.send((seconds, layerwise))
        cache.pull(orders.recv(), pages).wait()
        left = time.monotonic() - float(orders.recv())
        work.check_and_zero(into)
        return left

    length = min(left_after(0, False) for _ in range(2))
    rounds = [(left_after(length, False), left_after(length, True)) for _ in range(samples)]
    whole, layered = map(list, zip(*rounds, strict=True))
    print(f"\nPrefill takes {length * 1e3:.0f} ms, on a link of {MEGABITS} Mb/s.\n")
    print("| Layers are sent | Left after prefill, ms |\n|---|--:|")
    print(f"| When prefill ends | {spread(whole, 1e3)} |")
    print(f"| As they are produced | {spread(layered, 1e3)} |")
    share = statistics.median(layered) / statistics.median(whole)
    print(f"\n{share:.3f} of the transfer remains; the target is at most 0.1.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=7)
    samples = parser.parse_args().samples
    if not setting.is_isolated():
        sys.exit(f"it needs a network namespace: {setting.isolate()}")
    torch.set_num_threads(1)
    print(", ".join(f"{key} {value}" for key, value in setting.describe().items()))
    with Network() as network:
        measure(network, samples)


if __name__ == "__main__":
    main()
