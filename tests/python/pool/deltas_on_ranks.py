"""Tests collective publishes of deltas, of iterators and over a base, on three ranks."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from changes import blank, nudge, read_by_reload, train, written_by_publish
from tensors import assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import towline

dist.init_process_group("gloo")
rank = dist.get_rank()
line = init_device_mesh("cpu", (3,))
pool = towline.Pool(sys.argv[1])
group = towline.Group.from_torch(timeout=30)
torch.manual_seed(0)
SPLITS = Shard(0), Shard(1), Replicate()


def make():
    shapes = {"even": (300, 420), "uneven": (101, 1001), "thin": (1, 2)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def split(whole, how):
    return {
        name: distribute_tensor(tensor.clone(), line, [how], src_data_rank=None)
        for name, tensor in whole.items()
    }


def local(shards):
    return {name: tensor.to_local() for name, tensor in shards.items()}


def any_split_to_any_other():
    for number, (form, dtype) in enumerate(itertools.product("mi", [None, torch.bfloat16])):
        name, whole = f"w{number}", make()
        workers = [split(blank(whole, dtype), how) for how in SPLITS]
        reloaders = [towline.Reloader(worker) for worker in workers]
        # The trainer's split changes along the way, and the workers still get changes.
        for step, (source, repeat) in enumerate(itertools.product(SPLITS, range(3))):
            train(whole)
            shards = split(whole, source)
            given = shards if form == "m" else iter(shards.items())
            written = written_by_publish(pool, name, given, dtype=dtype, delta=True, keep=2)
            assert not repeat or written == 0, (form, dtype, source, written)
            expected = {key: tensor.to(dtype) for key, tensor in whole.items()}
            assert_same(pool.pull(name), expected)
            for how, worker, reloader in zip(SPLITS, workers, reloaders, strict=True):
                read = read_by_reload(pool, reloader, name)
                assert_same(local(worker), local(split(expected, how)))
                assert not repeat or read == 0, (form, dtype, source, how, step, read)
            dist.barrier()


def one_rank_rewrites_or_restarts():
    whole, client = make(), pool
    worker = blank(whole)
    reloader = towline.Reloader(worker)
    for step in range(5):
        nudge(whole)
        if step == 2:
            nudge({"part": whole["even"][100:200]}, 1)
        if step == 3 and rank == 1:
            client = towline.Pool(sys.argv[1])
        written = written_by_publish(client, "r", split(whole, Shard(0)), group=group, delta=True)
        assert (written > 0) == (step == 0 or (rank == 1 and step in (2, 3))), (step, written)
        read = read_by_reload(pool, reloader, "r")
        assert_same(worker, whole)
        assert read == 0 or step in (0, 2, 3)
        dist.barrier()


def iterators_and_bases():
    whole, adapter = make(), {"even": torch.randn(300, 420), "lora": torch.randn(7, 5)}
    for how, delta in itertools.product(SPLITS, (False, True)):
        # Each rank also has a tensor of its own, as a pipeline stage does.
        given = split(whole, how) | {f"stage{rank}": torch.full((9,), rank)}
        expected = whole | {f"stage{each}": torch.full((9,), each) for each in range(3)}
        version = pool.publish("b", iter(given.items()), delta=delta, tags={"a": "b"})
        assert_same(pool.pull("b", version), expected)
        version = pool.publish("b", split(adapter, how), base=version, delta=delta)
        assert_same(pool.pull("b", version), expected | adapter)
        version = pool.publish("b", base=version - 1, group=group)
        assert_same(pool.pull("b", version), expected)
        given = whole if rank == 1 else {}
        version = pool.publish("b", iter(given.items()), group=group, delta=delta)
        assert_same(pool.pull("b", version), whole)


def mistakes_fail_on_every_rank():
    def fails_after(count):
        yield from itertools.islice(good.items(), count)
        raise towline.InvalidArgumentError("the iterator broke")

    good = make()
    for delta in (False, True):
        pool.publish("good", good, group=group, delta=delta)
        for mistake, cause in [
            ({"tensors": fails_after(0)}, "the iterator broke"),
            ({"tensors": fails_after(2)}, "the iterator broke"),
            ({"tensors": ()}, "give the tensors"),
            ({"tensors": good}, "from an iterator"),
            ({"tags": {"step": "1"}}, "step"),
            ({"delta": not delta}, "as a delta"),
            ({"base": 1}, "based on"),
            ({"dtype": torch.half}, "float16"),
        ]:
            arguments = {"tensors": iter(good.items()), "delta": delta, "group": group}
            with pytest.raises(towline.Error, match=cause):
                pool.publish("good", **arguments | (mistake if rank == 2 else {}))
        nudge(good)
        version = pool.publish("good", good, group=group, delta=delta)
        assert version == (4 if delta else 2)
        assert_same(pool.pull("good", version), good)
    with pytest.raises(towline.Error, match="gave no tensors"):
        pool.publish("good", iter(()), group=group)


any_split_to_any_other()
one_rank_rewrites_or_restarts()
iterators_and_bases()
mistakes_fail_on_every_rank()
dist.destroy_process_group()
print("all as expected\n", end="", flush=True)
