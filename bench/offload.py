"""Measures streamed passes beside resident ones, with one compute thread, and the hooks' overhead.

It makes a network namespace of its own, in which `tc` limits loopback's rate. Last, it times a
model's first token.
"""

import argparse
import copy
import functools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import accelerate
import diffusers
import setting
import torch
import transformers
from diffusers.hooks import apply_group_offloading
from figures import spread
from first_token import first_token_table
from network import COMMAND, started
from torch import nn
from trace_picture import draw
from workloads import MIB

import towline

CPU = torch.device("cpu")
TINY_BLOCKS = 32
TINY_PASSES = 10
TABLES = ["streaming", "edited", "hooks", "first-token"]


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float
    stalled: float
    # This many bytes left the link, as the kernel counts them.
    carried: int
    result: torch.Tensor


def limit_link(gigabits: float | None) -> None:
    subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], capture_output=True)
    if gigabits is not None:
        limit = ["tbf", "rate", f"{gigabits}gbit", "burst", "512kb", "latency", "50ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)


def bytes_carried() -> int:
    """Returns the bytes that loopback has carried, headers included."""
    return int(re.findall(r"lo: *(\d+)", Path("/proc/net/dev").read_text())[0])


class Streaming:
    """Runs GPT-2 small without its output layer, so that the time is spent in the blocks."""

    def __init__(self, address: str, layers: int, samples: int) -> None:
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=layers, use_cache=False)
        self.resident = transformers.GPT2Model(config).eval()
        self.samples = samples
        self.pools = {backend: towline.Pool(address, backend) for backend in ("shm", "tcp")}
        self.pools["shm"].publish("model", self.resident.state_dict())

    def stream(self, source: str, **options: Any) -> tuple[Any, towline.Streamer]:
        model = copy.deepcopy(self.resident)
        weights = None if source == "host" else self.pools[source]["model"]
        return model, towline.offload(model, weights, **options)

    @staticmethod
    def one_pass(model: Any, tokens: int, training: bool) -> torch.Tensor:
        """Runs a pass, and returns the value to check: the output, or a gradient."""
        with torch.set_grad_enabled(training):
            output: torch.Tensor = model(torch.arange(tokens)[None]).last_hidden_state
        if not training:
            return output
        model.zero_grad()
        output.square().mean().backward()
        gradient: torch.Tensor = model.h[0].attn.c_attn.weight.grad
        return gradient

    @staticmethod
    def sample(run: Callable[[], torch.Tensor], streamer: towline.Streamer) -> Sample:
        """Times a pass straight after another, so that prefetching neither gains nor loses."""
        run()
        stalled, carried = streamer.stats()["stall_seconds"], bytes_carried()
        began, cpu = time.perf_counter(), time.process_time()
        result = run()
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        carried = bytes_carried() - carried
        return Sample(seconds, cpu, streamer.stats()["stall_seconds"] - stalled, carried, result)

    def row(
        self, source: str, gigabits: float | None, tokens: int, training: bool, **options: Any
    ) -> None:
        model, streamer = self.stream(source, **options)
        limit_link(gigabits)
        ours, resident = [], []
        for _ in range(self.samples):
            resident.append(
                self.sample(lambda: self.one_pass(self.resident, tokens, training), streamer)
            )
            ours.append(self.sample(lambda: self.one_pass(model, tokens, training), streamer))
            if not torch.equal(ours[-1].result, resident[-1].result):
                sys.exit("a streamed pass differs from the resident one")
        limit_link(None)

        stats = streamer.stats()
        streamer.detach(restore=False)
        ratios = [a.seconds / b.seconds for a, b in zip(ours, resident, strict=True)]
        busy = [8 * each.carried / (gigabits or 1) / 1e9 / each.seconds for each in ours]
        cells = [
            {"host": "Host memory", "shm": "Pool, `shm`", "tcp": "Pool, `tcp`"}[source]
            + (f" at {gigabits} Gb/s" if gigabits else ""),
            f"{tokens}{', and backward' if training else ''}",
            f"{(stats['resident_bytes'] + stats['slots'] * stats['slot_bytes']) / MIB:.0f}",
            spread([each.seconds for each in resident], 1e3),
            spread([each.seconds for each in ours], 1e3),
            f"{statistics.median(ratios):.2f}",
            spread([each.stalled / each.seconds for each in ours], 100, 1),
            spread(busy, 100, 1) if gigabits else "",
            f"{statistics.median(each.cpu_seconds for each in ours) * 1e3:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)

    def table(self, tokens: int) -> None:
        print("\n| Source | Tokens | Weights, MiB | Resident, ms | Streamed, ms | Ratio ", end="")
        print(f"| Stalled, % | Link busy, % | CPU, ms |\n{'|---' * 9}|")
        for source in ("host", "shm", "tcp"):
            self.row(source, None, tokens, training=False)
        self.row("host", None, tokens // 2, training=True)
        self.row("tcp", 1, 8, training=False)
        self.row("tcp", 1, 8, training=False, budget="350MiB")

    def edited_row(self, tokens: int) -> None:
        """Measures a streamed model that is edited, beside one that is not.

        The model that is not edited fetches its first block a pass ahead.
        """
        contenders = self.stream("host"), self.stream("host")
        edited, _ = contenders[1]
        with torch.no_grad():
            for parameter in edited.parameters():
                parameter.mul_(1)
        before: list[Sample] = []
        after: list[Sample] = []
        turns = list(zip(contenders, (before, after), strict=True))
        for _ in range(self.samples):
            for (model, streamer), samples in turns:
                run = functools.partial(self.one_pass, model, tokens, training=False)
                samples.append(self.sample(run, streamer))
            turns.reverse()
            if not torch.equal(before[-1].result, after[-1].result):
                sys.exit("a pass of the edited model differs from the other's")
        for _, streamer in contenders:
            streamer.detach(restore=False)
        pairs = list(zip(before, after, strict=True))
        cells = [
            str(tokens),
            spread([each.seconds for each in before], 1e3),
            spread([each.seconds for each in after], 1e3),
            spread([b.seconds / a.seconds for a, b in pairs], 1, 3),
            spread([b.cpu_seconds / a.cpu_seconds for a, b in pairs], 1, 3),
            spread([(b.stalled - a.stalled) / a.seconds for a, b in pairs], 100, 1),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)

    def edited_table(self, tokens: int) -> None:
        print("\n| Tokens | Not edited, ms | Edited, ms | Ratio | Ratio of CPU times ", end="")
        print(f"| Added stall, % |\n{'|---' * 6}|")
        for each in (tokens, 8):
            self.edited_row(each)

    def picture(self, path: Path, tokens: int) -> None:
        """Draws a training step on a link that is too slow for forward, but not for backward."""
        model, streamer = self.stream("tcp")
        limit_link(4)
        for _ in range(3):
            self.one_pass(model, tokens, training=True)
        limit_link(None)
        with tempfile.TemporaryDirectory() as folder:
            streamer.save_trace(trace := Path(folder, "trace.json"))
            draw(trace, path, runs=2 * len(streamer.blocks))


class Tiny(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))) for _ in range(TINY_BLOCKS)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x)
        return x


