"""Tests `torch.compile` on a streamed model, against the resident model compiled in one piece."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from launching import run_script
from models import Stack, X, build, gradients, run
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import towline

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
SOURCES = ["host", *(pytest.param(each, marks=pytest.mark.full) for each in ("mapping", "pool"))]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(8))
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(x * self.gain).tanh()


def in_order(model, x):
    for block in model.blocks:
        x = block(x)
    return x


class Net(nn.Module):
    """A model of equal blocks, which `body` runs."""

    def __init__(self, body=in_order, depth=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = body
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        return self.body(self, self.first(x))


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def stream(request):
    """Returns a function that gives a streamed copy of a model, and its streamer."""

    def stream(resident, source="mapping"):
        model, state = copy.deepcopy(resident), copy.deepcopy(resident.state_dict())
        if source == "pool":
            pool = request.getfixturevalue("pool")
            pool.publish("m", state)
            state = pool["m"]
        return model, towline.offload(model, None if source == "host" else state)

    return stream


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def graphs():
    return counters["stats"]["unique_graphs"]


def runs(streamer):
    stats = streamer.stats()
    assert stats["bytes_written_back"] == 0
    assert all(each["fetches"] > 0 for each in stats["by_block"].values() if each["runs"])
    return [each["runs"] for each in stats["by_block"].values()]


def compile_in_place(model):
    model.compile(backend="eager", fullgraph=True)
    return model


def compile_forward(model):
    model.forward = compiled(model.forward, "eager")
    return model


WAYS = {
    "wrapper": compiled,
    "in place": compile_in_place,
    "forward": compile_forward,
    "function": lambda model: compiled(lambda x: model(x) + 0, "eager"),
}
# The default run tries some tests with the first and the last way alone.
MAIN_WAYS = [
    pytest.param(way, id=name, marks=() if name in ("wrapper", "function") else pytest.mark.full)
    for name, way in WAYS.items()
]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@torch.no_grad()
def test_a_model_is_streamed_and_compiled_once(stream, source, way):
    model, streamer = stream(Net(), source)
    call = way(model)
    for _ in range(3):
        assert_close(call(X), Net()(X))
    assert (runs(streamer), graphs()) == ([3, 3, 3], 1)
    with torch.compiler.set_stance("force_eager"):
        call(X)
    assert_close(call(X), Net()(X))
    assert (runs(streamer), graphs()) == ([5, 5, 5], 1)


@pytest.mark.parametrize("way", MAIN_WAYS)
@torch.no_grad()
def test_a_model_may_be_compiled_before_offload_and_run_after_detach(way):
    model = Net()
    call = way(model)
    expected = call(X)
    for _ in range(2):
        with towline.offload(model, Net().state_dict()) as streamer:
            assert_close(call(X), expected)
            assert runs(streamer) == [1, 1, 1]
        assert_close(call(X), expected)
    assert graphs() == 2


@pytest.mark.parametrize("way", MAIN_WAYS)
@torch.no_grad()
def test_models_of_one_class_share_a_graph_but_not_with_a_resident_one(stream, way):
    for seed, source in enumerate(["mapping", "pool", "mapping"]):
        expected = way(Net(seed=seed))(X)
        model, streamer = stream(Net(seed=seed), source)
        assert_close(way(model)(X), expected)
        assert runs(streamer) == [1, 1, 1]
    assert graphs() == 2


@torch.no_grad()
def test_one_graph_runs_two_streamed_models(stream):
    (first, one), (second, other) = stream(Net()), stream(Net(seed=1), "host")
    assert_close(compiled(lambda x: first(second(first(x))))(X), Net()(Net(seed=1)(Net()(X))))
    assert (runs(one), runs(other)) == ([2, 2, 2], [1, 1, 1])


@torch.no_grad()
def test_a_method_that_is_compiled_inside_an_eager_call_is_compiled_once(stream):
    model, streamer = stream(Net(compiled(in_order)))
    for _ in range(2):
        assert_close(model(X), Net()(X))
    assert (runs(streamer), graphs()) == ([2, 2, 2], 1)


@pytest.mark.parametrize("way", MAIN_WAYS)
@torch.no_grad()
def test_an_update_compiles_nothing(stream, way):
    model, streamer = stream(Net())
    call = way(model)
    call(X)
    streamer.update(Net(seed=1).state_dict())
    assert_close(call(X), Net(seed=1)(X))
    with ThreadPoolExecutor() as elsewhere:
        elsewhere.submit(streamer.update, Net(seed=2).state_dict()).result()
    assert_close(call(X), Net(seed=2)(X))
    assert graphs() == 1


class WithScale(Net):
    """A model whose loader sets a number, which Dynamo takes as a constant."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.scale = seed + 2.0

    def get_extra_state(self):
        return torch.tensor(self.scale)

    def set_extra_state(self, state):
        self.scale = state.item()

    def forward(self, x):
        return super().forward(x) * self.scale


