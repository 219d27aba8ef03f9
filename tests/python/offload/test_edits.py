"""An edit to an offloaded weight takes effect before the next pass, or raises."""

import copy
import ctypes
import time

import numpy as np
import pytest
import torch
from models import Stack, X
from tensors import assert_same

import towline


def write_through_pointer(weight):
    ctypes.c_float.from_address(weight.data_ptr()).value += 1
    return weight


def write_through_numpy(weight):
    weight.detach().numpy()[0] += 1
    return weight


# PyTorch raises the version count only for the first of these edits.
EDITS = [
    pytest.param(lambda weight: weight.detach().mul_(2), id="counted"),
    pytest.param(lambda weight: weight.data.mul_(2), id="data"),
    pytest.param(lambda weight: weight.T.data[0].data.mul_(2), id="data of a view"),
    pytest.param(write_through_pointer, id="pointer"),
    pytest.param(write_through_numpy, id="numpy"),
]


@pytest.mark.parametrize("prefetch", [1, 9])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_a_pools_weights_is_refused(pool, resident, model, prefetch, edit):
    towline.offload(model, publish=(pool, "m"), prefetch=prefetch)
    layer = model.blocks[2][0]
    with (
        layer.register_forward_pre_hook(lambda *_: edit(layer.weight) is None or None),
        pytest.raises(towline.Error, match=r"'blocks\.2\.0\.weight' was changed in place"),
    ):
        model(X)
    assert torch.equal(model(X), resident(X))


def test_a_pointer_that_only_reads_a_pools_weights_is_allowed(pool, resident, model):
    towline.offload(model, publish=(pool, "m"))
    addresses = []
    model.blocks[2][0].register_forward_pre_hook(
        lambda own, _: addresses.append(own.weight.data_ptr())
    )
    assert all(torch.equal(model(X), resident(X)) for _ in range(3))
    assert len(addresses) == 3


@pytest.mark.parametrize("prefetch", [0, 1, 9])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_host_memory_persists_whenever_it_is_made(resident, model, prefetch, edit):
    streamer = towline.offload(model, prefetch=prefetch)
    for stack in (model, resident):
        stack.blocks[2][0].register_forward_pre_hook(
            lambda own, _: edit(own.weight) is None or None
        )
    for between_passes in (0, 1, 3):
        assert torch.equal(model(X), resident(X))
        for stack in (model, resident):
            edit(stack.blocks[between_passes][2].weight)
    assert torch.equal(model(X), resident(X))
    assert_same(model.state_dict(), resident.state_dict())
    written = [each["bytes_written_back"] > 0 for each in streamer.stats()["by_block"].values()]
    assert written == [False, False, True, False]


@pytest.mark.parametrize("prefetch", [0, 1, 9])
@pytest.mark.parametrize("address", ["numpy", "data", "grant"])
@torch.no_grad()
def test_an_edit_through_an_earlier_address_counts_in_the_next_pass(
    resident, model, prefetch, address
):
    towline.offload(model, prefetch=prefetch)
    weight, theirs = (stack.blocks[0][0].weight for stack in (model, resident))
    with towline.Agent("127.0.0.1:0") as owner, towline.Agent("127.0.0.1:0") as writer:
        alias = weight.detach().numpy() if address == "numpy" else weight.data
        if address == "grant":
            owner.expose("w", weight, writable=True)
        for _ in range(3):
            model(X)
            time.sleep(0.05)  # This lets the prefetch for the next pass finish.
            theirs.add_(1)
            if address == "grant":
                writer.connect(owner.address).write("w", theirs).wait()
            else:
                alias += 1
            assert torch.equal(model(X), resident(X))


def identities():
    """Makes a model whose layers are blocks, and return their input until they are edited."""
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))).requires_grad_(False)
    for layer in model:
        layer.weight.copy_(torch.eye(8))
        layer.bias.zero_()
    return model


