"""Tests streaming a model for inference: its sources, its failures and its end."""

import copy
import gc
import io
import os
import pickle
import re
import signal
import threading
import weakref

import diffusers
import pytest
import torch
from launching import logged, torchrun
from models import NAMES, Stack, X, build, run
from tensors import assert_same
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import towline


@pytest.fixture
def streamer(pool, resident, model):
    pool.publish("stack", resident.state_dict())
    return towline.offload(model, source=pool["stack"])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_on_meta_equals_the_resident_one(start_node, tmp_path, name, mode):
    resident = build(name)
    resident.save_pretrained(tmp_path)
    pool = towline.Pool(start_node(f"m={tmp_path}").address)
    with towline.meta_parameters():
        model = build(name)
    parameters = list(model.parameters())
    assert all(parameter.is_meta for parameter in parameters)

    streamer = towline.offload(model, source=pool["m"])
    ids = torch.randint(60, (2, 7))
    with mode():
        for _ in range(3):
            assert torch.equal(model(ids).logits, resident(ids).logits)
    stats = streamer.stats()
    assert (stats["blocks"], stats["slots"]) == (resident.config.num_hidden_layers, 2)
    # The second of three blocks has a slot to itself, and so is fetched only once.
    assert stats["fetches"] == 3 * stats["blocks"] - (2 if stats["blocks"] == 3 else 0)

    streamer.detach()
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_same(model.state_dict(), resident.state_dict())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("source", ["host", "tensors", "pool", "cache", "published", "budget"])
@torch.no_grad()
def test_real_models_are_bit_equal_from_each_source(pool, name, source):
    resident, model = build(name), build(name)
    pool.publish("m", resident.state_dict())
    size = pool["m"].nbytes
    options = {
        "host": {},
        "tensors": {"source": resident.state_dict()},
        "pool": {"source": pool["m"]},
        "cache": {"source": pool["m"], "host_budget": size // 2},
        "published": {"publish": (pool, "again")},
        "budget": {"source": pool["m"], "budget": size * 9 // 10},
    }[source]
    if "source" in options:
        with towline.meta_parameters():
            model = build(name)
    streamer = towline.offload(model, **options)
    for _ in range(2):
        assert torch.equal(run(model), run(resident))
    stats = streamer.stats()
    assert stats["fetches"] > 0
    assert stats["bytes_written_back"] == 0
    assert {each["runs"] for each in stats["by_block"].values()} == {2}
    assert_same(model.state_dict(), resident.state_dict())
    streamer.detach()
    assert_same(model.state_dict(), resident.state_dict())


def test_sharded_and_distributed_tensors_on_three_ranks(root):
    tests = root / "tests/python/offload/offload_on_ranks.py"
    printed = torchrun("-m", "pytest", "-qx", "-p", "no:cacheprovider", tests, timeout=600)
    assert len(re.findall(r"\d+ passed", printed)) == 3, printed


def test_an_encoder_and_a_looping_decoder_generate_the_same(pool):
    resident, model = build("t5"), build("t5")
    streamer = towline.offload(model, publish=(pool, "t5"))
    how = {"inputs": torch.randint(60, (2, 7)), "min_new_tokens": 6, "max_new_tokens": 6}
    assert torch.equal(model.generate(**how), resident.generate(**how))
    assert [each["runs"] for each in streamer.stats()["by_block"].values()] == [1] * 3 + [6] * 3


def test_a_buffer_that_no_checkpoint_holds_is_named():
    with torch.device("meta"):
        model = build("llama")
    with pytest.raises(towline.InvalidArgumentError, match=r"inv_freq.*meta_parameters"):
        towline.offload(model, source=build("llama").state_dict())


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
        lambda: torch.save(model.state_dict(keep_vars=True), io.BytesIO()),
        lambda: towline.Arena.pack(model.blocks[1][0].state_dict()),
        lambda: copy.deepcopy(model),
        lambda: towline.offload(model),
    ]:
        with pytest.raises((RuntimeError, towline.Error), match=r"'blocks\.\d' is offloaded"):
            use()
    assert torch.equal(model(X), resident(X))


@pytest.mark.parametrize("source", ["host", "pool"])
def test_new_data_and_new_views_are_kept(pool, resident, model, source, caplog):
    streamer = towline.offload(model, publish=(pool, "m") if source == "pool" else None)
    for stack in (model, resident):
        stack.blocks[2][0].weight.data = torch.ones(64, 8)
        stack.blocks[1][2].bias.data = stack.blocks[1][2].bias.data[3:4].expand(8)
        stack.blocks[3][0].weight = nn.Parameter(torch.ones(32, 8))
        # An adapter wraps a layer like this.
        stack.blocks[0][2] = nn.Sequential(stack.blocks[0][2])
    assert torch.equal(model(X), resident(X))
    assert len(logged(caplog, "'blocks.2.0.weight' was given new data")) == 1
    assert_same(model.state_dict(), resident.state_dict())
    streamer.detach()
    assert_same(model.state_dict(), resident.state_dict())


def test_a_model_in_host_memory_is_loaded_saved_and_copied_as_any_other(resident, model, tmp_path):
    streamer = towline.offload(model)
    model(X)
    other = Stack().eval()
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(X), other(X))
    towline.save(model.state_dict(), tmp_path)
    assert_same(towline.load(tmp_path), other.state_dict())

    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    runs = streamer.stats()["runs"]
    model.load_state_dict(resident.state_dict())
    assert all(torch.equal(twin(X), other(X)) for twin in twins)
    assert streamer.stats()["runs"] == runs


