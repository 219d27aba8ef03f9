"""A request sees one version, whoever changes the weights and on whichever threads it runs."""

import concurrent.futures
import contextlib
import copy
import inspect
import multiprocessing
import pickle
import random
import subprocess
import sys
import textwrap
import threading
import time

import diffusers
import pytest
import torch
import transformers
from torch import nn

import towline
from towline import Reloader
from towline._storage.aliases import watch_data_aliases

X = torch.ones(1, 4)


class Layer(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight = nn.Parameter(torch.full((64,), float(value)), requires_grad=False)

    def forward(self):
        time.sleep(0)
        return set(self.weight.tolist())


class Model(nn.Module):
    """A model whose call returns the set of the values that it saw."""

    def __init__(self, value=0):
        super().__init__()
        self.first, self.last = Layer(value), Layer(value)
        self.blocks = nn.ModuleList(Layer(value) for _ in range(3))

    def forward(self, between=lambda: None, call=lambda module: module()):
        seen = call(self.first)
        between()
        return seen.union(*map(call, self.blocks), call(self.last))

    def generate(self, between=lambda: None):
        seen = self()
        between()
        return seen | self()


class Yielding(Model):
    def generate(self):
        first = self()
        return (first | self() for _ in range(2))


@pytest.fixture
def versions(pool):
    """Publishes versions, of which version `n` has `n` in every weight."""
    numbers = [pool.publish("m", Model(value).state_dict()) for value in (1, 2, 3)]
    return {number: pool.open("m", number) for number in numbers}


@pytest.fixture
def threads():
    """Runs calls on threads that do not keep the process alive after a test's timeout."""

    def start(function, *arguments, **keywords):
        future = concurrent.futures.Future()

        def run():
            try:
                future.set_result(function(*arguments, **keywords))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    return start


def is_waiting(future):
    return not concurrent.futures.wait([future], timeout=0.3).done


CHANGES = {
    "reload": lambda model, weights: Reloader(model).reload(weights),
    "staged": lambda model, weights: Reloader(model, staged=True).reload(weights),
    "pull": lambda model, weights: weights._pool.pull("m", weights.version, into=model),
}
OF_TENSORS = {
    "reload": lambda model, weights: Reloader(dict(model.named_parameters())).reload(weights),
    "pull": lambda model, weights: weights._pool.pull("m", 1, into=model.state_dict()),
    "offload": towline.offload,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("call", ["__call__", "generate"])
@pytest.mark.parametrize("earlier", [None, Reloader, towline.offload])
def test_a_change_waits_for_a_request_that_began_before_it(
    versions, threads, change, call, earlier
):
    model, changing = Model(), []
    if earlier:
        earlier(model)

    def begin_change():
        changing.append(threads(change, model, versions[1]))
        assert is_waiting(changing[0])

    assert getattr(model, call)(begin_change) == {0}
    changing[0].result(30)
    assert model() == {1}


@pytest.mark.parametrize("change", OF_TENSORS.values(), ids=OF_TENSORS)
@pytest.mark.parametrize("shared", [False, True])
def test_any_change_of_a_guarded_models_tensors_waits(versions, threads, change, shared):
    model, changing = Model(), []
    Reloader(model)
    other = Model() if shared else model
    other.last.weight = model.last.weight

    def begin_change():
        changing.append(threads(change, other, versions[1]))
        assert is_waiting(changing[0])

    assert model(begin_change) == {0}
    changing[0].result(30)
    assert model.last() == {1}


def test_detach_waits_to_make_an_update(versions, threads):
    streamer, detaching = towline.offload(model := Model(), versions[1]), []

    def update_and_detach():
        streamer.update(versions[2])
        detaching.append(threads(streamer.detach))
        assert is_waiting(detaching[0])

    assert model.generate(update_and_detach) == {1}
    detaching[0].result(30)
    assert model() == {2}


def test_a_generate_that_was_looked_up_early_is_waited_for(versions, threads):
    class Early(Model):
        def generate(self, between):
            return Model.forward(self) | (between() or set()) | self()

    model, changing = Early(), []
    generate = model.generate
    reloader = Reloader(model)

    def begin_change():
        changing.append(threads(reloader.reload, versions[1]))
        assert is_waiting(changing[0])

    assert generate(begin_change) == {0}
    assert changing[0].result(30) == 1


def test_a_submodules_reloader_waits_for_the_whole_models_request(versions, threads, pool):
    model, changing = Model(), []
    pool.publish("part", Layer(1).state_dict())
    part, whole = Reloader(model.last), Reloader(model)

    def begin_change():
        changing.append(threads(part.reload, pool["part"]))
        assert is_waiting(changing[0])

    assert model(begin_change) == {0}
    changing[0].result(30)
    whole.reload(versions[2])
    assert (model(), whole.version, Reloader(model).version) == ({2}, 2, 2)


def test_who_joins_and_who_queues_behind_a_waiting_reload(versions, threads):
    model = Model()
    reloader, futures = Reloader(model), {}

    def take_hold():
        with reloader.hold() as version:
            return version

    def while_open(is_hold, number):
        futures["reload"] = threads(reloader.reload, versions[number])
        assert is_waiting(futures["reload"])
        assert threads(model.first).result(30) == {number - 1}
        futures["call"], futures["hold"] = threads(model.generate), threads(take_hold)
        assert is_waiting(futures["hold"])
        assert is_waiting(futures["call"]) != is_hold

    with reloader.hold():
        while_open(True, 1)
    assert [each.result(30) for each in futures.values()] == [1, {0}, 1]
    assert model(lambda: while_open(False, 2)) == {1}
    assert [each.result(30) for each in futures.values()] == [2, {2}, 2]


def test_an_update_waits_for_the_end_of_a_hold(versions, threads):
    streamer = towline.offload(model := Model(), versions[1])
    with streamer.hold() as version:
        streamer.update(versions[2])
        assert (version, model(), threads(model).result(30)) == (1, {1}, {1})
    with streamer.hold() as version:
        assert (version, model()) == (2, {2})


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("piped", [False, True])
def test_a_generate_may_call_the_whole_model_on_other_threads(versions, threads, streamed, piped):
    class Threaded(Model):
        def generate(self, between):
            seen = threads(self).result(30)
            between()
            return seen | threads(self).result(30)

    class ThreadedPipeline(TwoModels):
        def __call__(self, between):
            return between() or threads(self.unet.generate, lambda: None).result(30)

    model, changing = Threaded(1), []
    given = ThreadedPipeline(Model(), model) if piped else model
    change = towline.offload(given, versions[1]).update if streamed else Reloader(given).reload

    def begin_change():
        changing.append(threads(change, versions[2]))
        assert is_waiting(changing[0]) != streamed

    assert (given if piped else model.generate)(begin_change) == {1}
    changing[0].result(30)
    assert model() == {2}


def test_an_update_records_the_loader_once_unless_the_model_changes(versions, monkeypatch):
    records = []
    make = towline._offload.update.LoadRecord
    monkeypatch.setattr(
        towline._offload.update, "LoadRecord", lambda *all: records.append(0) or make(*all)
    )
    streamer = towline.offload(model := Model(), versions[1])
    streamer.update(versions[2])
    assert (model(), len(records)) == ({2}, 1)
    with streamer.hold():
        streamer.update(versions[3])
        model.last = Layer(0)
    assert (model(), len(records)) == ({3}, 3)


def test_a_reload_works_out_the_gates_once(versions, monkeypatch):
    reloader, searches = Reloader(Model()), []
    find = towline._model.gates.entry_points
    monkeypatch.setattr(
        towline._model.gates, "entry_points", lambda *a, **k: searches.append(0) or find(*a, **k)
    )
    reloader.reload(versions[1])
    assert len(searches) == 1


def test_a_generate_that_yields_is_one_request_on_any_threads(versions, threads):
    model = Yielding()
    reloader, steps = Reloader(model), model.generate()
    assert threads(next, steps).result(30) == {0}
    assert is_waiting(reloading := threads(reloader.reload, versions[1]))
    assert threads(list, steps).result(30) == [{0}]
    assert reloading.result(30) == 1
    with reloader.hold():
        assert is_waiting(reloading := threads(reloader.reload, versions[2]))
        assert threads(lambda: list(model.generate())).result(30) == [{1}, {1}]
    assert reloading.result(30) == 2


class TwoModels(diffusers.DiffusionPipeline):
    def __init__(self, text_encoder, unet):
        super().__init__()
        self.register_modules(text_encoder=text_encoder, unet=unet)

    def __call__(self, between):
        return [self.text_encoder(), self.unet.generate() | (between() or self.unet())]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_pipelines_call_guards_each_of_its_models(versions, threads, streamed):
    pipe, changing = TwoModels(Model(), Model(1)), []
    Reloader(pipe, component="text_encoder")
    if streamed:
        towline.offload(pipe.unet, versions[1])
    change = towline.streamer_of(pipe).update if streamed else Reloader(pipe).reload

    def begin_change():
        changing.append(threads(change, versions[2]))
        concurrent.futures.wait(changing, timeout=0.3)

    assert pipe(begin_change) == [{0}, {1}]
    changing[0].result(30)
    assert pipe(lambda: None) == [{0}, {2}]


def gpt2(seed):
    torch.manual_seed(seed)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 99, "initializer_range": 0.5}
    config = transformers.GPT2Config(**sizes, eos_token_id=None, bos_token_id=None)
    return transformers.GPT2LMHeadModel(config).eval()


def text_of(model):
    return model.generate(torch.tensor([[1, 2]]), max_new_tokens=12, do_sample=False).tolist()


def pipeline(seed):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 8), norm_num_groups=4, **blocks)
    return diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())


