"""Measures TransferQueue's small case, on its default backend and on Towline's.

Each backend has a Ray cluster of its own, with a writer and a reader as actors. They take turns.
"""

import argparse
import contextlib
import importlib.metadata
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import ray
import setting
import torch
import transfer_queue as tq
from figures import spread
from omegaconf import OmegaConf
from tensordict import TensorDict

import towline.integrations.transferqueue  # noqa: F401 - it registers the backend

SAMPLES, FIELDS, VALUES = 1024, 9, 8192
KEYS = [f"sample {number}" for number in range(SAMPLES)]
DEFAULT = "SimpleStorage"
BACKENDS: dict[str, dict[str, Any]] = {
    DEFAULT: {"storage_backend": DEFAULT},
    "Towline": {"storage_backend": "Towline"},
    "Towline over `tcp`": {"storage_backend": "Towline", "Towline": {"backend": "tcp"}},
}
actors: list[Any] = []


class Client:
    def __init__(self) -> None:
        tq.init()
        random = torch.Generator().manual_seed(0)
        fields = {f"f{i}": torch.rand(SAMPLES, VALUES, generator=random) for i in range(FIELDS)}
        self.data = TensorDict(fields, batch_size=SAMPLES)

    def put(self) -> None:
        tq.kv_batch_put(KEYS, "bench", self.data)

    def get(self) -> None:
        self.got = tq.kv_batch_get(KEYS, "bench")

    def check_and_clear(self) -> None:
        for name, wanted in self.data.items():
            assert torch.equal(self.got[name].values(), wanted.flatten())
            self.got[name].values().zero_()
        del self.got
        tq.kv_clear(KEYS, "bench")


def begin(backend: dict[str, Any]) -> None:
    # The actors cannot import this module.
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ray.init(num_cpus=8, include_dashboard=False, log_to_driver=False, logging_level="error")
    tq.init(OmegaConf.create({"backend": backend}))
    actors.extend(ray.remote(Client).remote() for _ in range(2))
    sample()


def cpu_seconds() -> float:
    """Returns the CPU seconds of this cluster's processes."""
    driver = psutil.Process()
    return float(sum(sum(each.cpu_times()[:2]) for each in [driver, *driver.children(True)]))


def sample() -> list[float]:
    """Returns the wall and CPU seconds of a put, and then of a get."""
    writer, reader = actors
    figures = []
    for call in (writer.put, reader.get):
        cpu, began = cpu_seconds(), time.perf_counter()
        ray.get(call.remote())
        figures += [time.perf_counter() - began, cpu_seconds() - cpu]
    ray.get(reader.check_and_clear.remote())
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=7)
    samples = parser.parse_args().samples
    if not setting.is_isolated():
        sys.exit(f"it needs a network namespace: {setting.isolate()}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    versions = {name: importlib.metadata.version(name) for name in ("TransferQueue", "ray")}
    print(", ".join(f"{key} {value}" for key, value in (setting.describe() | versions).items()))
    with contextlib.ExitStack() as stack:
        drivers = []
        for backend in BACKENDS.values():
            driver = stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            driver.submit(begin, backend).result()
            stack.callback(driver.submit, ray.shutdown)
            drivers.append(driver)
        rounds = [[driver.submit(sample).result() for driver in drivers] for _ in range(samples)]

    print(
        "\n| Backend | Put, ms | CPU ms | Speed | Get, ms | CPU ms | Speed |\n|---"
        + "|--:" * 6
        + "|"
    )
    columns = [list(map(list, zip(*taken, strict=True))) for taken in zip(*rounds, strict=True)]
    for name, figures in zip(BACKENDS, columns, strict=True):
        cells = [name]
        for wall in (0, 2):
            speed = statistics.median(columns[0][wall]) / statistics.median(figures[wall])
            cpu = statistics.median(figures[wall + 1])
            cells += [spread(figures[wall], 1e3), f"{cpu * 1e3:.0f}", f"{speed:.2f}x"]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
