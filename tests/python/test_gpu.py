"""Tests CUDA tensors in every call. This needs only PyTorch and pytest, for `./dev gpu-check`.

Those that take `device` also run on the CPU, which checks the tests where there is no GPU.
`gpu-check` runs tests side by side, but for those named `_alone`, which need the GPU to themselves.
"""

import contextlib
import copy
import os
import textwrap

import pytest
import torch
from launching import run_script, torchrun
from tensors import assert_same, awkward
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import towline

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(
    not HAS_GPU and "TOWLINE_TEST_NEEDS_GPU" not in os.environ, reason="needs a GPU"
)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["shm", "tcp"])
def pair(request):
    with towline.Agent(backend=request.param) as owner, towline.Agent(None, request.param) as other:
        yield owner, other.connect(owner.address)


def occupy(seconds=0.3):
    """Keeps the current stream busy for about that long."""
    torch.cuda._sleep(int(seconds * 1.5e9))


def stack(width=64):
    def block(inner):
        return nn.Sequential(nn.Linear(width, inner), nn.Tanh(), nn.Linear(inner, width))

    model = nn.Sequential(
        *(block(width * times) for times in (1, 8, 2, 16, 4)), nn.LayerNorm(width)
    )
    model.register_buffer("table", torch.arange(3.0), persistent=False)
    return model.eval()


def test_every_view_is_packed_saved_and_loaded(device, tmp_path):
    tensors = awkward(device)
    arena = towline.Arena.pack(tensors)
    assert {tensor.device for tensor in arena.values()} == {device}
    assert arena["tied"].data_ptr() == arena["plain"].data_ptr()
    assert_same(arena, tensors)
    assert_same(towline.Arena.pack(arena, device="cpu"), tensors)
    towline.save(tensors, tmp_path)
    loaded = towline.load(tmp_path, device=device)
    assert loaded["plain"].device == device
    assert_same(loaded, tensors)


def test_an_adopted_model_moves_and_computes_the_same(device):
    model = stack()
    moved = copy.deepcopy(model).to(device)
    towline.Arena.adopt(model, device=device)
    x = torch.randn(4, 64, device=device)
    assert torch.equal(model(x), moved(x))


def test_pages_and_strided_views_move_both_ways(device, pair):
    owner, peer = pair
    theirs = torch.randn(2, 3000, 16, 8).to(device, torch.bfloat16)
    mine = torch.zeros_like(theirs)
    owner.expose("kv", theirs, writable=True)
    remote, local = torch.randperm(3000)[:2000], torch.randperm(3000, device=device)[:2000]
    peer.read("kv", mine, remote_rows=remote, local_rows=local, dim=1, checksum=True).wait()
    expected = torch.zeros_like(mine)
    expected[:, local] = theirs[:, remote]
    assert torch.equal(mine, expected)

    transposed = torch.randn(2, 3000, 8, 16).to(device, torch.bfloat16).transpose(2, 3)
    peer.write("kv", transposed).wait()
    assert torch.equal(theirs, transposed)


def test_a_pool_takes_and_fills_models_there(device, pool):
    model = stack().to(device)
    pool.publish("m", model.state_dict())
    assert_same(pool.pull("m", device=device), model.state_dict())
    assert_same(pool.pull("m", into=stack().to(device)).state_dict(), model.state_dict())


@pytest.mark.parametrize("source", ["its own", "the CPU's", "a pool"])
def test_a_streamed_model_equals_the_resident_one(device, pool, source):
    resident = stack(512).to(device)
    pool.publish("m", resident.state_dict())
    if source == "a pool":
        with towline.meta_parameters():
            model = stack(512)
    else:
        model = copy.deepcopy(resident).to("cpu" if source == "the CPU's" else device)
    home = device if source == "a pool" else model[0][0].weight.device
    streamer = towline.offload(model, pool["m"] if source == "a pool" else None, device=device)
    assert model.table.device == device
    with torch.no_grad():
        # One token makes the copies the slow part, and many make compute the slow part.
        for tokens in (1, 4096 if device.type == "cuda" else 16, 1):
            inputs = torch.randn(3, tokens, 512, device=device)
            outputs = [model(x) for x in inputs]
            assert all(torch.equal(y, resident(x)) for x, y in zip(inputs, outputs, strict=True))
    streamer.detach()
    assert {tensor.device for tensor in [*model.parameters(), model.table]} == {home}
    assert_same(model.state_dict(), resident.state_dict())


