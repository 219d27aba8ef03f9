"""Measures the main job: a model streamed to the GPU from host memory, or from a node beside it."""

import copy
import dataclasses
import importlib
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

import towline

from .environment import DEVICE, ON_GPU
from .model import WIDTH, Model, local_pool, make_model, pinned_copy, route_of, size_of
from .table import Row, fastest, median, run_part
from .timing import Trial, race, require_equal

PASSES = 2
# A step is compute-bound if its compute takes this many times as long as its copies.
COMPUTE_MARGIN = 1.5
TRIAL_TOKENS = 4096 if ON_GPU else 4


def passes(model: Model, resident: Model, tokens: int) -> Trial:
    """Times passes that follow another at once, so that a prefetch neither gains nor loses."""
    inputs = torch.randn(PASSES + 1, tokens, WIDTH, dtype=torch.bfloat16, device=DEVICE)
    lead, *timed = inputs
    wanted = [resident(x) for x in timed]
    outputs: list[torch.Tensor] = []

    def prepare() -> None:
        outputs.clear()
        model(lead)

    def check() -> None:
        for got, expected in zip(outputs, wanted, strict=True):
            require_equal(got, expected, "the output")
        model(lead[:1], resident)

    return Trial(lambda: outputs.extend(map(model, timed)), prepare, check, repeats=PASSES)


def group_offloading(resident: Model, tokens: int, *, record_stream: bool) -> Trial:
    model = copy.deepcopy(resident)
    importlib.import_module("diffusers.hooks").apply_group_offloading(
        model,
        DEVICE,
        num_blocks_per_group=1,
        non_blocking=True,
        use_stream=ON_GPU,
        record_stream=ON_GPU and record_stream,
    )
    return passes(model, resident, tokens)


def compare(source: str, resident: Model, streamed: Callable[[int], Trial]) -> Iterator[Row]:
    nbytes = size_of(resident.blocks)
    ours, bus, compute = race(
        {
            # With one token, a pass takes as long as its copies do.
            "Towline": partial(streamed, 1),
            "One pinned `cudaMemcpyAsync`": partial(pinned_copy, nbytes, to_device=True),
            "Compute": partial(passes, resident, resident, TRIAL_TOKENS),
        }
    )
    yield Row(f"Streaming from {source}", nbytes, ours, bus, 0.95)

    quarters = math.ceil(4 * COMPUTE_MARGIN * median(bus) / median(compute))
    tokens = quarters * TRIAL_TOKENS // 4
    offloading = partial(group_offloading, resident, tokens)
    ours, plain, *variants = race(
        {
            "Towline": partial(streamed, tokens),
            "The resident model": partial(passes, resident, resident, tokens),
            "diffusers' group offloading": partial(offloading, record_stream=False),
            "diffusers' group offloading, `record_stream`": partial(offloading, record_stream=True),
        }
    )
    work = f"A step of {tokens} tokens, from {source}"
    yield Row(work, nbytes, ours, plain, 1 / 1.02)
    yield Row(work, nbytes, ours, fastest(variants), 1, is_other_a_peer=True)


def from_host() -> Iterator[Row]:
    resident, model = make_model(), make_model()
    streamer = towline.offload(model)

    def streamed(tokens: int) -> Trial:
        return dataclasses.replace(passes(model, resident, tokens), counters=streamer.stats)

    yield from compare("host memory", resident, streamed)


def from_node() -> Iterator[Row]:
    resident, model = make_model(), make_model(seed=1)
    with local_pool() as (pool, node):
        # The weights go by host memory, so that these rows do not depend on a publish from a GPU.
        pool.publish("m", {name: each.cpu() for name, each in resident.state_dict().items()})
        streamer = towline.offload(model, pool["m"])

        def streamed(tokens: int) -> Trial:
            return dataclasses.replace(
                passes(model, resident, tokens),
                route=partial(route_of, pool),
                counters=lambda: streamer.stats() | pool.agent.stats(),
                processes=[node],
            )

        yield from compare("a node on this host", resident, streamed)
        streamer.detach(restore=False)


if __name__ == "__main__":
    run_part(
        {
            "host": ("Streaming from host memory", from_host),
            "node": ("Streaming from a node on this host", from_node),
        }
    )
