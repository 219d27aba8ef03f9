"""Measures a pool: reads from several nodes, fan-out, and the cost of planning.

Nodes and readers are processes in network namespaces, whose links `tc` limits to the same rate.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import setting
import torch
from figures import spread
from network import COMMAND, Host, Network, started
from workloads import MIB

import towline

MEGABITS = 400
READERS = 8
# A sample is the wall seconds and the CPU seconds.
Sample = tuple[float, float]


def timed(run: Callable[[], object]) -> Sample:
    began, cpu = time.perf_counter(), time.process_time()
    run()
    return time.perf_counter() - began, time.process_time() - cpu


def compare(title: str, cases: Mapping[str, Callable[[], Sample]], samples: int) -> list[float]:
    """Prints a table of interleaved runs, after one to warm up, and returns the medians."""
    rounds = [[run() for run in cases.values()] for _ in range(samples + 1)][1:]
    print(f"\n| {title} | ms | readers' CPU ms | against the first |\n|---|--:|--:|--:|")
    medians = []
    for name, taken in zip(cases, zip(*rounds, strict=True), strict=True):
        seconds, cpu = map(list, zip(*taken, strict=True))
        medians.append(statistics.median(seconds))
        ratio = medians[-1] / medians[0]
        print(f"| {name} | {spread(seconds, 1e3, 1)} | {spread(cpu, 1e3)} | {ratio:.3f} |")
    return medians


def make_model(size: int) -> dict[str, torch.Tensor]:
    random = torch.Generator().manual_seed(0)
    return {f"h.{i}.w": torch.rand(size // 4 // 64, generator=random) for i in range(64)}


def check(into: Mapping[str, torch.Tensor], model: Mapping[str, torch.Tensor]) -> None:
    assert all(torch.equal(into[name], model[name]) for name in model)
    for tensor in into.values():
        tensor.zero_()


def reader(host: Host, size: int, orders: Connection) -> None:
    host.enter()
    model = make_model(size)
    into = {name: torch.zeros_like(tensor) for name, tensor in model.items()}
    with towline.Pool(orders.recv(), "tcp", listen=f"{host.ip}:0") as pool:
        while (fan_out := orders.recv()) is not None:
            orders.send(timed(lambda: pool.pull("w", into=into, fan_out=fan_out))[1])
            orders.recv()
            check(into, model)
            orders.send(None)


def measure_fan_out(network: Network, size: int, samples: int) -> None:
    pipes = []
    for _ in range(READERS):
        near, far = multiprocessing.Pipe()
        arguments = network.add_host(MEGABITS), size, far
        multiprocessing.get_context("fork").Process(
            target=reader, args=arguments, daemon=True
        ).start()
        pipes.append(near)
    _, address = network.serve(network.add_host(MEGABITS))
    for pipe in pipes:
        pipe.send(address)
    pool, model = network.enter_context(towline.Pool(address, "tcp")), make_model(size)

    def tell(count: int, order: bool | None) -> list[float]:
        for pipe in pipes[:count]:
            pipe.send(order)
        return [pipe.recv() for pipe in pipes[:count]]

    def case(count: int, fan_out: bool) -> Sample:
        pool.publish("w", model, keep=1)  # No reader has this version yet.
        began = time.perf_counter()
        cpu = sum(tell(count, fan_out))
        seconds = time.perf_counter() - began
        tell(count, None)
        return seconds, cpu

    cases = {
        "1 reader": lambda: case(1, False),
        f"{READERS} readers with fan-out": lambda: case(READERS, True),
        f"{READERS} readers without": lambda: case(READERS, False),
    }
    compare(f"{size // MIB} MiB from one node, until the last has it", cases, samples)


def measure_nodes(network: Network, size: int, samples: int) -> None:
    model = make_model(size)
    into = {name: torch.zeros_like(tensor) for name, tensor in model.items()}
    alone, first = (network.serve(network.add_host(MEGABITS))[1] for _ in range(2))
    single, pool = (network.enter_context(towline.Pool(each, "tcp")) for each in (alone, first))
    single.publish("1 node", model)
    for _ in range(2):
        network.serve(network.add_host(MEGABITS), "--join", first)
    pool.publish("3 nodes", model, replicas=1)
    pool.publish("3 nodes, 2 replicas", model, replicas=2)

    def case(source: towline.Pool, name: str) -> Callable[[], Sample]:
        def run() -> Sample:
            sample = timed(lambda: source.pull(name, into=into))
            check(into, model)
            return sample

        return run

    cases = {info.name: case(each, info.name) for each in (single, pool) for info in each.list()}
    one, *more = compare(f"{size // MIB} MiB to one reader", cases, samples)
    print("\nTimes one node's rate:", ", ".join(f"{one / seconds:.2f}" for seconds in more))


def measure_planning(program: Path, address: str, count: int, rows: int, samples: int) -> None:
    names = [f"layers.{index // 400}.experts.{index % 400}.weight" for index in range(count)]
    with towline.Pool(address, "tcp") as pool:
        pool.publish("w", towline.Arena.empty(dict.fromkeys(names, (torch.uint8, (rows, 4096)))))
        with started([program, address]) as (worker, _):

            def ask(word: str) -> Sample:
                assert worker.stdout is not None
                print(word, file=worker.stdin, flush=True)
                seconds, cpu = map(float, worker.stdout.readline().split())
                return seconds, cpu

            cases = {word: functools.partial(ask, word) for word in ("transfer", "plan", "reuse")}
            compare(f"{count:,} shards of {2 * rows} KiB, loopback TCP", cases, samples)
        pool.remove("w")


def main() -> None:
    parts = ["fan-out", "nodes", "planning"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("planning", type=Path, help="the program of that name")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--samples", type=int, default=7)
    parser.add_argument("--size", type=int, default=64, help="the model's, in MiB")
    arguments = parser.parse_args()
    if not setting.is_isolated():
        sys.exit(f"it needs a network namespace: {setting.isolate()}")
    torch.set_num_threads(1)
    print(", ".join(f"{key} {value}" for key, value in setting.describe().items()))
    chosen = [arguments.only] if arguments.only else parts
    with Network() as network:
        if "fan-out" in chosen:  # This case runs first, because it forks.
            measure_fan_out(network, arguments.size * MIB, arguments.samples)
        if "nodes" in chosen:
            measure_nodes(network, arguments.size * MIB, arguments.samples)
    if "planning" in chosen:
        with started([COMMAND, "serve", "--listen", "127.0.0.1:0"]) as (_, address):
            for count, rows in ((4_000, 16), (40_000, 16), (400_000, 2)):
                measure_planning(arguments.planning, address, count, rows, arguments.samples)


if __name__ == "__main__":
    main()
