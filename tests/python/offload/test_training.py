"""Tests backward under offload, and deferred weight gradients."""

import copy
import dataclasses
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import NAMES, Stack, X, backward, build, gradients
from tensors import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import towline


@pytest.fixture
def resident():
    return Stack()


def assert_same_gradients(model, resident):
    assert gradients(resident)
    assert_same(gradients(model), gradients(resident))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("source", ["host", "pool"])
@pytest.mark.parametrize("deferring", [False, True])
def test_real_models_get_the_resident_gradients(pool, name, source, deferring):
    resident, model = build(name), build(name)
    queue = towline.WorkQueue(6)
    if deferring:
        towline.DeferredLinear.convert(model, queue)
    publish = (pool, "m") if source == "pool" else None
    streamer = towline.offload(model, publish=publish, deferred=queue)
    backward(resident)
    backward(model)
    assert queue.empty() != deferring or streamer.stats()["deferred_seconds"] > 0
    queue.drain()
    if deferring and name == "t5":
        # Three layers add to the tied embedding's gradient, and now in another order.
        torch.testing.assert_close(model.shared.weight.grad, resident.shared.weight.grad)
        model.shared.weight.grad = resident.shared.weight.grad
    assert_same_gradients(model, resident)
    assert {each["runs"] for each in streamer.stats()["by_block"].values()} == {2}


@pytest.mark.parametrize("prefetch", [0, 1, 2])
def test_blocks_in_any_order_and_passes_that_pile_up(pool, resident, model, prefetch):
    towline.offload(model, publish=(pool, "m"), prefetch=prefetch)
    for stack in (model, resident):
        losses = [stack(X, order).square().sum() for order in [(0, 1, 2, 3), (3, 1, 1, 0), (2,)]]
        losses[0].backward(retain_graph=True)
        (losses[2] + losses[1] + losses[0]).backward()
    assert_same_gradients(model, resident)
    with pytest.raises(RuntimeError, match="is offloaded"):
        model.blocks[0][0].weight.sum()


def test_a_block_is_left_when_backward_has_passed_it(pool, model):
    streamer = towline.offload(model, publish=(pool, "m"))
    runs = []
    with model.first.weight.register_hook(lambda _: runs.append(streamer.stats()["runs"])):
        model(X).sum().backward()
    assert runs == [8]


@pytest.mark.parametrize("optimiser", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("budget", [None, 12000])
def test_an_optimiser_trains_the_blocks_in_host_memory(resident, model, optimiser, budget):
    streamer = towline.offload(model, budget=budget)
    for stack in (model, resident):
        stepper = torch.optim.AdamW(stack.parameters(), lr=0.1, **optimiser)
        for _ in range(4):
            stepper.zero_grad()
            stack(X).square().mean().backward()
            stepper.step()
    assert_same(model.state_dict(), resident.state_dict())
    assert streamer.stats()["bytes_written_back"] == 0


def test_a_step_inside_backward_is_written_back_or_refused(pool, resident, model):
    def step(parameter):
        parameter.detach().sub_(parameter.grad, alpha=0.01)
        parameter.grad = None

    pooled = copy.deepcopy(model)
    towline.offload(pooled, publish=(pool, "m"))
    towline.offload(model)
    for stack in (model, resident, pooled):
        for parameter in stack.parameters():
            parameter.register_post_accumulate_grad_hook(step)
    for stack in (model, resident):
        for _ in range(3):
            stack(X).square().mean().backward()
    assert_same(model.state_dict(), resident.state_dict())
    with pytest.raises(towline.InvalidArgumentError, match="was changed in place"):
        pooled(X).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("segments", [None, 2])
def test_checkpointing_fetches_a_block_once_for_recomputing_and_backward(pool, reentrant, segments):
    resident = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(6)))
    model = copy.deepcopy(resident)
    streamer = towline.offload(model, publish=(pool, "m"), prefetch=0)
    for stack in (model, resident):
        x = X.clone().requires_grad_()
        if segments:
            x = checkpoint_sequential(stack, segments, x, use_reentrant=reentrant)
        for block in () if segments else stack:
            x = checkpoint(block, x, use_reentrant=reentrant)
        x.sum().backward()
    assert_same_gradients(model, resident)
    if not segments:
        assert streamer.stats()["fetches"] == 12


