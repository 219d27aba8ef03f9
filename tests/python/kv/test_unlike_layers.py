"""Tests hand-offs of layers that differ in heads, between pipeline stages, and renewed leases."""

import itertools
import time
from random import Random

import pytest
import torch

import towline

THEIRS, OURS = [4, 1], [0, 5]


@pytest.fixture(scope="module")
def agent():
    with towline.Agent("127.0.0.1:0", "tcp") as made:
        yield made


def model_of(heads):
    """Returns a whole cache. Each entry of `heads` has the keys' number, and the values'."""
    return [tuple(torch.randn(6, 4, count, 3 + count) for count in layer) for layer in heads]


def share(tensor, rank, ranks):
    heads = tensor.shape[2]
    if heads < ranks:
        return tensor.narrow(2, rank * heads // ranks, 1)
    each = -(-heads // ranks)
    return tensor[:, :, rank * each : (rank + 1) * each]


class Rank:
    def __init__(self, agent, model, rank, ranks, stage, *, is_blank, says_heads=True):
        layers = model[stage[0] : stage[1]]
        self.wanted = [tuple(share(each, rank, ranks) for each in layer) for layer in layers]
        copy = torch.zeros_like if is_blank else torch.clone
        self.layers = [tuple(map(copy, layer)) for layer in self.wanted]
        heads = [tuple(each.shape[2] for each in layer) for layer in layers]
        self.cache = towline.KvCache(
            agent,
            self.layers,
            "pthd",
            rank=rank,
            ranks=ranks,
            heads=heads if says_heads else None,
            first_layer=stage[0],
            total_layers=len(model),
        )

    def check(self):
        for mine, wanted in zip(sum(self.layers, ()), sum(self.wanted, ()), strict=True):
            assert torch.equal(mine[OURS], wanted[THEIRS])
            assert not mine[1:5].any()


def side(agent, model, ranks, cuts=(), **options):
    stages = itertools.pairwise([0, *cuts, len(model)])
    return [Rank(agent, model, r, ranks, each, **options) for each in stages for r in range(ranks)]


def hand_off(prefill, decode):
    offers = [rank.cache.offer(THEIRS, 8) for rank in prefill]
    for rank in decode:
        assert not all(offer.done() for offer in offers)
        rank.cache.pull([offer.ticket for offer in offers], OURS, timeout=30).wait()
        rank.check()
    for offer in offers:
        offer.wait(0)


@pytest.mark.parametrize("seed", range(25))
def test_any_heads_ranks_and_stages_reach_any_other(agent, seed):
    dice = Random(seed)
    model = model_of([dice.choices([1, 2, 4, 7, 8], k=2) for _ in range(5)])

    def any_side(is_blank):
        cuts = sorted(dice.sample(range(1, 5), dice.randrange(3)))
        return side(agent, model, dice.choice([1, 2, 4]), cuts, is_blank=is_blank)

    hand_off(any_side(False), any_side(True))


@pytest.mark.parametrize(("theirs", "ours"), list(itertools.product([1, 2, 4], repeat=2)))
def test_one_head_beside_split_ones_needs_no_numbers(agent, theirs, ours):
    model = model_of([(8, 8), (1, 1), (2, 2)])
    hand_off(
        side(agent, model, theirs, is_blank=False, says_heads=False),
        side(agent, model, ours, is_blank=True, says_heads=False),
    )


def test_a_stage_waits_only_for_its_own_layers(agent):
    model = model_of([(2, 2)] * 4)
    first, second = side(agent, model, 1, [3], is_blank=False)
    offers = [rank.cache.offer(THEIRS, 8, layerwise=True) for rank in (first, second)]
    decode = side(agent, model, 1, [1], is_blank=True)
    early, late = (rank.cache.pull([each.ticket for each in offers], OURS) for rank in decode)
    offers[0].announce(0)
    early.wait(30)
    offers[0].announce(1)
    offers[0].announce(2)
    late.layer(1).wait(30)
    assert not late.layer(2).done()
    assert not offers[0].done()
    offers[1].announce(0)
    late.wait(30)
    for rank in decode:
        rank.check()


def test_what_does_not_fit_is_named(agent):
    model = model_of([(4, 4), (2, 2), (2, 2)])
    prefill = side(agent, model, 1, [1], is_blank=False)
    tickets = [rank.cache.offer(THEIRS, 8).ticket for rank in prefill]
    [whole] = side(agent, model, 1, is_blank=True)
    for given, cause in [
        (tickets[:1], "no ticket has layer 1 of 3"),
        (tickets[1:], "no ticket has layer 0 of 3"),
        ([*tickets, whole.cache.offer(THEIRS, 8).ticket], "two stages' tickets have layer"),
    ]:
        with pytest.raises(towline.MismatchError, match=cause):
            whole.cache.pull(given, OURS)

    layers = [tuple(each[..., :2, :] for each in model[0]), *model[1:]]
    with pytest.raises(
        towline.MismatchError, match="layer 0's number of KV heads is 4 there and 2"
    ):
        towline.KvCache(agent, layers, "pthd").pull(tickets, OURS).wait(30)
    for options, cause in [
        ({"heads": [4, 2]}, "2 entries for 3 layers"),
        ({"heads": [4, 2, (2,)]}, "for a layer of 2 tensors"),
        ({"heads": 4}, "its cache has 2 in layer 1"),
        ({"first_layer": 1}, "total_layers"),
    ]:
        with pytest.raises(towline.InvalidArgumentError, match=cause):
            towline.KvCache(agent, model, "pthd", **options)


def test_a_side_that_forgot_its_ranks_is_not_taken_to_share_heads(agent):
    model = model_of([(2, 2)])
    prefill = side(agent, model, 2, is_blank=False, says_heads=False)
    tickets = [rank.cache.offer(THEIRS, 8).ticket for rank in prefill]
    with pytest.raises(towline.MismatchError, match="give each side its `ranks`"):
        towline.KvCache(agent, prefill[1].layers, "pthd").pull(tickets, OURS)


def test_a_renewed_offer_outlasts_its_lease(agent):
    model = model_of([(2, 2)])
    [prefill], [decode] = (side(agent, model, 1, is_blank=blank) for blank in (False, True))
    renewed, left = (prefill.cache.offer(THEIRS, 8, lease=2) for _ in range(2))
    while not left.done():
        decode.cache.renew(renewed.ticket)
        time.sleep(0.05)
    decode.cache.renew(left.ticket)
    decode.cache.pull(renewed.ticket, OURS).wait(30)
    decode.check()
    with pytest.raises(towline.TimeoutError, match="lease"):
        left.wait(0)
