"""Tests training with gradients and an optimiser's state in host memory.

This needs only PyTorch and pytest, for `./dev gpu-check`. The tests that take `device` also run on
the CPU. Where there is no GPU, the last test runs their CUDA cases on the stand-in driver.
"""

import copy
import functools
import io
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch
from peaks import peak_of, weights_held
from torch import nn, optim

import towline

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(
    not HAS_GPU and "TOWLINE_TEST_NEEDS_GPU" not in os.environ, reason="needs a GPU"
)
needs_real_gpu = pytest.mark.skipif(
    "TOWLINE_TEST_STAND_INS" in os.environ
    or (not HAS_GPU and "TOWLINE_TEST_NEEDS_GPU" not in os.environ),
    reason="needs a real GPU",
)
KINDS = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
# A large `eps` keeps Adam from magnifying the rounding of gradients that are nearly zero.
adamw = functools.partial(optim.AdamW, lr=0.01, eps=1e-4)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


class Tied(nn.Module):
    """A stack of blocks between two uses of one matrix."""

    def __init__(self, width=16, depth=6, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width, bias), nn.Tanh(), nn.Linear(width, width, bias))
            for _ in range(depth)
        )

    def forward(self, seed=0):
        x = torch.randn(4, len(self.table), generator=torch.Generator().manual_seed(seed))
        x = x.to(self.table.device) @ self.table
        for block in self.blocks:
            x = x + block(x)
        return (x @ self.table.t()).square().mean()


def offload(model, device, **options):
    """Offloads a small `Tied`, with a budget that keeps some of its blocks resident."""
    budget = "10MiB" if device.type == "cuda" else 11000
    streamer = towline.offload(model, device=device, budget=budget, **options)
    assert {each["streamed"] for each in streamer.stats()["by_block"].values()} == {True, False}
    return streamer


@pytest.fixture
def resident(device):
    return Tied().to(device)


@pytest.fixture
def model(device):
    made = Tied()
    offload(made, device)
    return made


def train(model, optimizer, steps=3):
    for seed in range(steps):
        optimizer.zero_grad()
        model(seed).backward()
        optimizer.step()
    return optimizer


def assert_alike(model, resident):
    """Compares the weights, and the loss, which shows that the streamer has seen their changes.

    On the CPU the arithmetic is the same, so the bits must be too.
    """
    close = {"rtol": 0, "atol": 0} if resident.table.is_cpu else {"rtol": 1e-4, "atol": 1e-5}
    found, expected = (
        {name: value.cpu() for name, value in (each.state_dict() | {"loss": each(9)}).items()}
        for each in (model, resident)
    )
    torch.testing.assert_close(found, expected, **close)


def has_left(gradient):
    """Returns true if the gradient is in Towline's host memory, which cannot be resized."""
    if gradient.is_cuda:
        return towline._core.is_in_host_memory(gradient)
    return not gradient.untyped_storage().resizable()


def still_on_device(model):
    return [name for name, each in model.named_parameters() if not has_left(each.grad)]


def state_devices(optimizer, parameters):
    states = [optimizer.state[each] for each in parameters]
    return {v.device.type for each in states for k, v in each.items() if k != "step"}


def accumulate(model):
    for seed in range(2):
        model(seed).backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_adamw_with_accumulation_clipping_and_a_schedule(model, resident, kind, set_to_none):
    for each in (resident, model):
        optimizer = adamw(each.parameters(), **KINDS[kind])
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(3):
            optimizer.zero_grad(set_to_none)
            assert accumulate(each) > 0.1
            optimizer.step()
            schedule.step()
    assert_alike(model, resident)
    assert not still_on_device(model)
    assert state_devices(optimizer, model.parameters()) == {"cpu"}


