"""Measures the GPU paths beside PyTorch's own copies, and fails if one misses its target.

On the CPU it only shows that it runs: the sizes are small, and there are no targets.
"""

import argparse
import copy
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import nn

import towline

BLOCKS = 8
PASSES = 4
PAGE = 32 << 10
ROUNDS = 7
# A block is compute-bound if its compute takes this many times as long as its copy.
COMPUTE_MARGIN = 1.5


class Row(NamedTuple):
    what: str
    beside: str
    seconds: float
    other_seconds: float
    # Towline must reach this share of the other contender's speed.
    target: float | None = None


class Bench:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.width = 8192 if self.on_gpu else 256
        self.block_bytes = 2 * self.width**2

    def medians(self, *contenders: Callable[[], object]) -> list[float]:
        """Returns each contender's median seconds, from runs that take turns."""
        rounds = [[self.seconds(each) for each in contenders] for _ in range(ROUNDS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def seconds(self, contender: Callable[[], object]) -> float:
        """Times a run straight after another, so that prefetching neither gains nor loses."""
        contender()
        if not self.on_gpu:
            began = time.perf_counter()
            contender()
            return time.perf_counter() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        contender()
        end.record()
        torch.cuda.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def buffer(self, size: int, *, pinned: bool = False) -> torch.Tensor:
        if pinned:
            return torch.ones(size, dtype=torch.uint8, pin_memory=self.on_gpu)
        return torch.ones(size, dtype=torch.uint8, device=self.device)

    def passes(self, model: nn.Module, tokens: int) -> Callable[[], object]:
        x = torch.randn(tokens, self.width, dtype=torch.bfloat16, device=self.device)
        return lambda: [model(x).shape for _ in range(PASSES)]

    def streaming(self) -> Iterator[Row]:
        resident = nn.Sequential()
        for _ in range(BLOCKS):
            resident.append(nn.Linear(self.width, self.width, False, self.device, torch.bfloat16))
        streamed = copy.deepcopy(resident)
        towline.offload(streamed)
        host = self.buffer(BLOCKS * self.block_bytes, pinned=True)
        there = torch.empty_like(host, device=self.device)

        # With one token, a pass takes as long as its copies do.
        ours, theirs = self.medians(
            self.passes(streamed, 1), lambda: there.copy_(host, non_blocking=True)
        )
        yield Row("host to device", "one pinned cudaMemcpyAsync", ours / PASSES, theirs, 0.95)

        trial = self.width // 2
        (compute,) = self.medians(self.passes(resident, trial))
        tokens = trial * math.ceil(COMPUTE_MARGIN * theirs * PASSES / compute)
        ours, theirs = self.medians(self.passes(streamed, tokens), self.passes(resident, tokens))
        yield Row(f"streamed step, {tokens} tokens", "resident", ours, theirs, 1 / 1.03)

    def transfers(self, backend: str) -> Iterator[Row]:
        size = BLOCKS * self.block_bytes // 2
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        owner = context.Process(target=own, args=(backend, self.device, size, theirs), daemon=True)
        owner.start()
        theirs.close()
        with towline.Agent(None, backend) as agent:
            peer = agent.connect(ours.recv())
            on_host = self.buffer(size, pinned=True).view(-1, PAGE)
            on_device = self.buffer(size).view(-1, PAGE)
            pages = torch.randperm(len(on_host))

            def read(
                name: str, into: torch.Tensor, rows: torch.Tensor | None
            ) -> Callable[[], None]:
                prepared = peer.prepare_read(name, into, local_rows=rows)
                return lambda: prepared.run().wait()

            for shape, rows in [("whole", None), ("pages", pages)]:
                plain, *others = self.medians(
                    read("host", on_host, rows),
                    read("host", on_device, rows),
                    read("device", on_device, rows),
                )
                for source, seconds in zip(["host", "device"], others, strict=True):
                    what = f"{backend}, {source} to device, {shape}"
                    yield Row(what, "host to host", seconds, plain)
            print(peer.route)
        ours.send(None)
        owner.join()


def own(backend: str, device: torch.device, size: int, parent: Connection) -> None:
    with towline.Agent(backend=backend) as agent:
        pages = torch.ones(size // PAGE, PAGE, dtype=torch.uint8)
        agent.expose("host", pages)
        agent.expose("device", pages.to(device))
        parent.send(agent.address)
        parent.recv()


def report(row: Row, judged: bool) -> bool:
    """Prints the row, and returns true if it misses its target."""
    share = row.other_seconds / row.seconds
    line = f"{row.what:36} {row.seconds * 1e3:9.2f} ms {share:7.3f} x {row.beside}"
    if row.target is None or not judged:
        print(line)
        return False
    print(f"{line}; target {row.target:.3f}: {'met' if share >= row.target else 'MISSED'}")
    return share < row.target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    bench = Bench(parser.parse_args().device)
    print(
        torch.cuda.get_device_name() if bench.on_gpu else "A rehearsal: these are no GPU's figures"
    )
    with torch.no_grad():
        parts = [bench.streaming(), bench.transfers("shm"), bench.transfers("tcp")]
        missed = [report(row, bench.on_gpu) for part in parts for row in part]
    sys.exit(any(missed))


if __name__ == "__main__":
    main()
