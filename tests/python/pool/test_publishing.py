"""Tests what `publish` takes: iterators, a dtype, tags and a base. It also tests `items`."""

import json
import signal
import weakref
from pathlib import Path
from random import Random

import pytest
import torch
from changes import blank, nbytes, nudge, read_by_reload, seeds, written_by_publish
from launching import eventually, free_ports, run_script, torchrun
from peaks import peak_of
from tensors import DTYPES, assert_same, awkward, random

import towline
from towline._pool import parts

FLOATS = torch.float32, torch.bfloat16
CPU = torch.device("cpu")
both_ways = pytest.mark.parametrize("delta", [False, True])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layers(count=4):
    return {f"h.{index}.w": torch.randn(100_003) for index in range(count)}


def assert_all_room_is_given_back(pool):
    for name in {info.name for info in pool.list()}:
        pool.remove(name)
    eventually(lambda: not any(n.used + n.reclaimable + n.disk_used for n in pool.nodes()))


@both_ways
def test_an_iterator_of_any_tensors(pool, delta):
    tensors = awkward() | layers() | {str(dtype): random(dtype, 3, 5) for dtype in DTYPES}
    for _ in range(2):
        pool.publish("w", iter(tensors.items()), delta=delta)
        assert_same(pool.pull("w"), tensors)
        assert list(pool["w"].specs()) == list(tensors)
    assert_all_room_is_given_back(pool)


@both_ways
def test_an_iterator_may_reuse_its_buffer(pool, delta):
    tensors, buffer = layers(), torch.empty(100_003)
    worker = blank(tensors)
    reloader = towline.Reloader(worker)
    for step in range(3):
        nudge(tensors)
        given = ((name, buffer.copy_(tensor)) for name, tensor in tensors.items())
        dense = 0 if delta and step else nbytes(tensors)
        assert written_by_publish(pool, "w", given, delta=delta) == dense
        assert read_by_reload(pool, reloader) == dense
        assert_same(worker, tensors)


@both_ways
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_an_iterator_is_never_held_whole(pool, dtype, delta):
    def made():
        for index in range(8):
            yield f"t{index}", torch.full((1 << 18,), float(index))

    peak = peak_of(lambda: pool.publish("w", made(), dtype=dtype, delta=delta), CPU)
    assert peak <= (1.5 if dtype else 1) * (1 << 20)
    assert_same(pool.pull("w"), {name: each.to(dtype) for name, each in made()})


@both_ways
def test_an_iterator_that_fails_publishes_nothing(pool, delta):
    def then(last):
        yield from layers().items()
        yield last()

    for last, error, cause in [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: ("h.1.w", torch.ones(1)), towline.InvalidArgumentError, "'h.1.w' is given twice"),
        (lambda: torch.ones(2), towline.InvalidArgumentError, "pairs, not Tensor"),
        (lambda: (3, torch.ones(2)), towline.InvalidArgumentError, "name must be a str"),
        (lambda: ("x", "text"), towline.InvalidArgumentError, "'x' is a str"),
        (lambda: ("x", torch.ones(1, device="meta")), towline.InvalidArgumentError, "meta"),
        (lambda: ("x", towline.Shard(torch.ones(1), (0,), (2,))), towline.Error, "`group`"),
    ]:
        with pytest.raises(error, match=cause):
            pool.publish("w", then(last), delta=delta)
        assert pool.list() == []
    assert_all_room_is_given_back(pool)


@both_ways
def test_a_publisher_that_dies_halfway_leaves_nothing(pool, node, delta):
    script = f"""
        import os, sys, torch, towline
        def halfway():
            yield "a", torch.ones(100_000)
            os._exit(0)
        pool = towline.Pool(sys.argv[1])
        pool.publish("w", iter([("a", torch.zeros(100_000))]), delta={delta})
        pool.publish("w", halfway(), delta={delta})
    """
    run_script(script, node.address)
    assert_same(pool.pull("w"), {"a": torch.zeros(100_000)})
    assert_all_room_is_given_back(pool)


@pytest.mark.parametrize("base", [None, 1])
def test_an_iterator_that_was_used_up_does_not_replace_the_weights(pool, base):
    given = iter(layers().items())
    pool.publish("w", given)
    with pytest.raises(towline.InvalidArgumentError, match="gave no tensors"):
        pool.publish("w", given, keep=1, base=base)
    assert [info.tensors for info in pool.list()] == [4]


