"""Times contenders that take turns, and checks each sample's bytes outside its timing."""

import contextlib
import ctypes
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from rigs import Sample
from workloads import MIB

from .environment import ON_GPU

SAMPLES = 7
# The first runs pin memory and load kernels, so they are not counted.
WARM_UPS = 2


def wait_for_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def wait_for_stream() -> None:
    if ON_GPU:
        torch.cuda.current_stream().synchronize()


def cpu_seconds(others: Iterable[int]) -> float:
    """Returns the CPU time of this process and of those others whose clocks it can read."""
    total, clock = time.process_time(), ctypes.c_int()
    for process in others:
        if ctypes.CDLL(None).clock_getcpuclockid(process, ctypes.byref(clock)) == 0:
            with contextlib.suppress(OSError):
                total += time.clock_gettime(clock.value)
    return total


def require_equal(got: torch.Tensor, wanted: torch.Tensor, what: str) -> None:
    if not torch.equal(got.to(wanted.device).view(torch.uint8), wanted.view(torch.uint8)):
        raise AssertionError(f"wrong bytes in {what}")


@dataclass
class Trial:
    """One way to do some work. Only `run` is timed, until the current stream has finished it."""

    run: Callable[[], object]
    # This must spoil the last run's result, so that a run that does nothing fails the check.
    prepare: Callable[[], object]
    check: Callable[[], object]
    route: Callable[[], str] = str
    counters: Callable[[], Mapping[str, Any]] = dict
    # The CPU time of these processes counts too.
    processes: Iterable[int] = ()
    # `run` does the work this many times.
    repeats: int = 1

    def __call__(self) -> tuple[Sample, str]:
        """Returns one sample, and the path that its bytes took."""
        self.prepare()
        before, cpu = self.counters(), cpu_seconds(self.processes)
        # A wait for the whole device would let a streamer's prefetch get ahead of the clock.
        wait_for_stream()
        began = time.perf_counter()
        self.run()
        wait_for_stream()
        seconds = time.perf_counter() - began
        cpu = cpu_seconds(self.processes) - cpu
        path = [self.route(), *self._moved(before, self.counters())]
        self.check()
        wait_for_device()
        return Sample(seconds / self.repeats, cpu / self.repeats), "; ".join(filter(None, path))

    def _moved(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterable[str]:
        for name, new in after.items():
            old = before[name]
            if name.startswith("bytes_") and new > old:
                yield f"`{name}` {(new - old) / self.repeats / MIB:.4g} MiB"


Sampler = Callable[[], tuple[Sample, str]]


@dataclass
class Result:
    """A contender's samples and their path, or the reason why it has none."""

    name: str
    samples: list[Sample] = field(default_factory=list)
    path: str = ""
    failure: str = ""


def race(contenders: Mapping[str, Callable[[], Sampler]]) -> list[Result]:
    """Sets each contender up, and samples them in turn. One that raises takes no further part."""
    results = [Result(name) for name in contenders]
    samplers: dict[str, Sampler] = {}
    for turn in range(-WARM_UPS, SAMPLES):
        # The order rotates, since a card's clocks depend on what it has just done.
        first = turn % len(results)
        for result in [each for each in results[first:] + results[:first] if not each.failure]:
            try:
                if result.name not in samplers:
                    samplers[result.name] = contenders[result.name]()
                sample, result.path = samplers[result.name]()
            except Exception as error:
                traceback.print_exc()
                result.failure = f"{type(error).__name__}: {error}"
            else:
                result.samples += [sample] if turn >= 0 else []
    return results