@pytest.mark.parametrize(("times", "kind"), [(4, "default"), (8, "fused"), (8, "foreach")])
def test_the_peak_is_within_the_budget_and_the_activations(device, times, kind):
    """The weights, gradients and Adam state are `times` the budget."""
    # A GPU's budget is counted in pages of 2 MiB, and there each block fills one.
    model = Tied(512 if device.type == "cuda" else 64, 10, bias=False)
    resident = copy.deepcopy(model).to(device)
    budget = 4 * sum(each.nbytes for each in model.parameters()) // times
    streamer = towline.offload(model, device=device, budget=budget)
    theirs, ours = (adamw(each.parameters(), **KINDS[kind]) for each in (resident, model))

    for _ in range(2):
        accumulate(resident)
        theirs.step()
        theirs.zero_grad(set_to_none=False)
    # The resident model adds to the gradients that it has, so it allocates only its activations and
    # the gradients that are in flight.
    activations = peak_of(lambda: accumulate(resident), device)
    assert activations < budget / 2

    def steps():
        for _ in range(2):
            accumulate(model)
            ours.step()
            ours.zero_grad()

    if device.type == "cuda":
        peak = peak_of(steps, device)
    else:
        # What the step allocates here is host memory on a GPU too, so the step is not counted.
        steps()
        peak = peak_of(lambda: accumulate(model), device)
    assert weights_held(streamer) + peak <= budget + activations
    assert_alike(model, resident)


OTHERS = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize(
    "name", ["SGD", *(pytest.param(n, marks=pytest.mark.full) for n in OTHERS)]
)
def test_other_optimisers_step_on_the_host(model, resident, name):
    options = {"SGD": {"momentum": 0.9}, "Adagrad": {"eps": 1e-4}, "RMSprop": {"eps": 1e-4}}
    for each in (resident, model):
        optimizer = train(
            each, getattr(optim, name)(each.parameters(), 0.01, **options.get(name, {}))
        )
    assert_alike(model, resident)
    assert state_devices(optimizer, model.parameters()) == {"cpu"}


class OwnKernels(optim.SGD):
    """Stands for another library's optimiser, whose kernels need the parameters where they are."""

    def step(self):
        self.seen = self.param_groups[0]["params"]
        return super().step()


def test_another_librarys_optimiser_steps_on_the_device(model, resident, device):
    optim.SGD(resident.parameters())  # This makes the base class's step run the hooks as well.
    for each in (resident, model):
        optimizer = train(each, OwnKernels(each.parameters(), 0.01, 0.9))
    assert_alike(model, resident)
    assert list(map(id, optimizer.seen)) == list(map(id, model.parameters()))
    assert state_devices(optimizer, model.parameters()) == {device.type}


@pytest.mark.parametrize("make", [adamw, functools.partial(optim.LBFGS, lr=0.1, max_iter=2)])
def test_a_closure_runs_the_model_and_gives_its_loss(model, resident, make):
    def losses(stack):
        def closure():
            optimizer.zero_grad()
            loss = stack()
            loss.backward()
            return loss

        optimizer = make(stack.parameters())
        return [optimizer.step(closure).item(), optimizer.step(closure=closure).item()]

    assert losses(model) == pytest.approx(losses(resident), rel=1e-4)
    assert_alike(model, resident)


def test_an_optimiser_may_hold_other_parameters_and_have_hooks(model, resident, device):
    def halve(optimizer, *_):
        for each in optimizer.param_groups[0]["params"]:
            each.grad = each.grad / 2

    def trained(stack):
        scale, seen = nn.Parameter(torch.ones(2).to(device)), []
        groups = [[stack.table, scale], stack.blocks.parameters()]
        optimizer = adamw([{"params": groups[0], "lr": 0.02}, {"params": groups[1]}])
        for step in range(3):
            optimizer.zero_grad()
            (stack() * scale).sum().backward()
            optimizer.step()
            if step == 0:
                optimizer.register_step_pre_hook(halve)
                optimizer.register_step_post_hook(lambda *_: seen.append(stack().item()))
        assert state_devices(optimizer, [scale]) == {device.type}
        return [*seen, *scale.cpu().tolist()]

    assert trained(model) == pytest.approx(trained(resident), rel=1e-4)
    assert_alike(model, resident)


