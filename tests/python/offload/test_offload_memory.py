"""Tests budgets, and what is done to weights as they are packed."""

import copy
import itertools
import json
import re
import subprocess
import sys

import pytest
import torch
from launching import run_script
from models import Stack, X, build, run
from tensors import assert_same
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import towline


def weight_bytes(stats):
    return stats["resident_bytes"] + stats["slots"] * stats["slot_bytes"]


def stated_minimum(model, **options):
    with pytest.raises(towline.InvalidArgumentError, match="too small: the minimum") as refusal:
        towline.offload(model, **options)
    return int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])


@pytest.mark.parametrize("prefetch", [None, 1])
def test_the_stated_minimum_is_enough_and_no_less_is(prefetch):
    resident, model = build("t5"), build("t5")
    least = stated_minimum(model, budget="1KiB", prefetch=prefetch)
    assert stated_minimum(model, budget=least - 1, prefetch=prefetch) == least
    streamer = towline.offload(model, budget=least, prefetch=prefetch)
    assert streamer.stats()["slots"] == 1 + (prefetch or 0)
    assert least - 1024 < weight_bytes(streamer.stats()) <= least
    assert torch.equal(run(model), run(resident))


def test_a_larger_budget_fetches_less():
    resident = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
    x = torch.randn(2, 64)
    fetches = []
    for blocks in (2, 5, 9, 12):
        model = copy.deepcopy(resident)
        streamer = towline.offload(model, budget=blocks * 64 * 64 * 4)
        assert torch.equal(model(x), resident(x))
        fetches.append((streamer.stats()["slots"], streamer.stats()["fetches"]))
    assert fetches == [(2, 12), (2, 9), (3, 6), (0, 0)]


@pytest.mark.parametrize("whole", ["an arena", "a flat buffer"])
def test_no_resident_tensor_keeps_the_whole_model_in_memory(whole):
    model = Stack().eval()
    expected = model(X)
    if whole == "an arena":
        ((start, size),) = (kept := towline.Arena.adopt(model)).regions
    else:
        kept = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(kept, model.parameters())
        start, size = kept.data_ptr(), kept.nbytes
        kept = kept.untyped_storage()  # The flat tensor could not follow, and would be refused.
    towline.offload(model, budget=12000)
    assert not any(0 <= each.data_ptr() - start < size for each in model.state_dict().values())
    torch.testing.assert_close(model(X), expected)


def test_a_host_budget_holds_the_blocks_or_caches_them(pool):
    resident = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))
    model, x, block = copy.deepcopy(resident), torch.randn(2, 64), 64 * 64 * 4
    assert stated_minimum(model, host_budget=block) == 8 * block

    streamer = towline.offload(model, publish=(pool, "m"), prefetch=0, host_budget=6 * block + 9)
    assert streamer.stats()["host_bytes"] == 6 * block
    before = pool.agent.stats()["bytes_read"]
    for _ in range(3):
        assert torch.equal(model(x), resident(x))
    assert 6 * block <= pool.agent.stats()["bytes_read"] - before <= 7 * block


