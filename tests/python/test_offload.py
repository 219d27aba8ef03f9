import copy
import io
import os
import signal
import threading

import pytest
import torch
import transformers
from tensors import assert_same
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import towline


class Stack(nn.Module):
    """Unequal blocks, run in any order."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(width, 8))
            for width in (16, 4, 64, 32)
        )

    def forward(self, x, order=(0, 1, 2, 3)):
        x = self.first(x)
        for index in order:
            x = x + self.blocks[index](x)
        return x


X = torch.randn(5, 8)


@pytest.fixture
def resident():
    return Stack().eval()


@pytest.fixture
def model(resident):
    return copy.deepcopy(resident)


@pytest.fixture
def streamer(pool, resident, model):
    pool.publish("stack", resident.state_dict())
    return towline.offload(model, source=pool["stack"])


def language_model(name):
    tiny = {"vocab_size": 60, "bos_token_id": 0, "eos_token_id": 0}
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=4, n_embd=32, n_head=2, **tiny)
        )
    config = transformers.LlamaConfig(
        num_hidden_layers=3, hidden_size=32, intermediate_size=48, num_attention_heads=2, **tiny
    )
    return transformers.LlamaForCausalLM(config).to(torch.bfloat16)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_on_meta_equals_the_resident_one(start_node, tmp_path, name, mode):
    resident = language_model(name).eval()
    resident.save_pretrained(tmp_path)
    pool = towline.Pool(start_node(f"m={tmp_path}").address)
    with towline.meta_parameters():
        model = language_model(name).eval()
    parameters = list(model.parameters())
    assert all(parameter.is_meta for parameter in parameters)

    streamer = towline.offload(model, source=pool["m"])
    ids = torch.randint(60, (2, 7))
    with mode():
        for _ in range(3):
            assert torch.equal(model(ids).logits, resident(ids).logits)
    stats = streamer.stats()
    assert (stats["blocks"], stats["slots"]) == (resident.config.num_hidden_layers, 2)
    assert stats["fetches"] == 3 * stats["blocks"]

    streamer.detach()
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_same(model.state_dict(), resident.state_dict())


def test_a_buffer_that_no_checkpoint_holds_is_named():
    with torch.device("meta"):
        model = language_model("llama")
    with pytest.raises(towline.InvalidArgumentError, match=r"inv_freq.*meta_parameters"):
        towline.offload(model, source=language_model("llama").state_dict())


@pytest.mark.parametrize("prefetch", [0, 1, 2, 9])
@pytest.mark.parametrize("source", ["host", "tensors", "pool"])
def test_blocks_in_any_order_from_any_source(pool, resident, model, source, prefetch):
    pool.publish("stack", resident.state_dict())
    sources = {"host": None, "tensors": resident.state_dict(), "pool": pool["stack"]}
    with towline.offload(model, source=sources[source], prefetch=prefetch) as streamer:
        assert streamer.blocks == [f"blocks.{i}" for i in range(4)]
        for order in [(0, 1, 2, 3), (3, 2, 1, 0), (1, 1, 1), (0, 2), (0, 1, 2, 3)]:
            assert torch.equal(model(X, order), resident(X, order))
    assert_same(model.state_dict(), resident.state_dict())
    model(X).sum().backward()


def test_ties_transposes_and_changing_buffers(resident):
    resident.blocks[2][2].bias = resident.blocks[0][2].bias
    weight = resident.blocks[1][0].weight
    weight.data = weight.data.t().contiguous().t()
    model = copy.deepcopy(resident.train())
    with towline.offload(model):
        assert torch.equal(model(X), resident(X))
        assert torch.equal(model.blocks[0][2].bias, resident.blocks[0][2].bias)
    assert_same(model.state_dict(), resident.state_dict())
    assert model.blocks[1][0].weight.stride() == weight.stride() == (1, 4)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_throw_in_mid_pass(streamer, resident, model, error):
    def fail(*_):
        raise error

    with model.blocks[1][1].register_forward_hook(fail), pytest.raises(error):
        model(X)
    assert torch.equal(model(X), resident(X))


def test_an_offloaded_weight_is_never_silently_wrong(streamer, resident, model):
    weight = model.blocks[1][0].weight
    assert (weight.shape, weight.device.type) == ((4, 8), "cpu")
    for use in [
        weight.sum,
        weight.data.zero_,
        lambda: nn.functional.linear(X, weight),
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: towline.Arena.pack(model.state_dict()),
        lambda: model(X).sum().backward(),
        lambda: towline.offload(model),
    ]:
        with pytest.raises((RuntimeError, towline.Error), match=r"'blocks\.\d' is offloaded"):
            use()
    assert torch.equal(model(X), resident(X))


@pytest.mark.parametrize("prefetch", [1, 9])
def test_an_edit_is_refused_or_persists(resident, model, prefetch):
    streamer = towline.offload(model, prefetch=prefetch)

    @torch.no_grad()
    def edit(layer, _):
        layer.weight.zero_()

    with (
        model.blocks[2][0].register_forward_pre_hook(edit),
        pytest.raises(towline.Error, match=r"'blocks\.2\.0\.weight' was changed in place"),
    ):
        model(X)
    assert torch.equal(model(X), resident(X))

    for stack in (model, resident):
        stack.blocks[2][0].weight.data = torch.ones(64, 8)
    assert torch.equal(model(X), resident(X))
    streamer.detach()
    assert_same(model.state_dict(), resident.state_dict())


def test_passes_cannot_overlap(streamer, resident, model):
    errors = []

    def second_pass():
        try:
            model(X)
        except towline.Error as error:
            errors.append(str(error))

    def interfere(*_):
        thread = threading.Thread(target=second_pass)
        thread.start()
        thread.join()

    with model.blocks[0][1].register_forward_hook(interfere):
        assert torch.equal(model(X), resident(X))
    assert errors == ["another thread is running the block 'blocks.0'; passes cannot overlap"]


def test_the_version_is_pinned(pool, streamer, resident, model):
    pool.publish("stack", Stack().state_dict())
    pool.remove("stack")
    assert torch.equal(model(X), resident(X))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("blocks.3.2.bias"), r"no tensor 'blocks\.3\.2\.bias'"),
        (lambda state: state.update({"blocks.3.2.bias": torch.ones(9)}), r"its shape is \[9\]"),
        (lambda state: state.update({"first.bias": torch.ones(8).half()}), "its dtype is float16"),
    ],
)
def test_a_source_that_does_not_fit_leaves_the_model_as_it_was(
    pool, resident, model, change, cause
):
    state = Stack().state_dict()
    change(state)
    pool.publish("other", state)
    with pytest.raises(towline.Error, match=f"version 1 of 'other'.*{cause}"):
        towline.offload(model, source=pool["other"])
    assert torch.equal(model(X), resident(X))


def test_a_killed_node_leaves_the_model_detachable(
    start_node, node, pool, streamer, resident, model
):
    with (
        model.blocks[0][1].register_forward_hook(lambda *_: node.kill()),
        pytest.raises(towline.ConnectionError, match=f"cannot load the block.*{node.address}"),
    ):
        model(X)
    with pytest.warns(RuntimeWarning, match="left on the meta device"):
        streamer.detach()
    assert model.blocks[0][0].weight.is_meta

    start_node(listen=node.address)
    pool.publish("stack", resident.state_dict())
    assert torch.equal(pool.pull("stack", into=model)(X), resident(X))


@pytest.mark.usefixtures("over_tcp")
def test_a_frozen_node_is_an_error_and_streaming_resumes_after_it(node, resident, model):
    pool = towline.Pool(node.address, peer_timeout=1, connect_timeout=1)
    pool.publish("stack", resident.state_dict())
    towline.offload(model, source=pool["stack"])
    node.freeze()
    with pytest.raises(towline.ConnectionError, match=f"{node.address}: the peer was silent"):
        model(X)
    node.thaw()
    assert torch.equal(model(X), resident(X))


def test_choosing_blocks(resident, model):
    for blocks in ("blocks", model.blocks, ["blocks.2", model.first]):
        with towline.offload(model, blocks=blocks):
            assert torch.equal(model(X), resident(X))
    for blocks, cause in [
        (["blocks.9"], "'blocks.9' is not a submodule"),
        (["blocks"], "never called"),
        (["blocks.0", "blocks.0.0"], "lies inside"),
    ]:
        with pytest.raises(towline.InvalidArgumentError, match=cause):
            towline.offload(model, blocks=blocks)
    with pytest.raises(towline.InvalidArgumentError, match="no repeated blocks"):
        towline.offload(nn.Linear(2, 2))
    with pytest.raises(towline.InvalidArgumentError, match="needs a source"):
        towline.offload(Stack().to("meta"))


@pytest.mark.parametrize("view", [torch.t, lambda weight: weight[:2]])
def test_a_reshaped_placeholder_is_refused_and_loses_nothing(resident, model, view):
    streamer = towline.offload(model)
    weight = model.blocks[1][0].weight
    weight.data = view(weight.data)
    with pytest.raises(towline.Error, match=r"'blocks\.1\.0\.weight' was changed"):
        model(X)
    assert torch.equal(model(X), resident(X))
    weight.data = view(weight.data)
    with pytest.warns(RuntimeWarning, match="was changed"):
        streamer.detach()
    assert_same(model.state_dict(), resident.state_dict())


@pytest.mark.usefixtures("over_tcp")
def test_a_signal_handler_may_call_the_streamer(node, streamer, resident, model):
    seen = []

    def handler(*_):
        try:
            seen.append(streamer.stats()["blocks"])
            streamer.detach()
        except towline.Error as error:
            seen.append(str(error))
        node.thaw()

    node.freeze()
    before = signal.signal(signal.SIGUSR1, handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    assert torch.equal(model(X), resident(X))
    signal.signal(signal.SIGUSR1, before)
    assert seen == [4, "this thread is already waiting in the streamer"]


def test_autocast_keeps_no_copy_of_the_blocks(streamer, resident, model):
    class Casts(TorchDispatchMode):
        made = ()

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            if function is torch.ops.aten._to_copy.default and result.shape == (64, 8):
                self.made += (StorageWeakRef(result.untyped_storage()),)
            return result

    with torch.no_grad(), torch.autocast("cpu"):
        with Casts() as casts:
            output = model(X)
        assert [cast.expired() for cast in casts.made] == [True]
        assert torch.equal(output, resident(X))


def test_a_model_that_came_on_meta_goes_back_there_with_its_ties(resident):
    with towline.meta_parameters():
        model = Stack().eval()
        model.blocks[0][2].bias = model.blocks[1][2].bias = nn.Parameter(torch.zeros(8))
    resident.blocks[1][2].bias = resident.blocks[0][2].bias
    state = resident.state_dict()
    del state["blocks.1.2.bias"]
    with towline.offload(model, source=state):
        assert torch.equal(model(X), resident(X))
    assert model.blocks[0][0].weight.is_meta


def test_a_source_with_more_blocks_gets_a_warning(resident, model, capfd):
    towline.offload(model, source=resident.state_dict() | {"extra": X}).detach()
    assert capfd.readouterr().err == ""
    del model.blocks[3]
    towline.offload(model, source=resident.state_dict())
    assert "'blocks.3.0.weight', which the model has no place for" in capfd.readouterr().err
