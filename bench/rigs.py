"""Runs pairs of processes that take one sample of a workload at a time."""

import array
import contextlib
import functools
import mmap
import multiprocessing
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contenders import CONTENDERS, SHARED
from workloads import Workload

import towline

IDLE_SECONDS = 3
PATIENCE_SECONDS = 120
# This lists the bare limits for each path, and the methods that each is tried with.
LIMITS = {
    "tcp": {"bare sockets": ["writev", "vmsplice"]},
    "host": {"process_vm_readv": ["process_vm_readv"], "memcpy": ["memcpy"]},
}
# This limit's source lies as an arena does. All other memory lies as PyTorch's tensors do.
ARENA_LIMIT = "memcpy"


class ContenderError(Exception):
    """A contender could not start, failed, hung or moved wrong bytes."""


class Entry(NamedTuple):
    """A key into CONTENDERS."""

    path: str
    name: str
    variant: str


class Sample(NamedTuple):
    seconds: float
    # This is the sum for both processes.
    cpu_seconds: float


Sampler = Callable[[], Sample]


def peak_memory(reset: bool = False) -> int:
    """Returns the process's peak resident memory, in bytes."""
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Side:
    """One process's part: the owner's or the reader's. Its methods are called through a pipe."""

    def prepare(self, entry: Entry, make_work: Callable[[], Workload], owner: bool) -> None:
        self.contender = CONTENDERS[entry.path][entry.name][entry.variant]()
        self.work = make_work() if entry.name.startswith("Towline") else make_work().for_others()
        self.tensors = self.work.contents() if owner else self.work.buffers()
        if owner and entry.name == SHARED:
            self.tensors = towline.Arena.pack(self.tensors, shared=True)

    def offsets(self, make_work: Callable[[], Workload], packed: bool) -> list[int]:
        """Allocates the workload's tensors, and returns where a bare limit should put each.

        Each keeps its order in memory and its place in a page. Whole pages between them are left
        out. With `packed`, they lie as in an arena, and otherwise as PyTorch allocates them.
        """
        work = make_work()
        if packed:
            specs = {name: (torch.float32, shape) for name, shape in work.shapes.items()}
            arena = towline.Arena.empty(specs)
            tensors = [arena[name] for name in specs]
        else:
            tensors = [torch.empty(shape) for shape in work.shapes.values()]
        placed, end = {}, 0
        for address, size in sorted((each.data_ptr(), each.nbytes) for each in tensors):
            placed[address] = end + (address - end) % mmap.PAGESIZE
            end = placed[address] + size
        return [placed[each.data_ptr()] for each in tensors]

    def serve(self, rendezvous: str) -> tuple[object, float]:
        start = time.perf_counter()
        address = self.contender.serve(self.work, self.tensors, rendezvous)
        return address, time.perf_counter() - start

    def connect(self, address: object) -> float:
        start = time.perf_counter()
        self.read_once = self.contender.connect(self.work, address, self.tensors)
        return time.perf_counter() - start

    def read(self) -> float:
        start = time.perf_counter()
        for _ in range(self.work.repeats):
            self.read_once()
        return time.perf_counter() - start

    def check_and_zero(self) -> None:
        """Checks the bytes. Reads timed together hide each other's faults, so more run singly."""
        self.work.check_and_zero(self.tensors)
        for _ in range(self.work.repeats - 1):
            self.read_once()
            self.work.check_and_zero(self.tensors)

    def cpu(self) -> float:
        return time.process_time()

    def memory(self, reset_peak: bool) -> int:
        return peak_memory(reset_peak)


def answer_calls(target: object, pipe: Connection) -> None:
    """Calls the methods of `target` that arrive on `pipe`, and sends back results or errors."""
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(target, method)(*arguments))
        except Exception as error:
            pipe.send(ContenderError(f"{type(error).__name__}: {error}"))


def obey(pipe: Connection) -> None:
    os.dup2(2, 1)  # Whatever a library prints stays out of the table.
    answer_calls(Side(), pipe)


