"""Tests resharding on read, and reloading a model that is serving."""

import concurrent.futures
import copy
import pickle
import threading

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tensors import assert_same
from torch import nn

import towline
from towline import Fused, Reloader, Slice


def stack(value=0.0, width=64, layers=4):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    for parameter in model.requires_grad_(False).parameters():
        parameter.fill_(value)
    return model


def published(pool, model):
    return pool.open("m", pool.publish("m", model.state_dict()))


def values_in(model):
    return [layer.weight.unique().item() for layer in model]


@settings(
    max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.data())
def test_any_slices_fuse_as_torch_cuts_and_joins_them(pool, data):
    sizes = st.integers(1, 9)
    shape, dim = data.draw(st.tuples(sizes, sizes, sizes)), data.draw(st.integers(-3, 2))
    cut, ranks = data.draw(st.integers(0, 2)), data.draw(st.integers(1, 11))
    rank = data.draw(st.integers(0, ranks - 1))
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    whole = {"a": torch.rand(shape), "b": torch.rand(shape[::-1]).permute(2, 1, 0)}
    pool.publish("w", whole, keep=1)
    chunks = [[*t.chunk(ranks, cut), *[t.narrow(cut, 0, 0)] * ranks][rank] for t in whole.values()]
    expected = torch.cat(chunks, dim).to(dtype)
    into = torch.zeros(expected.shape, dtype=dtype)
    if data.draw(st.booleans()):
        into = into.mT.contiguous().mT
    before = pool.agent.stats()["bytes_read"]
    recipe = Fused(*(Slice(name).split(cut, rank, ranks) for name in whole), dim=dim)
    pool.pull("w", into={"x": into}, slices={"x": recipe}, cast=True)
    assert torch.equal(into, expected)
    assert pool.agent.stats()["bytes_read"] - before == 4 * expected.numel()


def test_slices_by_a_function_onto_meta_with_a_missing_prefix(pool):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    trained = transformers.GPT2LMHeadModel(config)
    pool.publish("m", trained.transformer.state_dict())
    config.n_inner = 32
    with torch.device("meta"):
        worker = transformers.GPT2LMHeadModel(config).half()

    def slices(name):
        if "c_fc" in name or name.endswith("mlp.c_proj.weight"):
            return Slice().split(-1 if "c_fc" in name else 0, 1, 2)

    pool.pull("m", into=worker, slices=slices, cast=True)
    theirs, mine = trained.transformer.h[0].mlp, worker.transformer.h[0].mlp
    assert torch.equal(mine.c_fc.weight, theirs.c_fc.weight[:, 32:].half())
    assert torch.equal(mine.c_proj.weight, theirs.c_proj.weight[32:].half())
    assert torch.equal(worker.lm_head.weight, trained.lm_head.weight.half())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"slices": {"3.wieght": "3.weight"}}, "a slice for '3.wieght', but no such tensor"),
        ({"slices": {"3.weight": "3.wieght"}}, "the source has no tensor '3.wieght'"),
        ({"slices": {"3.weight": Slice().split(0, 0, 2)}}, r"'3.weight': its shape is \[32, 64\]"),
        ({"slices": {"3.bias": Fused("3.bias", "3.bias")}}, r"'3.bias': its shape is \[128\]"),
        ({"slices": {"3.bias": Slice().split(0, 2, 2)}}, "no rank 2 among 2"),
        ({"slices": {"3.bias": 7}}, "needs a Slice, a Fused or a name, not 7"),
        ({"skip": "bais"}, "no tensor's name has 'bais' in it"),
        ({"transform": lambda layer, tensors: {"w": tensors["0.bias"]}}, "gave 'w', which is not"),
        (
            {"transform": lambda layer, tensors: {"0.bias": torch.ones(1)}},
            r"and float32\[1\] after",
        ),
        ({"transform": lambda layer, tensors: [1]}, "must return named tensors for '0'"),
        ({"fan_out": True}, "does not listen"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(pool, options, cause):
    model = stack()
    with pytest.raises(towline.Error, match=cause):
        Reloader(model, **options).reload(published(pool, stack(1)))
    assert values_in(model) == [0, 0, 0, 0]
    model(torch.ones(64))


@pytest.mark.parametrize("staged", [False, True])
def test_addresses_ties_buffers_and_skips(pool, staged):
    def make():
        config = transformers.LlamaConfig(
            vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=2,
            num_attention_heads=2, tie_word_embeddings=True,
        )  # fmt: skip
        model = transformers.LlamaForCausalLM(config).eval()
        model.register_buffer("steps", torch.rand(64))
        return model

    trained, model = make(), make()
    weights = published(pool, trained)
    model.model.register_buffer("derived", torch.ones(3))
    with pytest.raises(towline.NotFoundError, match=r"no tensor 'model\.derived'"):
        Reloader(model, staged=staged).reload(weights)
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    view = model.lm_head.weight[3]
    with Reloader(model, skip=["derived"], staged=staged) as reloader:
        assert reloader.reload(weights) == reloader.version == 1
        prompt = torch.tensor([[1, 2]])
        with reloader.hold() as version:
            assert version == 1
            expected = trained.generate(prompt, max_new_tokens=3)
            assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)
    assert_same(model.state_dict(), trained.state_dict() | {"model.derived": torch.ones(3)})
    assert addresses == [tensor.data_ptr() for tensor in model.state_dict().values()]
    assert torch.equal(view, trained.lm_head.weight[3])
    layers = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "steps"]
    assert reloader.versions() == dict.fromkeys(layers, 1)
    assert reloader.progress() == {
        "bytes_expected": weights.nbytes,
        "bytes_loaded": weights.nbytes,
        "bytes_held": 0,
        "peak_bytes_held": weights.nbytes if staged else 0,
    }


