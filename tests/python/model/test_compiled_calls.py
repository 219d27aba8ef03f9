"""A call that `torch.compile` has traced past the model's gate still sees one version."""

import concurrent.futures

import pytest
import torch
from launching import run_script
from torch import nn

import towline
from towline import Reloader

X = torch.ones(4)


def stack(value):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))).requires_grad_(False)
    for layer in model:
        layer.weight.fill_(value)
    return model


class Generating(nn.Sequential):
    def generate(self, x):
        first = self(x)
        torch._dynamo.graph_break()
        return torch.stack([first, self(x)])


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.fixture
def weights(pool):
    pool.publish("m", stack(2).state_dict())
    return pool["m"]


@pytest.fixture
def elsewhere():
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        yield executor.submit


def is_waiting(future):
    return not concurrent.futures.wait([future], timeout=0.5).done


def compiled(function, steps, **options):
    """Compiles so that each run of a graph first makes the next call in `steps`, if any."""

    def backend(graph, _inputs):
        def run(*inputs):
            if steps:
                steps.pop(0)()
            return graph(*inputs)

        return run

    return torch.compile(function, backend=backend, **options)


CALLERS = {"module": lambda model: model, "function": lambda model: lambda x: model(x) + 0}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
@pytest.mark.parametrize("guarded", ["before it is compiled", "after that", "while it runs"])
def test_a_reload_waits_for_a_graph(weights, elsewhere, caller, guarded):
    model, steps, reloads = stack(1), [], []
    if guarded == "before it is compiled":
        Reloader(model)
    run = compiled(caller(model), steps, fullgraph=True)
    run(X)
    if guarded == "after that":
        Reloader(model)

    def begin_reload():
        reloads.append(elsewhere(lambda: Reloader(model).reload(weights)))
        assert is_waiting(reloads[0])

    steps.append(begin_reload)
    assert torch.equal(run(X), stack(1)(X))
    reloads[0].result(30)
    assert torch.equal(run(X), stack(2)(X))


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_a_graph_waits_for_a_reload(weights, elsewhere, caller):
    model, calls = stack(1), []
    run = compiled(caller(model), [])
    run(X)

    def call_halfway(layer, tensors):
        if layer == "2":
            calls.append(elsewhere(run, X))
            assert is_waiting(calls[0])
        return tensors

    Reloader(model, transform=call_halfway).reload(weights)
    assert torch.equal(calls[0].result(30), stack(2)(X))


def test_a_compiled_generate_of_several_graphs_is_one_request(weights, elsewhere):
    model, reloads = Generating(*stack(1)), []
    reloader = Reloader(model)

    def begin_reload():
        reloads.append(elsewhere(reloader.reload, weights))
        assert is_waiting(reloads[0])

    def check_waiting():
        assert is_waiting(reloads[0])

    steps = [begin_reload, check_waiting]
    both = compiled(lambda x: model.generate(x), steps)(X)
    assert (steps, both.unique().tolist()) == ([], [64])
    assert reloads[0].result(30) == 1


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_a_call_of_several_graphs_is_one_request(weights, elsewhere, caller):
    class Breaking(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            between()
            return x + 0

    @torch.compiler.disable
    def between():
        reloads.append(elsewhere(reloader.reload, weights))
        assert is_waiting(reloads[0])

    model, reloads = stack(1), []
    model[1].__class__ = Breaking
    reloader = Reloader(model)
    assert torch.equal(compiled(caller(model), [])(X), stack(1)(X))
    assert reloads[0].result(30) == 1


def test_one_graph_stops_for_a_torn_model_and_runs_another(weights):
    def fail(layer, tensors):
        if layer == "2":
            raise towline.ConnectionError("the node has gone")
        return tensors

    torn, whole = stack(1), stack(1)
    run = compiled(lambda model: model(X), [])
    run(torn)
    with Reloader(torn, transform=fail) as reloader, pytest.raises(towline.ConnectionError):
        reloader.reload(weights)
    with pytest.raises(towline.IncompleteError, match="half reloaded"):
        run(torn)
    assert torch.equal(run(whole), whole(X))
    Reloader(torn).reload(weights)
    assert torch.equal(run(torn), stack(2)(X))


@pytest.mark.parametrize("first", ["compile", "guard"])
def test_the_processs_first_graph_and_first_guard_may_come_in_either_order(first):
    body = """
        import sys, threading, torch, towline
        model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(4)
        if sys.argv[1] == "guard":
            reloader = towline.Reloader(model)
            assert "torch._dynamo" not in sys.modules
        run = torch.compile(model, backend="eager")
        run(x)
        reloader = towline.Reloader(model)
        pause = towline._core.Pause(reloader._guard)
        calls = []
        thread = threading.Thread(target=lambda: calls.append(run(x)))
        thread.start()
        thread.join(1)
        assert not calls
        pause.close()
        thread.join()
        assert torch.equal(calls[0], model(x))
    """
    run_script(body, first)


def test_a_compiled_call_makes_a_waiting_update_and_compiles_none_of_it(weights, elsewhere):
    model = stack(0)
    streamer = towline.offload(model, stack(1).state_dict())
    run = compiled(lambda x: model(x) + 0, [])
    assert torch.equal(run(X), stack(1)(X))
    frames = torch._dynamo.utils.counters["frames"]["total"]
    elsewhere(streamer.update, weights).result(30)
    assert streamer.version is None
    assert torch.equal(run(X), stack(2)(X))
    assert torch._dynamo.utils.counters["frames"]["total"] == frames


def test_dynamo_compiles_nothing_of_a_gate():
    class Fresh(nn.Linear):
        def generate(self, x):
            return self(x) + 1

    def frames_compiled():
        torch.compiler.reset()
        before = torch._dynamo.utils.counters["frames"]["total"]
        compiled(model.generate, [])(X)
        return torch._dynamo.utils.counters["frames"]["total"] - before

    model = Fresh(4, 4)
    assert frames_compiled() == 1
    Reloader(model)
    assert frames_compiled() == 1
