"""Times a weight update by its changes, beside the dense update and beside plain PyTorch."""

import argparse
import concurrent.futures
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import setting
import torch
from figures import spread
from network import Host, Network, started
from restarts import serve_command
from workloads import MIB, Tensors

import towline

MEGABITS = 1000
LAYER = (1536, 2304)


class Update(NamedTuple):
    publish: float
    reload: float
    # These are the bytes that the worker receives.
    received: int


class Updater(Protocol):
    @property
    def worker(self) -> Mapping[str, torch.Tensor]: ...

    def update(self) -> Update: ...


def take_a_step(model: Tensors, share: float) -> None:
    """Changes `share` of the elements: four in five by one unit in the last place, as Adam does."""
    steps = torch.tensor([1, -1] * 8 + [2, -3, 7, -40], dtype=torch.int16)
    for tensor in model.values():
        bits = tensor.view(-1).view(torch.int16)
        gaps = torch.empty(round(1.1 * share * len(bits))).geometric_(share).long()
        places = gaps.cumsum(0)
        places = places[places < len(bits)]
        bits[places] += steps[torch.randint(len(steps), places.shape)]


class ThroughPool:
    """A trainer and a worker, each with its own connection to the node."""

    def __init__(self, model: Tensors, address: str, backend: str, delta: bool) -> None:
        self._model, self._delta, self._name = model, delta, f"delta={delta}"
        self._trainer, self._reader = (towline.Pool(address, backend) for _ in range(2))
        self.worker = {name: torch.zeros_like(tensor) for name, tensor in model.items()}
        self._reloader = towline.Reloader(self.worker)

    def update(self) -> Update:
        began = time.perf_counter()
        self._trainer.publish(self._name, self._model, delta=self._delta, keep=2)
        published = time.perf_counter()
        self._reloader.reload(self._reader.wait(self._name, after=self._reloader.version))
        ended = time.perf_counter()
        return Update(
            published - began, ended - published, self._reloader.progress()["bytes_loaded"]
        )


class PlainPyTorch:
    """Sends indices and values to the worker, which applies one tensor while the next comes."""

    def __init__(self, model: Tensors, host: Host | None) -> None:
        self._model = {name: tensor.view(-1).view(torch.int16) for name, tensor in model.items()}
        self._last = {name: tensor.clone() for name, tensor in self._model.items()}
        self.worker = {name: tensor.clone() for name, tensor in model.items()}
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        if host is None:
            self._sending, self._receiving = socket.socketpair()
            return
        self._thread.submit(host.enter).result()
        with self._thread.submit(socket.create_server, (host.ip, 0)).result() as listener:
            self._sending = socket.create_connection(listener.getsockname())
            self._receiving = listener.accept()[0]
        self._sending.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def update(self) -> Update:
        began = time.perf_counter()
        applied = self._thread.submit(self._apply)
        for name, bits in self._model.items():
            places = (bits != self._last[name]).nonzero().view(-1)
            values = bits[places]
            self._last[name].index_put_((places,), values)
            for part in (torch.tensor([len(places)]), places.int(), values):
                self._sending.sendall(part.numpy().data)
        sent = time.perf_counter()
        received = applied.result()
        return Update(sent - began, time.perf_counter() - sent, received)

    def _apply(self) -> int:
        received = 0
        for tensor in self.worker.values():
            count = int(self._receive(1, torch.int64))
            places, values = self._receive(count, torch.int32), self._receive(count, torch.int16)
            tensor.view(-1).view(torch.int16).index_put_((places,), values)
            received += places.nbytes + values.nbytes
        return received

    def _receive(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        into = torch.empty(count, dtype=dtype)
        self._receiving.recv_into(into.numpy().data, 0, socket.MSG_WAITALL)
        return into


def measure(
    title: str, model: Tensors, updaters: dict[str, Updater], share: float, samples: int
) -> None:
    taken: dict[str, list[Update]] = {name: [] for name in updaters}
    # The first update is dense on every path, and the next three fill the node's memory.
    for sample in range(-4, samples):
        take_a_step(model, share)
        for name, updater in updaters.items():
            time.sleep(0.3)  # The node frees the version that the last publish removed.
            update = updater.update()
            for key, tensor in model.items():
                assert torch.equal(tensor.view(torch.int16), updater.worker[key].view(torch.int16))
            if sample >= 0:
                taken[name].append(update)

    size = sum(tensor.nbytes for tensor in model.values())
    totals = {name: [each.publish + each.reload for each in taken[name]] for name in taken}
    print(
        f"\n| {title}, {size // MIB} MiB, {share:.1%} changed | Bytes | Publish, ms | Reload, ms",
        end="",
    )
    print(" | Both, ms | Sooner than dense |\n|---|--:|--:|--:|--:|--:|")
    for name, updates in taken.items():
        publishes, reloads, received = map(list, zip(*updates, strict=True))
        sooner = statistics.median(totals["Dense"]) / statistics.median(totals[name])
        times = " | ".join(spread(each, 1e3) for each in (publishes, reloads, totals[name]))
        print(f"| {name} | {statistics.median(received) / size:.2%} | {times} | {sooner:.1f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparing", help="the program that times the comparison alone")
    parser.add_argument("--layers", type=int, default=38)
    parser.add_argument("--share", type=float, default=0.01, help="the share of elements to change")
    parser.add_argument("--samples", type=int, default=7)
    given = parser.parse_args()
    if not setting.is_isolated():
        sys.exit(f"this needs a network namespace: {setting.isolate()}")
    print(", ".join(f"{name} {value}" for name, value in setting.describe().items()))
    model = {
        f"layers.{i}.weight": (0.02 * torch.randn(LAYER)).bfloat16() for i in range(given.layers)
    }

    def contenders(address: str, backend: str, host: Host | None) -> dict[str, Updater]:
        return {
            "Dense": ThroughPool(model, address, backend, delta=False),
            "`delta=True`": ThroughPool(model, address, backend, delta=True),
            "Plain PyTorch": PlainPyTorch(model, host),
        }

    with Network() as network:
        host = network.add_host(MEGABITS)
        updaters = contenders(network.serve(host)[1], "tcp", host)
        measure(f"{MEGABITS} Mb/s", model, updaters, given.share, given.samples)
    with started(serve_command("none")) as (_, address):
        measure("`shm`", model, contenders(address, "shm", None), given.share, given.samples)
    print(flush=True)
    subprocess.run([given.comparing], check=True)


if __name__ == "__main__":
    main()
