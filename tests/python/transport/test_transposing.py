"""Tests transfers whose two sides keep their elements in different orders."""

import random

import pytest
import torch
from tensors import assert_same
from torch import nn

import towline

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


@pytest.fixture(params=["shm", "tcp", "ucx"])
def owner(request):
    with towline.Agent(backend=request.param) as agent:
        yield agent


@pytest.fixture
def peer(owner, request):
    with towline.Agent(listen=None, backend=request.node.callspec.params["owner"]) as agent:
        yield agent.connect(owner.address)


def noise(shape, dtype):
    return torch.randint(1, 250, shape, dtype=torch.uint8).to(dtype)


def in_any_order(dice, shape, dtype):
    """Returns a tensor of noise, and a view of it that is permuted and may have gaps."""
    order = dice.sample(range(len(shape)), len(shape))
    whole = noise([shape[dim] + dice.choice([0, 0, 0, 3]) for dim in order], dtype)

    def view_of(tensor):
        part = tensor[tuple(slice(shape[dim]) for dim in order)]
        return part.permute([order.index(dim) for dim in range(len(shape))])

    return whole, view_of


@pytest.mark.parametrize("writes", [False, True])
def test_any_two_orders_move_each_element_and_spare_the_gaps(owner, peer, writes):
    dice = random.Random(1)
    for _ in range(25):
        sources, targets, wholes, expected = {}, {}, {}, {}
        for name in "abc":
            shape = [dice.choice([2, 3, 9, 17, 40]) for _ in range(dice.randint(1, 3))]
            shape.insert(dice.randint(0, len(shape)), dice.choice([5, 33, 300]))
            dtype = dice.choice(DTYPES)
            while torch.Size(shape).numel() * dtype.itemsize > 3 << 20:
                shape.remove(max(shape))
            whole, view_of = in_any_order(dice, shape, dtype)
            sources[name] = view_of(whole)
            if dice.random() < 0.1:
                sources[name] = sources[name][:1].expand(shape)
            wholes[name], view_of = in_any_order(dice, shape, dtype)
            targets[name], expected[name] = view_of(wholes[name]), wholes[name].clone()
            view_of(expected[name]).copy_(sources[name])
        with owner.expose("w", targets if writes else sources, writable=True):
            move = peer.write if writes else peer.read
            move("w", sources if writes else targets, checksum=dice.random() < 0.2).wait()
        assert_same(wholes, expected)


def test_many_at_once_take_turns_and_a_prepared_one_repeats(owner, peer):
    theirs = {"t": noise((700, 1100), torch.float32), "plain": noise((5000,), torch.float32)}
    owner.expose("w", theirs)
    copies = [{"t": torch.zeros(1100, 700).t(), "plain": torch.zeros(5000)} for _ in range(12)]
    reads = [peer.read("w", each, urgent=index % 2 == 0) for index, each in enumerate(copies)]
    for read in reads[3::4]:
        read.cancel()
    for index, read in enumerate(reads):
        if index % 4 != 3:
            read.wait()
            assert_same(copies[index], theirs)
    prepared = peer.prepare_read("w", copies[3])
    for _ in range(2):
        theirs["t"] += 1
        prepared.run().wait()
        assert_same(copies[3], theirs)


def test_the_link_moves_long_pieces():
    with towline.Agent(backend="ucx") as owner, towline.Agent(backend="ucx") as reader:
        theirs, mine = noise((1024, 1024), torch.float32), torch.zeros(1024, 1024).t()
        owner.expose("w", theirs, writable=True)
        peer = reader.connect(owner.address)
        peer.read("w", mine).wait()
        peer.write("w", mine).wait()
        assert torch.equal(mine, theirs)
        assert 0 < reader.stats()["work_requests"] < 1000


def convolutions(memory_format):
    layers = [nn.Conv2d(3, 130, 3), nn.Conv2d(130, 300, 3), nn.Conv2d(300, 70, 2)]
    return nn.Sequential(*layers).to(memory_format=memory_format).requires_grad_(False)


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("stored", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_model_gets_its_own_order_from_a_pool(start_node, nodes, stored):
    first = start_node()
    for _ in range(nodes - 1):
        start_node("--join", first.address)
    wanted = torch.contiguous_format if stored == torch.channels_last else torch.channels_last
    truth = convolutions(stored).state_dict()
    pulled, reloaded, streamed = (convolutions(wanted) for _ in range(3))
    with towline.Pool(first.address) as pool:
        pool.publish("m", truth)
        pool.pull("m", into=pulled)
        with towline.Reloader(reloaded) as reloader:
            reloader.reload(pool["m"])
        for model in (pulled, reloaded):
            assert_same(model.state_dict(), truth)
            assert model[1].weight.is_contiguous(memory_format=wanted)
        image = torch.randn(1, 3, 9, 9)
        with towline.offload(streamed, pool["m"]):
            assert torch.equal(streamed(image), pulled(image))


@pytest.mark.parametrize("shape", [(777, 1300), (40, 50_000), (50_000, 3)], ids=str)
def test_a_matrix_is_transposed_across_extents(pool, shape):
    truth = {"lead": torch.ones(5), "w": noise(shape, torch.bfloat16)}
    pool.publish("m", truth)
    into = {"lead": torch.zeros(5), "w": torch.zeros(shape[::-1], dtype=torch.bfloat16).t()}
    pool.pull("m", into=into)
    assert_same(into, truth)


def test_the_columns_of_a_matrix_are_packed_apart_and_filled_in_place(pool):
    matrix = noise((16, 300), torch.float32)
    columns = {f"t{index}": column for index, column in enumerate(matrix.unbind(1))}
    arena = towline.Arena.pack(columns | {"again": matrix[4:, 7]})
    assert_same({name: arena[name] for name in columns}, columns)
    assert len({each.untyped_storage().data_ptr() for each in arena.values()}) == 300
    assert arena["again"].data_ptr() == arena["t7"][4:].data_ptr()
    pool.publish("m", columns)
    into = torch.zeros(16, 300)
    pool.pull("m", into=dict(zip(columns, into.unbind(1), strict=True)))
    assert torch.equal(into, matrix)