@pytest.mark.parametrize("kind", ["default", "fused"])
def test_a_scaler_unscales_and_skips_an_overflow(model, resident, device, kind):
    for each in (resident, model):
        optimizer = adamw(each.parameters(), **KINDS[kind])
        scaler = torch.amp.GradScaler(device.type, init_scale=64)
        for factor in (1, float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(each() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
    assert_alike(model, resident)


def test_a_step_in_a_hook_keeps_its_state_on_the_host(model, resident):
    def step(optimizer, parameter):
        assert not has_left(parameter.grad)  # A gradient that the hook frees needs no host memory.
        optimizer.step()
        optimizer.zero_grad()

    for stack in (resident, model):
        optimizers = {each: adamw([each]) for each in stack.parameters()}
        for each, optimizer in optimizers.items():
            each.register_post_accumulate_grad_hook(functools.partial(step, optimizer))
        for seed in range(3):
            stack(seed).backward()
    assert_alike(model, resident)
    assert all(state_devices(optimizers[each], [each]) == {"cpu"} for each in model.parameters())


def test_a_gradient_that_a_hook_replaces_leaves_too(model, resident):
    for stack in (resident, model):
        for each in stack.parameters():
            each.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad / 2))
        accumulate(stack)
        adamw(stack.parameters()).step()
    assert_alike(model, resident)
    assert not still_on_device(model)


@pytest.mark.parametrize("kind", ["default", "fused"])
def test_state_is_loaded_to_the_host_and_returns_after_detach(resident, device, kind):
    theirs = train(resident, adamw(resident.parameters(), **KINDS[kind]))
    model = copy.deepcopy(resident)
    streamer = offload(model, device)
    ours, seen = adamw(model.parameters(), **KINDS[kind]), []
    ours.register_load_state_dict_post_hook(lambda loaded: seen.extend(loaded.state))
    with pytest.raises(ValueError, match="different number of parameter groups"):
        ours.load_state_dict({"state": {}, "param_groups": []})
    saved = theirs.state_dict()
    saved["state"] = {
        index: {key: value.cpu().clone() for key, value in state.items()}
        for index, state in saved["state"].items()
    }
    before = copy.deepcopy(saved["state"])
    ours.load_state_dict(saved)
    assert list(map(id, seen)) == list(map(id, model.parameters()))
    assert state_devices(ours, model.parameters()) == {"cpu"}
    train(model, ours), train(resident, theirs)
    if device.type == "cuda":
        torch.testing.assert_close(saved["state"], before, rtol=0, atol=0)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]

    streamer.detach()
    train(model, ours), train(resident, theirs)
    assert_alike(model, resident)
    assert state_devices(ours, model.parameters()) == {device.type}
    assert not any(has_left(each.grad) for each in model.parameters())


def pickled(value):
    """Copies through a pickle, with the tensors beside it, since the emulated GPU cannot save."""
    tensors, memo = [], {}

    def set_aside(each):
        if torch.is_tensor(each):
            tensors.append(copy.deepcopy(each, memo))
            return len(tensors) - 1
        return None

    writer = pickle.Pickler(saved := io.BytesIO())
    writer.persistent_id = set_aside
    writer.dump(value)
    reader = pickle.Unpickler(io.BytesIO(saved.getvalue()))
    reader.persistent_load = tensors.__getitem__
    return reader.load()


@pytest.mark.parametrize("how", [copy.deepcopy, pickled])
def test_a_copy_of_a_model_and_its_optimiser_steps_on_the_device(model, resident, device, how):
    pair = model, train(model, adamw(model.parameters()), 1)
    copied, optimizer = how(pair)
    theirs = train(resident, adamw(resident.parameters()), 1)
    for each in ((copied, optimizer), pair, (resident, theirs)):
        train(*each, 1)
    assert_alike(copied, resident)
    assert_alike(model, resident)
    assert state_devices(optimizer, copied.parameters()) == {device.type}
    assert state_devices(pair[1], model.parameters()) == {"cpu"}


