"""Tests that only changes travel, and that the result is the dense one, bit for bit."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from changes import blank, full, nbytes, nudge, read_by_reload, seeds, train, written_by_publish
from launching import eventually, free_ports
from tensors import DTYPES, assert_same, awkward, bits, random
from torch import nn

import towline
from towline import Fused, Slice, Stacked

BRISK = "--peer-timeout", "3"
FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layers(count=3, dtype=torch.bfloat16):
    return {f"h.{index}.w": torch.randn(200, 301).to(dtype) for index in range(count)}


class Pair:
    """A trainer's tensors, and a worker that has loaded their first version."""

    def __init__(self, pool, source, worker=None, *, publish=(), expect=None, **options):
        self.pool, self.source, self.options = pool, source, {"delta": True, **dict(publish)}
        self.worker = blank(source) if worker is None else worker
        self.expect = expect or (lambda: source)
        self.reloader = towline.Reloader(self.worker, **options)
        self.publish()
        self.reload()

    def publish(self, **options):
        return written_by_publish(self.pool, "w", self.source, **self.options | options)

    def reload(self):
        read = read_by_reload(self.pool, self.reloader)
        is_module = isinstance(self.worker, nn.Module)
        assert_same(self.worker.state_dict() if is_module else self.worker, self.expect())
        return read

    @property
    def loaded(self):
        return self.reloader.progress()["bytes_loaded"]

    def step(self, change=nudge):
        """Changes a hundredth, which must travel as changes on both sides."""
        change(self.source)
        assert self.publish() == 0
        assert self.reload() == 0
        assert 0 < self.loaded < nbytes(self.source) / 10


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_every_dtype_travels_as_changes(node, backend):
    source = {str(dtype)[6:]: random(dtype, 37, 211) for dtype in DTYPES}
    worker = {name: random(each.dtype, 37, 211) for name, each in source.items()}
    with towline.Pool(node.address, backend) as pool:
        pair = Pair(pool, source, worker)
        for _ in range(3):
            pair.step()
            assert_same(pool.pull("w"), source)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2, torch.complex64])
def test_nans_and_signed_zeros_are_changes_only_if_their_bits_differ(pool, dtype):
    special = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf]).to(dtype)
    values = torch.cat([bits(special), bits(special)[2:4] ^ 1, bits(special)[:2] ^ 1])
    source = {"w": values.repeat(2000).view(dtype)}
    pair = Pair(pool, source)
    assert (pair.publish(), pair.reload(), pair.loaded) == (0, 0, 0)
    # In the end, each of the values has been replaced by each of the others.
    for shift in range(1, len(values)):
        bits(source["w"]).view(2000, -1)[shift * 100] = values.roll(shift)
        pair.step(lambda _: None)


def test_only_the_tensors_that_changed_wholly_go_densely(pool):
    pair = Pair(pool, layers())
    one = {"h.1.w": pair.source["h.1.w"]}
    nudge(pair.source)
    nudge(one, 1)
    assert pair.publish() == pair.reload() == nbytes(one)
    nudge(pair.source, 1)
    assert pair.publish() == pair.reload() == nbytes(pair.source)
    pair.step()
    assert (pair.reload(), pair.loaded) == (0, 0)


def test_a_change_takes_about_two_bytes(pool):
    pair = Pair(pool, {"w": torch.randn(1 << 20).bfloat16()})
    chosen = torch.rand(1 << 20) < 0.01
    pair.step(lambda source: bits(source["w"]).add_(chosen.short()))
    assert pair.loaded < 2.2 * chosen.sum()


@pytest.mark.parametrize("seed", range(3))
def test_changes_at_the_edges_of_tensors_and_extents(pool, seed):
    dice = Random(seed)
    sizes = [1, 2, 15, 31, 33, 63, 65, 32767, 32768, 32769, 65537, 200_003]
    dtypes = [torch.uint8, *FLOATS, torch.complex128]
    pair = Pair(pool, {f"t{size}": random(dice.choice(dtypes), size) for size in sizes})
    for _ in range(4):
        for tensor in pair.source.values():
            flat = tensor.view(torch.uint8)
            edges = [
                0,
                -1,
                *(edge + side for edge in range(0, len(flat), 4096) for side in (-1, 0)),
            ]
            flat[dice.sample(edges, min(len(edges), 20))] += dice.randrange(1, 256)
        assert pair.publish() == 0
        assert pair.reload() == 0


