"""Tests the cases of training within a budget that need other libraries, or operators of the CPU's.

`test_gpu_training.py` has the others.
"""

import copy
import gc
import io
import weakref

import pytest
import torch
import transformers
from hub import SMOLLM2, downloaded
from launching import torchrun
from models import NAMES, Stack, X, backward, build, gradients
from peaks import peak_of, weights_held
from tensors import assert_same
from torch import nn

import towline

CPU = torch.device("cpu")


@pytest.fixture
def resident():
    return Stack()


def has_left(gradient):
    return not gradient.untyped_storage().resizable()


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_real_models_train_to_the_resident_weights(name):
    resident, model = build(name), build(name)
    towline.offload(model, budget=sum(each.nbytes for each in model.parameters()) * 9 // 10)
    for each in (resident, model):
        optimizer = torch.optim.AdamW(each.parameters(), fused=True)
        for _ in range(2):
            optimizer.zero_grad()
            backward(each)
            optimizer.step()
    assert_same(model.state_dict(), resident.state_dict())
    assert all(map(has_left, gradients(model).values()))


def test_gradients_of_a_model_that_ran_twice_all_leave(resident, model):
    towline.offload(model, budget=12000)
    for each in (resident, model):
        (each(X) * each(-X)).sum().backward()
    assert_same(gradients(model), gradients(resident))
    assert all(map(has_left, gradients(model).values()))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam])
def test_sparse_gradients_are_stepped(kind):
    resident = nn.ModuleList(nn.Embedding(50, 8, sparse=True) for _ in range(6))
    model = copy.deepcopy(resident)
    towline.offload(model, budget=8000)
    for tables in (resident, model):
        optimizer = kind(tables.parameters(), 0.1)
        for _ in range(2):
            sum(each(torch.tensor([3, 7, 3])).square().sum() for each in tables).backward()
            optimizer.step()
    assert all(each.grad.is_sparse for each in model.parameters())
    assert_same(model.state_dict(), resident.state_dict())


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_gradients_with_a_graph_can_be_differentiated(resident, model):
    towline.offload(model, budget=12000)
    for each in (resident, model):
        each(X).square().mean().backward()
        each(X).square().mean().backward(create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients(each).values())
        each.zero_grad()
        penalty.backward()
    assert_same(gradients(model), gradients(resident))


def test_a_gradient_keeps_its_parameters_strides():
    resident = nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(4)))
    model = copy.deepcopy(resident.to(memory_format=torch.channels_last))
    towline.offload(model, budget=2400)
    for each in (resident, model):
        each(torch.arange(400.0).view(1, 4, 10, 10)).sum().backward()
        torch.optim.AdamW(each.parameters(), fused=True).step()
    assert all(p.grad.stride() == p.stride() and has_left(p.grad) for p in model.parameters())
    assert_same(model.state_dict(), resident.state_dict())


def test_a_model_and_its_optimiser_can_be_pickled(resident, model):
    def train(stack, optimizer):
        stack(X).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return stack, optimizer

    towline.offload(model, budget=12000)
    torch.save(train(model, torch.optim.AdamW(model.parameters())), saved := io.BytesIO())
    saved.seek(0)
    loaded, _ = train(*torch.load(saved, weights_only=False))
    train(*train(resident, torch.optim.AdamW(resident.parameters())))
    assert_same(loaded.state_dict(), resident.state_dict())


def test_a_dropped_optimiser_frees_its_state_at_once(model):
    towline.offload(model, budget=12000)
    torch.optim.AdamW(model.parameters()).step()  # PyTorch's first imports keep their callers.
    model(X).sum().backward()
    optimizer = torch.optim.AdamW(model.parameters())
    gc.disable()
    try:
        optimizer.step()
        state = weakref.ref(optimizer.state[model.first.weight]["exp_avg"])
        del optimizer
        assert state() is None
    finally:
        gc.enable()


@pytest.mark.full
def test_a_compiled_step_is_not_compiled_again_and_again(resident, model):
    towline.offload(model, budget=12000)
    optimizer = torch.optim.AdamW(model.parameters())
    steps = {
        resident: torch.optim.AdamW(resident.parameters()).step,
        model: torch.compile(lambda: optimizer.step(), backend="eager"),
    }
    for each, step in steps.items():
        for number in range(5):
            each(X).square().mean().backward()
            with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
                step()
    assert_same(model.state_dict(), resident.state_dict())


@pytest.mark.full
def test_ddp_averages_the_gradients_that_have_left(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text("""
import copy, torch, towline
from tensors import assert_same
from torch import distributed, nn

distributed.init_process_group("gloo")
for as_views in (False, True):
    torch.manual_seed(0)
    resident = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6)))
    model = copy.deepcopy(resident)
    towline.offload(model, budget=5000)
    for each in (resident, model):
        wrapped = nn.parallel.DistributedDataParallel(each, gradient_as_bucket_view=as_views)
        optimizer = torch.optim.AdamW(each.parameters())
        for step in range(4):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            with wrapped.no_sync():
                wrapped(torch.eye(16) + distributed.get_rank()).square().sum().backward()
            wrapped(torch.eye(16) - distributed.get_rank()).square().sum().backward()
            optimizer.step()
    assert_same(model.state_dict(), resident.state_dict())
    assert as_views or not model[0].weight.grad.untyped_storage().resizable()
distributed.destroy_process_group()
""")
    torchrun(script, ranks=2)


@pytest.mark.full
def test_a_real_model_trains_in_a_sixth_of_its_memory():
    name = downloaded(SMOLLM2)
    resident = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = copy.deepcopy(resident)
    budget = 4 * sum(each.nbytes for each in model.parameters()) // 6
    streamer = towline.offload(model, budget=budget)
    texts = ["A towline is a rope with which one boat pulls another.", "A tug pulls a barge."]
    batches = [
        torch.tensor([each])
        for each in transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    ]

    def train(each):
        def accumulate():
            for ids in batches:
                loss = each(ids, labels=ids, use_cache=False).loss
                loss.backward()
                losses.append(loss.item())
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)

        optimizer, losses, peaks = torch.optim.AdamW(each.parameters(), 1e-4, fused=True), [], []
        for _ in range(3):
            peaks.append(peak_of(accumulate, CPU))
            optimizer.step()
            # The resident model keeps its gradients, so that its later peaks leave them out.
            optimizer.zero_grad(set_to_none=each is model)
        return losses, peaks

    (expected, theirs), (losses, ours) = train(resident), train(model)
    print(f"{budget=}, weights={weights_held(streamer)}, peaks={ours}, resident peaks={theirs}")
    assert losses == expected
    assert losses[-2] < losses[0] / 2
    assert_same(model.state_dict(), resident.state_dict())
    assert weights_held(streamer) + max(ours) <= budget + theirs[-1]


def test_a_step_on_blocks_from_a_source_is_refused_before_it_changes_a_weight():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    values = {name: each.clone() for name, each in model.state_dict().items()}
    towline.offload(model, values, resident=["0"])
    model(torch.ones(1, 4)).sum().backward()
    with pytest.raises(towline.InvalidArgumentError, match=r"cannot train '1\.weight'"):
        torch.optim.AdamW(model.parameters()).step()
    assert torch.equal(model[0].weight, values["0.weight"])
    torch.optim.AdamW(model[0].parameters()).step()
    assert not torch.equal(model[0].weight, values["0.weight"])
