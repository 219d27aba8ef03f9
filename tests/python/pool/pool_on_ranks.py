"""Tests sharded publishes and pulls, on four ranks."""

import contextlib
import copy
import sys

import pytest
import torch
import torch.distributed as dist
from tensors import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import towline

dist.init_process_group("gloo")
rank = dist.get_rank()
line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
pool = towline.Pool(sys.argv[1])
group = towline.Group.from_torch()
torch.manual_seed(0)

SPLITS = [
    (line, [Shard(0)]),
    (line, [Shard(1)]),
    (line, [Replicate()]),
    (grid, [Shard(0), Shard(1)]),
    (grid, [Replicate(), Shard(1)]),
    (grid, [Shard(0), Shard(0)]),
    (grid, [_StridedShard(0, split_factor=2), Shard(0)]),  # This is FSDP2 over tensor parallelism.
]


def any_split_to_any_other():
    whole = {"even": torch.rand(8, 12), "uneven": torch.rand(5, 301), "thin": torch.rand(1, 2)}

    def split(how, scale=1):
        return {
            name: distribute_tensor(tensor * scale, *how, src_data_rank=None)
            for name, tensor in whole.items()
        }

    for source in SPLITS:
        shards = split(source)
        written = pool.agent.stats()["bytes_written"]
        version = pool.publish("w", shards | {"tied": shards["even"], "step": torch.tensor(7)})
        written = torch.tensor(pool.agent.stats()["bytes_written"] - written)
        dist.all_reduce(written)
        assert written == 8 + sum(tensor.nbytes for tensor in whole.values())
        pulled = pool.pull("w", version)
        assert_same(pulled, whole | {"tied": whole["even"], "step": torch.tensor(7)})
        assert pulled["tied"].data_ptr() == pulled["even"].data_ptr()
        for destination in SPLITS:
            read = pool.agent.stats()["bytes_read"]
            mine = pool.pull("w", version, into=split(destination, 0))
            own = {name: tensor.to_local() for name, tensor in split(destination).items()}
            assert_same({name: tensor.to_local() for name, tensor in mine.items()}, own)
            assert pool.agent.stats()["bytes_read"] - read == sum(t.nbytes for t in own.values())


def stated_shards_and_pipeline_stages():
    whole = torch.arange(24.0).view(4, 6)
    mine = {"w": towline.Shard(whole[rank : rank + 1], (rank, 0), (4, 6)), f"stage{rank}": whole}
    version = pool.publish("stated", mine, group=group)
    assert_same(
        pool.pull("stated", version), dict.fromkeys(["w", *(f"stage{r}" for r in range(4))], whole)
    )
    with pytest.raises(towline.InvalidArgumentError, match="'w' is a shard: pass the `group`"):
        pool.publish("stated", mine)


def mistakes_fail_on_every_rank():
    good = {"w": torch.ones(3)}
    partial = {"w": DTensor.from_local(torch.ones(3), line, [Partial()])}
    striped = {"w": DTensor.from_local(torch.ones(2), line, [_StridedShard(0, split_factor=2)])}
    for name, tensors, cause in [
        ("bad", striped, "not one block"),
        ("bad", {"w": torch.ones(3).half()}, r"float32\[3\] on rank 0 and float16\[3\] on rank 2"),
        ("bad", {"w": "text"}, "'w' is a str"),
        ("bad", partial, "'w' is a partial sum"),
        ("other", good, "publish 'other'"),
    ]:
        with pytest.raises(towline.Error, match=cause):
            pool.publish(*((name, tensors) if rank == 2 else ("bad", good)), group=group)
    assert "bad" not in pool


def an_fsdp2_worker_reloads():
    trained = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)).requires_grad_(False)
    inputs = torch.rand(2, 5)
    for staged in (False, True):
        worker = copy.deepcopy(trained)
        for module in (worker[0], worker):
            fully_shard(module, mesh=line)
        failures = [ZeroDivisionError]

        def meanwhile(layer, _, worker=worker, staged=staged, failures=failures):
            if staged:
                worker(inputs)  # The pass gathers the old weights, and keeps the root's.
            if layer == "1" and failures:
                raise failures.pop()

        worker(inputs)
        reloader = towline.Reloader(worker, staged=staged, transform=meanwhile)
        for parameter in trained.parameters():
            parameter.add_(1)
        weights = pool.open("fsdp", pool.publish("fsdp", trained.state_dict(), group=group))
        with pytest.raises(ZeroDivisionError):
            reloader.reload(weights)
        with contextlib.nullcontext() if staged else pytest.raises(towline.IncompleteError):
            worker(inputs)
        reloader.reload(weights)
        for _ in range(2):
            assert torch.equal(worker(inputs), trained(inputs))
            worker.reshard()


def whole_tensors_are_the_first_ranks():
    version = pool.publish("own", {name: torch.tensor(rank) for name in "abcd"}, group=group)
    assert_same(pool.pull("own", version), dict.fromkeys("abcd", torch.tensor(0)))


any_split_to_any_other()
stated_shards_and_pipeline_stages()
mistakes_fail_on_every_rank()
an_fsdp2_worker_reloads()
whole_tensors_are_the_first_ranks()
dist.destroy_process_group()
print("all as expected\n", end="", flush=True)