def test_a_step_that_raises_leaves_what_plain_pytorch_would(model, resident):
    for each in (resident, model):
        optimizer = adamw([{"params": [each.table]}, {"params": each.blocks.parameters()}])
        train(each, optimizer, 1)
        betas = optimizer.param_groups[1].pop("betas")
        with pytest.raises(KeyError, match="betas"):
            train(each, optimizer, 1)
        optimizer.param_groups[1]["betas"] = betas
        train(each, optimizer)
    assert_alike(model, resident)


def test_a_gradients_memory_is_used_again_unless_it_is_kept(model):
    weight = model.blocks[1][0].weight
    model(0).backward()
    address = weight.grad.data_ptr()
    model.zero_grad()
    model(1).backward()
    assert weight.grad.data_ptr() == address
    row, values = weight.grad[2], weight.grad[2].cpu().clone()
    model.zero_grad()
    model(2).backward()
    assert has_left(weight.grad)
    assert torch.equal(row.cpu(), values)


@pytest.mark.parametrize("how", ["views", "data", "detached"])
def test_gradients_that_the_program_holds_stay_its_own(model, resident, device, how):
    held = []
    for stack in (resident, model):
        held.append([torch.zeros(each.numel()).to(device) for each in stack.parameters()])
        for each, buffer in zip(stack.parameters(), held[-1], strict=True):
            view = buffer.view(each.shape)
            each.grad = {"views": view, "data": view.data, "detached": view.detach()}[how]
        accumulate(stack)
        adamw(stack.parameters()).step()
    assert_alike(model, resident)
    assert all(each.cpu().any() for each in held[1])
    torch.testing.assert_close(*([each.cpu() for each in buffers] for buffers in held))


def test_frozen_and_aliased_parameters(resident, device):
    model = Tied().to(device)
    for each in (resident, model):
        each.blocks.requires_grad_(False)
        each.alias = nn.Parameter(each.table.detach()[3:])
    offload(model, device)
    assert not any(each.requires_grad for each in model.blocks.parameters())
    for each in (resident, model):
        optimizer = optim.SGD(each.parameters(), 0.01, 0.9)
        for _ in range(2):
            (each() + each.alias.square().sum()).backward()
            optimizer.step()
            each.blocks[:3].requires_grad_(True)
    assert_alike(model, resident)
    assert not still_on_device(model.blocks[:3])
    assert len(optimizer.state) == 2 + 3 * 4


def test_deferred_gradients_wait_and_then_leave(resident, device):
    queue = towline.WorkQueue()
    model = towline.DeferredLinear.convert(Tied(), queue)
    offload(model, device)
    hooked, calls = model.blocks[0][0].weight, []
    hooked.register_post_accumulate_grad_hook(calls.append)
    model().backward()
    assert (len(queue), len(calls)) == (11, 1)
    queue.drain()
    assert not still_on_device(model)
    resident().backward()
    for each in (resident, model):
        adamw(each.parameters()).step()
    assert_alike(model, resident)


def test_without_a_budget_only_a_gpus_gradients_leave(device):
    model = Tied()
    towline.offload(model, device=device)
    model().backward()
    assert {has_left(each.grad) for each in model.parameters()} == {device.type == "cuda"}


@needs_gpu
def test_a_capturable_step_stays_on_the_gpu():
    model, resident = Tied(), Tied().cuda()
    offload(model, torch.device("cuda:0"))
    for each in (resident, model):
        optimizer = train(each, adamw(each.parameters(), capturable=True))
    assert_alike(model, resident)
    assert state_devices(optimizer, model.parameters()) == {"cuda"}


