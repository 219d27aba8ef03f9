"""Measures transfers that change the order of elements, beside a plain one and PyTorch's `copy_`.

It runs PyTorch on one thread, unless OMP_NUM_THREADS says otherwise.
"""

import argparse
import contextlib
import dataclasses
import os
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from figures import spread
from network import COMMAND, started
from torch import nn

import towline

Order = Callable[[torch.Tensor], torch.Tensor]
Move = Callable[[], object]
WAYS = "pull", "reload", "streamed", "read", "write"


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.t().contiguous().t()


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


@dataclasses.dataclass
class Work:
    count: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    theirs: Order = torch.Tensor.contiguous
    mine: Order = torch.Tensor.contiguous


WORK = {
    "Matrices, fp32": Work(4, (2048, 2048), torch.float32, mine=transposed),
    "Matrices, bf16": Work(4, (1376, 4096), torch.bfloat16, mine=transposed),
    "Filters to channels-last, fp32": Work(12, (320, 320, 3, 3), torch.float32, mine=channels_last),
    "Filters from channels-last, fp16": Work(6, (640, 640, 3, 3), torch.half, theirs=channels_last),
    "Images to channels-last, fp32": Work(4, (4, 3, 512, 512), torch.float32, mine=channels_last),
}


class Block(nn.Module):
    """A block that computes nothing, so that a streamed pass takes as long as its transfers."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, seen: list[torch.Tensor] | None) -> list[torch.Tensor] | None:
        return None if seen is None else [*seen, self.weight.clone()]


def make_model(work: Work, order: Order) -> nn.Sequential:
    weights = (order(torch.zeros(work.shape, dtype=work.dtype)) for _ in range(work.count))
    return nn.Sequential(*map(Block, weights))


@contextlib.contextmanager
def moving(
    way: str, model: nn.Module, pool: towline.Pool, peer: towline.Peer, grant: str
) -> Iterator[Move]:
    tensors = model.state_dict()
    if way == "streamed":
        with towline.offload(model, pool["w"]):
            yield lambda: model(None)
    elif way == "reload":
        with towline.Reloader(model) as reloader:
            yield lambda: reloader.reload(pool["w"])
    elif way == "pull":
        yield lambda: pool.pull("w", into=tensors)
    else:
        yield lambda: getattr(peer, way)(grant, tensors).wait()


def race(contenders: list[Move], node: int, samples: int) -> list[list[tuple[float, float]]]:
    """Returns each contender's sample times, and its CPU seconds here and in the node."""
    nodes_clock = (~node << 3) | 2  # This is the id that clock_getcpuclockid would give.

    def now() -> tuple[float, float]:
        return time.perf_counter(), time.process_time() + time.clock_gettime(nodes_clock)

    taken: list[list[tuple[float, float]]] = [[] for _ in contenders]
    for _ in range(samples + 1):
        for each, contender in zip(taken, contenders, strict=True):
            wall, cpu = now()
            contender()
            wall_after, cpu_after = now()
            each.append((wall_after - wall, cpu_after - cpu))
    return [each[1:] for each in taken]


@contextlib.contextmanager
def contending(
    work: Work, way: str, pool: towline.Pool, peer: towline.Peer, owner: towline.Agent
) -> Iterator[list[Move]]:
    """Yields the contenders, and checks the values once they have run."""
    truth = pool.pull("w")
    theirs, plain, model = (
        make_model(work, each) for each in (work.theirs, work.theirs, work.mine)
    )
    source, target = (model, theirs) if way == "write" else (theirs, model)
    source.load_state_dict(truth)
    orders = (work.mine, work.theirs) if way == "write" else (work.theirs, work.mine)
    pairs = list(zip(*(make_model(work, each).parameters() for each in orders), strict=True))
    with (
        owner.expose("w", theirs.state_dict(), writable=True),
        moving(way, plain, pool, peer, "w") as move_plainly,
        moving(way, model, pool, peer, "w") as move,
    ):

        def move_and_copy() -> None:
            move_plainly()
            for before, after in pairs:
                after.copy_(before)

        yield [move_and_copy, move]
        if not all(map(torch.equal, target([]), truth.values())):
            raise SystemExit("wrong values")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=7)
    samples = parser.parse_args().samples
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    print(
        "Time as a share of a plain transfer and `copy_`: the median, its range, and in CPU time."
    )
    print(f"\n| Work | Backend | {' | '.join(WAYS)} |\n" + "|---" * (2 + len(WAYS)) + "|")
    with contextlib.ExitStack() as stack:
        node, address = stack.enter_context(started([COMMAND, "serve", "--listen", "127.0.0.1:0"]))
        for backend in ("shm", "tcp"):
            pool = stack.enter_context(towline.Pool(address, backend=backend))
            owner = stack.enter_context(towline.Agent(backend=backend))
            peer = stack.enter_context(towline.Agent(backend=backend)).connect(owner.address)
            for name, work in WORK.items():
                weights = make_model(work, work.theirs).state_dict()
                pool.publish("w", {k: v.uniform_() for k, v in weights.items()}, keep=1)
                cells = []
                for way in WAYS:
                    with contending(work, way, pool, peer, owner) as both:
                        plain, ours = race(both, node.pid, samples)
                    wall, cpu = (
                        [b[kind] / a[kind] for a, b in zip(plain, ours, strict=True)]
                        for kind in (0, 1)
                    )
                    cells.append(f"{spread(wall, digits=2)}; {statistics.median(cpu):.2f}")
                print(f"| {name} | `{backend}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