@pytest.mark.parametrize("address", ["numpy", "grant"])
@pytest.mark.parametrize(
    ("in_block", "added"),
    [
        pytest.param(lambda layer: layer.bias.numpy().sum(), 0, id="bias read"),
        pytest.param(lambda layer: layer.weight.numpy().sum(), 0, id="weight read"),
        pytest.param(lambda layer: layer.bias.add_(1), 1, id="bias edited"),
        pytest.param(lambda layer: layer.weight.add_(1), None, id="weight edited"),
    ],
)
def test_a_write_back_keeps_an_edit_through_an_earlier_address(address, in_block, added):
    towline.offload(model := identities())
    layer = model[2]
    with towline.Agent("127.0.0.1:0") as owner, towline.Agent("127.0.0.1:0") as writer:
        if address == "grant":
            owner.expose("w", layer.weight, writable=True)
        else:
            kept = layer.weight.numpy()

        def edit_both(*_):
            if address == "grant":
                writer.connect(owner.address).write("w", 2 * torch.eye(8)).wait()
            else:
                kept[:] *= 2
            in_block(layer)

        with layer.register_forward_pre_hook(edit_both):
            if added is None:
                with pytest.raises(towline.InvalidArgumentError, match=r"'2\.weight' was changed"):
                    model(X)
            else:
                model(X)
    assert torch.equal(model(X), 2 * X + (added or 0))


@pytest.mark.parametrize("source", ["host", "pool"])
def test_an_edit_to_a_parameter_of_inference_mode_is_seen(pool, source):
    with torch.inference_mode():
        model = Stack().eval()
        resident = copy.deepcopy(model)
        towline.offload(model, publish=(pool, "m") if source == "pool" else None)
        for stack in (model, resident):
            layer = stack.blocks[2][0]
            layer.register_forward_pre_hook(lambda own, _: own.weight.add_(1) is None or None)
        if source == "pool":
            with pytest.raises(towline.Error, match="was changed in place"):
                model(X)
        else:
            assert all(torch.equal(model(X), resident(X)) for _ in range(3))


def test_a_numpy_view_that_outlives_its_blocks_run_is_refused(resident, model):
    towline.offload(model)
    layer, kept = model.blocks[1][0], []
    with layer.register_forward_hook(
        lambda own, *_: kept.append(own.weight.detach().numpy().sum())
    ):
        assert torch.equal(model(X), resident(X))
    with (
        layer.register_forward_hook(lambda own, *_: kept.append(own.weight.detach().numpy()[0])),
        pytest.raises(towline.InvalidArgumentError, match=r"NumPy view of 'blocks\.1\.0\.weight'"),
    ):
        model(X)
    assert torch.equal(model(X), resident(X))


@pytest.mark.parametrize("source", ["host", "mapping"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_dlpack_view_that_outlives_its_blocks_run_is_refused(source, mode):
    towline.offload(model := identities(), None if source == "host" else identities().state_dict())
    layer, kept = model[1], []
    with (
        mode(),
        layer.register_forward_pre_hook(lambda *_: kept.append(np.from_dlpack(layer.weight).sum())),
    ):
        assert (model(X).tolist(), kept) == (X.tolist(), [8])
    with (
        mode(),
        layer.register_forward_pre_hook(lambda *_: kept.append(np.from_dlpack(layer.weight[1:]))),
        pytest.raises(towline.InvalidArgumentError, match=r"DLPack or NumPy view of '1\.weight'"),
    ):
        model(X)
    assert torch.equal(model(X), X)


@pytest.mark.parametrize("move", [towline.offload, towline.Arena.adopt])
def test_a_weight_that_a_peer_may_write_cannot_leave_its_memory(model, move):
    weight = model.blocks[1][0].weight
    with towline.Agent("127.0.0.1:0") as agent:
        with (
            agent.expose("w", weight, writable=True),
            pytest.raises(towline.InvalidArgumentError, match="is held for writing by"),
        ):
            move(model)
        agent.expose("w", torch.ones(weight.shape))
        prepared = agent.connect(agent.address).prepare_read("w", into=weight)
        with pytest.raises(towline.InvalidArgumentError, match="is held for writing by"):
            move(model)
        del prepared
        move(model)


def test_an_edit_between_the_calls_of_two_parts_counts_in_the_second():
    model = torch.nn.ModuleDict({"encoder": identities(), "decoder": identities()})
    towline.offload(model)
    kept = model.decoder[0].weight.numpy()
    for scale in (2, 4, 8):
        hidden = model.encoder(X)
        time.sleep(0.05)  # This lets the prefetch for the decoder finish.
        kept *= 2
        assert torch.equal(model.decoder(hidden), scale * X)