def test_an_empty_mapping_does_not_replace_the_weights(pool):
    pool.publish("w", layers())
    with pytest.raises(towline.InvalidArgumentError, match="there are no tensors"):
        pool.publish("w", {}, keep=1)
    assert [info.tensors for info in pool.list()] == [4]


def test_a_mistaken_dtype_or_number_is_explained(pool):
    pool.publish("w", layers())
    with pytest.raises(towline.MismatchError, match="set `cast`, or publish with that `dtype`"):
        towline.Reloader(blank(layers(), torch.bfloat16)).reload(pool["w"])
    for name, hint in [("w", "the newest is 1"), ("v", "no such name")]:
        with pytest.raises(towline.TimeoutError, match=hint):
            pool.wait(name, after=300, timeout=0.01)


def test_an_iterator_may_read_from_the_same_pool(pool):
    pool.publish("w", tensors := layers())
    pool.publish("w", ((name, -each) for name, each in pool["w"].items()), keep=1)
    assert_same(pool.pull("w"), {name: -each for name, each in tensors.items()})


def test_an_iterator_needs_room_for_the_version_twice(start_node):
    tensors = layers(20)
    with towline.Pool(start_node("--capacity", str(int(2.3 * nbytes(tensors)))).address) as pool:
        pool.publish("w", iter(tensors.items()))
        eventually(lambda: pool.nodes()[0].used < 1.01 * nbytes(tensors))
        with pytest.raises(towline.ResourceError):
            pool.publish("w", iter(tensors.items()))
        assert_same(pool.pull("w"), tensors)
        assert_all_room_is_given_back(pool)


@both_ways
@pytest.mark.parametrize("form", [dict, lambda t: list(t.items()), lambda t: iter(t.items())])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_dtype_casts_only_wide_floats(pool, monkeypatch, dtype, form, delta):
    monkeypatch.setattr(parts, "PART_BYTES", 300)
    tensors = awkward() | {
        "fp8": random(torch.float8_e5m2, 9),
        "double": torch.randn(5, dtype=torch.float64),
        "parameter": torch.nn.Parameter(torch.randn(7)),
        "negated": torch.randn(4, dtype=torch.complex64).conj().imag,
        "also empty": torch.empty(0, 4),
    }
    kept = "fp8", "scalar", "conjugate", "mask"
    expected = {name: each if name in kept else each.to(dtype) for name, each in tensors.items()}
    for _ in range(2):
        pool.publish("w", given := form(tensors), dtype=dtype, delta=delta)
        pulled = pool.pull("w")
        assert_same(pulled, expected)
        is_tied = pulled["plain"].data_ptr() == pulled["tied"].data_ptr()
        assert is_tied == isinstance(given, dict | list)


def test_dtype_casts_an_arena_a_part_at_a_time(pool, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 1 << 19)
    pool.publish("w", tensors := layers(16))
    arena = pool.pull("w")
    peak = peak_of(lambda: pool.publish("w", arena, dtype=torch.float16), CPU)
    assert peak < 1 << 19
    assert_same(pool.pull("w"), {name: each.half() for name, each in tensors.items()})


ODD_TAGS = {"": "", "a=b, c": 'q"\\', "línea\n\t": "😀\0\x1b[31m", "step": "300"}


@pytest.mark.parametrize("directory", ["embedded", "etcd"])
def test_tags_last_through_a_restart(start_node, start_etcd, command, directory):
    listen = f"127.0.0.1:{free_ports(1)[0]}"
    address = start_etcd(1)[1] if directory == "etcd" else listen
    join = ["--join", address] * (directory == "etcd")
    node = start_node(*join, listen=listen)
    given = [ODD_TAGS, {"k": "é" * 2000}, {}]
    with towline.Pool(address) as pool:
        for tags in given[:2]:
            pool.publish("w", layers(1), tags=tags, durable=True)
        pool.publish("w", base=1, durable=True)
        node.stop(signal.SIGKILL)
        start_node(*join, listen=listen)
        eventually(lambda: "w" in pool)
        assert [info.tags for info in pool.list()] == given
        assert [pool.open("w", version).tags for version in (1, 2, 3)] == given
        assert len(set(pool.list())) == 3
    listed = json.loads(command("ls", "--json", "--pool", address).stdout)
    assert [each["tags"] for each in listed] == given
    shown = command("ls", "w", "--version", 1, "--pool", address).stdout
    assert "300" in shown
    assert "\x1b" not in shown