@needs_gpu
def test_a_captured_step_names_the_optimiser_and_capturable_is_the_way_out(monkeypatch):
    model, resident = Tied(), Tied().cuda()
    offload(model, torch.device("cuda:0"))
    ours, theirs = (optim.SGD(each.parameters(), 0.01, 0.9) for each in (model, resident))
    model().backward()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(towline.InvalidArgumentError, match=r'SGD .*group\["capturable"\] = True'):
        ours.step()
    ours.param_groups[0]["capturable"] = True
    train(model, ours), train(resident, theirs)
    assert_alike(model, resident)
    assert state_devices(ours, model.parameters()) == {"cuda"}


@needs_real_gpu
def test_a_whole_step_of_capturable_sgd_is_replayed():
    model, resident, x = Tied(), Tied().cuda(), torch.randn(4, 16, device="cuda")
    offload(model, torch.device("cuda:0"))
    ours, theirs = (optim.SGD(each.parameters(), 0.01, 0.9) for each in (model, resident))
    ours.param_groups[0]["capturable"] = True

    def step(stack, optimizer):
        optimizer.zero_grad()
        functools.reduce(lambda y, block: block(y), stack.blocks, x).square().mean().backward()
        optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            step(model, ours)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(model, ours)
    for _ in range(3):
        graph.replay()
    for _ in range(5):
        step(resident, theirs)
    assert_alike(model, resident)


class Square(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


@needs_real_gpu
@pytest.mark.parametrize("way", ["whole", "blocks"])
def test_reduce_overhead_gives_each_block_its_own_weights(way):
    """Layers are dropped, so one place in the pass has different blocks at one address."""

    def run(blocks, x):
        for block in blocks:
            x = block(x)
        return x

    torch.compiler.reset()
    resident = nn.ModuleList(Square(64, 64) for _ in range(6)).cuda()
    towline.offload(model := copy.deepcopy(resident))
    for block in model if way == "blocks" else ():
        block.compile(mode="reduce-overhead")
    call = torch.compile(run, mode="reduce-overhead", fullgraph=True) if way == "whole" else run
    for kept in [(0, 1, 2)] * 3 + [(3, 4, 5), (0, 2, 4), (1, 3, 5)] * 2:
        x, results = torch.randn(8, 64, device="cuda", requires_grad=True), []
        for function, stack in ((call, model), (run, resident)):
            blocks = [stack[each] for each in kept]
            (gradient,) = torch.autograd.grad(function(blocks, x).square().sum(), x)
            with torch.no_grad():
                results.append((gradient.clone(), function(blocks, x).clone()))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@needs_real_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_backward_does_not_wait_for_the_gpu_and_the_step_does(kind):
    with torch.cuda.stream(torch.cuda.Stream()):
        model, resident = Tied(), Tied().cuda()
        offload(model, torch.device("cuda:0"))
        for each in (resident, model):
            optimizer = train(each, adamw(each.parameters(), **KINDS[kind]))
            optimizer.zero_grad()
            loss = each(5)
            torch.cuda._sleep(2_000_000_000)
            loss.backward()
            assert not torch.cuda.current_stream().query()
            optimizer.step()
        assert_alike(model, resident)


@pytest.mark.parametrize(
    "chosen",
    [
        "cuda and (adamw_with and False-fused or a_copy_of) or captured_step",
        pytest.param("cuda or capturable_step or captured_step", marks=pytest.mark.full),
    ],
)
def test_on_the_stand_in_driver(root, chosen):
    folder = root / "build/dev/simulated"
    if HAS_GPU or not (folder / "libcuda.so.1").exists():
        pytest.skip("needs the stand-in driver, and no real one")
    if not hasattr(torch.Tensor, "const_data_ptr"):
        pytest.skip("needs a PyTorch that gives Python a tensor's address for reading")
    command = [sys.executable, "-m", "pytest", "-p", "emulated_gpu", "--full", __file__]
    done = subprocess.run(
        [*command, "-k", f"({chosen}) and not stand_in"],
        env={**os.environ, "TOWLINE_TEST_STAND_INS": str(folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed, \d+ deselected", done.stdout), done.stdout
