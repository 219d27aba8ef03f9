"""Measures whether time and memory grow faster than the work: in size, in pieces and in readers."""

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial

from rigs import Entry, Remote
from workloads import KIB, MIB, Workload, many, pages, single

SAMPLES = 7
# A case is a workload, and how many processes read it from one owner at once.
Case = tuple[Callable[[], Workload], int]
CASES: dict[str, tuple[Case, Case]] = {
    "512 MiB, 5 GiB": ((partial(single, 512 * MIB), 1), (partial(single, 5120 * MIB), 1)),
    "32,768, 327,680 pages of 512 B": (
        (partial(pages, 512, 32_768), 1),
        (partial(pages, 512, 327_680), 1),
    ),
    "40,000, 400,000 tensors of up to 4 KiB": (
        (partial(many, 40_000, 4 * KIB), 1),
        (partial(many, 400_000, 4 * KIB), 1),
    ),
    "4, 32 readers of 64 MiB": ((partial(single, 64 * MIB), 4), (partial(single, 64 * MIB), 32)),
}


def measure(entry: Entry, case: Case) -> tuple[float, int, int]:
    """Returns the median time, and the growth of the owner's and the largest reader's memory."""
    make_work, count = case
    with contextlib.ExitStack() as stack:
        owner, *readers = sides = [stack.enter_context(Remote()) for _ in range(count + 1)]

        def together(processes: list[Remote], method: str, *arguments: object) -> list[int]:
            for process in processes:
                process.start(method, *arguments)
            return [process.result() for process in processes]

        owner.start("prepare", entry, make_work, True)
        together(readers, "prepare", entry, make_work, False)
        owner.result()
        before = together(sides, "memory", True)
        together(readers, "connect", owner("serve", "")[0])
        together(readers, "read")
        grown = [
            now - was for now, was in zip(together(sides, "memory", False), before, strict=True)
        ]
        together(readers, "check_and_zero")
        seconds = []
        for _ in range(SAMPLES):
            start = time.perf_counter()
            together(readers, "read")
            seconds.append(time.perf_counter() - start)
            together(readers, "check_and_zero")
    return statistics.median(seconds), grown[0], max(grown[1:])


def main() -> None:
    print("| Work | Backend | ms | Ratio | Owner's MiB | A reader's MiB |\n" + "|---" * 6 + "|")
    for name, cases in CASES.items():
        for entry in (Entry("tcp", "Towline", "tcp"), Entry("host", "Towline", "shm")):
            seconds, owner, reader = zip(*(measure(entry, case) for case in cases), strict=True)
            cells = [
                ", ".join(f"{value * scale:.0f}" for value in pair)
                for pair, scale in [(seconds, 1e3), (owner, 1 / MIB), (reader, 1 / MIB)]
            ]
            cells.insert(1, f"{seconds[1] / seconds[0]:.1f}")
            print(f"| {name} | `{entry.variant}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