def test_tags_hold_4_kib(pool):
    pool.publish("w", layers(1), tags={"k": "v" * 4000})
    pool.publish("w", layers(1), tags={str(key): "" for key in range(1000)})
    assert len(pool["w"].tags) == 1000
    with pytest.raises(towline.InvalidArgumentError, match="at most 4096 bytes"):
        pool.publish("w", layers(1), tags={"k": "é" * 2048})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensors": ()}, "give the tensors"),
        ({"tensors": None}, "not NoneType"),
        ({"tensors": "w"}, "not str"),
        ({"tensors": torch.nn.Linear(1, 1)}, "state_dict"),
        ({"tensors": torch.nn.Linear(1, 1).parameters()}, "pairs, not Parameter"),
        ({"tensors": [("a", torch.ones(1))] * 2}, "given twice"),
        ({"tensors": {"a": 1}, "dtype": torch.half}, "'a' is a"),
        ({"tensors": {1: torch.ones(1)}, "dtype": torch.half}, "name"),
        ({"dtype": "bfloat16"}, "floating-point torch.dtype"),
        ({"dtype": torch.int8}, "floating-point torch.dtype"),
        ({"dtype": torch.float4_e2m1fn_x2}, "float4"),
        ({"tags": ["a"]}, "mapping of strings"),
        ({"tags": {"step": 3}}, "'step' must be a str"),
        ({"tags": {3: "step"}}, "key must be a str"),
        ({"tags": {"a": "\ud800"}}, "valid Unicode"),
        ({"base": 0}, "`base`"),
        ({"base": "w"}, "`base`"),
        ({"base": 1.5}, "`base`"),
    ],
)
def test_bad_arguments(pool, options, cause):
    with pytest.raises(towline.InvalidArgumentError, match=cause):
        pool.publish("w", **{"tensors": {"a": torch.ones(2)}} | options)
    assert pool.list() == []


def test_a_base_must_be_in_this_pool(pool, start_node):
    with pytest.raises(towline.NotFoundError):
        pool.publish("w", base=1)
    with towline.Pool(start_node().address) as other:
        other.publish("w", layers(1))
        with pytest.raises(towline.InvalidArgumentError, match="not in this pool"):
            pool.publish("w", base=other["w"])


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_any_chain_of_bases(start_node, nodes, seed):
    dice = Random(seed)
    first = start_node("--capacity", "200MB")
    for _ in range(nodes - 1):
        start_node("--capacity", "300MB", "--join", first.address)
    with towline.Pool(first.address) as pool:
        tensors = layers()
        versions = {pool.publish("w", tensors): tensors}
        for step in range(25):
            base = dice.choice(list(versions))
            given = {}
            for name in dice.sample([*versions[base], f"new.{step}"], dice.randrange(4)):
                other = random(dice.choice(DTYPES), dice.choice([1, 77, 20_000]))
                old = versions[base].get(name, other)
                given[name] = dice.choice([other, *[random(old.dtype, *old.shape)] * 2])
            options = {"replicas": dice.choice([None, 1, nodes]), "delta": dice.random() < 0.3}
            form = dice.choice([given, iter(given.items()) if given else given])
            assert written_by_publish(pool, "w", form, base=base, **options) == nbytes(given)
            versions[pool["w"].version] = versions[base] | given
            if len(versions) > 3:
                del versions[pool.remove("w", dice.choice(list(versions)[:-1]))[0].version]
            for version, expected in versions.items():
                assert_same(pool.pull("w", version), expected)
        assert_all_room_is_given_back(pool)


@pytest.mark.parametrize("seed", seeds(2, 16))
def test_any_chain_of_bases_with_ties_and_views(start_node, seed):
    """The odd seeds are durable, on a node whose memory holds few versions."""
    dice, durable = Random(seed), seed % 2 == 1
    sizes = "--capacity", "4MB" if durable else "50MB", "--disk-capacity", "50MB"
    node = start_node(*sizes, listen=f"127.0.0.1:{free_ports(1)[0]}")
    with towline.Pool(node.address) as pool:
        tensors = awkward() | layers(2)
        versions = {pool.publish("w", tensors, durable=durable): tensors}
        for step in range(30):
            base = dice.choice(list(versions)[-3:])
            earlier, given = versions[base], {}
            for name in dice.sample([*earlier, f"new.{step}"], dice.randrange(6)):
                other = random(dice.choice(DTYPES), dice.choice([1, 9, 300, 5000]))
                old = earlier.get(name, other)
                alike = torch.randn(old.shape).to(old.dtype) if old.dtype in FLOATS else other
                given[name] = dice.choice([other, alike, alike, *list(given.values())[-1:]])
            # A name that is not given follows the first of its ties that is.
            followed = {
                id(earlier[name]): given[name]
                for name in reversed(earlier)
                if name in given and earlier[name].numel()
            }
            expected = {name: followed.get(id(old), old) for name, old in earlier.items()} | given
            versions[pool.publish("w", given, base=base, keep=6, durable=durable)] = expected
            for version in list(versions)[-6:]:
                assert_same(pool.pull("w", version), versions[version])
        assert_all_room_is_given_back(pool)


