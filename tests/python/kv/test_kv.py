"""Tests the KV hand-off from Python, against PyTorch's own indexing."""

import gc
import json
import multiprocessing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import run_script

import towline

LAYERS, PAGES, SIZE = 2, 20, 3


@pytest.fixture(scope="module")
def agent():
    with towline.Agent() as made:
        yield made


class Rank:
    """A cache in any order, and the same memory seen as [layer, k, page, token, head, rest]."""

    def __init__(self, agent, order, page_size, rank, ranks, heads):
        self.heads = torch.arange(heads).chunk(ranks)[rank] if ranks <= heads else None
        self.heads = torch.tensor([rank * heads // ranks]) if self.heads is None else self.heads
        sizes = {"k": 2, "p": PAGES, "t": page_size, "h": len(self.heads), "d": SIZE}
        layers = torch.zeros(LAYERS, *(sizes[letter] for letter in order), dtype=torch.bfloat16)
        self.seen = layers.permute(0, *(1 + order.index(letter) for letter in "kpthd"))
        self.cache = towline.KvCache(agent, layers, order, rank=rank, ranks=ranks, heads=heads)
        self.pages = torch.randperm(PAGES)

    def place(self, into, request, start=0):
        tokens, size = torch.arange(start, request.shape[2]), self.seen.shape[3]
        values = request[:, :, start:, self.heads]
        into[:, :, self.pages[tokens // size], tokens % size] = values
        return into


sides = st.tuples(
    st.permutations("kpthd").map("".join), st.integers(1, 7), st.sampled_from([1, 2, 3, 6, 12])
)


@settings(max_examples=40, deadline=None)
@given(sides, sides, st.integers(0, PAGES), st.data())
def test_any_cache_fills_any_other(agent, source, destination, tokens, data):
    start = data.draw(st.integers(0, tokens))
    request = 1 + torch.rand(LAYERS, 2, tokens, 6, SIZE).bfloat16()
    prefill, decode = (
        [Rank(agent, order, size, rank, ranks, 6) for rank in range(ranks)]
        for order, size, ranks in (source, destination)
    )
    for rank in prefill:
        rank.place(rank.seen, request)
    offers = [rank.cache.offer(rank.pages, tokens) for rank in prefill]
    tickets = json.loads(json.dumps([offer.ticket for offer in offers]))
    assert max(map(len, tickets)) < 80
    for rank in decode:
        rank.cache.pull(tickets, rank.pages, start=start).wait(30)
        assert torch.equal(rank.seen, rank.place(torch.zeros_like(rank.seen), request, start))
    for offer in offers:
        offer.wait(0)


def test_layers_may_be_named_pairs_of_unlike_tensors(agent):
    def make(fill):
        return {name: (fill(4, 2, 6), fill(4, 2, 1).to(torch.uint8)) for name in ("z", "a")}

    source, destination = make(lambda *shape: 1 + 99 * torch.rand(shape)), make(torch.zeros)
    offer = towline.KvCache(agent, source, "ptd").offer([3], 2, layerwise=True)
    pull = towline.KvCache(agent, destination, "ptd").pull(offer.ticket, [1])
    del offer
    gc.collect()  # The pull keeps its own cache, but not the other.
    with pytest.raises(towline.RevokedError):
        pull.wait()

    prefill = towline.KvCache(agent, source, "ptd")
    towline.KvCache(agent, destination, "ptd").pull(prefill.offer([3], 2).ticket, [1]).wait()
    for name, parts in source.items():
        assert all(torch.equal(a[3], b[1]) for a, b in zip(parts, destination[name], strict=True))


def test_another_dtype_of_the_same_size_fails_by_page(agent):
    prefill = towline.KvCache(agent, torch.ones(1, 4, 2, 8).half(), "ptd")
    into = torch.zeros(1, 4, 2, 8).bfloat16()
    offer = prefill.offer([0, 1], 4)
    pull = towline.KvCache(agent, into, "ptd").pull(offer.ticket, [3, 2], start=2)
    with pytest.raises(towline.MismatchError, match="float16 there and bfloat16 here"):
        pull.layer(0).wait()
    with pytest.raises(towline.MismatchError):
        offer.wait()
    assert pull.failed_pages() == [2]
    assert not into.any()


def test_wrong_arguments_are_named(agent):
    layers = torch.zeros(2, 4, 2, 8)
    cache = towline.KvCache(agent, layers, "ptd")
    for call, message in [
        (lambda: towline.KvCache("host:1", layers), "expected a towline.Agent"),
        (lambda: towline.KvCache(agent, []), "one or more layers"),
        (lambda: towline.KvCache(agent, [layers[0], "x"], "ptd"), r"layers\[1\]' is a str"),
        (lambda: towline.KvCache(agent, layers), r"'kpthd' does not fit 'layers\[0\]'"),
        (lambda: towline.KvCache(agent, [layers[0], layers[1, :2]], "ptd"), "layer 1 has 2 pages"),
        (lambda: towline.KvCache(agent, [layers[0, :1].expand(4, 2, 8)], "ptd"), "share memory"),
        (lambda: cache.offer(None, 1), "`pages`"),
        (lambda: cache.offer([0.5], 1), "`pages`"),
        (lambda: cache.offer([0], -1), "`tokens`"),
        (lambda: cache.offer([0], 1, lease=None), "a lease"),
        (lambda: cache.offer([0], 1, lease=0), "a lease"),
        (lambda: cache.pull([b"ticket"], [0]), "`tickets`"),
        (lambda: cache.pull("ticket", [0], after=3), "`after`"),
    ]:
        with pytest.raises(towline.InvalidArgumentError, match=message):
            call()


def test_a_forked_child_leaves_its_parents_hand_off_alone(agent):
    layers = torch.rand(1, 2, 2, 8)
    cache = towline.KvCache(agent, layers, "ptd")
    offer = cache.offer([0], 2)

    def child():
        with pytest.raises(towline.Error, match="forked child"):
            cache.pull(offer.ticket, [1])
        cache.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    cache.pull(offer.ticket, [1]).wait()
    assert torch.equal(layers[0, 0], layers[0, 1])


def test_a_program_can_end_with_a_hand_off_under_way():
    run_script("""
        import torch, towline
        cache = towline.KvCache(towline.Agent(), torch.zeros(2, 4, 2, 8), "ptd")
        offer = cache.offer([0], 2, layerwise=True)
        offer.announce(0)
        pull = cache.pull(offer.ticket, [1])
        pull.layer(0).wait()
    """)