def quantise(layer, tensors):
    weight = tensors[f"{layer}.weight"]
    scale = weight.abs().amax(1, keepdim=True) / 127
    return {f"{layer}.weight": (weight / scale).round().to(torch.int8), f"{layer}.scale": scale}


def test_a_transform_quantises_and_a_layer_that_it_leaves_short_is_named(pool):
    trained = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 4)).requires_grad_(False)
    expected = dict(trained.state_dict())
    for layer in "01":
        expected |= quantise(layer, trained.state_dict())
    model = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    weights = published(pool, trained)
    Reloader(model, transform=quantise).reload(weights)
    assert_same(model, expected)
    with pytest.raises(towline.NotFoundError, match=r"layer '1' is incomplete.*'1\.zero'"):
        Reloader(model | {"1.zero": torch.zeros(1)}, transform=quantise).reload(weights)


@pytest.mark.parametrize("how", ["plain", "cast", "transform"])
def test_it_needs_at_most_two_layers_more(pool, how):
    def peak():
        with open("/proc/self/status") as status:
            [line] = [line for line in status if line.startswith("VmHWM")]
        return int(line.split()[1]) * 1024

    pool.publish("m", stack(1, width=3072, layers=5).state_dict())
    model = stack(width=3072, layers=5).to(torch.bfloat16 if how == "cast" else torch.float32)
    layer = model[0].weight.nbytes + model[0].bias.nbytes
    double = lambda _, tensors: {name: 2 * tensor for name, tensor in tensors.items()}  # noqa: E731
    reloader = Reloader(model, cast=how == "cast", transform=double if how == "transform" else None)
    with towline.Pool(pool.nodes()[0].address, "tcp") as unmapped:
        with open("/proc/self/clear_refs", "w") as counters:
            counters.write("5")
        before = peak()
        reloader.reload(unmapped["m"])
        grown = peak() - before
    assert values_in(model) == [2 if how == "transform" else 1] * 5
    held = reloader.progress()["peak_bytes_held"]
    assert held == (0 if how == "plain" else 2 * layer)
    assert grown < held + 12 * 2**20


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("staged", [False, True])
def test_no_forward_pass_sees_two_versions(pool, staged, offloaded):
    model, ended = stack(1), threading.Event()
    if offloaded:
        towline.offload(model)
    reloader = Reloader(model, staged=staged)
    versions = [published(pool, stack(value)) for value in (1, 2)]
    inputs = torch.ones(64)
    outputs = {stack(value)(inputs)[0].item() for value in (1, 2)}

    def serve(seen):
        while not ended.is_set():
            seen.update(model(inputs).tolist())

    with concurrent.futures.ThreadPoolExecutor() as threads:
        seen, count = set(), 0
        serving = [threads.submit(serve, seen) for _ in range(1 if offloaded else 2)]
        try:
            while (count := count + 1) < 100 or (len(seen) < 2 and count < 10_000):
                reloader.reload(versions[count % 2])
        finally:
            ended.set()
        for each in serving:
            each.result()
    assert seen == outputs


@pytest.mark.parametrize("mode", ["wait", "raise", "staged"])
def test_forward_during_a_reload(pool, mode):
    model, halfway, go = stack(1), threading.Event(), threading.Event()

    def pause(layer, _):
        if layer == "2":
            halfway.set()
            go.wait()

    reloader = Reloader(model, transform=pause, wait=mode != "raise", staged=mode == "staged")
    weights, inputs = published(pool, stack(2)), torch.ones(64)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        reloading = threads.submit(reloader.reload, weights)
        halfway.wait()
        progress = reloader.progress()
        forward = threads.submit(model, inputs)
        finished = concurrent.futures.wait([forward], timeout=0.3 if mode == "wait" else 30).done
        go.set()
        reloading.result()
    assert 2 * progress["bytes_loaded"] == progress["bytes_expected"]
    assert bool(finished) == (mode != "wait")
    if mode == "raise":
        assert isinstance(forward.exception(), towline.IncompleteError)
    else:
        assert torch.equal(forward.result(), stack(1 if mode == "staged" else 2)(inputs))


