"""Tests deltas across skipped versions, edits and failures, where some tensors must go densely."""

import copy

import pytest
import torch
from changes import (
    Pair,
    Tied,
    blank,
    layers,
    nbytes,
    nudge,
    read_by_reload,
    train,
    written_by_publish,
)
from launching import eventually
from tensors import assert_same, bits
from torch import nn

import towline


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_skipped_versions_after_they_were_removed(pool):
    pair = Pair(pool, layers(), publish={"keep": 1})
    for versions, is_sparse in [(2, True), (16, True), (17, False), (1, True)]:
        for _ in range(versions):
            nudge(pair.source, 0.001)
            bits(pair.source["h.0.w"])[0, 0] += 20_000
            assert pair.publish() == 0
        assert pair.reload() == (0 if is_sparse else nbytes(pair.source))


def test_more_changes_than_the_node_keeps(pool):
    pair = Pair(pool, layers(8), publish={"keep": 1})
    for versions, share in [(1, 0.15), (6, 0.04), (2, 0.1)]:
        for _ in range(versions):
            nudge(pair.source, share)
            pair.publish()
        pair.reload()
    pair.step()


def test_going_back_and_to_another_name(pool):
    pair = Pair(pool, layers())
    first = copy.deepcopy(pair.source)
    pair.step()
    pool.publish("other", other := layers(), delta=True)
    for name, version, expected in [("w", 1, first), ("other", 1, other), ("w", 2, pair.source)]:
        read_by_reload(pool, pair.reloader, name, version)
        assert_same(pair.worker, expected)
    pair.step()


def test_the_publisher_goes_densely_when_it_has_nothing_to_build_on(pool):
    pair = Pair(pool, layers())
    whole = nbytes(pair.source)
    for upset in (lambda: pool.remove("w"), lambda: pair.publish(delta=False)):
        upset()
        nudge(pair.source)
        assert pair.publish() == whole
        pair.reload()
        pair.step()


def test_two_publishers_take_turns(pool, node):
    pair = Pair(pool, layers())
    with towline.Pool(node.address) as second:
        nudge(pair.source)
        assert written_by_publish(second, "w", pair.source, delta=True) == nbytes(pair.source)
        assert pair.reload() == 0  # The node has compared the two versions.
        for publisher in (pool, second, pool, pool, second):
            nudge(pair.source)
            publisher.publish("w", pair.source, delta=True, keep=3)
            pair.reload()


def test_a_version_with_other_tensors(pool):
    source = layers()
    pair = Pair(pool, source, expect=lambda: {n: source[n] for n in layers()}, strict=False)
    for extra in (torch.ones(4, 6), torch.ones(6, 4), torch.ones(6, 4, dtype=torch.int32)):
        source["extra"] = extra
        nudge(source)
        pair.publish()
        pair.reload()
        assert_same(pool.pull("w"), source)
        pair.step()
    pair.source = dict(reversed(source.items()))
    nudge(source)
    pair.publish()
    pair.reload()
    pair.step()


EDITS = {
    "one bit": lambda tensor: bits(tensor)[-1, -1:].bitwise_xor_(1),
    "two signs": lambda tensor: tensor[0, 3:12:8].neg_(),
    "all signs": lambda tensor: tensor.neg_(),
    "rows swapped": lambda tensor: tensor[:2].copy_(tensor[:2].flip(0)),
    "rolled": lambda tensor: tensor.copy_(tensor.flatten().roll(64).view_as(tensor)),
    "zeroed": lambda tensor: tensor.zero_(),
}


@pytest.mark.parametrize("options", [{}, {"staged": True}, {"cast": True}], ids=str)
def test_an_edited_tensor_is_found_and_read_densely(pool, options):
    source = layers()
    dtype = torch.float32 if "cast" in options else torch.bfloat16
    pair = Pair(
        pool,
        source,
        blank(source, dtype),
        expect=lambda: {name: each.to(dtype) for name, each in source.items()},
        **options,
    )
    for how, edit in EDITS.items():
        for share in (0, 0.01, None):
            edit(pair.worker["h.1.w"].data)
            if share is not None:
                train(source, share)
                pair.publish()
            assert pair.reload() == source["h.1.w"].nbytes, how
    pair.step(train)


