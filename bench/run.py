"""Measures Towline beside NIXL, Mooncake, Gloo and the bare limits, interleaved in one run."""

import argparse
import contextlib
import functools
import json
import statistics
import sys
from pathlib import Path

import report
import setting
from contenders import CONTENDERS
from report import Figure, Heat
from rigs import LIMITS, ContenderError, Entry, Pair, Sample, Sampler, bare_limit, cold_sample
from workloads import WORKLOADS

# Each variant gets this many samples before the fastest is chosen. The first warms up.
TRIALS = 4


def fastest_variant(
    heat: Heat, name: str, cold: bool, stack: contextlib.ExitStack
) -> tuple[Entry, Sampler, Pair | None]:
    """Tries each of a contender's variants, and ends the processes of all but the fastest."""
    path, make_work = heat.path, WORKLOADS[heat.workload]
    tried: list[tuple[float, Entry, Sampler, Pair | None]] = []
    failure = ContenderError()
    for variant in CONTENDERS[path][name]:
        entry, pair = Entry(path, name, variant), None
        try:
            take: Sampler = functools.partial(cold_sample, entry, make_work)
            if not cold:
                pair = stack.enter_context(Pair(entry, make_work))
                take = pair.sample
            trials = TRIALS if len(CONTENDERS[path][name]) > 1 else 1
            tried.append((min(take().seconds for _ in range(trials)), entry, take, pair))
        except ContenderError as error:
            failure = error
            if len(CONTENDERS[path][name]) > 1:
                heat.missing[f"{name} ({variant})"] = str(error)
            if pair:
                pair.close()
    if not tried:
        raise failure
    best, *others = sorted(tried, key=lambda trial: trial[0])
    for *_, pair in others:
        if pair:
            pair.close()
    return best[1:]


def summarise(variant: str, samples: list[Sample], nbytes: int) -> Figure:
    seconds = [sample.seconds for sample in samples]
    cpu = statistics.median(sample.cpu_seconds for sample in samples)
    return Figure(
        variant, statistics.median(seconds), min(seconds), max(seconds), cpu / nbytes * 1e9
    )


def measure(
    path: str, workload: str, arguments: argparse.Namespace, absent: dict[str, str]
) -> Heat:
    work = WORKLOADS[workload]()
    heat = Heat(path, workload, {}, {n: why for n, why in absent.items() if n in CONTENDERS[path]})

    def withdraw(name: str, error: ContenderError) -> None:
        if name.startswith("Towline"):
            raise error
        heat.missing[name] = str(error)

    with contextlib.ExitStack() as stack:
        samplers, pairs = {}, {}
        for name in [name for name in CONTENDERS[path] if name not in absent]:
            try:
                entry, take, pairs[name] = fastest_variant(heat, name, work.cold, stack)
                samplers[entry] = take
            except ContenderError as error:
                withdraw(name, error)
        program = arguments.build / "dev/bin/limits"
        for name in LIMITS[path]:
            samplers |= stack.enter_context(bare_limit(program, path, name, WORKLOADS[workload]))

        samples: dict[Entry, list[Sample]] = {entry: [] for entry in samplers}
        for _ in range(arguments.samples):
            for entry in list(samples):
                try:
                    samples[entry].append(samplers[entry]())
                except ContenderError as error:
                    withdraw(entry.name, error)
                    del samples[entry]

        for entry, taken in samples.items():
            figure = summarise(entry.variant, taken, work.nbytes())
            if workload == "ping" and (pair := pairs.get(entry.name)):
                figure.idle_share = pair.idle_share()
            if figure.median <= heat.figures.get(entry.name, figure).median:
                heat.figures[entry.name] = figure
    return heat


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--path", choices=list(CONTENDERS), help="only loopback TCP, or one host")
    parser.add_argument("--samples", type=int, default=7, help="for each contender (default 7)")
    parser.add_argument("--no-peers", action="store_true", help="only Towline and the limits")
    parser.add_argument("--output", type=Path, help="the folder for results (default build/bench)")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r} ({', '.join(WORKLOADS)})")
    if arguments.samples < 1:
        parser.error("--samples must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.no_peers:
        absent = dict.fromkeys([*setting.PACKAGES, "Gloo"], "left out by --no-peers")
    else:
        absent = setting.prepare(arguments.build / "peers")
    if setting.is_isolated():
        # Towline chooses Reno over loopback, so the others and the limits get it too.
        Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    output = arguments.output or arguments.build / "bench"
    output.mkdir(parents=True, exist_ok=True)

    heats = []
    for path in [arguments.path] if arguments.path else CONTENDERS:
        for workload in arguments.workloads or WORKLOADS:
            if path == "tcp" or workload != "cold":
                heats.append(measure(path, workload, arguments, absent))
                print(report.progress(heats[-1]), file=sys.stderr, flush=True)

    machine = setting.describe()
    (output / "results.json").write_text(json.dumps(report.to_json(machine, heats), indent=2))
    (output / "results.md").write_text(table := report.table(machine, heats))
    report.plot(heats, output / "results.svg")
    print(table, f"Wrote results.json, results.md and results.svg in {output}", sep="\n")


if __name__ == "__main__":
    main()