def image_of(pipe):
    generator = torch.Generator().manual_seed(0)
    return pipe(generator=generator, num_inference_steps=4, output_type="np").images.tolist()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("make", "run"), [(gpt2, text_of), (pipeline, image_of)])
def test_generate_and_a_pipelines_call_are_one_request(pool, threads, make, run, streamed):
    def weights_of(given):
        return getattr(given, "unet", given)

    for seed in (0, 1):
        pool.publish("m", weights_of(make(seed)).state_dict())
    given, changing = make(0), []
    if streamed:
        towline.offload(given, pool.open("m", 1))
    change = towline.streamer_of(given).update if streamed else Reloader(given).reload

    def change_once(*_):
        if not changing:
            changing.append(threads(change, pool["m"]))
            concurrent.futures.wait(changing, timeout=1)

    weights_of(given).register_forward_hook(change_once)
    assert run(given) == run(make(0))
    changing[0].result(30)
    assert run(given) == run(make(1)) != run(make(0))


def test_a_pipelines_component_is_chosen_by_name(pool):
    with pytest.raises(towline.InvalidArgumentError, match="one of the pipeline's models: unet"):
        Reloader(pipeline(0), component="vae")
    with pytest.raises(towline.InvalidArgumentError, match="is for a pipeline"):
        Reloader(Model(), component="unet")


