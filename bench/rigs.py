"""Pairs of processes that take one sample of a workload at a time."""

import array
import contextlib
import functools
import multiprocessing
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contenders import CONTENDERS
from workloads import WORKLOADS, Workload

IDLE_SECONDS = 3
# Bare methods, and the threads or streams that each is tried with.
LIMITS = {
    "bare sockets": [("writev", 1), ("writev", 2), ("vmsplice", 1), ("vmsplice", 2)],
    "process_vm_readv": [("process_vm_readv", 1), ("process_vm_readv", 2)],
    "memcpy": [("memcpy", 1), ("memcpy", 2)],
}


class Sample(NamedTuple):
    seconds: float
    # Of both processes.
    cpu_seconds: float


Sampler = Callable[[], Sample]


class Side:
    """One process's part: the owner's or the reader's. Its methods are called through a pipe."""

    def __init__(self, library: str, variant: str, workload: str) -> None:
        self.contender = CONTENDERS[library][variant]()
        self.work = WORKLOADS[workload]()

    def prepare(self, owner: bool) -> None:
        self.tensors = self.work.contents() if owner else self.work.buffers()
        self.expected = {} if owner else self.work.expected()

    def serve(self, rendezvous: str) -> tuple[str, float]:
        start = time.perf_counter()
        return self.contender.serve(
            self.work, self.tensors, rendezvous
        ), time.perf_counter() - start

    def connect(self, address: str) -> float:
        start = time.perf_counter()
        self.read_once = self.contender.connect(self.work, address)
        return time.perf_counter() - start

    def read(self) -> float:
        start = time.perf_counter()
        for _ in range(self.work.repeats):
            self.read_once(self.tensors)
        return time.perf_counter() - start

    def check_and_zero(self) -> None:
        for name, tensor in self.tensors.items():
            if not torch.equal(tensor.view(torch.int32), self.expected[name].view(torch.int32)):
                raise AssertionError(f"wrong bytes in {name}")
            tensor.zero_()

    def cpu(self) -> float:
        return time.process_time()


def obey(pipe: Connection, *identity: str) -> None:
    side = Side(*identity)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(side, method)(*arguments))


@contextlib.contextmanager
def start_side(*identity: str) -> Iterator[Callable[..., Any]]:
    # A fork server has PyTorch imported, but has never used it or any contender.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rigs"])
    ours, theirs = context.Pipe()
    process = context.Process(target=obey, args=(theirs, *identity), daemon=True)
    process.start()
    theirs.close()

    def call(method: str, *arguments: object) -> Any:
        ours.send((method, arguments))
        return ours.recv()

    try:
        yield call
    finally:
        process.kill()
        process.join()


class Pair(contextlib.ExitStack):
    """An owner and a reader that use one contender."""

    def __init__(self, library: str, variant: str, workload: str) -> None:
        super().__init__()
        self.repeats = WORKLOADS[workload]().repeats
        self.folder = self.enter_context(tempfile.TemporaryDirectory())
        # Ended in reverse, so Gloo's owner never sees its reader go.
        self.reader = self.enter_context(start_side(library, variant, workload))
        self.owner = self.enter_context(start_side(library, variant, workload))
        self.owner("prepare", True)
        self.reader("prepare", False)
        self.connected = False

    def cpu(self) -> float:
        return float(self.owner("cpu") + self.reader("cpu"))

    def sample(self) -> Sample:
        """The first also counts setting up and connecting."""
        time.sleep(0.05)  # Lets the threads that zeroed the buffers go to sleep.
        cpu, seconds = self.cpu(), 0.0
        if not self.connected:
            address, seconds = self.owner("serve", f"{self.folder}/rendezvous")
            seconds += self.reader("connect", address)
            self.connected = True
        seconds += self.reader("read")
        cpu = self.cpu() - cpu
        self.reader("check_and_zero")
        return Sample(seconds / self.repeats, cpu / self.repeats)

    def idle_share(self) -> float:
        """The share of one core that both processes take, connected and with nothing to do."""
        time.sleep(0.5)
        before = self.cpu()
        time.sleep(IDLE_SECONDS)
        return (self.cpu() - before) / IDLE_SECONDS


def cold_sample(library: str, variant: str, workload: str) -> Sample:
    with Pair(library, variant, workload) as pair:
        return pair.sample()


@contextlib.contextmanager
def bare_limits(program: Path, work: Workload) -> Iterator[dict[tuple[str, str], Sampler]]:
    """A sampler for each bare method, by kind and variant."""
    with tempfile.NamedTemporaryFile() as pieces:
        pieces.write(array.array("Q", (n for piece in work.pieces() for n in piece)))
        pieces.flush()
        pipe = subprocess.PIPE
        with subprocess.Popen([program, pieces.name], stdin=pipe, stdout=pipe, text=True) as limits:

            def sample(method: str, lanes: int) -> Sample:
                assert limits.stdin is not None
                assert limits.stdout is not None
                print(method, lanes, work.repeats, file=limits.stdin, flush=True)
                return Sample(*map(float, limits.stdout.readline().split()))

            yield {
                (kind, f"{method} x{lanes}"): functools.partial(sample, method, lanes)
                for kind, variants in LIMITS.items()
                for method, lanes in variants
                if lanes == 1 or work.repeats == 1
            }