def test_a_model_that_something_else_has_loaded(pool):
    source, model = Tied().state_dict(), Tied()
    pair = Pair(pool, source, model)
    second = towline.Reloader(model)
    for load in (
        lambda: model.load_state_dict(Tied().state_dict()),
        lambda: pool.pull("w", into=model),
        lambda: second.reload(pool["w"]),
        lambda: setattr(model.h[0].weight, "data", torch.rand(64, 64)),
    ):
        train(source)
        pair.publish()
        load()
        train(source)
        pair.publish()
        pair.reload()
        pair.step(train)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_reload_that_fails_halfway_is_mended(pool, staged, resumes):
    source, failing = layers(), []

    def fail(layer, _):
        if layer in failing:
            raise ZeroDivisionError

    pair = Pair(pool, source, transform=fail, staged=staged)
    before = copy.deepcopy(source)
    nudge({name: source[name] for name in ("h.0.w", "h.1.w")})
    pair.publish()
    failing.append("h.1")
    with pytest.raises(ZeroDivisionError):
        pair.reloader.reload(pool["w"])
    assert pair.reloader.version == (1 if staged else None)
    if staged:
        assert_same(pair.worker, before)
    failing.clear()
    if not resumes:
        pair.source.update(before)
        pair.publish()
    pair.reload()
    # A resumed reload passes over the layers that the failed one filled, and the next reads them.
    assert pair.publish() == 0
    assert pair.reload() <= (source["h.0.w"].nbytes if resumes else 0)
    assert (pair.publish(), pair.reload()) == (0, 0)


def test_a_node_that_fails_after_some_changes_were_applied(start_node):
    node = start_node()
    with towline.Pool(node.address, "tcp", peer_timeout=1) as pool:
        pair = Pair(pool, layers())
        nudge(pair.source)
        nudge({"w": pair.source["h.1.w"]}, 1)
        pair.publish()
        weights = pool["w"]
        pair.worker["h.2.w"][0, 0] += 1
        # The reloader calls this when it has the changes, and has yet to apply them.
        when_quiet = pair.reloader._when_quiet
        pair.reloader._when_quiet = node.freeze
        with pytest.raises(towline.Error):
            pair.reloader.reload(weights)
        assert pair.reloader.versions()["h.0"] == 2
        assert pair.reloader.version is None
        pair.reloader._when_quiet = when_quiet
        node.thaw()
        eventually(lambda: "w" in pool)
        nudge(pair.source)
        pair.publish()
        assert pair.reload() == 2 * pair.source["h.0.w"].nbytes
        pair.step()


def test_a_version_that_is_known_to_be_lost_leaves_the_worker_serving(start_node):
    first = start_node("--capacity", "1KB", "--peer-timeout", "2")
    second = start_node("--join", first.address, "--peer-timeout", "2")
    model = nn.Linear(100, 100)
    reloader = towline.Reloader(model)
    with towline.Pool(first.address, peer_timeout=2) as pool:
        pool.publish("w", good := nn.Linear(100, 100).state_dict())
        reloader.reload(pool["w"])
        pool.publish("w", nn.Linear(100, 100).state_dict())
        lost = pool["w"]
        second.process.kill()
        eventually(lambda: "w" not in pool)
        with pytest.raises(towline.ConnectionError):
            reloader.reload(lost)
    assert reloader.version == 1
    assert_same(model.state_dict(), good)


def test_a_publish_that_fails_halfway_leaves_no_trace(pool):
    pair = Pair(pool, layers())
    first = copy.deepcopy(pair.source)

    def halfway():
        yield from list(layers().items())[:2]
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        pool.publish("w", halfway(), delta=True)
    with pytest.raises(towline.Error, match="needs 2 nodes"):
        pool.publish("w", layers(), delta=True, replicas=2)
    assert_same(pool.pull("w"), first)
    nudge(pair.source)
    assert pair.publish() == nbytes(first)
    assert pair.reload() == 0
    pair.step()