def strided_like(tensor, dice):
    """Returns a copy that is contiguous, permuted, or a view with gaps."""
    order = dice.sample(range(tensor.dim()), tensor.dim())
    shape = [tensor.shape[dim] for dim in order]
    back = [order.index(dim) for dim in range(tensor.dim())]
    made = dice.choice(
        [
            lambda: tensor.new_zeros(tensor.shape),
            lambda: tensor.new_zeros(shape).permute(back),
            lambda: tensor.new_zeros(*shape[:-1], shape[-1] + 5)[..., 2:-3].permute(back),
            lambda: tensor.new_zeros(*shape, 2)[..., 1].permute(back),
        ]
    )()
    bits(made).copy_(bits(tensor))
    return made


def random_slices(dice):
    """Returns slices, and a function that cuts the same with PyTorch."""
    ranks = dice.choice([2, 3, 4])
    rank, dim, start = dice.randrange(ranks), dice.randrange(2), dice.randrange(50)

    def part(name, dim):
        return Slice(name).split(dim, rank, ranks)

    slices = {
        "whole": "a",
        "rows": part("a", 0),
        "columns": part("b", 1),
        "block": part("a", 0).narrow(1, start, 40),
        "column": Slice("b").select(1, start),
        "expert": Slice("experts").select(0, rank),
        "inner": part("experts", 2),
        "fused": Fused(part("a", dim), part("b", dim), dim=dim),
        "crossed": Fused(part("a", dim), part("b", dim), dim=1 - dim),
        "twice": Fused("a", "a", dim=dim),
        "stacked": Stacked(Fused("a", "b"), Fused("b", "a"), dim=rank % 3),
    }

    def cut(source):
        a, b, experts = source["a"], source["b"], source["experts"]
        halves = [each.chunk(ranks, dim)[rank] for each in (a, b)]
        return {
            "whole": a,
            "rows": a.chunk(ranks, 0)[rank],
            "columns": b.chunk(ranks, 1)[rank],
            "block": a.chunk(ranks, 0)[rank].narrow(1, start, 40),
            "column": b[:, start],
            "expert": experts[rank],
            "inner": experts.chunk(ranks, 2)[rank],
            "fused": torch.cat(halves, dim),
            "crossed": torch.cat(halves, 1 - dim),
            "twice": torch.cat([a, a], dim),
            "stacked": torch.stack([torch.cat([a, b]), torch.cat([b, a])], rank % 3),
        }

    return slices, cut


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("seed", seeds(5, 10))
def test_any_slices_between_any_strides(pool, seed, is_strided):
    dice = Random(seed)
    torch.manual_seed(seed)
    dtype = dice.choice([torch.int8, *FLOATS, torch.complex128])
    shape = dice.randrange(100, 300), dice.randrange(100, 300)
    shapes = {"a": shape, "b": shape, "experts": (4, 50, 77)}
    source = {name: strided_like(random(dtype, *each), dice) for name, each in shapes.items()}
    slices, cut = random_slices(dice)
    worker = blank(cut(source))
    if is_strided:
        worker = {name: strided_like(each, dice) for name, each in worker.items()}
    pair = Pair(
        pool, source, worker, slices=slices, expect=lambda: cut(source), staged=seed % 4 == 0
    )
    for versions in (1, 1, 3):
        for _ in range(versions):
            nudge(source)
            assert pair.publish() == 0
        read = pair.reload()
        if is_strided:
            # Changes that scatter over a small tensor may cost more than its bytes do.
            assert read < nbytes(worker) / 2
        else:
            assert read == 0
            assert 0 < pair.loaded < nbytes(worker) / 5