def test_a_recomputation_on_another_thread_hooks_only_its_own_nodes(pool):
    """Backward runs on another thread, as it does on a GPU.

    Each thread numbers its nodes from 0, so the two threads' numbers collide.
    """
    resident = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(8)))
    model = copy.deepcopy(resident)
    towline.offload(model, publish=(pool, "m"))

    def backward_from_number(loss, number):
        for _ in range(number):
            X.clone().requires_grad_().neg()
        loss.backward()

    for number in range(12):
        for stack in (model, resident):
            with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
                made = first.submit(checkpoint_sequential, stack, 4, X, use_reentrant=False)
                second.submit(backward_from_number, made.result().sum(), number).result()
    assert_same_gradients(model, resident)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_never_runs_on_newer_weights(resident, model, reentrant):
    streamer = towline.offload(model, resident.state_dict())
    output = checkpoint(model.blocks[0], X.clone().requires_grad_(), use_reentrant=reentrant)
    streamer.update(Stack().state_dict())
    with pytest.raises(towline.InvalidArgumentError, match="updated between a forward pass and"):
        output.sum().backward()


def test_a_step_through_addresses_that_were_taken_earlier_is_seen(resident, model):
    towline.offload(model)
    for stack in (model, resident):
        arrays = [each.detach().numpy() for each in stack.parameters()]
        for _ in range(3):
            stack(X).square().mean().backward()
            for array, parameter in zip(arrays, stack.parameters(), strict=True):
                array -= 0.01 * parameter.grad.numpy()
    assert_same(model.state_dict(), resident.state_dict())


def test_transformers_own_checkpointing_and_autocast(pool):
    resident, model = build("gpt2").train(), build("gpt2").train()
    queue = towline.WorkQueue()
    towline.offload(towline.DeferredLinear.convert(model, queue), publish=(pool, "m"))
    for each in (model, resident):
        each.gradient_checkpointing_enable()
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            loss = each(torch.arange(8)[None], labels=torch.arange(8)[None], use_cache=False).loss
        loss.backward()
    queue.drain()
    assert_same_gradients(model, resident)


def test_outputs_are_found_in_containers_and_may_be_changed_in_place(pool):
    @dataclasses.dataclass
    class Result:
        parts: dict

    class Block(nn.Linear):
        def forward(self, x):
            return Result({"y": [None, (super().forward(x),)]})

    resident = nn.ModuleList(Block(8, 8) for _ in range(3))
    model = copy.deepcopy(resident)
    towline.offload(model, publish=(pool, "m"), prefetch=0)
    for stack in (model, resident):
        x = X
        for block in stack:
            x = block(x).parts["y"][1][0].relu_()
        x.sum().backward()
    assert_same_gradients(model, resident)


