"""Draws the end of a streamer's trace as a timeline."""

import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

COLOURS = {"transfer": "#e0a030", "forward": "#4c8fd0", "backward": "#55a868", "stall": "#d9534f"}


def draw(trace: Path, picture: Path, runs: int) -> None:
    """Draws the trace from the start of its last `runs` runs of blocks."""
    events = [each for each in json.loads(trace.read_text())["traceEvents"] if each["ph"] == "X"]
    start = [each for each in events if each["cat"] in ("forward", "backward")][-runs]["ts"]
    figure = Figure(figsize=(10, 1.9), layout="constrained")
    axes = figure.subplots()
    for event in events:
        begin, length = (event["ts"] - start) / 1e3, event["dur"] / 1e3
        if begin < 0 or event["cat"] not in COLOURS or length < 1:
            continue
        row = 0 if event["cat"] == "transfer" else 1
        axes.barh(row, length, 0.8, begin, color=COLOURS[event["cat"]], ec="white", lw=0.5)
        if event["cat"] != "stall":
            number = event["args"]["block"].rpartition(".")[2]
            axes.text(begin + length / 2, row, number, ha="center", va="center", c="white", size=8)
    axes.set(yticks=[0, 1], yticklabels=["transfers", "compute"], xlabel="milliseconds")
    axes.margins(x=0.005)
    axes.tick_params(axis="y", length=0)
    axes.spines[["left", "top", "right"]].set_visible(False)
    patches = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=patches, loc="outside upper right", ncols=len(patches), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "towline"}):
        figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)