def test_replacing_one_of_the_views_that_share_memory(pool):
    tensors = awkward()
    pool.publish("w", tensors)
    for name, old in tensors.items():
        new = torch.ones(old.shape, dtype=old.dtype)
        pool.publish("w", {name: new}, base=1)
        ties = ["plain", "tied"] if name in ("plain", "tied") else [name]
        assert_same(pool.pull("w"), tensors | dict.fromkeys(ties, new))
    assert_same(pool.pull("w", 1), tensors)


def test_ties_in_a_base(pool):
    shared, other, a, b = layers().values()
    pool.publish("w", {"x": shared, "y": shared, "z": other})
    for given, expected in [
        ({"y": a}, {"x": a, "y": a, "z": other}),
        ({"x": a[:5]}, {"x": a[:5], "y": a[:5], "z": other}),
        ({"x": a, "y": b}, {"x": a, "y": b, "z": other}),
        ({"z": a, "x": a}, {"x": a, "y": a, "z": a}),
        ({"z": a, "x": a, "y": b}, {"x": a, "y": b, "z": a}),
        ({"n": a, "m": a}, {"x": shared, "y": shared, "z": other, "n": a, "m": a}),
    ]:
        pool.publish("w", given, base=1)
        assert_same(pool.pull("w"), expected)


def test_a_base_gives_its_files_and_metadata(pool, node, command, tmp_path):
    tensors, adapter = layers(), {"lora": torch.randn(9), "h.0.w": torch.randn(3)}
    towline.save(tensors, tmp_path)
    (tmp_path / "config.json").write_text('{"a": 1}')
    assert command("push", "model", tmp_path, "--pool", node.address).returncode == 0
    base = pool["model"]
    pool.remove("model")
    pool.publish("tuned", adapter, base=base, dtype=torch.half)
    pool.publish("tuned", {"more": torch.ones(2)}, base=1, keep=1)
    expected = tensors | {name: each.half() for name, each in adapter.items()}
    metadata = base.metadata()
    del base
    assert_same(pool.pull("tuned"), expected | {"more": torch.ones(2)})
    assert_same(pool["tuned"].map(), expected | {"more": torch.ones(2)})
    assert pool["tuned"].files() == {"config.json": b'{"a": 1}'}
    assert pool["tuned"].metadata() == metadata
    assert pool.list()[0].tensors == 6
    assert_all_room_is_given_back(pool)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_rollback_needs_no_room(start_node, nodes):
    good, bad = layers(), layers()
    capacity = "--capacity", str(int(2.2 * nbytes(good) / nodes))
    first = start_node(*capacity)
    for _ in range(nodes - 1):
        start_node(*capacity, "--join", first.address)
    with towline.Pool(first.address) as pool:
        for tensors in (good, bad):
            pool.publish("w", tensors, replicas=1)
        used = sum(node.used for node in pool.nodes())
        for base in (1, 3, 4):
            assert written_by_publish(pool, "w", base=base, replicas=1) == 0
            assert sum(node.used for node in pool.nodes()) == used
            pool.remove("w", base)
            assert_same(pool.pull("w"), good)
        assert_same(pool.pull("w", 2), bad)
        assert_all_room_is_given_back(pool)


def test_replacing_tensors_again_and_again_does_not_fill_the_pool(start_node):
    tensors = layers(8)
    with towline.Pool(start_node("--capacity", str(3 * nbytes(tensors))).address) as pool:
        version = pool.publish("w", tensors)
        for step in range(60):
            # The shapes alternate, so the tensor cannot stay in its place.
            given = {"adapter": torch.randn(100_000 + step % 2)}
            version = pool.publish("w", given, base=version, keep=1)
        assert_same(pool.pull("w"), tensors | given)


def test_a_chain_of_bases_holds_at_most_twice_its_size(pool):
    tensors = layers(8)
    size = nbytes(tensors)
    pool.publish("w", tensors)
    for first in range(1, 8):
        given = dict(list(layers(8).items())[first:])
        pool.publish("w", given, base=first, keep=1)
        tensors |= given
        eventually(lambda: pool.nodes()[0].used <= 2 * size)
    assert_same(pool.pull("w"), tensors)