def test_a_graph_that_the_streamer_cannot_see_is_right_or_refused(pool, resident, model):
    def penalty(stack):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(stack(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()

    pooled = copy.deepcopy(model)
    towline.offload(pooled, publish=(pool, "m"))
    towline.offload(model)
    penalty(model)
    penalty(resident)
    assert_same_gradients(model, resident)
    with pytest.raises(RuntimeError, match="is offloaded"):
        penalty(pooled)


def test_a_failed_backward_leaves_the_model_usable_by_any_thread(pool, resident, model):
    def fail(_):
        raise KeyError("mid-pass")

    towline.offload(model.eval(), publish=(pool, "m"))
    with model.blocks[1][2].weight.register_hook(fail), pytest.raises(KeyError, match="mid-pass"):
        model(X).sum().backward()
    model.zero_grad()
    thread = threading.Thread(target=lambda: model(X).sum().backward())
    thread.start()
    thread.join()
    resident.eval()(X).sum().backward()
    assert_same_gradients(model, resident)


@pytest.mark.usefixtures("over_tcp")
def test_a_node_that_is_lost_in_backward_is_named(node, pool, model):
    towline.offload(model, publish=(pool, "m"))
    loss = model(X).sum()
    node.kill()
    with pytest.raises(towline.ConnectionError, match=f"cannot load the block.*{node.address}"):
        loss.backward()


def test_adapters_are_trained_on_a_pools_frozen_weights(pool, resident, model):
    towline.offload(model.requires_grad_(False), publish=(pool, "m"))
    for stack in (model, resident.requires_grad_(False)):
        torch.manual_seed(0)
        adapters = nn.ModuleList(nn.Linear(8, 8) for _ in stack.blocks)
        for block, adapter in zip(stack.blocks, adapters, strict=True):
            block.append(adapter)
        stepper = torch.optim.SGD(adapters.parameters(), lr=0.01)
        for _ in range(3):
            stack(X).square().mean().backward()
            stepper.step()
    assert_same(model.state_dict(), resident.state_dict())


@pytest.mark.usefixtures("over_tcp")
def test_queued_work_runs_while_a_block_is_awaited(node, pool, resident, model):
    queue = towline.WorkQueue()
    streamer = towline.offload(model, publish=(pool, "m"), deferred=queue)
    node.freeze()
    queue.put(lambda: 1 / 0)
    queue.put(node.thaw)  # Nothing else could end the wait.
    with pytest.raises(ZeroDivisionError):
        model(X, (3,))
    assert torch.equal(model(X, (3,)), resident(X, (3,)))
    assert queue.empty()
    assert streamer.stats()["by_block"]["blocks.3"]["deferred_seconds"] > 0


def test_queued_work_may_edit_the_block_that_is_awaited():
    resident = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(2)))
    model, queue, x = copy.deepcopy(resident), towline.WorkQueue(), torch.ones(1, 2048)
    streamer = towline.offload(model, prefetch=0, deferred=queue)
    for _ in range(20):  # The copy nearly always takes long enough.
        queue.put(lambda: [each[1].weight.detach().add_(1) for each in (model, resident)])
        assert torch.equal(model[1](x), resident[1](x))
        queue.drain()
        model[0](x)
    assert streamer.stats()["by_block"]["1"]["deferred_seconds"] > 0


@pytest.mark.usefixtures("over_tcp")
def test_a_wait_does_not_queue_behind_another_threads_work(node, pool, resident, model):
    queue, started = towline.WorkQueue(), threading.Event()
    streamer = towline.offload(model, publish=(pool, "m"), deferred=queue)

    def work():
        started.set()
        time.sleep(0.3)  # This lets the pass begin its wait, during which it holds the streamer.
        node.thaw()
        streamer.stats()

    node.freeze()
    queue.put(work)
    with ThreadPoolExecutor(1) as other:
        drained = other.submit(queue.drain)
        started.wait()
        assert torch.equal(model(X, (3,)), resident(X, (3,)))
        drained.result()