class Experts(nn.Module):
    """A model whose checkpoints have a matrix for each expert, and one scale for all."""

    def __init__(self):
        super().__init__()
        self.packed = nn.Parameter(torch.zeros(4, 64, 64))
        self.router = nn.Parameter(torch.zeros(64, 4, dtype=torch.bfloat16))

    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}packed"] = torch.stack([state.pop(f"{prefix}{e}").t() for e in range(4)])
        state[f"{prefix}router"] = state[f"{prefix}router"] * state.pop(f"{prefix}scale")
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        shares = (x @ self.router.float()).softmax(-1)
        return torch.einsum("te,ti,eio->to", shares, x, self.packed)


@pytest.mark.parametrize("how", ["offload", "reload"])
@torch.no_grad()
def test_a_loaders_joins_and_arithmetic(device, pool, how):
    shapes = {**dict.fromkeys("0123", (64, 64)), "router": (64, 4), "scale": ()}
    state = {
        f"{i}.{name}": torch.randn(size) / 8 for i in range(4) for name, size in shapes.items()
    }
    pool.publish("m", state)
    resident, model = (nn.Sequential(*(Experts() for _ in range(4))) for _ in range(2))
    resident.to(device).load_state_dict(state)
    if how == "offload":
        towline.offload(model, pool["m"], device=device, cast=True)
    else:
        towline.Reloader(model.to(device), cast=True).reload(pool["m"])
    for x in torch.randn(3, 16, 64, device=device):
        assert torch.equal(model(x), resident(x))


def assert_same_gradients(model, resident):
    assert_same(
        *({name: p.grad for name, p in each.named_parameters()} for each in (model, resident))
    )


@pytest.mark.parametrize("source", ["host", "a pool", "a cache"])
@pytest.mark.parametrize("deferring", [False, True])
def test_backward_gives_the_resident_gradients(device, pool, source, deferring, tmp_path):
    resident = stack(512).to(device)
    queue = towline.WorkQueue(3, enabled=deferring)
    model = towline.DeferredLinear.convert(copy.deepcopy(resident), queue)
    options = {} if source == "host" else {"publish": (pool, "m")}
    host_budget = "40MiB" if source == "a cache" else None
    streamer = towline.offload(
        model, budget="54MiB", host_budget=host_budget, deferred=queue, **options
    )
    # One token makes the copies the slow part, and many make compute the slow part.
    for tokens in (1, 4096 if device.type == "cuda" else 16):
        x = torch.randn(tokens, 512, device=device)
        for each in (model, resident):
            (each(x) * x).sum().backward()
        queue.drain()
        assert_same_gradients(model, resident)
    assert_same(model.state_dict(), resident.state_dict())
    streamer.save_trace(tmp_path / "trace.json")
    assert '"backward"' in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_on_a_stream_of_the_programs(device, pool, reentrant):
    resident = stack().to(device)
    model = copy.deepcopy(resident)
    towline.offload(model, publish=(pool, "m"))
    x = torch.randn(8, 64, device=device, requires_grad=True)
    side = None
    if device.type == "cuda":
        torch.cuda.synchronize()
        side = torch.cuda.Stream()
    with contextlib.nullcontext() if side is None else torch.cuda.stream(side):
        for each in (model, resident):
            (checkpoint_sequential(each, 3, x, use_reentrant=reentrant) * x).sum().backward()
        assert_same_gradients(model, resident)


@pytest.mark.parametrize("when", ["after backward", "in backward"])
def test_blocks_in_host_memory_are_trained_and_saved(device, when, tmp_path):
    def step(parameter):
        parameter.detach().sub_(parameter.grad, alpha=0.01)
        parameter.grad = None

    resident = stack().to(device)
    model = copy.deepcopy(resident)
    towline.offload(model)
    x = torch.randn(8, 64, device=device)
    for each in (model, resident):
        # A capturable step stays on the GPU, and so gives the resident model's bits.
        optimiser = torch.optim.AdamW(each.parameters(), fused=True, capturable=x.is_cuda)
        for parameter in each.parameters() if when == "in backward" else ():
            parameter.register_post_accumulate_grad_hook(step)
        for _ in range(3):
            (each(x) * x).sum().backward()
            optimiser.step()
    torch.save(model.state_dict(), tmp_path / "saved.pt")
    assert_same(torch.load(tmp_path / "saved.pt"), resident.state_dict())
    assert_same(towline.Arena.pack(model.state_dict(), device="cpu"), resident.state_dict())


