"""Adds one part's table to the report, a row at a time, and judges each row by its target."""

import faulthandler
import signal
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from figures import spread

from .environment import ON_GPU, write
from .timing import Result

HEAD = ["Work", "ms", "GB/s", "Beside", "Its ms", "Speed", "Target", "CPU ms", "Path"]


class Row(NamedTuple):
    work: str
    nbytes: int
    ours: Result
    other: Result
    # Towline must reach this multiple of the other's speed.
    target: float | None = None
    # Another library may be missing or may fail, and that is no fault of Towline's.
    is_other_a_peer: bool = False

    def speed(self) -> float:
        return median(self.other) / median(self.ours)

    def is_measured(self) -> bool:
        return not (self.ours.failure or self.other.failure)

    def is_short(self) -> bool:
        return ON_GPU and self.is_measured() and self.speed() < (self.target or 0)

    def has_failed(self) -> bool:
        return bool(self.ours.failure or (self.other.failure and not self.is_other_a_peer))

    def cells(self) -> list[str]:
        target = "" if self.target is None else f"{self.target:.3g}x"
        if target and ON_GPU and self.is_measured():
            target += ", **short**" if self.is_short() else ", met"
        path = self.ours.path + (self.other.path and f". The other's: {self.other.path}")
        return [
            self.work,
            times(self.ours),
            "" if self.ours.failure else f"{self.nbytes / median(self.ours) / 1e9:.1f}",
            self.other.name,
            times(self.other),
            f"{self.speed():.3f}x" if self.is_measured() else "",
            target,
            ", ".join(cpu_time(each) for each in (self.ours, self.other)),
            path,
        ]


def median(result: Result) -> float:
    return statistics.median(sample.seconds for sample in result.samples)


def fastest(variants: list[Result]) -> Result:
    return min((each for each in variants if not each.failure), key=median, default=variants[0])


def times(result: Result) -> str:
    if result.failure:
        return f"**not measured**: {result.failure[:300]}"
    return spread([sample.seconds for sample in result.samples], 1e3, 2)


def cpu_time(result: Result) -> str:
    if result.failure:
        return "none"
    return f"{1e3 * statistics.median(sample.cpu_seconds for sample in result.samples):.1f}"


def line(cells: list[str]) -> str:
    return "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells) + " |"


def run_part(parts: Mapping[str, tuple[str, Callable[[], Iterator[Row]]]]) -> None:
    """Writes the table of the part that the command line names. Each has a title and its rows."""
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(f"name one of these parts: {', '.join(parts)}")
    title, rows = parts[sys.argv[1]]
    # The supervisor interrupts a part at its limit. The log then shows where each thread was.
    faulthandler.enable()
    faulthandler.register(signal.SIGINT, chain=True)
    torch.set_grad_enabled(False)
    write(f"\n## {title}\n\n{line(HEAD)}\n{'|---' * len(HEAD)}|")
    failed = short = 0
    for row in rows():
        write(line(row.cells()))
        failed, short = failed + row.has_failed(), short + row.is_short()
    if failed or short:
        sys.exit(f"rows that failed: {failed}; rows short of their targets: {short}")
