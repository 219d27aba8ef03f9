"""What is moved. Both processes build the same workload from its name."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

KIB = 2**10
MIB = 2**20
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """Tensors of 32-bit values, each allocated on its own, or some rows of one such tensor."""

    shapes: dict[str, tuple[int, ...]]
    remote_rows: torch.Tensor | None = None
    local_rows: torch.Tensor | None = None
    # Each sample starts a fresh pair of processes, and times connecting too.
    cold: bool = False
    # Reads in one sample, for work that is too short to time alone.
    repeats: int = 1

    def contents(self) -> Tensors:
        """The owner's tensors. No value is zero, and none occurs twice."""
        tensors, start = {}, 1
        for name, shape in self.shapes.items():
            end = start + torch.Size(shape).numel()
            tensors[name] = (
                torch.arange(start, end, dtype=torch.int32).view(shape).view(torch.float32)
            )
            start = end
        return tensors

    def buffers(self) -> Tensors:
        return {name: torch.zeros(shape) for name, shape in self.shapes.items()}

    def expected(self) -> Tensors:
        """What the reader's buffers must hold afterwards."""
        contents = self.contents()
        if self.remote_rows is None or self.local_rows is None:
            return contents
        return {
            name: torch.zeros_like(cache).index_copy_(0, self.local_rows, cache[self.remote_rows])
            for name, cache in contents.items()
        }

    def pieces(self) -> list[tuple[int, int, int]]:
        """(source offset, target offset, size) in bytes, with the tensors end to end."""
        if self.remote_rows is None or self.local_rows is None:
            sizes = [4 * torch.Size(shape).numel() for shape in self.shapes.values()]
            starts = itertools.accumulate(sizes, initial=0)
            return [(start, start, size) for start, size in zip(starts, sizes, strict=False)]
        [(_, width)] = self.shapes.values()
        page = 4 * width
        rows = zip(self.remote_rows.tolist(), self.local_rows.tolist(), strict=True)
        return [(remote * page, local * page, page) for remote, local in rows]


def gpt2_shapes() -> dict[str, tuple[int, ...]]:
    """GPT-2 small: 148 tensors, 498 MB."""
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


def pages(size: int) -> Workload:
    """128 MiB of a 512 MiB cache, scattered on both sides."""
    count = 512 * MIB // size
    generator = torch.Generator().manual_seed(size)
    remote, local = (torch.randperm(count, generator=generator)[: count // 4] for _ in range(2))
    return Workload({"cache": (count, size // 4)}, remote, local)


def many() -> Workload:
    """40,000 named tensors of 1 to 64 KiB."""
    size = random.Random(0).randint
    names = (f"layers.{i // 800}.experts.{i % 800}.weight" for i in range(40_000))
    return Workload({name: (size(1, 64) * KIB // 4,) for name in names})


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "bulk": lambda: Workload({"w": (512 * MIB // 4,)}),
    "model": lambda: Workload(gpt2_shapes()),
    "cold": lambda: Workload(gpt2_shapes(), cold=True),
    "pages16k": lambda: pages(16 * KIB),
    "pages4k": lambda: pages(4 * KIB),
    "many": many,
    "ping": lambda: Workload({"w": (KIB,)}, repeats=2000),
}