def test_first_values_a_transform_a_fused_matrix_and_an_update(device, pool):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = nn.Linear(64, 32, False), nn.Linear(64, 32, False)

        def forward(self, x):
            return x @ towline.cat([self.q.weight, self.k.weight], copy=False).t()

    def made(how, seed, **options):
        with torch.device("meta"):
            model = nn.Sequential(Fused(), Fused(), Fused())
        adjacent = [("q.weight", "k.weight")]
        return model, how(model, init=reset, seed=seed, adjacent=adjacent, **options)

    def reset(module):
        getattr(module, "reset_parameters", dict)()

    x = torch.randn(4, 64, device=device, dtype=torch.float64)
    options = {"publish": (pool, "m"), "transform": lambda _, w: w.double(), "device": device}
    model, streamer = made(towline.offload, 1, **options)
    other, _ = made(towline.offload, 2, **options)
    on_cpu, _ = made(towline.initialize, 1)
    torch.testing.assert_close(model(x).float().cpu(), on_cpu(x.float().cpu()))
    streamer.update(pool["m"])
    assert torch.equal(model(x), other(x))
    there, again = (made(towline.initialize, 1, device=device)[0] for _ in range(2))
    assert torch.equal(there(x.float()), again(x.float()))
    assert there(x.float()).any()


@needs_gpu
def test_the_gpus_memory_stays_within_the_budget_alone():
    def free_bytes():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    x = torch.randn(4, 4096, device="cuda")
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(12)))
    with torch.no_grad():
        with towline.offload(model, device="cuda"):
            expected = model(x)  # The first use takes some memory too.
        before = free_bytes()
        towline.offload(model, device="cuda", budget="400MiB")
        assert torch.equal(model(x), expected)
    assert 320 << 20 < before - free_bytes() <= 400 << 20


def test_sharded_blocks_read_one_sidedly_and_gathered(device, tmp_path):
    rank = """
        import copy, os, sys, torch, towline
        from torch import nn
        own_gpus = sys.argv[1] != "cpu" and torch.cuda.device_count() > 1
        device = f"cuda:{os.environ['LOCAL_RANK']}" if own_gpus else sys.argv[1]
        if own_gpus:
            torch.cuda.set_device(device)
        torch.manual_seed(0)
        resident = nn.Sequential(*(nn.Linear(512, 512) for _ in range(5))).to(device)
        with towline.Group.from_torch(nccl=own_gpus, timeout=60) as group:
            x = torch.randn(3 + group.rank, 512, device=device)
            for all_gather in (False, True):
                model = copy.deepcopy(resident)
                with towline.offload(model, group=group, all_gather=all_gather):
                    for _ in range(3 if all_gather else 1 + 3 * group.rank):
                        assert torch.equal(model(x), resident(x))
            assert ("; NCCL 2." in group.route(0)) == own_gpus
    """
    (tmp_path / "rank.py").write_text(textwrap.dedent(rank))
    torchrun(tmp_path / "rank.py", str(device), ranks=2)


@needs_gpu
def test_arenas_take_their_exact_size_alone():
    size = (1 << 30) + 4096
    pinned = towline.Arena.empty({"w": (torch.uint8, [size])}, pinned=True)
    assert (pinned["w"].is_pinned(), pinned.nbytes) == (True, size)
    # The first use takes some memory too.
    towline.Arena.empty({"w": (torch.uint8, [1])}, device="cuda")
    free, _ = torch.cuda.mem_get_info()
    there = towline.Arena.pack(pinned, device="cuda")
    assert abs(free - torch.cuda.mem_get_info()[0] - size) < 16 << 20
    assert not there["w"][-4096:].any()