class Remote(contextlib.AbstractContextManager["Remote"]):
    """A Side in a process of its own."""

    def __init__(self) -> None:
        # The fork server has imported PyTorch, but has never used it or any contender.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["rigs"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=obey, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, method: str, *arguments: object) -> None:
        self.pipe.send((method, arguments))

    def result(self) -> Any:
        try:
            if not self.pipe.poll(PATIENCE_SECONDS):
                raise ContenderError(f"it gave no answer within {PATIENCE_SECONDS} s")
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise ContenderError("its process died") from None
        if isinstance(answer, ContenderError):
            raise answer
        return answer

    def __call__(self, method: str, *arguments: object) -> Any:
        self.start(method, *arguments)
        return self.result()

    def signal(self, number: int) -> None:
        if self.process.pid is not None and self.process.is_alive():
            os.kill(self.process.pid, number)

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.join()


class Pair(contextlib.ExitStack):
    """An owner and a reader that use one contender.

    Between samples both are stopped, since some libraries spin while they are idle.
    """

    def __init__(self, entry: Entry, make_work: Callable[[], Workload]) -> None:
        super().__init__()
        self.repeats = make_work().repeats
        self.connected = False
        with contextlib.ExitStack() as stack:
            self.folder = stack.enter_context(tempfile.TemporaryDirectory())
            # The two end in reverse order, so Gloo's owner never sees its reader go.
            self.reader = stack.enter_context(Remote())
            self.owner = stack.enter_context(Remote())
            self.owner.start("prepare", entry, make_work, True)
            self.reader("prepare", entry, make_work, False)
            self.owner.result()
            self.push(stack.pop_all())

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        for side in (self.owner, self.reader):
            side.signal(signal.SIGCONT)
        try:
            time.sleep(0.05)  # This lets the threads that have just woken go back to sleep.
            yield
        finally:
            for side in (self.owner, self.reader):
                side.signal(signal.SIGSTOP)

    def cpu(self) -> float:
        return float(self.owner("cpu") + self.reader("cpu"))

    def sample(self) -> Sample:
        """Takes one sample. The first also counts setting up and connecting."""
        with self.running():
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
        """Returns the share of one core that both processes take while connected and idle."""
        with self.running():
            before = self.cpu()
            time.sleep(IDLE_SECONDS)
            return (self.cpu() - before) / IDLE_SECONDS


def cold_sample(entry: Entry, make_work: Callable[[], Workload]) -> Sample:
    with Pair(entry, make_work) as pair:
        return pair.sample()


@contextlib.contextmanager
def bare_limit(
    program: Path, path: str, name: str, make_work: Callable[[], Workload]
) -> Iterator[dict[Entry, Sampler]]:
    """Gives a sampler for each of a limit's methods, on one thread or stream and on two."""
    work = make_work().for_others()
    with Remote() as side:  # A new process has a heap like a contender's.
        targets = side("offsets", make_work, False)
        sources = side("offsets", make_work, True) if name == ARENA_LIMIT else targets
    with tempfile.NamedTemporaryFile() as pieces:
        for piece in work.pieces(sources, targets):
            pieces.write(array.array("Q", piece))
        pieces.flush()
        pipe = subprocess.PIPE
        command = [str(program), pieces.name, *(["join"] if work.handoff else [])]
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as limits:

            def sample(method: str, lanes: int) -> Sample:
                assert limits.stdin is not None
                assert limits.stdout is not None
                print(method, lanes, work.repeats, file=limits.stdin, flush=True)
                return Sample(*map(float, limits.stdout.readline().split()))

            sample("memcpy", 1)  # The program must fill its memory before anything else is timed.
            yield {
                Entry(path, name, f"{method} x{lanes}"): functools.partial(sample, method, lanes)
                for method in LIMITS[path][name]
                for lanes in ([1, 2] if work.repeats == 1 else [1])
            }
