"""Runs commands under time limits, and ends every process that they leave behind.

`check` calls this on its main thread. It imports no PyTorch, so a GPU that hangs cannot hold it up.
"""

import collections
import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

PR_SET_CHILD_SUBREAPER = 36
# An interrupted part has this long to say where it was.
GRACE_SECONDS = 2
# A process that is stuck in a driver may never end, so the wait for killed ones is bounded.
KILL_SECONDS = 4
TAIL_LINES = 40


class Part(NamedTuple):
    name: str
    command: Sequence[str]
    seconds: float
    # If an essential part fails, nothing else can run.
    is_essential: bool = False


class Outcome(NamedTuple):
    part: Part
    has_passed: bool
    summary: str
    last_lines: Sequence[str] = ()


class Running:
    """One part, in a process group of its own. A thread passes its output on, line by line."""

    def __init__(self, part: Part, deadline: float, log: Callable[[str], None]) -> None:
        self.part = part
        self._began = time.monotonic()
        self._limit = min(self._began + part.seconds, deadline)
        self._is_interrupted = False
        self._tail = collections.deque[str](maxlen=TAIL_LINES)
        self._process = subprocess.Popen(
            part.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._pass_on, args=(log,), daemon=True)
        self._reader.start()

    def _pass_on(self, log: Callable[[str], None]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                self._tail.append(line.rstrip())
                log(f"[{self.part.name}] {line.rstrip()}")

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def poll(self) -> Outcome | None:
        """Enforces the limit, and returns the outcome once the part is over."""
        status, now = self._process.poll(), time.monotonic()
        if status is None and now < self._limit + GRACE_SECONDS:
            if now >= self._limit and not self._is_interrupted:
                self._is_interrupted = True
                self._signal(signal.SIGINT)
            return None
        self._signal(signal.SIGKILL)
        self._reader.join(0.5)  # A child that left the group may hold the pipe open.
        if status is None or self._is_interrupted:
            summary = f"was ended at its limit, after {self._limit - self._began:.0f} s"
        elif status == 0:
            return Outcome(self.part, True, f"passed in {now - self._began:.0f} s")
        else:
            summary = f"failed with status {status}, after {now - self._began:.0f} s"
        return Outcome(self.part, False, summary, list(self._tail))


def children() -> Iterator[int]:
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(entry.name)


def end_descendants() -> None:
    """Kills this process's children until there are none. It inherits theirs as they die."""
    deadline = time.monotonic() + KILL_SECONDS
    while (left := list(children())) and time.monotonic() < deadline:
        for child in left:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, os.WNOHANG)
        time.sleep(0.02)


def run_together(
    parts: Sequence[Part], deadline: float, log: Callable[[str], None]
) -> Iterator[Outcome]:
    """Yields each part's outcome as it ends. The failure of an essential part ends the others."""
    # Ninja and torchrun move their children out of the part's group. This keeps those in reach.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    running = []
    try:
        for part in parts:
            try:
                running.append(Running(part, deadline, log))
            except OSError as error:
                yield Outcome(part, False, f"could not start: {error}")
        while running:
            time.sleep(0.05)
            for each in list(running):
                if outcome := each.poll():
                    running.remove(each)
                    yield outcome
                    if each.part.is_essential and not outcome.has_passed:
                        yield from (Outcome(r.part, False, "was ended with it") for r in running)
                        return
    finally:
        end_descendants()


def run_stages(
    stages: Sequence[Sequence[Part]], seconds: float, log: Callable[[str], None]
) -> Iterator[Outcome]:
    """Runs the stages in turn, within `seconds` in all. The parts of a stage run together."""
    deadline = time.monotonic() + seconds - GRACE_SECONDS - KILL_SECONDS
    obstacle = ""
    for stage in stages:
        if not obstacle and time.monotonic() >= deadline:
            obstacle = "no time was left"
        if obstacle:
            yield from (Outcome(part, False, f"did not run, since {obstacle}") for part in stage)
            continue
        for outcome in run_together(stage, deadline, log):
            yield outcome
            if outcome.part.is_essential and not outcome.has_passed:
                obstacle = obstacle or f"`{outcome.part.name}` failed"