@pytest.mark.parametrize("source", ["host", "pool"])
def test_detach_gives_each_tensor_its_own_storage_and_its_strides(pool, model, source):
    block = model.blocks[2]
    block[0].weight.data = torch.randn(64, 20)[:, 3:11]
    block[2].weight.data = torch.randn(64, 8).t()
    block[1].bias = block[0].bias
    before = {name: (each.clone(), each.stride()) for name, each in model.state_dict().items()}
    towline.offload(
        model,
        publish=(pool, "m") if source == "pool" else None,
        adjacent=[("3.0.weight", "3.2.weight")],
    ).detach()

    assert block[1].bias is block[0].bias
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, before[name][0])
        assert (tensor.stride(), tensor.storage_offset()) == (before[name][1], 0)
        assert tensor.untyped_storage().resizable()
    tensors = [*model.parameters(), *model.buffers()]
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)


def test_a_dropped_model_is_freed_with_its_streamer(pool):
    model = Stack()
    streamer = weakref.ref(towline.offload(model, publish=(pool, "m")))
    output = model(X)
    assert streamer() is not None
    del model
    gc.collect()
    assert streamer() is None
    with pytest.raises(RuntimeError, match=r"is offloaded|meta"):
        output.sum().backward()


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


@pytest.mark.parametrize("when", ["between passes", "during a pass", "from another thread"])
def test_an_update_comes_whole_between_two_passes(pool, resident, model, when):
    pool.publish("stack", resident.state_dict())
    streamer = towline.offload(model, pool["stack"], budget=12000, host_budget=2500)
    newer = Stack().eval()
    pool.publish("stack", newer.state_dict())

    def update(*_):
        streamer.update(pool["stack"])

    def update_elsewhere(*_):
        thread = threading.Thread(target=update)
        thread.start()
        thread.join()

    hook = {"during a pass": update, "from another thread": update_elsewhere}.get(when)
    with model.first.register_forward_hook(hook or (lambda *_: None)):
        stale = model(X)
    assert torch.equal(stale, resident(X))
    assert streamer.version == 1
    if hook is None:
        update()
        assert_same(model.state_dict(), newer.state_dict())
    assert torch.equal(model(X), newer(X))
    assert streamer.version == 2
    with pytest.raises(towline.InvalidArgumentError, match="updated between a forward pass and"):
        stale.sum().backward()


def test_an_update_that_is_still_waiting_is_made_by_detach(streamer, model):
    newer = Stack().state_dict()
    with model.first.register_forward_hook(lambda *_: streamer.update(newer)):
        model(X)
    streamer.detach()
    assert_same(model.state_dict(), newer)


@pytest.mark.usefixtures("over_tcp")
def test_no_pass_runs_on_half_an_update(start_node, streamer, resident, model):
    with pytest.raises(towline.NotFoundError, match="no tensor"):
        streamer.update({"other": X})
    assert torch.equal(model(X), resident(X))

    doomed = start_node()
    other = towline.Pool(doomed.address)
    other.publish("m", Stack().state_dict())
    weights = other["m"]
    doomed.kill()
    for call in (lambda: streamer.update(weights), lambda: model(X)):
        with pytest.raises(towline.ConnectionError):
            call()
    with pytest.raises(towline.IncompleteError, match="mix two versions"):
        model.blocks[0](X)
    streamer.update(resident.state_dict())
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
    with pytest.raises(towline.ConnectionError, match=r"cannot load the block 'blocks\.0'"):
        model.state_dict()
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


def test_a_block_that_is_in_the_model_twice_is_streamed(pool, resident):
    resident.blocks[3] = resident.blocks[1]
    model = copy.deepcopy(resident)
    streamer = towline.offload(model, publish=(pool, "m"))
    assert torch.equal(model(X), resident(X))
    assert streamer.stats()["by_block"]["blocks.1"]["streamed"]
    assert_same(model.state_dict(), resident.state_dict())