def test_keep_spares_a_version_whose_removal_would_make_no_room(start_node):
    tensors = layers(8)
    with towline.Pool(start_node("--capacity", str(int(1.6 * nbytes(tensors)))).address) as pool:
        pool.publish("w", tensors)
        pool.publish("w", layers(1), base=1)
        with pytest.raises(towline.ResourceError):
            pool.publish("w", tensors, keep=2)
        assert [info.version for info in pool.list()] == [1, 2]


@pytest.mark.parametrize("removes_base", [False, True])
def test_memory_that_durable_versions_share_gives_way(start_node, removes_base):
    tensors = layers(8)
    room = "--capacity", str(int(1.6 * nbytes(tensors))), "--disk-capacity", "100MB"
    with towline.Pool(start_node(*room, listen=f"127.0.0.1:{free_ports(1)[0]}").address) as pool:
        pool.publish("w", tensors, durable=True)
        pool.publish("w", base=1, durable=True, keep=1 if removes_base else 2)
        pool.publish("other", layers(8))
        assert_same(pool.pull("w"), tensors)


def test_a_worker_follows_deltas_through_a_rollback_and_an_adapter(pool):
    tensors = layers()
    worker = blank(tensors)
    reloader = towline.Reloader(worker)
    history = {}
    for _ in range(2):
        nudge(tensors)
        version = pool.publish("w", tensors, delta=True)
        history[version] = {name: each.clone() for name, each in tensors.items()}
        read_by_reload(pool, reloader)
    pool.publish("w", base=1, delta=True)
    assert read_by_reload(pool, reloader) == 0
    assert_same(worker, history[1])
    adapter = layers(1)
    pool.publish("w", adapter, base=3, delta=True)
    assert read_by_reload(pool, reloader) == nbytes(adapter)
    assert_same(worker, history[1] | adapter)
    for _ in range(2):
        nudge(tensors)
        assert written_by_publish(pool, "w", tensors, delta=True) == 0
        read = read_by_reload(pool, reloader)
        assert_same(worker, tensors)
    assert read == 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("capacity", ["50MB", "2MB"])
def test_a_durable_version_outlasts_its_base_and_a_restart(start_node, how, capacity):
    listen = f"127.0.0.1:{free_ports(1)[0]}"
    settings = "--capacity", capacity, "--disk-capacity", "50MB", "--peer-timeout", "2"
    node = start_node(*settings, listen=listen)
    tensors, adapter = layers(), layers(1) | {"lora": torch.randn(50_000)}
    with towline.Pool(listen) as pool:
        pool.publish("w", layers(), durable=True)
        pool.publish("w", tensors, durable=True)
        pool.publish("w", adapter, base=2, durable=True, keep=1)
        node.stop(how)
        start_node(*settings, listen=listen)
        eventually(lambda: "w" in pool)
        pool.publish("w", base=3, durable=True, keep=1)
        assert_same(pool.pull("w"), tensors | adapter)
        assert_all_room_is_given_back(pool)


def test_items_yields_each_tensor_in_bounded_memory(pool, monkeypatch):
    monkeypatch.setattr("towline._pool.pool.PART_BYTES", 1 << 20)
    tensors = {"large": torch.randn(300_000)} | awkward() | layers(16)
    pool.publish("w", tensors)
    weights = pool["w"]
    pool.remove("w")

    def drop_each():
        for _, tensor in weights.items():
            alive = weakref.ref(tensor)
            del tensor
            assert alive() is None

    assert peak_of(drop_each, CPU) <= tensors["large"].nbytes
    items = dict(weights.items())
    assert_same(items, tensors)
    assert list(items) == list(tensors)
    assert items["plain"].data_ptr() != items["tied"].data_ptr()
    for device in ("nowhere", "meta"):
        with pytest.raises(towline.InvalidArgumentError, match="device"):
            weights.items(device)


def test_waiting_after_none_gives_the_newest(pool):
    with pytest.raises(towline.TimeoutError):
        pool.wait("w", after=None, timeout=0.05)
    for version in (1, 2):
        pool.publish("w", layers(1))
        assert pool.wait("w", after=None).version == version


def test_ranks_publish_deltas_and_iterators(node):
    printed = torchrun(Path(__file__).parent / "deltas_on_ranks.py", node.address, ranks=3)
    assert printed.count("all as expected") == 3