OFFLOADERS: Mapping[str, Callable[[nn.Module], object]] = {
    "resident": lambda model: None,
    "Towline": towline.offload,
    "diffusers": lambda model: apply_group_offloading(model, CPU, CPU, "block_level", 1),
    "accelerate": lambda model: accelerate.cpu_offload(model, CPU),
}


@torch.no_grad()
def overhead_row(layers: int, samples: int) -> None:
    resident, x = Tiny(layers), torch.randn(1, 8)
    models = {name: copy.deepcopy(resident) for name in OFFLOADERS}
    times: dict[str, list[float]] = {name: [] for name in OFFLOADERS}
    for name, offload in OFFLOADERS.items():
        offload(models[name])
    for _ in range(samples):
        for name, model in models.items():
            if not torch.equal(model(x), resident(x)):
                sys.exit(f"{name} gives another output")
            began = time.perf_counter()
            for _ in range(TINY_PASSES):
                model(x)
            times[name].append((time.perf_counter() - began) / TINY_PASSES / TINY_BLOCKS)
    plain = times.pop("resident")
    added = [[a - b for a, b in zip(each, plain, strict=True)] for each in times.values()]
    ours, *peers = map(statistics.median, added)
    cells = [spread(each, 1e6, 1) for each in [plain, *added]]
    print(f"| {layers} | {' | '.join(cells)} | {ours / min(peers):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=256, help="of a compute-bound pass")
    parser.add_argument("--samples", type=int, default=7)
    parser.add_argument("--picture", type=Path, help="only draw a trace, to this SVG or PNG file")
    parser.add_argument("--only", choices=TABLES, help="measure just this table")
    arguments = parser.parse_args()
    if not setting.is_isolated():
        sys.exit(f"it needs a network namespace: {setting.isolate()}")
    torch.set_num_threads(1)
    tables = [arguments.only] if arguments.only else TABLES

    peers = {each.__name__: each.__version__ for each in (diffusers, accelerate)}
    print(", ".join(f"{key} {value}" for key, value in (setting.describe() | peers).items()))
    if "streaming" in tables or "edited" in tables:
        with started([COMMAND, "serve", "--listen", "127.0.0.1:0"]) as (_, address):
            streaming = Streaming(address, arguments.layers, arguments.samples)
            if arguments.picture:
                return streaming.picture(arguments.picture, arguments.tokens)
            if "streaming" in tables:
                streaming.table(arguments.tokens)
            if "edited" in tables:
                streaming.edited_table(arguments.tokens)
    if "hooks" in tables:
        print("\n| Layers in a block | Resident, µs | Towline adds | diffusers adds ", end="")
        print(f"| accelerate adds | Share of the lower |\n{'|---' * 6}|")
        for layers in (1, 2, 6):
            overhead_row(layers, 3 * arguments.samples)
    if "first-token" in tables:
        first_token_table(5 * arguments.layers // 2, arguments.samples)


if __name__ == "__main__":
    main()
