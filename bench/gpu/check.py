"""Runs the parts of `./dev gpu-check` in the order of their worth, and writes the report and log.

`tests/gpu-check` starts this in the checkout's root, with the environment that the parts need.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from .supervisor import Part, run_stages

SECONDS = 328
# A rehearsal may have one slow core, so its limits are this many times as long.
REHEARSAL_SLACK = 30
BUILD = Path("build/gpu")


def plan(is_rehearsal: bool) -> list[list[Part]]:
    """Returns the stages. Whatever is timed has a stage to itself."""
    slack = REHEARSAL_SLACK if is_rehearsal else 1
    steps = ["bash", "bench/gpu/steps.sh"]

    def measure(seconds: float, module: str, *arguments: str) -> list[Part]:
        command = [sys.executable, "-m", f"gpu.{module}", *arguments]
        return [Part(" ".join([module, *arguments]), command, seconds * slack)]

    def step(seconds: float, name: str, is_essential: bool = False) -> Part:
        return Part(name, [*steps, name], seconds * slack, is_essential)

    return [
        [
            step(190, "build", is_essential=True),
            step(190, "card", is_essential=True),
            step(70, "peers"),
        ],
        measure(50, "streaming", "host"),
        measure(50, "streaming", "node"),
        measure(45, "weights", "pool"),
        measure(45, "transfers", "pages"),
        measure(35, "transfers", "tcp"),
        [step(100, "python-tests"), step(100, "cpp-tests")],
        [step(40, "python-tests-alone")],
        measure(25, "transfers", "sharing"),
        measure(25, "weights", "file"),
        [step(60, "cpp-tests-longest")],
    ]


def run(stages: Sequence[Sequence[Part]], seconds: float, folder: Path, title: str) -> bool:
    """Runs the stages, and returns true if every part passed. The parts add their own tables."""
    began, report = time.monotonic(), folder.resolve() / "gpu-check.md"
    folder.mkdir(parents=True, exist_ok=True)
    report.write_text(f"# {title}\n")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check: terminated"))
    # The parts of a background job would otherwise ignore the interrupt at their limit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    failed = []
    with (
        report.open("a", buffering=1) as text,
        (folder / "gpu-check.log").open("w", buffering=1) as log_file,
        # A part that is killed cannot remove its own files.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        os.environ.update(GPU_CHECK_REPORT=str(report), TMPDIR=scratch)

        def log(line: str) -> None:
            for output in (log_file, sys.stdout):
                output.write(f"{time.monotonic() - began:5.1f} {line}\n")

        for outcome in run_stages(stages, seconds, log):
            log(line := f"`{outcome.part.name}` {outcome.summary}.")
            text.write(f"\n{line}\n")
            if outcome.last_lines:
                text.write("\n" + "".join(f"    {each}\n" for each in outcome.last_lines))
            if not outcome.has_passed:
                failed.append(f"`{outcome.part.name}`")
        verdict = f"These did not pass: {', '.join(failed)}." if failed else "Every part passed."
        text.write(f"\n## Result\n\n{verdict} The run took {time.monotonic() - began:.0f} s.\n")
        log(f"{verdict} The report is {report}")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    device = os.environ["GPU_CHECK_DEVICE"] = parser.parse_args().device
    is_rehearsal = device == "cpu"
    title = "A rehearsal on the CPU: no figure is a GPU's" if is_rehearsal else "Towline on a GPU"
    seconds = SECONDS * (REHEARSAL_SLACK if is_rehearsal else 1)
    folder = Path(os.environ.get("OUT") or BUILD)
    sys.exit(not run(plan(is_rehearsal), seconds, folder, title))


if __name__ == "__main__":
    main()