def test_the_measured_memory_stays_within_the_budgets(node):
    script = """
        import re, sys, torch, towline
        from pathlib import Path

        samples = []

        # Mapped files are left out: the system drops and reloads the libraries' pages as it likes.
        def sample(*_):
            status = Path("/proc/self/status").read_text()
            samples.append(int(re.search(r"RssAnon:\\s+(\\d+)", status)[1]) / 1024)

        def init(module):
            getattr(module, "reset_parameters", dict)()
            sample()

        def peak_growth(**options):
            with torch.device("meta"):
                model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16)))
            for block in model:
                block.register_forward_hook(lambda _, __, y: y.register_hook(sample) and sample())
            samples.clear()
            sample()
            streamer = towline.offload(model.requires_grad_(False), **options)
            for _ in range(2):
                model(torch.ones(1, 2048, requires_grad=True)).sum().backward()
            streamer.detach(restore=False)
            return max(samples) - samples[0]

        torch.set_num_threads(1)
        pool = towline.Pool(sys.argv[1])
        peak_growth(init=init, publish=(pool, "m"))  # This allocates PyTorch's own buffers.
        # The model is 256 MiB, in blocks of 16.
        for least, most, options in [
            (32, 36, {"init": init, "publish": (pool, "m"), "budget": "36MiB"}),
            (96, 100, {"budget": "100MiB"}),
            (80, 36 + 50, {"budget": "36MiB", "host_budget": "50MiB"}),
        ]:
            growth = peak_growth(source=None if "init" in options else pool["m"], **options)
            assert least - 2 < growth <= most, (options, growth)
    """
    # Without the threshold, malloc would keep the transport's freed buffers, a few MiB in all.
    run_script(script, node.address, MALLOC_MMAP_THRESHOLD_="65536")


class Int8Linear(nn.Module):
    """A layer that keeps its weight as quantised ones do: transposed, and perhaps as a buffer."""

    def __init__(self, as_buffer):
        super().__init__()
        weight = torch.randint(-99, 99, (32, 32), dtype=torch.int8).t()
        self.weight = nn.Buffer(weight) if as_buffer else nn.Parameter(weight, False)
        self.scale = nn.Parameter(torch.rand(32) / 99)
        self.calls = nn.Buffer(torch.zeros(2, 2))

    def forward(self, x):
        assert self.weight.stride() == (1, 32)
        self.calls += 1
        return x @ self.weight.float() * self.scale


@pytest.mark.parametrize("as_buffer", [False, True])
def test_transposed_quantised_weights_are_streamed_as_they_are(pool, as_buffer):
    resident = nn.Sequential(*(Int8Linear(as_buffer) for _ in range(3)))
    model, x = copy.deepcopy(resident), torch.randn(2, 32)
    # A checkpoint holds them row-major.
    pool.publish("m", {name: each.contiguous() for name, each in resident.state_dict().items()})
    with towline.offload(model, pool["m"]) as streamer:
        assert torch.equal(model(x), resident(x))
        assert streamer.stats()["slot_bytes"] > 32 * 32
    assert_same(model.state_dict(), resident.state_dict())
    assert model[0].weight.stride() == (1, 32)


def test_a_wrapper_of_several_tensors_is_streamed(pool):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
        for layer in model:
            layer.weight = nn.Parameter(TwoTensor(layer.weight.data, torch.randn(8, 8)))
        return model

    resident, model = make(), make()
    with towline.offload(model, publish=(pool, "m")):
        assert sorted(pool.pull("m"))[:2] == ["0.weight.a", "0.weight.b"]
        assert torch.equal(model(X).b, resident(X).b)
        assert torch.equal(model.state_dict()["1.weight"].b, resident[1].weight.b)
        with pytest.raises(RuntimeError, match="is offloaded"):
            model[1].weight.sum()
    assert torch.equal(model(X).a, resident(X).a)


@pytest.mark.parametrize("published", [False, True])
def test_a_transform_is_applied_once_to_each_parameter_and_lasts(pool, published):
    resident = build("gpt2")
    model = copy.deepcopy(resident)
    seen = []

    def transform(name, tensor):
        seen.append(name)
        return tensor.to(torch.bfloat16).t().contiguous().t()

    streamer = towline.offload(
        model, transform=transform, publish=(pool, "m") if published else None
    )
    assert sorted(seen) == sorted(dict(resident.named_parameters()))
    for name, parameter in resident.named_parameters():
        parameter.data = transform(name, parameter.data)
    assert torch.equal(run(model), run(resident))
    streamer.detach()
    assert_same(model.state_dict(), resident.state_dict())
    assert [each.stride() for each in model.parameters()] == [
        each.stride() for each in resident.parameters()
    ]