@needs_gpu
def test_an_arena_takes_memory_that_pytorch_has_only_cached_alone():
    size = torch.cuda.mem_get_info()[0] * 2 // 3
    torch.empty(size, dtype=torch.uint8, device="cuda")
    assert towline.Arena.empty({"w": (torch.uint8, [size])}, device="cuda").nbytes == size


def test_a_lone_rank_gathers_and_reduces_there(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with towline.Group.from_torch() as group:
            mine = torch.randn(5, 7, device=device).t()
            (gathered,) = group.all_gather(mine)
            group.all_reduce(gathered)
            assert gathered.device == device
            assert torch.equal(gathered, mine)
    finally:
        torch.distributed.destroy_process_group()


@needs_gpu
def test_a_transfer_follows_the_callers_stream_and_no_other_alone(pair):
    owner, peer = pair
    theirs, mine, other = torch.zeros(3, 1 << 20, device="cuda")
    owner.expose("w", theirs, writable=True)
    rows = torch.randperm(1 << 20)[:5000]
    # The first transfer pins memory.
    peer.write("w", other, remote_rows=rows, local_rows=rows).wait()
    mine.fill_(0)  # PyTorch loads each of its kernels on first use, which waits for the GPU.
    occupy(0)
    torch.cuda.synchronize()
    slow = torch.cuda.Stream()
    with torch.cuda.stream(slow):
        occupy(2)
        mine.fill_(7)
        filled = towline.Event.record()
        write = peer.write("w", mine)
    peer.read("w", other, remote_rows=rows, local_rows=rows).wait()
    assert not filled.done()
    write.wait_on()
    assert bool((theirs == 7).all())


@needs_gpu
def test_the_host_runs_ahead_of_a_streamed_model_alone():
    model = stack().cuda()
    x = torch.randn(4, 64, device="cuda")
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        expected = model(x)
        towline.offload(model)
        model(x)
        occupy(2)
        busy = towline.Event.record(torch.cuda.current_stream())
        output = model(x)
        assert not busy.done()
        assert torch.equal(output, expected)


@needs_gpu
@pytest.mark.parametrize(
    ("expandable", "gpu_path", "counted_in"),
    [
        (False, "any_ipc", "bytes_ipc"),
        (True, "any_ipc", "bytes_ipc"),
        (False, "auto", "bytes_staged"),
        (True, "auto", "bytes_staged"),
    ],
)
def test_another_process_maps_part_of_a_buffer_where_cuda_and_the_owner_allow(
    expandable, gpu_path, counted_in
):
    reader = """
        import sys, torch, towline
        agent, into = towline.Agent(None), torch.zeros(1 << 22, device="cuda")
        agent.connect(sys.argv[1]).read("w", into).wait()
        assert torch.equal(into.cpu(), torch.arange(1 << 22).float())
        assert agent.stats()[sys.argv[2]] == into.nbytes, agent.stats()
    """
    owner = """
        import subprocess, sys, torch, towline
        agent = towline.Agent(gpu_path=sys.argv[3])
        agent.expose("w", torch.arange(-5, 1 << 22, device="cuda").float()[5:])
        subprocess.run([sys.executable, "-c", sys.argv[1], agent.address, sys.argv[2]], check=True)
    """
    run_script(
        owner,
        textwrap.dedent(reader),
        counted_in,
        gpu_path,
        PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}",
    )


@pytest.mark.full
def test_a_grant_of_expandable_segments_follows_their_remapping(device):
    reader = """
        import sys, torch, towline
        agent = towline.Agent(None, gpu_path="any_ipc")
        peer = agent.connect(sys.argv[1])
        into = torch.zeros(15 << 20, dtype=torch.int32, device=sys.argv[2])
        for line in sys.stdin:
            peer.read("w", into).wait()
            assert torch.equal(into.cpu(), torch.arange(len(into), dtype=torch.int32) + int(line))
            peer.write("w", into.neg_()).wait()
            print("written", flush=True)
        if into.is_cuda:
            assert agent.stats()["bytes_ipc"] == 4 * into.nbytes, (agent.stats(), peer.route)
    """
    owner = """
        import subprocess, sys, torch, towline
        agent = towline.Agent(gpu_path="any_ipc")
        command = [sys.executable, "-c", sys.argv[1], agent.address, sys.argv[2]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as reader:
            for first in (1, 1000):
                # These 60 MiB span three of PyTorch's segments.
                values = torch.arange(first, first + (15 << 20), dtype=torch.int32)
                tensor = values.to(sys.argv[2], copy=True)
                if tensor.is_cuda:
                    assert all(each["is_expandable"] for each in torch.cuda.memory_snapshot())
                with agent.expose("w", tensor, writable=True):
                    print(first, file=reader.stdin, flush=True)
                    assert reader.stdout.readline() == "written\\n"
                assert torch.equal(tensor.cpu(), -values)
                # This unmaps the segments, so the next tensor has other pages at the same address.
                del tensor
                torch.cuda.empty_cache()
        assert reader.returncode == 0
    """
    run_script(
        owner, textwrap.dedent(reader), device, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"
    )


