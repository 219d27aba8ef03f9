"""Measures what keeping versions costs: repair, a node's start from disk, and a publish."""

import argparse
import concurrent.futures
import contextlib
import mmap
import os
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import setting
import torch
from figures import spread
from network import COMMAND, Network, started
from pool import MEGABITS, Sample, compare, make_model, timed
from workloads import MIB

import towline


def serve_command(data_dir: Path | str) -> list[str]:
    return [str(COMMAND), "serve", "--listen", "127.0.0.1:0", "--data-dir", str(data_dir)]


def until(condition: Callable[[], object]) -> float:
    while not condition():
        time.sleep(0.01)
    return time.perf_counter()


def measure_repair(network: Network, size: int, samples: int) -> None:
    """One node has the only copy left, so the repair and the reader share that node's link."""
    _, first = network.serve(network.add_host(MEGABITS))
    other_host, model = network.add_host(MEGABITS), make_model(size)
    pool = network.enter_context(towline.Pool(first, "tcp"))
    pool.publish("read", make_model(size // 8), replicas=1)
    into = make_model(size // 8)
    other, _ = network.serve(other_host, "--join", first)
    pool.publish("repaired", model, replicas=2)

    def repair(meanwhile: Callable[[], object]) -> float:
        nonlocal other
        other.kill()
        other.wait()
        other, _ = network.serve(other_host, "--join", first)
        began = until(lambda: any(node.repairing for node in pool.nodes()))
        while pool.list()[1].live_replicas < 2:
            meanwhile()
        return time.perf_counter() - began

    def read_rate() -> float:
        return size // 8 / timed(lambda: pool.pull("read", into=into))[0]

    def repair_beside_a_reader() -> tuple[float, float]:
        rates: list[float] = []
        pinned = pool["read"]  # As a streamer does, it keeps its version open between reads.
        seconds = repair(lambda: rates.append(pinned.nbytes / timed(lambda: pinned.read(into))[0]))
        return size / seconds, statistics.harmonic_mean(rates)

    link = [read_rate() for _ in range(samples)]
    alone = [size / repair(lambda: time.sleep(0.02)) for _ in range(samples)]
    beside, kept = map(list, zip(*(repair_beside_a_reader() for _ in range(samples)), strict=True))
    title = f"{size // MIB} MiB, links of {MEGABITS} Mb/s"
    print(f"\n| {title} | MB/s | against the first |\n|---|--:|--:|")
    rows = {
        "A reader alone": link,
        "A repair alone": alone,
        "The reader during a repair": kept,
        "That repair": beside,
    }
    for name, taken in rows.items():
        ratio = statistics.median(taken) / statistics.median(link)
        print(f"| {name} | {spread(taken, 1e-6, 1)} | {ratio:.2f} |")


def read_directly(path: Path, threads: int, keep: bool = False) -> Sample:
    """Reads a file past the page cache. Threads reuse a buffer, or with `keep` use new memory."""
    step, size = 8 * MIB, path.stat().st_size
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    with (
        mmap.mmap(-1, size + step if keep else threads * step) as memory,
        memoryview(memory) as pages,
    ):

        def read_part(first: int) -> None:
            for offset in range(first * step, size, threads * step):
                start = offset if keep else first * step
                os.preadv(descriptor, [pages[start : start + step]], offset)

        with concurrent.futures.ThreadPoolExecutor(threads) as readers:
            sample = timed(lambda: list(readers.map(read_part, range(threads))))
    os.close(descriptor)
    return sample


def measure_start(folder: Path, size: int, samples: int) -> None:
    serve = [*serve_command(folder), "--metrics", "127.0.0.1:7701"]
    with started(serve) as (_, address), towline.Pool(address) as pool:
        pool.publish("w", make_model(size), durable=True)
    [file] = folder.glob("shares/*")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_loaded() -> bool:
        with contextlib.suppress(OSError), direct.open("http://127.0.0.1:7701/metrics") as page:
            return f'{{name="w"}} {size}' in page.read().decode()
        return False

    def start() -> Sample:
        began = time.perf_counter()
        with started(serve):
            return until(is_loaded) - began, 0

    cases = {
        "A bare direct read": lambda: read_directly(file, 1),
        "The same on 6 threads": lambda: read_directly(file, 6),
        "The same into new shared memory": lambda: read_directly(file, 6, keep=True),
        "A node, from its launch until all is in memory": start,
    }
    compare(f"{size // MIB} MiB from disk", cases, samples)


def measure_publishes(folder: Path, size: int, samples: int) -> None:
    with contextlib.ExitStack() as stack:

        def connect(*data_dirs: Path | str) -> towline.Pool:
            addresses: list[str] = []
            for data_dir in data_dirs:
                join = ["--join", addresses[0]] if addresses else []
                command = [*serve_command(data_dir), *join]
                addresses.append(stack.enter_context(started(command))[1])
            return stack.enter_context(towline.Pool(addresses[0]))

        bare, default = connect("none", "none"), connect(folder / "a", folder / "b")
        log = stack.enter_context((folder / "log").open("wb", buffering=0))

        def sync() -> None:
            os.pwrite(log.fileno(), bytes(4096), 0)
            os.fdatasync(log.fileno())

        def cases(model: dict[str, torch.Tensor]) -> dict[str, Callable[[], Sample]]:
            return {
                "No data folders, one copy": lambda: timed(
                    lambda: bare.publish("w", model, replicas=1, keep=1)
                ),
                "The defaults": lambda: timed(lambda: default.publish("w", model, keep=1)),
                "Durable": lambda: timed(lambda: default.publish("d", model, keep=1, durable=True)),
            }

        compare(f"Publishing {size // MIB} MiB to two nodes", cases(make_model(size)), samples)
        tiny = cases({"w": torch.ones(4)}) | {"One bare sync": lambda: timed(sync)}
        compare("Publishing 16 bytes to two nodes", tiny, 30 * samples)


def main() -> None:
    parts = ["repair", "start", "publish"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument(
        "--size",
        type=int,
        default=512,
        help="a publish's, in MiB; a repair has a quarter of it, and a start four times",
    )
    parser.add_argument("--disk", type=Path, help="a folder on the disk to measure")
    arguments = parser.parse_args()
    if not setting.is_isolated():
        sys.exit(f"it needs a network namespace: {setting.isolate()}")
    torch.set_num_threads(1)
    print(", ".join(f"{key} {value}" for key, value in setting.describe().items()))
    chosen, size = [arguments.only] if arguments.only else parts, arguments.size * MIB
    if "repair" in chosen:
        with Network() as network:
            measure_repair(network, size // 4, arguments.samples)
    with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
        if "start" in chosen:
            measure_start(Path(folder, "start"), 4 * size, arguments.samples)
        if "publish" in chosen:
            measure_publishes(Path(folder), size, arguments.samples)


if __name__ == "__main__":
    main()