def update_elsewhere(streamer, seed):
    with ThreadPoolExecutor() as elsewhere:
        elsewhere.submit(streamer.update, WithScale(seed).state_dict()).result()


@pytest.mark.parametrize("trains", [False, True])
def test_a_call_sees_an_updates_weights_and_attributes_together(stream, trains):
    model, streamer = stream(WithScale())
    call = WAYS["function"](model)
    with torch.set_grad_enabled(trains):
        call(X)
        update_elsewhere(streamer, 1)
        result = call(X)
    assert_close(result, WithScale(1)(X))
    if trains:
        result.sum().backward()


@torch.no_grad()
def test_a_function_that_is_compiled_for_each_call_gets_an_update_with_attributes(stream):
    model, streamer = stream(WithScale())
    update_elsewhere(streamer, 1)
    for seed in (0, 1):
        assert_close(WAYS["function"](model)(X), WithScale(seed)(X))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
@torch.no_grad()
def test_a_copy_of_a_streamed_model_is_a_resident_one_to_dynamo(stream, duplicate):
    call = compiled(lambda model: model(X), "eager")
    model, original = stream(Net(), "host")
    expected = call(Net())
    assert_close(call(model), expected)
    model = duplicate(model)
    assert_close(call(model), expected)
    with towline.offload(model) as streamer:
        assert_close(call(model), expected)
        assert (runs(original), runs(streamer)) == ([1, 1, 1], [1, 1, 1])


@torch.no_grad()
def test_equal_blocks_are_compiled_once_and_unequal_ones_each(stream):
    pieces = []

    def backend(graph, _inputs):
        pieces.append(graph)
        return graph

    assert_close(compiled(stream(Net(depth=12))[0], backend)(X), Net(depth=12)(X))
    assert len(pieces) == 2

    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale

    resident = nn.Sequential(*(Scaled(8, 8) for _ in range(4)))
    for block, scale in zip(resident, [2, 3, 2, 2.5], strict=True):
        block.scale = scale
    assert_close(compiled(stream(resident)[0], backend)(X), resident(X))
    assert len(pieces) == 2 + 3


@torch.no_grad()
def test_blocks_may_be_repeated_and_skipped(stream):
    resident = Stack().eval()
    model, streamer = stream(resident)
    assert_close(compiled(model)(X, (3, 0, 0, 2)), resident(X, (3, 0, 0, 2)))
    assert runs(streamer) == [2, 0, 1, 1]


def each_checkpointed(model, x):
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def all_checkpointed(model, x):
    return checkpoint(lambda x: in_order(model, x.sin()), x, use_reentrant=False).cos()


def in_place(model, x):
    total = x * 0
    head = total[:, :2]
    for block in model.blocks:
        total += block(x)
        head.mul_(2)
    return total.unsqueeze_(0)


def with_views(model, x):
    shape, halves, wide = x.shape, x.chunk(2, 1), x.sum(1, keepdim=True).expand(-1, 8)
    part = torch.cat([x, x], 1).sin()[:, :8]
    return (in_order(model, x) * wide + part).view(shape) + torch.cat(halves[::-1], 1)


def in_modes(model, x):
    with torch.no_grad():
        target = model.blocks[0](x)
    with torch.autocast("cpu", torch.bfloat16):
        x = model.blocks[1](x)
    return model.blocks[2](x) * target


def with_chosen_rows(model, x):
    rows = x[x[:, 0] > x[:, 0].mean()]
    return in_order(model, rows).sum(0) + x