@needs_gpu
@pytest.mark.parametrize("prefetch", [1, 2])
@torch.no_grad()
def test_a_streamed_pass_is_captured_in_a_graph_and_replayed(prefetch):
    resident = stack(512).cuda()
    model = copy.deepcopy(resident)
    streamer = towline.offload(model, prefetch=prefetch)
    assert streamer.stats()["slots"] < len(streamer.blocks)
    x = torch.randn(64, 512, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model(x)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        output = model(x)

    # cuBLAS may choose other kernels during a capture, so the reference is a graph too.
    resident(x)
    with torch.cuda.graph(reference := torch.cuda.CUDAGraph()):
        expected = resident(x)
    for turn in range(4):
        x.normal_()
        graph.replay()
        reference.replay()
        assert torch.equal(output, expected)
        if turn == 1:
            # An ordinary pass between two replays refills the slots that the graph uses.
            assert torch.equal(model(x), resident(x))
        if turn == 2:
            # A replay copies the weights afresh, so it sees a change to those in host memory.
            for each in (model, resident):
                each[3][0].weight.mul_(2)


@needs_gpu
@torch.no_grad()
def test_inductor_compiles_a_streamed_pass_whole_and_once():
    resident = stack(512).cuda()
    model = copy.deepcopy(resident)
    towline.offload(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor")
    first, *others = (torch.randn(64, 512, device="cuda") for _ in range(4))
    torch.testing.assert_close(compiled(first), resident(first), atol=1e-4, rtol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        outputs = [compiled(x) for x in others]
    for x, output in zip(others, outputs, strict=True):
        torch.testing.assert_close(output, resident(x), atol=1e-4, rtol=1e-4)


@needs_gpu
def test_a_group_on_nccl_with_a_rank_for_each_gpu(tmp_path):
    rank = """
        import os, torch, towline
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        with towline.Group.from_torch(nccl=True, timeout=60) as group:
            mine = torch.full((1000,), group.rank + 1.0, device="cuda", dtype=torch.bfloat16)
            assert [int(part[0]) for part in group.all_gather(mine)] == [*range(1, group.size + 1)]
            group.all_reduce(mine)
            assert int(mine[-1]) == sum(range(group.size + 1))
            assert "; NCCL 2." in group.route(0)
    """
    (tmp_path / "rank.py").write_text(textwrap.dedent(rank))
    torchrun(tmp_path / "rank.py", ranks="gpu")


def test_each_mode_of_a_shared_decode(device, root):
    printed = torchrun(root / "tests/python/decode_on_device.py", str(device), ranks=2)
    for mode in ("exact", "tile", "patch"):
        assert printed.count(f"{mode} agrees") == 2


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_without_a_gpu_asking_for_one_says_so():
    for call in [
        lambda: towline.Arena.pack(torch.ones(3), device="cuda"),
        lambda: towline.Arena.pack(torch.ones(3), pinned=True),
        lambda: towline.offload(stack(), device=0),
        lambda: towline.Group.from_torch(nccl=True),
        towline.Event.record,
    ]:
        with pytest.raises(towline.ResourceError, match="cannot use cuda"):
            call()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: towline.Arena.pack(torch.ones(3), device="meta"), "CPU or CUDA's, not meta"),
        (lambda: towline.Arena.pack(torch.ones(3), device="gpu"), "'gpu' is not a device"),
        (lambda: towline.Event.record(3), "expected a torch.cuda.Stream, not int"),
        (lambda: towline.Event().wait_on(torch.Stream("cpu")), "not the CPU's"),
    ],
)
def test_what_is_no_device_or_stream_is_named(call, cause):
    with pytest.raises(towline.InvalidArgumentError, match=cause):
        call()