def test_a_generate_of_the_instance_is_a_request_and_copies_have_their_own(versions, threads):
    model, changing = Model(), []
    model.generate = model.generate
    reloader = Reloader(model)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))

    def begin_change():
        changing.append(threads(reloader.reload, versions[1]))
        assert is_waiting(changing[0])

    assert model.generate(begin_change) == {0}
    changing[0].result(30)
    assert [each.generate() for each in (model, *twins)] == [{1}, {0}, {0}]


def fail_at_last(layer, _tensors):
    if layer == "blocks.2":
        raise towline.ConnectionError("the node has gone")


def torn(versions):
    model = Model()
    with Reloader(model, transform=fail_at_last) as reloader, pytest.raises(towline.Error):
        reloader.reload(versions[1])
    return model


@pytest.mark.parametrize(
    "mend",
    [
        *CHANGES.values(),
        towline.offload,
        lambda model, _: model.load_state_dict(Model(2).state_dict()),
    ],
)
def test_a_torn_model_does_not_run_until_all_of_it_is_loaded(versions, mend):
    model = torn(versions)
    Reloader(model).close()
    model.load_state_dict({"last.weight": torch.ones(64)}, strict=False)
    for call in (model, model.generate, model.first, lambda: towline.offload(model)):
        with pytest.raises(towline.IncompleteError, match="half reloaded"):
            call()
    assert Reloader(model).version is None
    mend(model, versions[2])
    assert model() == {2}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_torn_model_is_not_mended_in_part_or_by_a_copy(versions, pool, mode):
    pool.publish("part", Layer(2).state_dict())
    with mode():
        model = torn(versions)
        model.load_state_dict({}, strict=False)
    pool.pull("part", into=model.first)
    for attempt in (
        lambda: Reloader(model, skip=["blocks"]).reload(versions[2]),
        lambda: copy.deepcopy(model),
        model,
    ):
        with pytest.raises(towline.IncompleteError):
            attempt()