@pytest.mark.parametrize("staged", [False, True])
def test_after_a_lost_node_it_says_what_each_layer_holds_and_resumes(start_node, node, staged):
    model, frozen = stack(), []

    def freeze_once(layer, _):
        if layer == "1" and reloader.versions()["0"] != 0 and not frozen and weights.version == 2:
            frozen.append(node.freeze())

    reloader = Reloader(model, transform=freeze_once, staged=staged)
    with towline.Pool(node.address, "tcp", peer_timeout=1) as pool:
        reloader.reload(weights := published(pool, stack(1)))
        weights = published(pool, stack(2))
        with pytest.raises(towline.ConnectionError, match=node.address) as failure:
            reloader.reload(weights)
        node.thaw()
        expected = [1, 1, 1, 1] if staged else [2, 2, 1, 1]
        assert values_in(model) == list(reloader.versions().values()) == expected
        if not staged:
            report = "version 2 in '0' to '1', version 1 in '2' to '3'"
            assert report in str(failure.value)
            assert reloader.version is None
            with pytest.raises(towline.IncompleteError, match=report):
                model(torch.ones(64))
        reloader.reload(weights)
    assert reloader.progress()["bytes_loaded"] == weights.nbytes // (1 if staged else 2)
    assert torch.equal(model(torch.ones(64)), stack(2)(torch.ones(64)))


def test_a_layer_that_a_failed_read_was_filling_holds_no_version(node, pool):
    model = stack()
    reloader, weights = Reloader(model), published(pool, stack(1))
    node.kill()
    with pytest.raises(towline.ConnectionError, match="a mixture in '0' to '1', the first values"):
        reloader.reload(weights)
    assert reloader.versions() == {"0": None, "1": None, "2": 0, "3": 0}


def test_ctrl_c_in_a_pass_holds_up_no_reload_and_copies_are_their_own(pool):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = stack(1)
    reloader, weights = Reloader(model), published(pool, stack(2))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    with model[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(torch.ones(64))
    with reloader.hold(), pytest.raises(towline.InvalidArgumentError, match="holds the weights"):
        reloader.reload(weights)
    reloader.reload(weights)
    for other in copies:
        assert torch.equal(other(torch.ones(64)), stack(1)(torch.ones(64)))
    reloader.close()
    assert model._compiled_call_impl is None


@pytest.mark.parametrize("order", ["wrapped", "before", "after"])
def test_a_compiled_model_is_gated_and_a_new_reloader_mends_it(pool, order):
    def fail(layer, _):
        if layer == "3":
            return {"3.bias": torch.ones(1)}

    model, weights = stack(1), published(pool, stack(2))
    if order == "before":
        model.compile(backend="eager")
    run = torch.compile(model, backend="eager") if order == "wrapped" else model
    reloader = Reloader(run, transform=fail)
    if order == "after":
        model.compile(backend="eager")
    assert torch.equal(run(torch.ones(64)), stack(1)(torch.ones(64)))
    with pytest.raises(towline.MismatchError, match=r"'3\.bias'.*version 1 in '0' to '2'"):
        reloader.reload(weights)
    with pytest.raises(towline.IncompleteError):
        run(torch.ones(64))
    Reloader(run).reload(weights)
    assert torch.equal(run(torch.ones(64)), stack(2)(torch.ones(64)))


def test_a_lone_tensor_and_slices_that_could_not_both_apply(node):
    whole = torch.arange(8.0)
    with towline.Pool(node.address, listen="127.0.0.1:0") as pool:
        pool.publish("w", {"w": whole})
        half = pool.pull("w", into=torch.zeros(8).half(), cast=True, fan_out=True)
        assert torch.equal(half, whole.half())
        tied, halves = torch.zeros(4), [Slice("w").split(0, rank, 2) for rank in (0, 1)]
        with pytest.raises(towline.MismatchError, match="'a' and 'b' are tied, but their slices"):
            pool.pull("w", into={"a": tied, "b": tied}, slices=dict(zip("ab", halves, strict=True)))
        with pytest.raises(towline.MismatchError, match="'a' cannot apply, since that lies within"):
            pool.pull("w", into={"w": whole, "a": whole[:4]}, slices={"a": halves[1]})