def test_the_bindings_on_the_stand_in_driver(root):
    folder = root / "build/dev/simulated"
    if HAS_GPU or not (folder / "libcuda.so.1").exists():
        pytest.skip("needs the stand-in driver, and no real one")
    body = """
        import ctypes, sys, torch, towline
        for name in ["libcuda.so.1", "libtorch_streams.so"]:
            ctypes.CDLL(f"{sys.argv[1]}/{name}")
        torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0

        def values(tensor):
            assert tensor.is_cuda
            return towline.Arena.pack(tensor, device="cpu")[""]

        source = torch.randn(300, 50)
        agent = towline.Agent()
        agent.expose("w", towline.Arena.pack(source, device=1))
        into = towline.Arena.empty({"": (torch.float32, (300, 50))}, device="cuda")[""]
        read = agent.connect(agent.address).read("w", into, after=towline.Event.record())
        read.wait_on(torch.Stream(stream_id=0, device_index=0, device_type=1))
        assert torch.equal(values(into), source)
        assert agent.stats()["bytes_staged"] == source.nbytes

        class Block(torch.nn.Linear):
            def forward(self, seen):
                return [*seen, values(self.weight)]

        model = torch.nn.Sequential(*(Block(3, 3) for _ in range(4)))
        weights = [block.weight.detach().clone() for block in model]
        with towline.offload(model, device="cuda") as streamer:
            assert all(map(torch.equal, model([]), weights))
        assert all(torch.equal(block.weight, kept) for block, kept in zip(model, weights))
    """
    run_script(body, folder)


@pytest.mark.parametrize("how", ["plain", "cast", "transform", "staged", "fan_out"])
def test_a_reload_waits_for_the_passes_on_another_stream(device, node, how):
    dtype = torch.float16 if how == "cast" else torch.float32
    old, new = stack().to(device, dtype), stack()
    model, inputs = copy.deepcopy(old), torch.rand(4, 64).to(device, dtype)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    copied = lambda _, tensors: {name: t.clone() for name, t in tensors.items()}  # noqa: E731
    options = {"plain": {}, "transform": {"transform": copied}}.get(how, {how: True})
    reloader = towline.Reloader(model, **options)
    serving = torch.cuda.Stream() if device.type == "cuda" else None

    def serve():
        with torch.no_grad(), torch.cuda.stream(serving):
            if serving is not None:
                serving.wait_stream(torch.cuda.default_stream())
                occupy()
            return model(inputs)

    with towline.Pool(node.address, listen="127.0.0.1:0") as pool:
        pool.publish("m", new.state_dict())
        before = serve()
        reloader.reload(pool["m"])
        after = serve()
    if serving is not None:
        serving.synchronize()
    assert torch.equal(before, old(inputs))
    assert torch.equal(after, new.to(device, dtype)(inputs))
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_hand_off_is_ordered_on_both_sides_streams(device, backend):
    source = torch.zeros(3, 2, 8, 4, 2, 16, device=device)
    wanted, into = torch.rand_like(source), torch.empty(3, 4, 2, 2, 8, 16, device=device)
    with towline.Agent(backend=backend) as agent:
        prefill, decode = towline.KvCache(agent, source), towline.KvCache(agent, into, "pkhtd")
        offer = prefill.offer([5, 2], 7, layerwise=True)
        if device.type == "cuda":
            occupy()
        into.zero_()
        pull = decode.pull(offer.ticket, [3])
        for layer in range(3):
            if device.type == "cuda":
                occupy(0.1)
            source[layer] = wanted[layer]
            offer.announce(layer)
        for layer in range(3):
            arrived = pull.layer(layer)
            arrived.wait_on() if device.type == "cuda" else arrived.wait()
            tokens = wanted[layer, :, [5, 2]].flatten(1, 2)[:, :7]
            assert torch.equal(into[layer, 3, :, :, :7], tokens.transpose(1, 2))
        offer.wait()
    assert not into[:, :3].any()
    assert not into[:, 3, :, :, 7].any()
