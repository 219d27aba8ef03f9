"""Measures Towline beside Gloo and the bare limits, over loopback, interleaved in one run."""

import argparse
import contextlib
import functools
import json
import os
import secrets
import statistics
from pathlib import Path
from typing import Any

from contenders import CONTENDERS
from rigs import Pair, Sample, Sampler, bare_limits, cold_sample
from workloads import WORKLOADS

Row = dict[str, Any]


def summarise(variant: str, samples: list[Sample], nbytes: int) -> Row:
    seconds = [sample.seconds for sample in samples]
    return {
        "variant": variant,
        "median": statistics.median(seconds),
        "least": min(seconds),
        "most": max(seconds),
        "cpu_seconds_per_gb": statistics.median(s.cpu_seconds for s in samples) / nbytes * 1e9,
    }


def measure(workload: str, limits: Path, count: int) -> dict[str, Row]:
    """Each contender's fastest variant."""
    work = WORKLOADS[workload]()
    names = [(library, variant) for library, variants in CONTENDERS.items() for variant in variants]
    with contextlib.ExitStack() as stack:
        samplers: dict[tuple[str, str], Sampler] = {}
        pairs = {}
        for name in names:
            if work.cold:
                samplers[name] = functools.partial(cold_sample, *name, workload)
            else:
                pairs[name] = stack.enter_context(Pair(*name, workload))
                samplers[name] = pairs[name].sample
        samplers |= stack.enter_context(bare_limits(limits, work))

        # The first round warms up. Each round takes one sample of everything.
        rounds = [{name: take() for name, take in samplers.items()} for _ in range(count + 1)][1:]
        nbytes = sum(size for _, _, size in work.pieces())
        best: dict[str, Row] = {}
        for name in samplers:
            row = summarise(name[1], [taken[name] for taken in rounds], nbytes)
            if workload == "ping" and name in pairs:
                row["idle_share"] = pairs[name].idle_share()
            best[name[0]] = min(row, best.get(name[0], row), key=lambda r: r["median"])
    return best


def print_rows(workload: str, rows: dict[str, Row]) -> None:
    ours = rows["towline"]["median"]
    scale, unit = (1e6, "us") if workload == "ping" else (1e3, "ms")
    for name, row in rows.items():
        spread = f"({row['least'] * scale:.1f}-{row['most'] * scale:.1f})"
        idle = f"; idle {row['idle_share']:.2%} of a core" if "idle_share" in row else ""
        print(
            f"{workload:9} {name:17} {row['median'] * scale:7.1f} {unit} {spread:17}"
            f"{row['median'] / ours:7.2f} {row['cpu_seconds_per_gb']:9.2f}  {row['variant']}{idle}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--samples", type=int, default=7, help="for each contender (default 7)")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--limits", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r} ({', '.join(WORKLOADS)})")
    if arguments.samples < 1:
        parser.error("--samples must be at least 1")
    os.environ["TOWLINE_TOKEN"] = secrets.token_hex()

    print(f"{'workload':9} {'contender':17} {'median':>10} {'(range)':17}x ours  CPU s/GB  variant")
    results = {}
    for workload in arguments.workloads or WORKLOADS:
        results[workload] = measure(workload, arguments.limits, arguments.samples)
        print_rows(workload, results[workload])
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
