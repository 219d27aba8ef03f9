"""Includes point down only, and each outside library stays in its place."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# From the bottom up. A file belongs to the longest that its path starts with.
LAYERS = [
    "common/",
    "storage/memory/",
    "storage/layout/",
    "storage/cuda/",
    "storage/tensor/",
    "transport/",
    "engine/",
]
BACKENDS = "transport/(shm|tcp|ucx|verbs)/"
TORCH = "(ATen|c10|torch)/"


def includes_of(path):
    return re.findall(r"^#include <(.*)>", (ROOT / path).read_text(), re.MULTILINE)


def sources(*folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.[ch][pu]*")]
    assert paths
    return [str(path.relative_to(ROOT)) for path in paths]


def height(path):
    return next(index for index, layer in enumerate(LAYERS) if path.startswith(layer))


def edges():
    return [(path, included) for path in sources(*LAYERS) for included in includes_of(path)]


def test_includes_point_down():
    inside = [(path, each.removeprefix("towline/")) for path, each in edges() if "towline/" in each]
    assert [edge for edge in inside if height(edge[1]) > height(edge[0])] == []


@pytest.mark.parametrize(
    ("library", "home"),
    [
        (f"towline/{BACKENDS}", f"{BACKENDS}|transport/backends/catalog.cpp"),
        ("towline/transport/control/", "transport/"),
        ("infiniband/", "transport/verbs/"),
        ("uc[pst]/", "transport/ucx/"),
        ("cuda", "storage/cuda/|transport/nccl/"),
        ("nccl", "transport/nccl/"),
        ("boost/(asio|beast)", "transport/|engine/pool/"),
        (f"{TORCH}|towline/storage/tensor/", "storage/tensor/|engine/(?!pool/|store/|kv/)"),
        ("pybind11/", "python/"),
    ],
)
def test_a_library_is_included_only_where_it_belongs(library, home):
    users = [path for path, included in edges() if re.match(library, included)]
    assert [path for path in users if not re.match(home, path)] == []
