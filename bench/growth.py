"""Measures whether calls take more than ten times as long on ten times as many things."""

import argparse
import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from figures import spread
from torch import nn

import towline

# A case sets up the given number of things, and yields the call to be timed.
Case = Callable[[int], Iterator[Callable[[], object]]]


def columns_of(matrix: torch.Tensor) -> dict[str, torch.Tensor]:
    return {f"t{index}": column for index, column in enumerate(matrix.unbind(1))}


def stack_of(count: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))


def pack_columns(count: int) -> Iterator[Callable[[], object]]:
    columns = columns_of(torch.ones(16, count))
    yield lambda: towline.Arena.pack(columns)


def pack_windows(count: int) -> Iterator[Callable[[], object]]:
    windows = columns_of(torch.ones(count + 3).unfold(0, 4, 1).t())
    yield lambda: towline.Arena.pack(windows)


def pack_adjacent(count: int) -> Iterator[Callable[[], object]]:
    tensors = {f"t{index}": torch.ones(4) for index in range(count)}
    yield lambda: towline.Arena.pack(tensors, adjacent=[list(tensors)])


def read_into_columns(count: int) -> Iterator[Callable[[], object]]:
    columns = columns_of(torch.zeros(16, count))
    with towline.Agent() as owner, towline.Agent(listen=None) as reader:
        owner.expose("w", {name: torch.ones(16) for name in columns})
        peer = reader.connect(owner.address)
        yield lambda: peer.read("w", columns).wait()


def adopt_with_views(count: int) -> Iterator[Callable[[], object]]:
    model = nn.ParameterList(map(nn.Parameter, torch.ones(count, 8)))
    views = [parameter.detach() for parameter in model]
    yield lambda: (towline.Arena.adopt(model), views)


def state_dict(count: int) -> Iterator[Callable[[], object]]:
    model = stack_of(count)
    with towline.offload(model):
        yield model.state_dict


def revoke(count: int) -> Iterator[Callable[[], object]]:
    with towline.Agent() as owner, towline.Agent(listen=None) as reader:
        peer, into = reader.connect(owner.address), torch.ones(4)
        grants = [owner.expose(f"g{index}", torch.ones(4)) for index in range(count)]
        for grant in grants:
            peer.read(grant.name, into).wait()
        yield lambda: list(map(towline.Grant.revoke, grants))


CASES: dict[str, tuple[Case, int]] = {
    "Packing the columns of a matrix": (pack_columns, 500),
    "Packing windows that overlap": (pack_windows, 500),
    "Packing one list of adjacent tensors": (pack_adjacent, 500),
    "Reading into the columns of a matrix": (read_into_columns, 500),
    "Adopting weights in one storage, with a view of each": (adopt_with_views, 500),
    "The `state_dict` of an offloaded model's blocks": (state_dict, 300),
    "Revoking grants that a peer has read": (revoke, 1000),
}


def cpu_seconds(case: Case, count: int) -> float:
    with contextlib.contextmanager(case)(count) as call:
        gc.disable()  # One full collection takes longer than most of these calls.
        began = time.process_time()
        call()
        seconds = time.process_time() - began
        gc.enable()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=7)
    samples = parser.parse_args().samples
    print("| Call | Count | CPU ms | Ratio |\n" + "|---" * 4 + "|")
    for name, (case, count) in CASES.items():
        pairs = [(cpu_seconds(case, count), cpu_seconds(case, 10 * count)) for _ in range(samples)]
        small, large = (1e3 * statistics.median(each) for each in zip(*pairs, strict=True))
        ratios = spread([b / a for a, b in pairs], digits=1)
        print(f"| {name} | {count:,}, {10 * count:,} | {small:.1f}, {large:.1f} | {ratios} |")


if __name__ == "__main__":
    main()