BODIES = [in_order, each_checkpointed, all_checkpointed, in_place, with_views, in_modes]


def check_training(stream, body, backend, source="host", sizes=(5, 5), **options):
    resident = Net(body)
    model, streamer = stream(resident, source)
    # Inductor rounds to bfloat16 only what it stores, and a cut makes it store more.
    tolerance = {"rtol": 1e-2, "atol": 1e-3} if (body, backend) == (in_modes, "inductor") else {}
    for rows in sizes:
        x, results = torch.randn(rows, 8), []
        for each in (resident, model):
            results.append(compiled(each, backend, **options)(x))
            results[-1].square().mean().backward()
        assert_close(results[1], results[0], **tolerance)
        assert_close(gradients(model), gradients(resident), **tolerance)
        if source == "host":
            for each in (resident, model):
                torch.optim.SGD(each.parameters(), 1e-3).step()
    assert graphs() == 2
    return runs(streamer)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("body", BODIES)
def test_training_equals_the_resident_models(stream, body, backend):
    expected = {all_checkpointed: [6, 6, 6], in_modes: [2, 4, 4]}.get(body, [4, 4, 4])
    assert check_training(stream, body, backend) == expected


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("body", [each_checkpointed, all_checkpointed, in_place, with_views])
@pytest.mark.full
def test_backward_from_a_pool_with_dynamic_shapes(stream, body, backend):
    assert min(check_training(stream, body, backend, "pool", (5, 7, 3), dynamic=True)) >= 6


@pytest.mark.parametrize("backend", BACKENDS)
def test_sizes_may_be_dynamic_or_depend_on_data(stream, backend):
    counts = check_training(stream, with_chosen_rows, backend, "mapping", (9, 12), dynamic=True)
    assert counts == [4, 4, 4]


def test_kernels_that_take_writable_pointers_cause_no_write_back(stream):
    """The backend stands in for inductor, whose kernels take such a pointer to every input."""
    from torch._dynamo.backends.common import aot_autograd

    def taking_pointers(graph, _inputs):
        def call(inputs):
            assert all(each.data_ptr() for each in inputs)
            return graph(*inputs)

        call._boxed_call = True
        return call

    assert check_training(stream, in_order, aot_autograd(fw_compiler=taking_pointers)) == [4, 4, 4]


@pytest.mark.parametrize("backend", ["eager", *BACKENDS])
@pytest.mark.parametrize("edited", [lambda gain: gain, lambda gain: gain.data], ids=["", "data"])
@torch.no_grad()
def test_a_block_that_edits_its_weight_is_written_back(stream, backend, edited):
    class Editing(Block):
        def forward(self, x):
            edited(self.gain).mul_(0.5)
            return super().forward(x)

    resident = nn.Sequential(*(Editing() for _ in range(3)))
    model, _ = stream(resident, "host")
    for _ in range(3):
        assert_close(compiled(model, backend)(X), resident(X))
    assert_close(model.state_dict(), resident.state_dict())


def test_an_edit_in_a_recomputation_that_a_compiled_backward_starts_is_written_back():
    class Editing(Block):
        def forward(self, x):
            self.gain.data.mul_(0.5)
            return super().forward(x)

    resident = nn.Sequential(Editing(), Editing(), Editing(), Block())
    towline.offload(model := copy.deepcopy(resident), blocks="")

    def train(blocks, last):
        checkpoint(lambda x: last(blocks[:3](x)), X, use_reentrant=False).sum().backward()

    train(resident, resident[3])
    train(model, compiled(lambda x: model[3](x)))
    assert_close(model.state_dict(), resident.state_dict())


@pytest.mark.parametrize("backend", BACKENDS)
def test_adamw_trains_with_gradients_in_host_memory(backend):
    resident, model = Net(depth=6), Net(depth=6)
    streamer = towline.offload(model, budget=2000)
    assert any(each["streamed"] for each in streamer.stats()["by_block"].values())
    for each in (resident, model):
        call, optimizer = compiled(each, backend), torch.optim.AdamW(each.parameters(), eps=1e-4)
        for _ in range(3):
            optimizer.zero_grad()
            for x in (X, -X):
                call(x).square().mean().backward()
            optimizer.step()
    # Towline's host memory cannot be resized.
    assert not any(each.grad.untyped_storage().resizable() for each in model.parameters())
    assert_close(gradients(model), gradients(resident))
    assert_close(model.state_dict(), resident.state_dict())
    assert graphs() == 2