def test_a_transform_may_quantise():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(Int8Linear(as_buffer=False) for _ in range(3)))

    resident, model, x = make(), make(), torch.randn(2, 32)
    for layer in model:
        layer.weight = nn.Parameter(layer.weight.float())
    towline.offload(model, transform=lambda _, each: each.char() if each.dim() == 2 else each)
    assert torch.equal(model(x), resident(x))
    assert (model[0].weight.dtype, model[0].weight.requires_grad) == (torch.int8, False)


def fail_late(name, tensor):
    return None if name.startswith("blocks.3") else tensor.half()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"transform": fail_late}, r"gave None for 'blocks\.3"),
        ({"transform": fail_late, "source": {}}, "a source and `transform` cannot"),
        ({"all_gather": True}, "needs a group"),
        ({"publish": "m"}, r"is \(pool, name\)"),
        ({"budget": "lots"}, "lots"),
        ({"deferred": []}, "expected a towline.WorkQueue"),
        ({"adjacent": ["0.weight", "2.weight"]}, "`adjacent` is like"),
        ({"adjacent": [("0.weight", "5.weight")]}, r"no tensor 'blocks\.0\.5\.weight'"),
        ({"adjacent": [("0.0.bias", "1.0.bias")]}, "not packed together"),
    ],
)
def test_what_cannot_be_done_leaves_the_model_as_it_was(options, cause):
    model = Stack().eval()
    before = copy.deepcopy(model)
    with pytest.raises(towline.Error, match=cause):
        towline.offload(model, **options)
    assert_same(model.state_dict(), before.state_dict())
    assert torch.equal(model(X), before(X))


def test_gradients_take_a_transforms_dtype_though_an_old_graph_lives():
    model = Stack().to(torch.bfloat16)
    old_output = model(X.bfloat16())
    towline.offload(model, transform=lambda _, tensor: tensor.float())
    model.float()(X).sum().backward()
    assert old_output.grad_fn is not None
    assert {each.grad.dtype for each in model.parameters()} == {torch.float32}


def test_the_trace_tells_the_same_story_as_the_stats(tmp_path):
    model = nn.Sequential()
    for name in ('a"b', "c\\d", "é"):
        model.add_module(name, nn.Linear(256, 256))
    streamer = towline.offload(model, blocks=list(model))
    model(torch.ones(4, 256)).sum().backward()
    stats = streamer.stats()
    streamer.detach()
    streamer.save_trace(tmp_path / "trace.json")

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [each for each in events if each["ph"] == "X"]
    computed = [(each["cat"], each["args"]["block"]) for each in spans if "ward" in each["cat"]]
    assert computed == [("forward", name) for name in streamer.blocks] + [
        ("backward", name) for name in reversed(streamer.blocks)
    ]
    for key, kinds in [
        ("transfer_seconds", {"transfer"}),
        ("stall_seconds", {"stall"}),
        ("compute_seconds", {"forward", "backward"}),
    ]:
        for name, block in stats["by_block"].items():
            own = [each for each in spans if each["args"]["block"] == name and each["cat"] in kinds]
            assert sum(each["dur"] for each in own) / 1e6 == pytest.approx(block[key])
        assert sum(each[key] for each in stats["by_block"].values()) == pytest.approx(stats[key])
        assert stats[key] > 0
    for track in {each["tid"] for each in spans}:  # Perfetto drops slices that overlap in part.
        own = [each for each in spans if each["tid"] == track]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(own))


@pytest.mark.full
def test_the_benchmark_runs(root, tmp_path):
    command = [sys.executable, root / "bench/offload.py", "--layers", "2", "--tokens", "8"]
    done = subprocess.run([*command, "--samples", "1"], capture_output=True, text=True)
    if "needs a network namespace" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^\| (?:Host|Pool|\d)", done.stdout, re.MULTILINE)) == 11
    subprocess.run([*command, "--picture", tmp_path / "trace.svg"], check=True)
    assert "backward" in (tmp_path / "trace.svg").read_text()