def test_a_whole_load_mends_a_torn_submodule_or_mapping(versions, pool):
    def fail(layer, _tensors):
        if layer in ("blocks.2", "2"):
            raise towline.ConnectionError("the node has gone")

    pool.publish("part", Model(1).blocks.state_dict())
    reloader = Reloader(model := Model())
    for target, weights in [(model.blocks, pool["part"]), (model.state_dict(), versions[1])]:
        with pytest.raises(towline.ConnectionError):
            Reloader(target, transform=fail).reload(weights)
        with pytest.raises(towline.IncompleteError):
            model()
        reloader.reload(versions[2])
        assert model() == {2}


@pytest.mark.parametrize("how", ["pull", "update and detach"])
@pytest.mark.usefixtures("over_tcp")
def test_any_load_that_fails_part_way_stops_the_model(node, pool, versions, how):
    model = Model()
    if how == "pull":
        model.last.register_load_state_dict_pre_hook(lambda *_: node.kill())
        with pytest.raises(towline.ConnectionError):
            pool.pull("m", into=model)
    else:
        streamer = towline.offload(model, Model().state_dict())
        node.kill()
        with pytest.raises(towline.ConnectionError):
            streamer.update(versions[1])
        with pytest.warns(RuntimeWarning):
            streamer.detach()
    with pytest.raises(towline.IncompleteError, match="mix two versions"):
        model()


def values_in(state):
    return set(torch.cat(list(state.values())).tolist())


def test_a_torn_model_cannot_be_saved(versions):
    model = torn(versions)
    for module in (model, model.first, nn.Sequential(model)):
        with pytest.raises(towline.IncompleteError, match="half reloaded"):
            module.state_dict()
    model.load_state_dict(Model(2).state_dict())
    assert values_in(model.state_dict()) == {2}


@pytest.mark.parametrize("staged", [False, True, None])
def test_the_load_that_mends_a_model_may_read_its_state_dict(versions, staged):
    model, sizes = torn(versions), []

    def read(*_):
        sizes.append(len(model.state_dict()))

    if staged is None:
        model.register_load_state_dict_pre_hook(read)
        model.load_state_dict(Model(2).state_dict())
    else:
        Reloader(model, staged=staged, transform=read).reload(versions[2])
    assert (model(), set(sizes)) == ({2}, {5})


def test_a_load_hook_may_read_a_torn_models_state_dict_in_a_reload(versions):
    model = torn(versions)
    model.register_load_state_dict_pre_hook(lambda own, *_: own.state_dict() and None)
    Reloader(model).reload(versions[2])
    assert model() == {2}


@pytest.mark.parametrize("through", ["itself", "a parent", "a part"])
def test_load_state_dict_waits_for_requests_and_resets_the_version(versions, threads, through):
    model, loading = Model(), []
    reloader = Reloader(model)
    reloader.reload(versions[1])
    target, new = {
        "itself": (model, Model(2)),
        "a parent": (nn.Sequential(model), nn.Sequential(Model(2))),
        "a part": (model.blocks, Model(2).blocks),
    }[through]

    def begin_load():
        loading.append(threads(target.load_state_dict, new.state_dict()))
        assert is_waiting(loading[0])

    assert model.generate(begin_load) == {1}
    loading[0].result(30)
    assert (model(), reloader.version) == ({1, 2} if through == "a part" else {2}, 0)
    assert (reloader.reload(versions[1]), model()) == (1, {1})


