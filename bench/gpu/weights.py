"""Measures whole models that leave a GPU for a node, and that reach it from a node or a file."""

import importlib
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

import towline

from .environment import DEVICE
from .model import local_pool, make_model, pinned_copy, require_same, route_of, size_of
from .table import Row, run_part
from .timing import Trial, race

BLOCKS = 4


def through_a_pool() -> Iterator[Row]:
    serving = make_model(0, BLOCKS)
    nbytes = size_of(serving)
    # Two states alternate, so that the bytes of the last sample are wrong for the next.
    states = [make_model(seed, BLOCKS).state_dict() for seed in (1, 2)]
    with local_pool() as (pool, node):
        trial = partial(
            Trial, route=partial(route_of, pool), counters=pool.agent.stats, processes=[node]
        )

        def publishing() -> Trial:
            return trial(
                run=lambda: pool.publish("published", states[0], keep=1),
                prepare=states.reverse,
                check=lambda: require_same(pool.pull("published"), states[0]),
            )

        limit = partial(pinned_copy, nbytes, to_device=False)
        ours, bus = race({"Towline": publishing, "A pinned copy": limit})
        yield Row("Publish from a GPU", nbytes, ours, bus, 0.9)

        reloader = towline.Reloader(serving)

        def reloading(*, is_fresh: bool) -> Trial:
            turns = itertools.cycle(enumerate(states))
            versions: dict[int, towline.Weights] = {}
            number = 0

            def prepare() -> None:
                nonlocal number
                number, state = next(turns)
                if is_fresh or number not in versions:
                    name = "fresh" if is_fresh else f"kept-{number}"
                    pool.publish(name, state, keep=1)
                    versions[number] = pool[name]
                for parameter in serving.parameters():
                    parameter.zero_()

            return trial(
                run=lambda: reloader.reload(versions[number]),
                prepare=prepare,
                check=lambda: require_same(serving.state_dict(), states[number]),
            )

        first, again, bus = race(
            {
                "First": partial(reloading, is_fresh=True),
                "Again": partial(reloading, is_fresh=False),
                "A pinned copy": partial(pinned_copy, nbytes, to_device=True),
            }
        )
        yield Row("Reload into a GPU, of a new version", nbytes, first, bus, 0.9)
        yield Row("Reload into a GPU, of a version read before", nbytes, again, bus, 0.9)
        reloader.close()


def from_a_file() -> Iterator[Row]:
    model = make_model(0, BLOCKS)
    state = model.state_dict()

    def loading(load: Callable[[], Mapping[str, torch.Tensor]]) -> Trial:
        loaded: dict[str, torch.Tensor] = {}

        def prepare() -> None:
            for tensor in loaded.values():
                tensor.zero_()  # The next load may be given the same memory.
            loaded.clear()

        return Trial(lambda: loaded.update(load()), prepare, lambda: require_same(loaded, state))

    with tempfile.TemporaryDirectory() as folder:
        towline.save(state, path := f"{folder}/model.safetensors")

        def safetensors() -> Trial:
            load_file = importlib.import_module("safetensors.torch").load_file
            return loading(partial(load_file, path, device=str(DEVICE)))

        towlines = partial(loading, partial(towline.load, path, device=DEVICE))
        ours, theirs = race({"Towline": towlines, "safetensors": safetensors})
    yield Row("A cached file to a GPU", size_of(model), ours, theirs, is_other_a_peer=True)


if __name__ == "__main__":
    run_part({"pool": ("Publish and reload", through_a_pool), "file": ("Files", from_a_file)})