def test_deferred_layers_compile_and_make_their_gradients_at_once():
    resident, queue = Net(), towline.WorkQueue()
    model = towline.DeferredLinear.convert(Net(), queue)
    towline.offload(model, deferred=queue)
    for call in (resident, compiled(model, "eager")):
        call(X).sum().backward()
    assert queue.empty()
    assert_close(gradients(model), gradients(resident))


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_a_block_that_is_a_compiled_wrapper_is_read_in_place_or_named(backend):
    def wrapped():
        model = Net()
        model.blocks = nn.ModuleList(compiled(each, "eager") for each in model.blocks)
        return model

    towline.offload(model := wrapped())
    assert_close(compiled(model, backend)(X), Net()(X))
    towline.offload(model := wrapped(), wrapped().state_dict())
    assert_close(model(X), Net()(X))
    with pytest.raises(RuntimeError, match=r"'blocks\.\d'"):
        compiled(model, backend)(X)


def whole(model, **options):
    return torch.compile(model, fullgraph=True, **options)


def block_by_block(model, **options):
    for block in model.blocks:
        block.compile(fullgraph=True, **options)
    return model


@pytest.mark.parametrize("way", [whole, block_by_block])
def test_a_backend_cannot_turn_cuda_graphs_on_for_a_streamed_model(stream, way):
    from torch._inductor import config

    def backend(graph, _inputs):
        with config.patch({"triton.cudagraphs": True}):
            seen.add(config.triton.cudagraphs)
        return graph

    with config.patch({"triton.cudagraphs": True}):
        for model, expected in ((stream(Net())[0], False), (Net(), True)):
            seen = set()
            way(model, backend=backend)(X)
            assert (seen, config.triton.cudagraphs) == ({expected}, True)
    with pytest.raises(Exception, match='"cudagraphs" cannot run a streamed model'):
        way(stream(Net())[0], backend="cudagraphs")(X)


@pytest.mark.full
@pytest.mark.parametrize("way", [whole, block_by_block])
def test_reduce_overhead_tries_cuda_graphs_only_for_a_resident_model(stream, way):
    """Inductor counts each graph that it would have recorded if it were on a GPU."""
    resident = Net()
    model, _ = stream(resident, "host")
    for each in (model, resident):
        way(each, mode="reduce-overhead")(X).sum().backward()
        assert bool(counters["inductor"]["cudagraph_skips"]) == (each is resident)
    assert_close(gradients(model), gradients(resident))


def test_a_backend_may_choose_other_strides_for_a_result(stream):
    def backend(graph, examples):
        strides = [each.stride() for each in examples]

        def call(*inputs):
            assert [each.stride() for each in inputs] == strides
            return [each.contiguous() for each in graph(*inputs)]

        return call

    resident = Net(with_views)
    model, _ = stream(resident)
    compiled(model, backend)(X).sum().backward()
    resident(X).sum().backward()
    assert_close(gradients(model), gradients(resident))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("source", ["host", "pool"])
def test_a_weight_may_be_used_outside_its_block(stream, source, backend):
    def body(model, x):
        x = x @ model.blocks[2].linear.weight.t()
        return in_order(model, x) * model.blocks[0].gain

    assert min(check_training(stream, body, backend, source)) >= 4


def test_an_error_in_a_block_ends_its_run_and_restores_the_modes():
    class Picking(Block):
        def forward(self, x, rows):
            return super().forward(x)[rows]

    def call(rows):
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            return blocks[1](blocks[0](X, torch.arange(5)), rows)

    blocks = nn.ModuleList([Picking(), Picking()])
    expected = call(torch.tensor([1, 2]))
    towline.offload(blocks, copy.deepcopy(blocks.state_dict()))
    with pytest.raises(IndexError):
        compiled(call)(torch.tensor([1, 99]))
    assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)
    with pytest.raises(RuntimeError, match="'1'"):
        blocks[1].gain.sum()
    assert_close(compiled(call)(torch.tensor([1, 2])), expected)
    assert graphs() == 1