@pytest.mark.parametrize("seed", seeds(4, 16))
def test_any_slices_with_a_cast(pool, seed):
    dice = Random(seed)
    theirs, mine = dice.sample([*FLOATS, torch.float8_e5m2], 2)
    shapes = {"a": (130, 211), "b": (130, 211), "experts": (4, 50, 77)}
    source = {name: torch.randn(shape).to(theirs) for name, shape in shapes.items()}
    slices, cut = random_slices(dice)

    def expect():
        return cut({name: each.to(mine) for name, each in source.items()})

    worker = blank(expect())
    worker["whole"] = worker["whole"].t().contiguous().t()
    pair = Pair(pool, source, worker, slices=slices, expect=expect, cast=True, staged=seed % 4 == 0)
    for versions in (1, 3):
        for _ in range(versions):
            train(source)
            assert pair.publish() == 0
        assert pair.reload() == 0


@pytest.mark.parametrize("is_worker_awkward", [False, True])
def test_views_that_overlap_get_each_change_once(pool, is_worker_awkward):
    source = awkward()
    worker = blank(source)
    if is_worker_awkward:
        shared = "plain", "tied", "transposed", "row", "left", "right", "channels_last"
        worker |= {name: view for name, view in awkward().items() if name in shared}
    pair = Pair(pool, source, worker)
    for _ in range(3):
        train({name: source[name] for name in ("plain", "left", "right", "half")}, 0.2)
        source["expanded"][0, 1] += 1
        source["windows"][1, 0] += 1
        source["scalar"] += 1
        pair.publish()
        pair.reload()
        assert_same(pool.pull("w"), source)


def test_a_worker_in_another_memory_format(pool):
    source = {"t": random(torch.half, 512, 512), "conv": random(torch.half, 128, 128, 3, 3)}
    worker = blank(source)
    worker["t"] = worker["t"].t()
    worker["conv"] = worker["conv"].to(memory_format=torch.channels_last)
    Pair(pool, source, worker).step()


