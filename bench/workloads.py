"""Defines what the benchmarks move. Both processes build a workload from the same function."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

KIB = 2**10
MIB = 2**20
STEPS = np.arange(64 * KIB, dtype=np.int32)
# A page of `kv` has this many tokens, and this many values for each.
KV_PAGE = (8, 128)
Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """Tensors of 32-bit values, each allocated on its own, or the same rows of each."""

    shapes: dict[str, tuple[int, ...]]
    remote_rows: torch.Tensor | None = None
    local_rows: torch.Tensor | None = None
    # If this is true, each sample starts a fresh pair of processes, and times connecting too.
    cold: bool = False
    # One sample has this many reads, for work that is too short to time alone.
    repeats: int = 1
    # True if the tensors are the layers of a KV cache, and the rows are a request's pages.
    handoff: bool = False

    def starts(self) -> Iterator[tuple[str, int, int]]:
        """Yields each tensor's name, first value and length. No value is zero or occurs twice."""
        start = 1
        for name, shape in self.shapes.items():
            yield name, start, (count := math.prod(shape))
            start += count

    def contents(self) -> Tensors:
        """Returns the owner's tensors."""
        return {
            name: torch.arange(start, start + count, dtype=torch.int32)
            .view(self.shapes[name])
            .view(torch.float32)
            for name, start, count in self.starts()
        }

    def buffers(self) -> Tensors:
        return {name: torch.zeros(shape) for name, shape in self.shapes.items()}

    def check_and_zero(self, buffers: Tensors) -> None:
        """Raises unless a read has filled `buffers` and touched nothing else."""
        for name, start, count in self.starts():
            values = buffers[name].numpy().view(np.int32)
            if self.remote_rows is None or self.local_rows is None:
                values = values.reshape(-1)
                for at in range(0, count, len(STEPS)):
                    part = values[at : at + len(STEPS)]
                    part -= STEPS[: len(part)]
                    part -= start + at
            else:
                width = values.shape[1]
                firsts = start + width * self.remote_rows.int().numpy()
                values[self.local_rows.numpy()] -= firsts[:, None] + STEPS[:width]
            # Subtracting the right values has also zeroed the buffers.
            if values.any():
                raise AssertionError(f"wrong bytes in {name}")

    def for_others(self) -> "Workload":
        """Sorts the pages by source for peers and limits, untimed, as a hand-off sorts its own."""
        if not self.handoff or self.remote_rows is None or self.local_rows is None:
            return self
        remote, order = self.remote_rows.sort()
        return replace(self, remote_rows=remote, local_rows=self.local_rows[order])

    def nbytes(self) -> int:
        """Returns how many bytes one read moves."""
        if self.remote_rows is None:
            return sum(4 * math.prod(shape) for shape in self.shapes.values())
        return sum(4 * len(self.remote_rows) * width for _, width in self.shapes.values())

    def pieces(self, sources: list[int], targets: list[int]) -> list[tuple[int, int, int]]:
        """Returns (source offset, target offset, size) in bytes, for tensors at these offsets."""
        if self.remote_rows is None or self.local_rows is None:
            sizes = [4 * math.prod(shape) for shape in self.shapes.values()]
            return list(zip(sources, targets, sizes, strict=True))
        [(_, width)] = set(self.shapes.values())
        page = 4 * width
        rows = list(zip(self.remote_rows.tolist(), self.local_rows.tolist(), strict=True))
        return [
            (source + row * page, target + to * page, page)
            for source, target in zip(sources, targets, strict=True)
            for row, to in rows
        ]


def gpt2_shapes() -> dict[str, tuple[int, ...]]:
    """Returns the shapes of GPT-2 small: 148 tensors, 498 MB."""
    width = 768
    shapes: dict[str, tuple[int, ...]] = {"wte": (50257, width), "wpe": (1024, width)}
    layers = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    norms = ["ln_f"]
    for block in range(12):
        norms += [f"h.{block}.ln_1", f"h.{block}.ln_2"]
        for name, (inputs, outputs) in layers.items():
            shapes[f"h.{block}.{name}.weight"] = (inputs * width, outputs * width)
            shapes[f"h.{block}.{name}.bias"] = (outputs * width,)
    return shapes | {f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")}


def scattered_rows(count: int, wanted: int, seed: int) -> Iterator[torch.Tensor]:
    """Returns the remote rows, and then the local rows."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randperm(count, generator=generator)[:wanted] for _ in range(2))


def pages(size: int, wanted: int) -> Workload:
    """Moves some pages of a 512 MiB cache, scattered on both sides."""
    count = 512 * MIB // size
    remote, local = scattered_rows(count, wanted, size)
    return Workload({"cache": (count, size // 4)}, remote, local)


def request(layers: int, wanted: int) -> Workload:
    """Moves half of the pages of each layer, scattered on both sides."""
    shapes = {f"layer {layer}": (2 * wanted, math.prod(KV_PAGE)) for layer in range(layers)}
    remote, local = scattered_rows(2 * wanted, wanted, 0)
    return Workload(dict(shapes), remote, local, handoff=True)


def many(count: int, largest: int) -> Workload:
    """Moves named tensors whose sizes range from 1/64 of `largest` bytes to all of it."""
    size = random.Random(0).randint
    names = (f"layers.{i // 800}.experts.{i % 800}.weight" for i in range(count))
    return Workload({name: (size(1, 64) * largest // 256,) for name in names})


def single(size: int, repeats: int = 1) -> Workload:
    return Workload({"w": (size // 4,)}, repeats=repeats)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "bulk": partial(single, 512 * MIB),
    "model": partial(Workload, gpt2_shapes()),
    "cold": partial(Workload, gpt2_shapes(), cold=True),
    "pages16k": partial(pages, 16 * KIB, 8192),
    "pages4k": partial(pages, 4 * KIB, 32_768),
    "kv": partial(request, 80, 1024),
    "many": partial(many, 40_000, 64 * KIB),
    "ping": partial(single, 4 * KIB, repeats=2000),
}