@torch.no_grad()
@pytest.mark.full
def test_a_lost_source_fails_the_call_with_towlines_error(stream, node):
    model, _ = stream(Net(depth=5), "pool")
    call = compiled(model)
    call(X)
    node.kill()
    with pytest.raises(towline.Error, match="blocks"):
        call(X)


@torch.no_grad()
def test_a_block_where_no_cut_is_possible_breaks_the_graph(stream):
    def body(model, x):
        return torch.vmap(lambda row: in_order(model, row))(x)

    model, streamer = stream(Net(body))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="streamed block cannot be compiled"):
        compiled(model)(X)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="streamed block cannot be exported"):
        torch.export.export(stream(Net())[0], (X,), strict=True)
    assert_close(torch.compile(model, backend="eager")(X), Net()(X))
    assert runs(streamer) == [1, 1, 1]


@pytest.mark.parametrize("way", [compile_forward, compile_in_place])
@torch.no_grad()
def test_blocks_may_be_compiled_one_by_one(stream, way):
    model, streamer = stream(Net())
    for block in model.blocks:
        way(block)
    for _ in range(2):
        assert_close(model(X), Net()(X))
    assert (runs(streamer), graphs()) == ([2, 2, 2], 1)


@torch.no_grad()
def test_a_graph_keeps_neither_the_model_nor_its_streamer_alive(stream):
    model, streamer = stream(Net())
    compiled(model)(X)
    references = weakref.ref(model), weakref.ref(streamer)
    del model, streamer
    gc.collect()
    gc.collect()
    assert [each() for each in references] == [None, None]


@pytest.mark.full
def test_streaming_does_not_import_dynamo():
    run_script("""
        import sys, torch, towline
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        towline.offload(model)
        model(torch.ones(4))
        assert "torch._dynamo" not in sys.modules
    """)


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "flux"])
@torch.no_grad()
def test_real_models_run_with_inductor(stream, name):
    resident = build(name).float()
    model, streamer = stream(resident, "pool")
    model.compile(fullgraph=True)
    for _ in range(2):
        assert_close(run(model), run(resident))
    assert (set(runs(streamer)), graphs()) == ({2}, 1)


@pytest.mark.full
@pytest.mark.parametrize("checkpointing", [False, True])
def test_llama_trains_with_inductor(stream, checkpointing, monkeypatch):
    # The attention of transformers sets a variable, which Dynamo would refuse in a checkpoint.
    monkeypatch.setattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True)
    resident = build("llama").float().train()
    if checkpointing:
        resident.gradient_checkpointing_enable({"use_reentrant": False})
        resident.disable_input_require_grads()
    model, streamer = stream(resident, "host")
    for each in (resident, model):
        each.compile(fullgraph=True)
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            run(each).square().mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), resident.state_dict())
    assert (runs(streamer), graphs()) == ([6, 6, 6], 2)


def check_decoding(resident, model, streamer):
    """Generates with a growing cache, which must need no more graphs than the resident model."""
    ids = torch.arange(1, 8)[None]
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    logits, counts = [], []
    for each in (resident, model):
        torch.compiler.reset()
        counters.clear()
        each.forward = compiled(each.forward, "inductor")
        logits.append(each.generate(ids, **options).logits)
        counts.append(graphs())
    assert_close(logits[1], logits[0], atol=1e-3, rtol=1e-4)
    assert (set(runs(streamer)), counts[1]) == ({6}, counts[0])


@pytest.mark.full
def test_gpt2_decodes_with_a_cache(stream):
    resident = build("gpt2")
    check_decoding(resident, *stream(resident, "pool"))


@pytest.mark.full
def test_smollm2_gives_the_resident_models_logits(stream):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        resident = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip("cannot download SmolLM2")
    model, streamer = stream(resident, "pool")
    call, ids = compiled(model, "inductor"), torch.arange(1, 17)[None]
    with torch.no_grad():
        eager, exact = resident(ids).logits, resident.double()(ids).logits
        for _ in range(2):
            error, rounding = ((each - exact).abs().max() for each in (call(ids).logits, eager))
            assert error < 4 * rounding
    assert (set(runs(streamer)), graphs()) == ({2}, 1)
    assert counters["aot_autograd"]["total"] <= 4