def test_columns_of_one_buffer(pool):
    source, fused = layers(2), torch.zeros(200, 602).bfloat16()
    pair = Pair(
        pool,
        {"k": source["h.0.w"], "v": source["h.1.w"]},
        dict(zip("kv", fused.chunk(2, 1), strict=True)),
    )
    for _ in range(3):
        pair.step()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(500, 64)
        self.h = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
        self.head = nn.Linear(64, 500, bias=False)
        self.head.weight = self.words.weight


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("kind", ["module", "mapping", "untied"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tied_weights(pool, dtype, kind, staged):
    source = Tied().state_dict()
    model = Tied().to(dtype)
    worker = {"module": model, "mapping": model.state_dict(), "untied": blank(source, dtype)}[kind]
    pair = Pair(
        pool,
        source,
        worker,
        publish={"dtype": torch.bfloat16},
        expect=lambda: {name: each.bfloat16().to(dtype) for name, each in source.items()},
        cast=True,
        staged=staged,
    )
    for _ in range(2):
        pair.step(train)
    pulled = pool.pull("w")
    assert pulled["head.weight"].data_ptr() == pulled["words.weight"].data_ptr()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_transformers_model_gets_changes(pool, dtype):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=300, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    source = transformers.LlamaForCausalLM(config).bfloat16().state_dict()
    pair = Pair(
        pool,
        source,
        transformers.LlamaForCausalLM(config).to(dtype),
        expect=lambda: {name: each.to(dtype) for name, each in source.items()},
        cast=True,
    )
    pair.step(train)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_loader_that_packs_experts_gets_changes(pool, tmp_path, dtype):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=99, num_hidden_layers=2, **sizes, **heads)
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    source = {name: each.clone() for name, each in towline.load(tmp_path).items()}
    model, dense = (transformers.MixtralForCausalLM(config).to(dtype) for _ in range(2))
    assert set(source) != set(model.state_dict())
    pair = Pair(
        pool,
        source,
        model,
        expect=lambda: pool.pull("w", into=dense, cast=True).state_dict(),
        cast=True,
    )
    pair.step(train)


class Rescaled(nn.Linear):
    """Its loader multiplies the weight by the checkpoint's `scale`."""

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = state[prefix + "weight"] * state.pop(prefix + "scale")
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_tensor_that_the_loader_computes_follows_all_of_its_inputs(pool):
    source = {"weight": torch.randn(90, 90), "scale": torch.tensor(2.0), "bias": torch.randn(90)}
    pair = Pair(
        pool,
        source,
        Rescaled(90, 90),
        expect=lambda: {"weight": source["weight"] * source["scale"], "bias": source["bias"]},
    )
    for name in source:
        source[name].view(-1)[0] += 1
        assert pair.publish() == 0
        pair.reload()


def test_tensors_of_many_extents_and_requests(node):
    shapes = {"a": (3001, 4099), "b": (2048, 4096), "c": (77, 7)}
    source = {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    slices = {"a": Slice().split(1, 1, 3), "b": "b", "bt": Fused("b", "b", dim=1)}

    def cut():
        a, b, _ = source.values()
        return {"a": a.chunk(3, 1)[1], "b": b, "bt": torch.cat([b, b], 1)}

    def change(tensors):
        for tensor in tensors.values():
            bits(tensor).view(-1)[torch.randint(tensor.numel(), (tensor.numel() // 200,))] += 1

    with towline.Pool(node.address, "tcp") as pool:
        pair = Pair(pool, source, blank(cut()), slices=slices, expect=cut, publish={"keep": 1})
        for _ in range(2):
            pair.step(change)


def test_threads_publish_one_name_while_a_worker_follows(pool):
    def contents(seed):
        tensors = {"w": torch.arange(100_000), "seed": torch.tensor(seed)}
        tensors["w"][seed::200] += seed
        return tensors

    worker = blank(contents(0))
    reloader = towline.Reloader(worker)
    with ThreadPoolExecutor(3) as threads:
        options = {"delta": True, "keep": 2}
        published = [threads.submit(pool.publish, "w", contents(n), **options) for n in range(90)]
        while reloader.version < 90:
            reloader.reload(pool.wait("w", after=reloader.version, timeout=60))
            assert_same(worker, contents(int(worker["seed"])))
    assert sorted(each.result() for each in published) == list(range(1, 91))


def test_a_node_that_dies_during_a_publish(start_node):
    first = start_node(*BRISK)
    second = start_node("--join", first.address, *BRISK)
    with towline.Pool(first.address) as pool:
        pair = Pair(pool, layers(6), publish={"replicas": 2})
        pair.step()

        def killing():
            yield from pair.source.items()
            second.kill()

        nudge(pair.source)
        with pytest.raises(towline.Error):
            pool.publish("w", killing(), delta=True, replicas=2)
        assert pool["w"].version == 2
        pair.options["replicas"] = 1
        nudge(pair.source)
        assert pair.publish() == nbytes(pair.source)
        pair.reload()
        pair.step()


def test_a_tie_that_is_made_or_broken(pool):
    source = layers(2)
    pair = Pair(pool, source)
    for second in (source["h.0.w"], source["h.0.w"].clone(), source["h.0.w"]):
        source["h.1.w"] = second
        nudge(source)
        pair.publish()
        pair.reload()
        pair.step()


def test_a_cast_of_special_values_is_the_dense_one(pool):
    source = layers(2, torch.float32)
    worker, dense = blank(source, torch.bfloat16), blank(source, torch.bfloat16)
    pair = Pair(
        pool, source, worker, expect=lambda: pool.pull("w", into=dense, cast=True), cast=True
    )
    source["h.0.w"][0, :5] = torch.tensor([-0.0, torch.inf, 1e-40, 3.4e38, 1.00390625])
    pair.step(lambda _: None)
    nudge(source)
    source["h.1.w"][7, 7] = -torch.nan
    pair.publish()
    assert pair.reload() >= source["h.1.w"].nbytes
    pair.step(train)


def test_a_cast_to_or_from_integers_is_exact(pool):
    source = {"a": torch.randint(100, (5000,)), "b": torch.rand(5000) * 100}
    worker = {"a": torch.zeros(5000), "b": torch.zeros(5000, dtype=torch.int32)}
    pair = Pair(
        pool,
        source,
        worker,
        expect=lambda: {name: source[name].to(each.dtype) for name, each in worker.items()},
        cast=True,
    )
    for tensor in source.values():
        tensor[::100] += 3
    assert pair.publish() == 0
    pair.reload()


@pytest.mark.parametrize("staged", [False, True])
def test_a_transform_runs_only_for_the_layers_that_changed(pool, staged):
    source, called = layers(), []

    def negate(layer, tensors):
        called.append(layer)
        return {name: -tensor for name, tensor in tensors.items()}

    pair = Pair(
        pool,
        source,
        expect=lambda: {name: -each for name, each in source.items()},
        transform=negate,
        staged=staged,
    )
    for changed, edited in [("1", ""), ("", ""), ("02", ""), ("", "1"), ("0", "2")]:
        called.clear()
        for index in changed:
            source[f"h.{index}.w"][199, 300] += 1
        for index in edited:
            pair.worker[f"h.{index}.w"][0, 0] += 1
        assert pair.publish() == 0
        assert pair.reload() == len(changed + edited) * source["h.0.w"].nbytes
        assert called == [f"h.{index}" for index in changed + edited]


def test_skipped_versions_after_they_were_removed(pool):
    pair = Pair(pool, layers(), publish={"keep": 1})
    for versions, is_sparse in [(2, True), (16, True), (17, False), (1, True)]:
        for _ in range(versions):
            nudge(pair.source, 0.001)
            bits(pair.source["h.0.w"])[0, 0] += 20_000
            assert pair.publish() == 0
        assert pair.reload() == (0 if is_sparse else nbytes(pair.source))


def test_more_changes_than_the_node_keeps(pool):
    pair = Pair(pool, layers(8), publish={"keep": 1})
    for versions, share in [(1, 0.15), (6, 0.04), (2, 0.1)]:
        for _ in range(versions):
            nudge(pair.source, share)
            pair.publish()
        pair.reload()
    pair.step()


def test_going_back_and_to_another_name(pool):
    pair = Pair(pool, layers())
    first = copy.deepcopy(pair.source)
    pair.step()
    pool.publish("other", other := layers(), delta=True)
    for name, version, expected in [("w", 1, first), ("other", 1, other), ("w", 2, pair.source)]:
        read_by_reload(pool, pair.reloader, name, version)
        assert_same(pair.worker, expected)
    pair.step()


def test_the_publisher_goes_densely_when_it_has_nothing_to_build_on(pool):
    pair = Pair(pool, layers())
    whole = nbytes(pair.source)
    for upset in (lambda: pool.remove("w"), lambda: pair.publish(delta=False)):
        upset()
        nudge(pair.source)
        assert pair.publish() == whole
        pair.reload()
        pair.step()


def test_two_publishers_take_turns(pool, node):
    pair = Pair(pool, layers())
    with towline.Pool(node.address) as second:
        nudge(pair.source)
        assert written_by_publish(second, "w", pair.source, delta=True) == nbytes(pair.source)
        assert pair.reload() == 0  # The node has compared the two versions.
        for publisher in (pool, second, pool, pool, second):
            nudge(pair.source)
            publisher.publish("w", pair.source, delta=True, keep=3)
            pair.reload()


def test_a_version_with_other_tensors(pool):
    source = layers()
    pair = Pair(pool, source, expect=lambda: {n: source[n] for n in layers()}, strict=False)
    for extra in (torch.ones(4, 6), torch.ones(6, 4), torch.ones(6, 4, dtype=torch.int32)):
        source["extra"] = extra
        nudge(source)
        pair.publish()
        pair.reload()
        assert_same(pool.pull("w"), source)
        pair.step()
    pair.source = dict(reversed(source.items()))
    nudge(source)
    pair.publish()
    pair.reload()
    pair.step()


EDITS = {
    "one bit": lambda tensor: bits(tensor)[-1, -1:].bitwise_xor_(1),
    "two signs": lambda tensor: tensor[0, 3:12:8].neg_(),
    "all signs": lambda tensor: tensor.neg_(),
    "rows swapped": lambda tensor: tensor[:2].copy_(tensor[:2].flip(0)),
    "rolled": lambda tensor: tensor.copy_(tensor.flatten().roll(64).view_as(tensor)),
    "zeroed": lambda tensor: tensor.zero_(),
}


@pytest.mark.parametrize("options", [{}, {"staged": True}, {"cast": True}], ids=str)
def test_an_edited_tensor_is_found_and_read_densely(pool, options):
    source = layers()
    dtype = torch.float32 if "cast" in options else torch.bfloat16
    pair = Pair(
        pool,
        source,
        blank(source, dtype),
        expect=lambda: {name: each.to(dtype) for name, each in source.items()},
        **options,
    )
    for how, edit in EDITS.items():
        for share in (0, 0.01, None):
            edit(pair.worker["h.1.w"].data)
            if share is not None:
                train(source, share)
                pair.publish()
            assert pair.reload() == source["h.1.w"].nbytes, how
    pair.step(train)


def test_a_model_that_something_else_has_loaded(pool):
    source, model = Tied().state_dict(), Tied()
    pair = Pair(pool, source, model)
    second = towline.Reloader(model)
    for load in (
        lambda: model.load_state_dict(Tied().state_dict()),
        lambda: pool.pull("w", into=model),
        lambda: second.reload(pool["w"]),
        lambda: setattr(model.h[0].weight, "data", torch.rand(64, 64)),
    ):
        train(source)
        pair.publish()
        load()
        train(source)
        pair.publish()
        pair.reload()
        pair.step(train)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_reload_that_fails_halfway_is_mended(pool, staged, resumes):
    source, failing = layers(), []

    def fail(layer, _):
        if layer in failing:
            raise ZeroDivisionError

    pair = Pair(pool, source, transform=fail, staged=staged)
    before = copy.deepcopy(source)
    nudge({name: source[name] for name in ("h.0.w", "h.1.w")})
    pair.publish()
    failing.append("h.1")
    with pytest.raises(ZeroDivisionError):
        pair.reloader.reload(pool["w"])
    assert pair.reloader.version == (1 if staged else None)
    if staged:
        assert_same(pair.worker, before)
    failing.clear()
    if not resumes:
        pair.source.update(before)
        pair.publish()
    pair.reload()
    # A resumed reload passes over the layers that the failed one filled, and the next reads them.
    assert pair.publish() == 0
    assert pair.reload() <= (source["h.0.w"].nbytes if resumes else 0)
    assert (pair.publish(), pair.reload()) == (0, 0)


def test_a_node_that_fails_after_some_changes_were_applied(start_node):
    node = start_node()
    with towline.Pool(node.address, "tcp", peer_timeout=1) as pool:
        pair = Pair(pool, layers())
        nudge(pair.source)
        nudge({"w": pair.source["h.1.w"]}, 1)
        pair.publish()
        weights = pool["w"]
        pair.worker["h.2.w"][0, 0] += 1
        # The reloader calls this when it has the changes, and has yet to apply them.
        when_quiet = pair.reloader._when_quiet
        pair.reloader._when_quiet = node.freeze
        with pytest.raises(towline.Error):
            pair.reloader.reload(weights)
        assert pair.reloader.versions()["h.0"] == 2
        assert pair.reloader.version is None
        pair.reloader._when_quiet = when_quiet
        node.thaw()
        eventually(lambda: "w" in pool)
        nudge(pair.source)
        pair.publish()
        assert pair.reload() == 2 * pair.source["h.0.w"].nbytes
        pair.step()


def test_a_publish_that_fails_halfway_leaves_no_trace(pool):
    pair = Pair(pool, layers())
    first = copy.deepcopy(pair.source)

    def halfway():
        yield from list(layers().items())[:2]
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        pool.publish("w", halfway(), delta=True)
    with pytest.raises(towline.Error, match="needs 2 nodes"):
        pool.publish("w", layers(), delta=True, replicas=2)
    assert_same(pool.pull("w"), first)
    nudge(pair.source)
    assert pair.publish() == nbytes(first)
    assert pair.reload() == 0
    pair.step()


def test_fan_out(pool, node):
    source = layers()
    pool.publish("w", source, delta=True)
    clients = [towline.Pool(node.address, listen="127.0.0.1:0") for _ in range(3)]
    workers = [blank(source) for _ in clients]
    reloaders = [towline.Reloader(each, fan_out=True) for each in workers]
    one = source["h.0.w"].nbytes
    for rewritten, edited, dense in [
        (0, 0, 3 * one),
        (0, 0, 0),
        (1, 0, one),
        (1, 1, one),
        (0, 0, 0),
    ]:
        nudge(source)
        nudge({"w": source["h.0.w"]}, rewritten)
        workers[1]["h.2.w"][0, 0] += edited
        pool.publish("w", source, delta=True, keep=2)
        for index, (client, reloader) in enumerate(zip(clients, reloaders, strict=True)):
            read_by_reload(client, reloader)
            assert_same(workers[index], source)
            least = dense + (one if edited and index == 1 else 0)
            assert least <= reloader.progress()["bytes_loaded"] < least + one / 4
    for client in clients:
        client.close()


def test_a_version_made_from_changes_can_be_mapped_and_streamed(pool):
    trained = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200)).requires_grad_(False)
    pair = Pair(pool, trained.state_dict())
    first, mapped = copy.deepcopy(pair.source), pool["w"].map()
    streamed = copy.deepcopy(trained)
    pair.step(train)
    assert_same(pool["w"].map(), pair.source)
    assert_same(mapped, first)
    towline.offload(streamed, pool["w"])
    assert torch.equal(streamed(torch.ones(200)), trained(torch.ones(200)))


@pytest.mark.parametrize("replicas", [1, 2, *full(None, 3)])
def test_several_nodes(start_node, replicas):
    first = start_node("--capacity", "40MB", *BRISK)
    join = "--join", first.address, *BRISK
    others = [start_node("--capacity", size, *join) for size in ("40MB", "90MB")]
    with towline.Pool(first.address) as pool:
        pair = Pair(pool, layers(12), publish={"replicas": replicas, "keep": 2})
        for _ in range(4):
            pair.step()
        for _ in range(3):
            nudge(pair.source)
            assert pair.publish() == 0
        assert pair.reload() == 0
        if replicas != 1:
            eventually(lambda: pool.list()[-1].live_replicas >= 2)
            others[1].kill()
            eventually(lambda: len(pool.nodes()) == 2)
            pair.options["replicas"] = min(replicas or 1, 2)
            assert_same(pool.pull("w"), pair.source)
        start_node("--capacity", "40MB", *join)
        pair.options["replicas"] = 2
        for _ in range(2):
            nudge(pair.source)
            pair.publish()
            pair.reload()
        pair.step()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_durable_versions_through_a_restart(start_node, how):
    listen = f"127.0.0.1:{free_ports(1)[0]}"
    node = start_node(listen=listen)
    with towline.Pool(listen) as pool:
        pair = Pair(pool, layers(), publish={"durable": True, "keep": 2})
        pair.step()
        nudge(pair.source)
        assert pair.publish() == 0
        node.stop(how)
        start_node(listen=listen)
        eventually(lambda: "w" in pool)
        assert_same(pool.pull("w"), pair.source)
        pair.reload()
        pair.step()


def test_a_node_that_keeps_versions_on_disk_alone(start_node):
    sizes = "--capacity", "500KB", "--disk-capacity", "50MB"
    node = start_node(*sizes, listen=f"127.0.0.1:{free_ports(1)[0]}")
    with towline.Pool(node.address) as pool:
        pair = Pair(pool, layers(), publish={"durable": True})
        history = [copy.deepcopy(pair.source)]
        for _ in range(4):
            nudge(pair.source)
            pair.publish()
            pair.reload()
            history.append(copy.deepcopy(pair.source))
        for version, expected in enumerate(history, 1):
            assert_same(pool.pull("w", version), expected)


def test_deltas_need_no_more_room_than_dense_versions(start_node):
    with towline.Pool(start_node("--capacity", "800KB").address) as pool:
        pair = Pair(pool, layers(), publish={"keep": 2})
        for _ in range(5):
            pair.step()
        pool.remove("w")
        eventually(lambda: pool.nodes()[0].used == 0)


def test_a_reader_token_gets_changes(pool, node):
    source = layers()
    worker = blank(source)
    reloader = towline.Reloader(worker)
    with towline.Pool(node.address, token=pool.reader_token()) as reader:
        for dense in (nbytes(source), 0):
            nudge(source)
            pool.publish("w", source, delta=True)
            assert read_by_reload(reader, reloader) == dense
            assert_same(worker, source)
        for options in ({"tensors": source, "delta": True}, {"base": 1}):
            with pytest.raises(towline.AccessError):
                reader.publish("w", **options)
