"""Judges a run's figures against the targets, and writes them as JSON, a table and a plot."""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from contenders import CONTENDERS
from targets import MOST_IDLE_SHARE, NEAR_LIMIT, target

PEERS = {"NIXL": "#76b900", "Mooncake": "#e6a100", "Gloo": "#b0548f"}
TITLES = {
    ("tcp", "Towline"): "Loopback TCP",
    ("host", "Towline"): "One host, from heap tensors",
    ("host", "Towline, shared"): "One host, from a shared arena",
}


@dataclasses.dataclass
class Figure:
    """One contender's samples, in seconds."""

    variant: str
    median: float
    least: float
    most: float
    cpu_seconds_per_gb: float
    idle_share: float | None = None


@dataclasses.dataclass
class Heat:
    """One workload on one path, with every contender taking turns."""

    path: str
    workload: str
    figures: dict[str, Figure]
    # This says why each missing contender did not take part, by its name.
    missing: dict[str, str]

    def spell(self, name: str) -> str:
        if name not in self.figures:
            return "missing"
        figure, scale = self.figures[name], 1e6 if self.workload == "ping" else 1e3
        median, least, most = (
            f"{scale * seconds:.{0 if scale * figure.median >= 20 else 1}f}"
            for seconds in (figure.median, figure.least, figure.most)
        )
        return f"{median} ({least}-{most})"


@dataclasses.dataclass
class Verdict:
    multiple: float
    limit: str | None
    # These give Towline's speed as a multiple of the fastest peer's, and of the limit's.
    of_peer: float | None
    of_limit: float | None
    met: bool | None


def judge(heat: Heat, ours: str) -> Verdict:
    goal, figure = target(heat.path, ours, heat.workload), heat.figures[ours]
    peers = [heat.figures[name].median for name in PEERS if name in heat.figures]
    of_peer = min(peers) / figure.median if peers else None
    of_limit = heat.figures[goal.limit].median / figure.median if goal.limit else None
    met = None
    # A missing contender might have been the fastest.
    if of_peer is not None and not heat.missing:
        met = of_peer >= goal.multiple or (of_peer > 1 and (of_limit or 0) >= NEAR_LIMIT)
        met = met and (figure.idle_share or 0) < MOST_IDLE_SHARE
    return Verdict(goal.multiple, goal.limit, of_peer, of_limit, met)


def sections(heats: list[Heat]) -> list[tuple[str, str, list[Heat]]]:
    """Returns a title, a contender's name and the heats for each way that Towline was run."""
    found = [(t, ours, [h for h in heats if h.path == path]) for (path, ours), t in TITLES.items()]
    return [section for section in found if section[2]]


def progress(heat: Heat) -> str:
    figures = (f"{name} {heat.spell(name)} [{f.variant}]" for name, f in heat.figures.items())
    return f"{heat.path} {heat.workload}: {'; '.join(figures)}"


def to_json(machine: dict[str, str], heats: list[Heat]) -> dict[str, Any]:
    def verdicts(heat: Heat) -> dict[str, Any]:
        names = (ours for path, ours in TITLES if path == heat.path)
        return {ours: dataclasses.asdict(judge(heat, ours)) for ours in names}

    listed = [dataclasses.asdict(heat) | {"verdicts": verdicts(heat)} for heat in heats]
    return {"machine": machine, "heats": listed}


def row(heat: Heat, ours: str, peers: list[str]) -> list[str]:
    verdict = judge(heat, ours)
    present = [heat.figures[name] for name in peers if name in heat.figures]
    fastest = sorted(present, key=lambda figure: figure.median)[:1]
    return [
        f"`{heat.workload}`" + (", µs" if heat.workload == "ping" else ""),
        *(heat.spell(name) for name in [ours, *peers]),
        heat.spell(verdict.limit) if verdict.limit else "",
        "" if verdict.of_peer is None else f"{verdict.of_peer:.2f}",
        "" if verdict.of_limit is None else f"{int(100 * verdict.of_limit)}%",
        f"{verdict.multiple:g}x" + {True: ", met", False: ", **short**", None: ""}[verdict.met],
        ", ".join(f"{figure.cpu_seconds_per_gb:.2f}" for figure in [heat.figures[ours], *fastest]),
    ]


def table(machine: dict[str, str], heats: list[Heat]) -> str:
    lines = ["; ".join(f"{key} {value}" for key, value in machine.items())]
    for title, ours, rows in sections(heats):
        peers = [name for name in PEERS if name in CONTENDERS[rows[0].path]]
        head = ["ms", "Towline", *peers, "Limit", "x peer", "Of limit", "Target", "CPU s/GB"]
        lines += ["", f"**{title}**", "", f"| {' | '.join(head)} |", "|---" * len(head) + "|"]
        lines += [f"| {' | '.join(row(heat, ours, peers))} |" for heat in rows]
    lines.append("")
    for heat in heats:
        idle = {n: f.idle_share for n, f in heat.figures.items() if f.idle_share is not None}
        if idle:
            shares = "; ".join(f"{name} {share:.2%}" for name, share in idle.items())
            lines.append(f"- Share of a core when idle, on `{heat.path}`: {shares}.")
    gaps: dict[tuple[str, str], list[str]] = {}
    for heat in heats:
        for gap in heat.missing.items():
            gaps.setdefault(gap, []).append(f"`{heat.workload}` on `{heat.path}`")
    lines += [
        f"- {name} is missing from {', '.join(at)}: {why}" for (name, why), at in gaps.items()
    ]
    return "\n".join([*lines, ""])


def plot(heats: list[Heat], file: Path) -> None:
    """Plots each contender's speed as a share of Towline's, with the range of its samples."""
    pyplot = importlib.import_module("matplotlib.pyplot")
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "towline", "font.size": 9})
    panels = sections(heats)
    canvas, axes = pyplot.subplots(len(panels), figsize=(8, 2.3 * len(panels)), squeeze=False)
    bars = {}
    for (title, ours, rows), [panel] in zip(panels, axes, strict=True):
        for place, heat in enumerate(rows):
            limit = judge(heat, ours).limit
            shown = [("Towline", ours, "#1f5fbf"), *((n, n, colour) for n, colour in PEERS.items())]
            shown = [
                s for s in [*shown, ("Bare limit", limit or "", "#bbb")] if s[1] in heat.figures
            ]
            for step, (label, name, colour) in enumerate(shown):
                figure, base = heat.figures[name], heat.figures[ours].median
                speed, at = base / figure.median, place + 0.16 * (step - (len(shown) - 1) / 2)
                bars[label] = panel.bar(at, speed, 0.15, color=colour)
                panel.vlines(at, base / figure.most, base / figure.least, "#333", linewidth=0.7)
        panel.set_xticks(range(len(rows)), [heat.workload for heat in rows])
        panel.set(title=title, ylabel="speed, Towline = 1")
        panel.spines[["top", "right"]].set_visible(False)
    canvas.legend(bars.values(), bars, loc="lower center", ncols=len(bars), frameon=False)
    canvas.tight_layout(rect=(0, 0.12 / len(panels), 1, 1))
    canvas.savefig(file, metadata={"Date": None, "Creator": None})
