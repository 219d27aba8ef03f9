"""Tests deltas with several nodes, threads and workers, and through restarts."""

import copy
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from changes import (
    Pair,
    blank,
    full,
    layers,
    nbytes,
    nudge,
    read_by_reload,
    train,
)
from launching import eventually, free_ports
from tensors import assert_same, bits
from torch import nn

import towline
from towline import Fused, Slice

BRISK = "--peer-timeout", "3"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_tensors_of_many_extents_and_requests(node):
    shapes = {"a": (3001, 4099), "b": (2048, 4096), "c": (77, 7)}
    source = {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    slices = {"a": Slice().split(1, 1, 3), "b": "b", "bt": Fused("b", "b", dim=1)}

    def cut():
        a, b, _ = source.values()
        return {"a": a.chunk(3, 1)[1], "b": b, "bt": torch.cat([b, b], 1)}

    def change(tensors):
        for tensor in tensors.values():
            bits(tensor).view(-1)[torch.randint(tensor.numel(), (tensor.numel() // 200,))] += 1

    with towline.Pool(node.address, "tcp") as pool:
        pair = Pair(pool, source, blank(cut()), slices=slices, expect=cut, publish={"keep": 1})
        for _ in range(2):
            pair.step(change)


def test_threads_publish_one_name_while_a_worker_follows(pool):
    def contents(seed):
        tensors = {"w": torch.arange(100_000), "seed": torch.tensor(seed)}
        tensors["w"][seed::200] += seed
        return tensors

    worker = blank(contents(0))
    reloader = towline.Reloader(worker)
    with ThreadPoolExecutor(3) as threads:
        options = {"delta": True, "keep": 2}
        published = [threads.submit(pool.publish, "w", contents(n), **options) for n in range(90)]
        while reloader.version < 90:
            reloader.reload(pool.wait("w", after=reloader.version, timeout=60))
            assert_same(worker, contents(int(worker["seed"])))
    assert sorted(each.result() for each in published) == list(range(1, 91))


def test_a_node_that_dies_during_a_publish(start_node):
    first = start_node(*BRISK)
    second = start_node("--join", first.address, *BRISK)
    with towline.Pool(first.address) as pool:
        pair = Pair(pool, layers(6), publish={"replicas": 2})
        pair.step()

        def killing():
            yield from pair.source.items()
            second.kill()

        nudge(pair.source)
        with pytest.raises(towline.Error):
            pool.publish("w", killing(), delta=True, replicas=2)
        assert pool["w"].version == 2
        pair.options["replicas"] = 1
        nudge(pair.source)
        assert pair.publish() == nbytes(pair.source)
        pair.reload()
        pair.step()


def test_fan_out(pool, node):
    source = layers()
    pool.publish("w", source, delta=True)
    clients = [towline.Pool(node.address, listen="127.0.0.1:0") for _ in range(3)]
    workers = [blank(source) for _ in clients]
    reloaders = [towline.Reloader(each, fan_out=True) for each in workers]
    one = source["h.0.w"].nbytes
    for rewritten, edited, dense in [
        (0, 0, 3 * one),
        (0, 0, 0),
        (1, 0, one),
        (1, 1, one),
        (0, 0, 0),
    ]:
        nudge(source)
        nudge({"w": source["h.0.w"]}, rewritten)
        workers[1]["h.2.w"][0, 0] += edited
        pool.publish("w", source, delta=True, keep=2)
        for index, (client, reloader) in enumerate(zip(clients, reloaders, strict=True)):
            read_by_reload(client, reloader)
            assert_same(workers[index], source)
            least = dense + (one if edited and index == 1 else 0)
            assert least <= reloader.progress()["bytes_loaded"] < least + one / 4
    for client in clients:
        client.close()


def test_a_version_made_from_changes_can_be_mapped_and_streamed(pool):
    trained = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200)).requires_grad_(False)
    pair = Pair(pool, trained.state_dict())
    first, mapped = copy.deepcopy(pair.source), pool["w"].map()
    streamed = copy.deepcopy(trained)
    pair.step(train)
    assert_same(pool["w"].map(), pair.source)
    assert_same(mapped, first)
    towline.offload(streamed, pool["w"])
    assert torch.equal(streamed(torch.ones(200)), trained(torch.ones(200)))


@pytest.mark.parametrize("replicas", [1, 2, *full(None, 3)])
def test_several_nodes(start_node, replicas):
    first = start_node("--capacity", "40MB", *BRISK)
    join = "--join", first.address, *BRISK
    others = [start_node("--capacity", size, *join) for size in ("40MB", "90MB")]
    with towline.Pool(first.address) as pool:
        pair = Pair(pool, layers(12), publish={"replicas": replicas, "keep": 2})
        for _ in range(4):
            pair.step()
        for _ in range(3):
            nudge(pair.source)
            assert pair.publish() == 0
        assert pair.reload() == 0
        if replicas != 1:
            eventually(lambda: pool.list()[-1].live_replicas >= 2)
            others[1].kill()
            eventually(lambda: len(pool.nodes()) == 2)
            pair.options["replicas"] = min(replicas or 1, 2)
            assert_same(pool.pull("w"), pair.source)
        start_node("--capacity", "40MB", *join)
        pair.options["replicas"] = 2
        for _ in range(2):
            nudge(pair.source)
            pair.publish()
            pair.reload()
        pair.step()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_durable_versions_through_a_restart(start_node, how):
    listen = f"127.0.0.1:{free_ports(1)[0]}"
    node = start_node(listen=listen)
    with towline.Pool(listen) as pool:
        pair = Pair(pool, layers(), publish={"durable": True, "keep": 2})
        pair.step()
        nudge(pair.source)
        assert pair.publish() == 0
        node.stop(how)
        start_node(listen=listen)
        eventually(lambda: "w" in pool)
        assert_same(pool.pull("w"), pair.source)
        pair.reload()
        pair.step()


def test_a_node_that_keeps_versions_on_disk_alone(start_node):
    sizes = "--capacity", "500KB", "--disk-capacity", "50MB"
    node = start_node(*sizes, listen=f"127.0.0.1:{free_ports(1)[0]}")
    with towline.Pool(node.address) as pool:
        pair = Pair(pool, layers(), publish={"durable": True})
        history = [copy.deepcopy(pair.source)]
        for _ in range(4):
            nudge(pair.source)
            pair.publish()
            pair.reload()
            history.append(copy.deepcopy(pair.source))
        for version, expected in enumerate(history, 1):
            assert_same(pool.pull("w", version), expected)


def test_deltas_need_no_more_room_than_dense_versions(start_node):
    with towline.Pool(start_node("--capacity", "800KB").address) as pool:
        pair = Pair(pool, layers(), publish={"keep": 2})
        for _ in range(5):
            pair.step()
        pool.remove("w")
        eventually(lambda: pool.nodes()[0].used == 0)


def test_a_node_reuses_the_pages_of_removed_versions_and_then_frees_them(start_node):
    node = start_node()

    def lazily_freed():
        rollup = Path(f"/proc/{node.process.pid}/smaps_rollup").read_text()
        return int(re.search(r"LazyFree: *(\d+)", rollup)[1]) << 10

    source = {"w": torch.randn(1 << 22)}
    with towline.Pool(node.address, "tcp") as pool:
        pair = Pair(pool, source, publish={"keep": 1})
        pair.step()
        pinned, pinned_values = pool.open("w"), copy.deepcopy(source)
        for _ in range(4):
            pair.step()
        eventually(lambda: 0 < lazily_freed() <= nbytes(source))
        assert_same(dict(pinned.items()), pinned_values)
        del pinned, pair
        pool.remove("w")
        eventually(lambda: lazily_freed() == 0)


def test_a_reader_token_gets_changes(pool, node):
    source = layers()
    worker = blank(source)
    reloader = towline.Reloader(worker)
    with towline.Pool(node.address, token=pool.reader_token()) as reader:
        for dense in (nbytes(source), 0):
            nudge(source)
            pool.publish("w", source, delta=True)
            assert read_by_reload(reader, reloader) == dense
            assert_same(worker, source)
        for options in ({"tensors": source, "delta": True}, {"base": 1}):
            with pytest.raises(towline.AccessError):
                reader.publish("w", **options)
