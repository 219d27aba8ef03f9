"""The tree keeps its shape: no circle among folders, and each library in its own place."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).parents[2]
# These are the layers, from the bottom up.
LAYERS = [
    "common/",
    "storage/memory/",
    "storage/layout/",
    "storage/cuda/",
    "storage/tensor/",
    "transport/",
    "engine/",
]
# These two only gather their folder's parts for users. No file of the product may use them.
FACADES = {"engine/module.hpp", "python/towline/__init__.py"}
BACKENDS = "transport/backends/"
TORCH = "(ATen|c10|torch)/"


def files(pattern, *folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob(pattern)]
    assert paths
    return sorted(str(path.relative_to(ROOT)) for path in paths)


def sources(*folders):
    return files("*.[ch][pu]*", *folders)


def includes():
    """Returns each pair of a C++ file and a header that it includes, as that is spelled."""
    pattern = re.compile(r'^#include [<"](.*)[>"]', re.MULTILINE)
    return [
        (path, each)
        for path in sources(*LAYERS)
        for each in pattern.findall((ROOT / path).read_text())
    ]


def own_includes():
    """Returns each pair of a C++ file and the path of a Towline header that it includes."""
    return [
        (path, str(target.resolve().relative_to(ROOT.resolve())))
        for path, each in includes()
        for target in [ROOT / each.removeprefix("towline/"), (ROOT / path).parent / each]
        if target.is_file()
    ]


def own_imports():
    """Returns each pair of a Python module and the path of a module of ours that it imports."""
    pairs = []
    for path in files("*.py", "python/towline"):
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if not isinstance(node, ast.ImportFrom):
                continue
            base = PurePosixPath(path).parents[node.level - 1] if node.level else "python"
            module = PurePosixPath(base, *(node.module or "").split("."))
            targets = [f"{module}.py", *(f"{module}/{alias.name}.py" for alias in node.names)]
            pairs += [(path, target) for target in targets if (ROOT / target).is_file()]
    return pairs


def find_circle(pairs):
    """Returns folders that use each other in a circle, or None.

    A folder is compared with its siblings, each taken with its subfolders. The files at the top of
    their parent count as one more sibling.
    """
    uses = defaultdict(set)
    for pair in pairs:
        user, used = (PurePosixPath(path).parent.parts for path in pair)
        if user != used:
            depth = next(n for n in range(1, len(user) + 2) if user[:n] != used[:n])
            names = ("/".join((*parts, "*")[:depth]) for parts in (user, used))
            uses[next(names)].add(next(names))
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        return sorted(set(error.args[1]))
    return None


def installed_headers():
    """Returns the headers that CMake installs, which are those in the HEADERS lists."""
    return {
        str(PurePosixPath(path).parent / header)
        for path in files("CMakeLists.txt", "common", "storage", "transport", "engine")
        for listed in re.findall(r"HEADERS((?:\s+\S+\.hpp)+)", (ROOT / path).read_text())
        for header in listed.split()
    }


def test_includes_point_down():
    def height(path):
        return next(index for index, layer in enumerate(LAYERS) if path.startswith(layer))

    assert [pair for pair in own_includes() if height(pair[1]) > height(pair[0])] == []


@pytest.mark.parametrize("find_pairs", [own_includes, own_imports])
def test_folders_form_no_circle(find_pairs):
    pairs = find_pairs()
    assert len(pairs) > 100
    assert [pair for pair in pairs if pair[1] in FACADES] == []
    assert find_circle(pair for pair in pairs if pair[0] not in FACADES) is None


@pytest.mark.parametrize(
    ("pairs", "circle"),
    [
        ([("t/a/x", "t/b/y"), ("t/b/z", "t/c/y"), ("t/c/z", "t/a/y")], ["t/a", "t/b", "t/c"]),
        ([("t/x", "t/a/y"), ("t/a/z", "t/y")], ["t/*", "t/a"]),
        ([("t/a/one/x", "t/b/y"), ("t/b/z", "t/a/two/y")], ["t/a", "t/b"]),
        ([("t/a/x", "t/y"), ("t/a/x", "t/b/y"), ("t/b/x", "t/y"), ("t/x", "t/y")], None),
    ],
)
def test_a_circle_is_found_at_any_depth(pairs, circle):
    assert find_circle(pairs) == circle


def test_an_installed_header_includes_no_private_one():
    installed = installed_headers()
    assert {"transport/agent.hpp", "engine/pool/pool.hpp", "common/error.hpp"} <= installed
    reached = [pair for pair in own_includes() if pair[0] in installed]
    assert [pair for pair in reached if pair[1] not in installed] == []


@pytest.mark.parametrize("folder", ["transport", "engine", "engine/pool", "engine/offload"])
def test_the_headers_at_the_top_of_a_folder_are_its_installed_ones(folder):
    at_top = {str(path.relative_to(ROOT)) for path in (ROOT / folder).glob("*.hpp")}
    assert at_top == {each for each in installed_headers() if each.rpartition("/")[0] == folder}


def test_no_two_types_share_a_name():
    definition = r"^ *(?:class|struct|enum class) (?:\[\[\w+]] )?(?:\w+::)*([A-Z]\w*)[^;(]*?{"
    homes = defaultdict(set)
    for path in sources(*LAYERS, "cli", "python/bindings"):
        for name in re.findall(definition, (ROOT / path).read_text(), re.MULTILINE):
            homes[name].add(path)
    assert len(homes) > 400
    clashes = {name: paths for name, paths in homes.items() if len(paths) > 1}
    # Users' programs spell these, so they keep their names. One of each pair is in `towline::vae`.
    assert clashes == {
        "Piece": {"engine/vae/plan.hpp", "storage/layout/plan.hpp"},
        "Sharing": {"engine/vae/decode.hpp", "storage/memory/allocation.hpp"},
    }


@pytest.mark.parametrize(
    ("library", "home"),
    [
        (f"towline/{BACKENDS}\\w+/", BACKENDS),
        ("towline/transport/(backends?|control|runtime|target)/", "transport/"),
        ("infiniband/", f"{BACKENDS}verbs/"),
        ("uc[pst]/", f"{BACKENDS}ucx/"),
        ("rdma/", f"{BACKENDS}libfabric/"),
        ("cuda", "storage/cuda/|transport/group/nccl/"),
        ("nccl", "transport/group/nccl/"),
        ("boost/(asio|beast)", "transport/|engine/pool/"),
        (f"{TORCH}|towline/storage/tensor/", "storage/tensor/|engine/(?!base/|pool/|store/|kv/)"),
        ("pybind11/", "python/"),
    ],
)
def test_a_library_is_included_only_where_it_belongs(library, home):
    users = [path for path, included in includes() if re.match(library, included)]
    assert [path for path in users if not re.match(home, path)] == []