def test_a_layer_whose_input_is_a_streamed_weight_does_not_defer(pool):
    class Queries(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries, self.layer = nn.Parameter(torch.randn(5, 8)), nn.Linear(8, 8)

        def forward(self, x):
            return x * self.layer(self.queries)

    resident, queue = nn.Sequential(Queries(), Queries()), towline.WorkQueue()
    model = towline.DeferredLinear.convert(copy.deepcopy(resident), queue)
    towline.offload(model, publish=(pool, "m"))
    for each in (model, resident):
        each(X).sum().backward()
    assert_same_gradients(model, resident)


def test_the_queue_is_bounded_ordered_and_switchable():
    queue, ran = towline.WorkQueue(2), []
    for number in range(3):
        queue.put(lambda number=number: ran.append(number))
    assert (ran, len(queue), queue.empty()) == ([0], 2, False)
    assert queue.run_next()
    queue.enabled = False
    assert not pickle.loads(pickle.dumps(queue)).enabled
    queue.put(lambda: ran.append(3))
    assert (ran, queue.empty(), queue.run_next()) == ([0, 1, 2, 3], True, False)
    with pytest.raises(towline.InvalidArgumentError, match="capacity must be from 1"):
        towline.WorkQueue(0)


class TestDeferredLinear:
    @pytest.fixture(autouse=True)
    def layers(self):
        self.queue = towline.WorkQueue()
        self.layer = towline.DeferredLinear(8, 3, queue=self.queue)
        self.plain = nn.Linear(8, 3)
        self.plain.load_state_dict(self.layer.state_dict())

    @pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 5, 8), (0, 8)])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
    @pytest.mark.filterwarnings("ignore:Complex modules")
    def test_gradients_accumulate_as_a_plain_layers_do(self, shape, dtype):
        x = torch.randn(shape, dtype=dtype)
        inputs = x.clone().requires_grad_(), x.clone().requires_grad_()
        for layer, own in zip((self.layer, self.plain), inputs, strict=True):
            layer.to(dtype)
            for _ in range(2):
                layer(own).mul_(2).abs().sum().backward()
        assert (self.layer.weight.grad is None) == (x.numel() > 0)
        self.queue.drain()
        torch.testing.assert_close(inputs[0].grad, inputs[1].grad)
        torch.testing.assert_close(gradients(self.layer), gradients(self.plain))

    def test_it_can_be_switched_between_forward_and_backward(self):
        loss = self.layer(X).sum()
        self.queue.enabled = False
        loss.backward()
        self.plain(X).sum().backward()
        assert_same_gradients(self.layer, self.plain)

    def test_work_whose_input_was_overwritten_is_refused(self):
        x = X.clone()
        self.layer(x).sum().backward()
        x.zero_()
        with pytest.raises(towline.InvalidArgumentError, match="was changed in place"):
            self.queue.drain()

    def test_a_gradient_whose_memory_is_reused_is_kept(self):
        for layer in (self.layer, self.plain):
            offsets = torch.zeros(5, 3, requires_grad=True)  # Its `grad` takes that memory.
            for _ in range(2):
                (layer(X[None]) + offsets[None]).square().sum().backward()
            given = torch.ones(5, 3)
            layer(X).backward(given)
            given.zero_()
        assert len(self.queue) == 3
        self.queue.drain()
        assert_same_gradients(self.layer, self.plain)

    def test_it_works_under_torch_func(self):
        found, expected = (torch.func.jacrev(each)(X) for each in (self.layer, self.plain))
        assert torch.equal(found, expected)

    def test_a_gradient_that_autograd_must_see_is_not_deferred(self):
        self.plain(X).sum().backward()
        (asked,) = torch.autograd.grad(self.layer(X).sum(), self.layer.weight)
        assert torch.equal(asked, self.plain.weight.grad)
        with self.layer.weight.register_hook(lambda gradient: 2 * gradient):
            self.layer(X).sum().backward()
        assert torch.equal(self.layer.weight.grad, 2 * self.plain.weight.grad)
        assert self.queue.empty()

        def call(x, weight, bias):
            return torch.func.functional_call(self.layer, {"weight": weight, "bias": bias}, x)

        arguments = [
            each.double().detach().requires_grad_() for each in (X, *self.plain.parameters())
        ]
        assert torch.autograd.gradgradcheck(call, arguments)


@pytest.mark.parametrize("how", ["plain", "closure", "scaler"])
def test_a_step_that_would_miss_deferred_gradients_is_refused(resident, model, how):
    towline.DeferredLinear.convert(model, queue := towline.WorkQueue())
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")

    def backward():
        loss = model(X).square().mean()
        (scaler.scale(loss) if how == "scaler" else loss).backward()

    steps = {
        "plain": lambda: (backward(), optimizer.step()),
        "closure": lambda: optimizer.step(backward),
        "scaler": lambda: (backward(), scaler.step(optimizer)),
    }
    with pytest.raises(towline.InvalidArgumentError, match="still in a WorkQueue"):
        steps[how]()
    assert_same(dict(model.named_parameters()), dict(resident.named_parameters()))
    torch.optim.SGD(resident.parameters(), lr=0.1).step()
    queue.drain()
    optimizer.step()