def test_load_state_dict_is_refused_inside_a_request(versions):
    reloader = Reloader(model := Model())
    reloader.reload(versions[1])
    with pytest.raises(towline.InvalidArgumentError, match="holds the weights"):
        model.generate(lambda: model.load_state_dict(Model(2).state_dict()))
    assert (model(), reloader.version) == ({1}, 1)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("how", ["plain", "compiled", "of the instance"])
def test_a_call_of_forward_is_one_request(versions, threads, how):
    class Direct(Model):
        def forward(self, between):
            seen = self.first()
            between()
            return seen | self.last()

    model, changing = Direct(), []
    if how == "of the instance":
        model.forward = model.forward
    signature = inspect.signature(model.forward)
    reloader = Reloader(model)
    assert inspect.signature(model.forward) == signature
    forward = torch.compile(model.forward, backend="eager") if how == "compiled" else model.forward

    @torch.compiler.disable
    def begin_change():
        changing.append(threads(reloader.reload, versions[1]))
        assert is_waiting(changing[0])

    assert forward(begin_change) == {0}
    changing[0].result(30)
    assert forward(lambda: None) == {1}


class Rectified(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return nn.functional.relu(self.layer(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_class_whose_forward_is_gated_can_be_scripted():
    Reloader(Rectified())
    other = Rectified()
    assert torch.equal(torch.jit.script(other)(X), other(X))


def test_a_class_whose_forward_is_gated_can_be_traced_and_exported():
    Reloader(gated := Rectified())
    other = Rectified()
    assert torch.equal(torch.fx.symbolic_trace(other)(X), other(X))
    assert torch.equal(torch.export.export(gated, (X,)).module()(X), gated(X))
    for called in (gated, gated.forward):
        assert torch.equal(torch.compile(called, backend="eager", fullgraph=True)(X), gated(X))


def test_state_dict_makes_an_update_that_is_waiting(versions, threads):
    streamer = towline.offload(model := Model(), versions[1])
    threads(streamer.update, versions[2]).result(30)
    assert (values_in(model.state_dict()), streamer.version) == ({2}, 2)
    with streamer.hold():
        streamer.update(versions[3])
        assert values_in(model.state_dict()) == {2}
    assert values_in(model.state_dict()) == {3}


def test_a_pull_leaves_no_gate_behind(pool, versions):
    pool.pull("m", into=(model := Model()))
    assert [each for each in model.modules() if each._compiled_call_impl is not None] == []


@pytest.mark.parametrize("how", ["reload", "reload elsewhere", "pull", "update"])
@torch.no_grad()
def test_autocast_drops_its_casts_of_the_old_weights(pool, threads, how):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))

    pool.publish("m", make(1).state_dict())
    model = make(0)
    if how == "update":
        change = towline.offload(model, make(0).state_dict(), blocks="1").update
    elif how != "pull":
        change = Reloader(model).reload
    with torch.autocast("cpu"):
        expected = make(1)(X)
        model(X)
        if how == "pull":
            pool.pull("m", into=model)
        elif how == "reload elsewhere":
            threads(change, pool["m"]).result(30)
        else:
            change(pool["m"])
        assert torch.equal(model(X), expected)


def in_forked_child(call):
    """Returns what `call` gives in a forked child, or the name of what it raises."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def run():
        try:
            results.put(call())
        except towline.Error as error:
            results.put(type(error).__name__)

    (child := context.Process(target=run, daemon=True)).start()
    child.join(30)
    assert child.exitcode == 0
    return results.get()


def test_a_forked_child_runs_a_whole_model_and_never_hangs(versions, threads):
    model, entered, go = Model(), threading.Event(), threading.Event()
    reloader = Reloader(model)
    request = threads(model, lambda: (entered.set(), go.wait()))
    entered.wait()
    assert in_forked_child(model) == {0}
    assert is_waiting(reloading := threads(reloader.reload, versions[1]))
    assert in_forked_child(model) == "IncompleteError"
    assert in_forked_child(lambda: (model.load_state_dict(Model(3).state_dict()), model())[1]) == {
        3
    }
    go.set()
    assert (request.result(30), reloading.result(30)) == ({0}, 1)
    assert in_forked_child(lambda: reloader.reload(versions[2])) == "InvalidArgumentError"
    towline.offload(model)
    assert in_forked_child(model) == "InvalidArgumentError"


@pytest.mark.parametrize("kind", ["resident", "host memory", "source"])
@pytest.mark.parametrize("seed", [1, 2])
def test_any_mixture_of_requests_and_changes(versions, threads, kind, seed):
    model, seen = Model(), []
    streamer = None
    if kind != "resident":
        streamer = towline.offload(model, versions[1] if kind == "source" else None)
    holder = Reloader(model)
    # A streamed model runs one pass at a time.
    turn = threading.Lock() if streamer else contextlib.nullcontext()

    def elsewhere(call):
        return threads(call).result(60)

    def held():
        with holder.hold():
            return elsewhere(model) | elsewhere(model.generate)

    def request(draw):
        calls = [model, model.generate, model.first, held, lambda: model(call=elsewhere)]
        with turn:
            seen.append(draw.choice(calls)())

    def change(draw):
        weights = versions[draw.randint(1, 3)]
        if kind == "source":
            return streamer.update(weights)
        if draw.random() < 0.2:
            return weights._pool.pull("m", weights.version, into=model)
        options = {"staged": draw.random() < 0.3, "wait": draw.random() < 0.8}
        transform = fail_at_last if draw.random() < 0.15 else None
        target = model if draw.random() < 0.8 or streamer else dict(model.named_parameters())
        reloader = Reloader(target, transform=transform, **options)
        with reloader if draw.random() < 0.5 else contextlib.nullcontext():
            return reloader.reload(weights)

    def act(number):
        draw = random.Random(100 * seed + number)
        for _ in range(120):
            with contextlib.suppress(towline.IncompleteError, towline.ConnectionError):
                (change if draw.random() < 0.25 else request)(draw)

    for actor in [threads(act, number) for number in range(4)]:
        actor.result(100)
    assert len(seen) > 100
    assert [each for each in seen if len(each) != 1] == []
    assert set().union(*seen) >= {1, 2, 3}


def test_what_towline_wraps_can_still_be_compiled():
    class Generating(nn.Linear):
        def generate(self, x):
            return self(x) + torch.from_numpy(x.numpy()) + self.bias.data

    towline.offload(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    watch_data_aliases()
    Reloader(model := Generating(4, 4))
    compiled = torch.compile(model.generate, backend=lambda graph, _: graph, fullgraph=True)
    assert torch.equal(compiled(X), model.generate(X))


def test_the_gating_of_graphs_is_tried_again_and_leaves_no_import_hook():
    program = """
        import contextlib, sys
        from towline._model import compiled as _compiled

        def hooks():
            return sum(isinstance(each, _compiled._AfterImport) for each in sys.meta_path)

        gate, _compiled._gate_graphs = _compiled._gate_graphs, lambda _: print("not gated")
        for _ in range(2):
            _compiled.gate_graphs(list)
        print(hooks())
        import torch._dynamo
        print(hooks())
        _compiled._gate_graphs = gate
        from torch._dynamo.utils import CleanupHook
        create = CleanupHook.create
        del CleanupHook.create
        with contextlib.suppress(AttributeError):
            _compiled.gate_graphs(list)
        CleanupHook.create = staticmethod(create)
        _compiled.gate_graphs(list)
        print(CleanupHook.create is not create)
    """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True)
    assert printed.splitlines() == ["1", "not gated", "0", "True"]
