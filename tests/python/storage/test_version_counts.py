"""Whatever this process has Towline write into a tensor raises its version count."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import towline


@contextlib.contextmanager
def changing(*tensors, and_not=()):
    before = [each._version for each in (*tensors, *and_not)]
    yield
    grown = [each._version > old for each, old in zip((*tensors, *and_not), before, strict=True)]
    assert grown == [True] * len(tensors) + [False] * len(and_not)


@pytest.fixture
def agents():
    with towline.Agent("127.0.0.1:0") as owner, towline.Agent("127.0.0.1:0") as reader:
        yield owner, reader


def test_a_read_counts_each_time_and_a_write_does_not(agents):
    owner, reader = agents
    owner.expose("w", torch.ones(4), writable=True)
    peer, mine = reader.connect(owner.address), torch.zeros(8)
    with changing(mine):
        peer.read("w", into=mine[:4]).wait()
    with changing(and_not=[mine]):
        peer.write("w", mine[:4]).wait()
        read, write = peer.prepare_read("w", into=mine[:4]), peer.prepare_write("w", mine[:4])
        write.run().wait()
    for _ in range(2):
        with changing(mine):
            read.run().wait()


def test_autograd_refuses_a_backward_pass_through_what_a_read_replaced(agents):
    owner, reader = agents
    owner.expose("w", torch.ones(4))
    weight = nn.Parameter(torch.zeros(4))
    loss = weight.square().sum()
    reader.connect(owner.address).read("w", into=weight).wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("into", ["arena", "its tensors"])
def test_an_arena_and_the_model_that_it_adopted_count_together(agents, pool, into):
    owner, reader = agents
    model = nn.Linear(2, 2)
    arena = towline.Arena.adopt(model)
    owner.expose("m", state := nn.Linear(2, 2).state_dict())
    pool.publish("m", state)
    target = arena if into == "arena" else dict(arena)
    for write in (
        lambda: reader.connect(owner.address).read("m", into=target).wait(),
        lambda: pool.pull("m", into=target),
        lambda: pool["m"].read(into=target),
    ):
        with changing(model.weight, model.bias, arena["weight"]):
            write()


@pytest.mark.parametrize("how", ["plain", "cast", "staged", "transform"])
def test_a_reload(pool, how):
    pool.publish("m", nn.Linear(2, 2).state_dict())
    model = nn.Linear(2, 2, dtype=torch.bfloat16 if how == "cast" else None)
    transform = (lambda _, tensors: tensors) if how == "transform" else None
    reloader = towline.Reloader(model, cast=True, staged=how == "staged", transform=transform)
    with changing(model.weight, model.bias):
        reloader.reload(pool["m"])


def test_an_update(pool):
    def make():
        return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))

    streamer = towline.offload(model := make(), make().state_dict(), blocks="1")
    with changing(*model.parameters()):
        streamer.update(make().state_dict())


def test_a_pull_of_pages(agents):
    theirs, mine = torch.rand(1, 2, 4, 2, 1, 4), torch.rand(1, 2, 4, 2, 1, 4)
    prefill, decode = (
        towline.KvCache(agent, list(layers))
        for agent, layers in zip(agents, (theirs, mine), strict=True)
    )
    with changing(mine, and_not=[theirs]):
        decode.pull(prefill.offer(pages=[1], tokens=2).ticket, pages=[0]).wait()


def collectives(rank, meeting):
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    group = towline.Group.from_torch()
    mine, places = torch.ones(2), [torch.zeros(2), torch.zeros(2)]
    with changing(mine):
        group.all_reduce(mine)
    with changing(mine) if rank else changing(and_not=[mine]):
        group.broadcast(mine)
    with changing(*places, and_not=[mine]):
        group.all_gather(mine, into=places)
    with changing(and_not=places) if rank else changing(*places):
        group.gather(mine, into=places)
    with changing(places[0], and_not=[mine]):
        group.exchange({1 - rank: mine}, {1 - rank: places[0]})


def test_collectives(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(collectives, (tmp_path / "meeting",), nprocs=2)
