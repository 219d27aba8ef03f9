"""Tests sharded blocks and DTensors. `test_offload.py` runs this on each of 3 ranks."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from models import NAMES, Stack, X, backward, build, gradients, reset, run
from tensors import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import towline

RANK = int(os.environ["RANK"])


@pytest.fixture(scope="module")
def group():
    dist.init_process_group("gloo")
    with towline.Group.from_torch(timeout=120) as everyone:
        yield everyone
    dist.destroy_process_group()


@pytest.fixture
def resident():
    torch.manual_seed(0)
    return Stack().eval()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("all_gather", [False, True])
def test_real_models_from_shards(group, name, all_gather):
    resident, model = build(name), build(name)
    with towline.offload(model, group=group, all_gather=all_gather) as streamer:
        assert torch.equal(run(model), run(resident))
        stats = streamer.stats()
        rounding = 512 * stats["blocks"]  # A shard is a whole number of 256 bytes.
        assert stats["host_bytes"] == pytest.approx(stats["bytes_fetched"] / 3, abs=rounding)
        backward(model)
        backward(resident)
        assert_same(gradients(model), gradients(resident))
        if RANK == 1:
            assert_same(model.state_dict(), resident.state_dict())
    assert_same(model.state_dict(), resident.state_dict())


def test_ranks_need_not_run_in_step(group, resident):
    model = copy.deepcopy(resident)
    with towline.offload(model, group=group):
        for turn in range(group.size):
            for order in [(0, 1, 2, 3), (3, RANK)][: 1 + RANK] if turn == RANK else ():
                assert torch.equal(model(X, order), resident(X, order))
            group.barrier()


def test_shards_of_a_source_or_of_first_values_with_budgets(group, resident):
    with torch.device("meta"):
        loaded, fresh, whole = (Stack().eval() for _ in range(3))
    towline.initialize(whole, reset, seed=3)
    budgets = {"budget": 12000, "host_budget": 4500}
    for model, expected, options in [
        (loaded, resident, {"source": resident.state_dict()}),
        (fresh, whole, {"init": reset, "seed": 3}),
    ]:
        with towline.offload(model, group=group, **budgets, **options) as streamer:
            assert torch.equal(model(X), expected(X))
            assert 3000 < streamer.stats()["host_bytes"] <= 4500
        assert model.blocks[0][0].weight.is_meta


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("weights", r"block 'blocks\.2' has the checksum"),
        ("budget", "the minimum is"),
        ("plan", "streamed or resident"),
        ("argument", "prefetch must be"),
    ],
)
def test_one_ranks_fault_is_an_error_on_all_and_changes_no_model(group, resident, fault, cause):
    if (RANK, fault) == (1, "weights"):
        resident.blocks[2][0].bias.data[0] += 1
    model = copy.deepcopy(resident)
    faults = {"budget": {"budget": 1}, "plan": {"budget": "1GB"}, "argument": {"prefetch": -1}}
    with pytest.raises(towline.Error, match=cause):
        towline.offload(model, group=group, **(faults.get(fault, {}) if RANK == 1 else {}))
    assert_same(dict(model.named_parameters()), dict(resident.named_parameters()))
    group.barrier()


@pytest.mark.parametrize("source", ["host", "tensors"])
def test_tensor_parallel_blocks(group, source):
    mesh = init_device_mesh("cpu", (3,))

    def make():
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)) for _ in range(4))
        )
        for block in model:
            parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return model

    def local(tensors):
        return {name: tensor.to_local() for name, tensor in tensors.items()}

    resident, model = make(), make()
    streamer = towline.offload(model, resident.state_dict() if source == "tensors" else None)
    steppers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, resident)]
    for _ in range(3):
        outputs = [each(X) for each in (model, resident)]
        assert torch.equal(*outputs)
        for output, stepper in zip(outputs, steppers, strict=True):
            output.square().sum().backward()
            if source == "host":
                stepper.step()
    assert streamer.stats()["fetches"] >= 12
    assert_same(local(gradients(model)), local(gradients(resident)))
    assert_same(local(model.state_dict()), local(resident.state_dict()))
    streamer.detach()
    assert_same(local(model.state_dict()), local(resident.state_dict()))
    with pytest.raises(towline.InvalidArgumentError, match="is a DTensor"):
        towline.offload(model, transform=lambda _, tensor: tensor)