def test_weights_that_are_used_outside_their_block_stay_resident(pool, resident, model):
    towline.offload(model, publish=(pool, "m"), resident=["1.bias", "blocks.3.0"])
    assert torch.equal(model.blocks[3][0](X), resident.blocks[3][0](X))
    assert torch.equal(model.blocks[0][1].bias, resident.blocks[0][1].bias)
    with pytest.raises(RuntimeError, match=r"is offloaded.*`resident`"):
        model.blocks[2][0](X)
    with pytest.raises(towline.NotFoundError, match="no tensor's name has 'lock' in it"):
        towline.offload(resident, resident="lock")

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 3, "sample_size": 4}
    dit = diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=5).eval()
    inputs = torch.randn(1, 4, 4, 4), torch.tensor([3]), torch.tensor([1])
    expected = dit(*inputs).sample
    towline.offload(dit, publish=(pool, "dit"))
    assert torch.equal(dit(*inputs).sample, expected)


def test_a_load_or_update_that_cannot_work_changes_nothing(streamer, resident, model):
    with pytest.raises(towline.InvalidArgumentError, match=r"cannot load into 'blocks\.0.*update"):
        model.load_state_dict(Stack().state_dict())
    model.load_state_dict(resident.first.state_dict(prefix="first."), strict=False)
    for stack in (model, resident):
        stack.first.bias.data = torch.ones(1)
    with pytest.raises(towline.MismatchError, match=r"first\.bias"):
        streamer.update(Stack().state_dict())
    assert torch.equal(model(X), resident(X))


def test_a_tensor_that_the_library_would_initialise_is_missing():
    state = {
        name.replace("lm_head", "out"): each for name, each in build("llama").state_dict().items()
    }
    with pytest.raises(towline.NotFoundError, match=r"no tensor 'lm_head\.weight'"):
        towline.offload(build("llama"), state)


def test_compiled_blocks_are_streamed(streamer, resident, model):
    for block in model.blocks:
        block.compile(backend="eager")
    assert torch.equal(model(X), resident(X))
    assert streamer.stats()["runs"] == 4


def test_choosing_blocks(resident, model):
    every = [f"blocks.{index}" for index in range(4)]
    for blocks, paths in [
        ("blocks", every),
        (model.blocks, every),
        (["blocks.2", model.first], ["blocks.2", "first"]),
    ]:
        with towline.offload(model, blocks=blocks) as streamer:
            assert torch.equal(model(X), resident(X))
            assert (streamer.blocks, streamer.stats()["runs"]) == (paths, len(paths))
    for blocks, cause in [
        (["blocks.9"], "'blocks.9' is not a submodule"),
        (["blocks"], "never called"),
        ([[1]], "a submodule or its path"),
        (["blocks.0", "blocks.0.0"], "lies inside"),
    ]:
        with pytest.raises(towline.InvalidArgumentError, match=cause):
            towline.offload(model, blocks=blocks)
    with pytest.raises(towline.InvalidArgumentError, match="no repeated blocks"):
        towline.offload(nn.Linear(2, 2))
    with pytest.raises(towline.InvalidArgumentError, match="needs a source"):
        towline.offload(Stack().to("meta"))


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


class Peeking(Stack):
    """A model that uses a block's weight before the block runs, and doubles another's once."""

    doubled = False

    def forward(self, x):
        if not self.doubled:
            self.doubled = self.blocks[3][2].bias.data.mul_(2) is not None
        assert self.blocks[0][0].weight.dtype == x.dtype
        return super().forward(x) + x @ self.blocks[1][2].weight.detach()[:, :1]


@torch.no_grad()
def test_a_weight_that_a_pass_uses_outside_its_block_becomes_resident(pool, caplog):
    resident, newer = Peeking().eval(), Peeking().eval()
    streamer = towline.offload(model := copy.deepcopy(resident), publish=(pool, "m"))
    before = streamer.stats()["resident_bytes"]
    for _ in range(3):
        assert torch.equal(model(X), resident(X))
    assert streamer.stats()["resident_bytes"] - before == 4 * (8 + 8 * 4)
    assert len(logged(caplog, "'blocks.3.2.bias' is used outside its block")) == 1
    assert {type(each) for each in model.parameters()} == {nn.Parameter}

    newer.doubled = True
    streamer.update(newer.state_dict())
    assert torch.equal(model(X), newer(X))
    streamer.detach()
    assert_same(model.state_dict(), newer.state_dict())


def test_a_state_dict_is_filled_past_entries_that_hooks_add_elsewhere():
    def make():
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))

    model, truth = make(), make().state_dict()
    for block in model:
        block.register_state_dict_post_hook(
            lambda _module, state, prefix, _metadata: state.update({f"note.{prefix}": 1})
        )
    with towline.offload(model, truth, strict=False):
        assert_same(
            {k: v for k, v in model[3].state_dict().items() if k != "note."},
            {"weight": truth["3.weight"], "bias": truth["3.bias"]},
        )
        for _ in range(2):
            state = model.state_dict()
            assert_same({name: state[name] for name in truth}, truth)
