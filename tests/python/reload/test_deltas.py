"""Tests that only changes travel, and that the result is the dense one, bit for bit."""

from random import Random

import pytest
import torch
from changes import Pair, Tied, blank, layers, nbytes, nudge, read_by_reload, seeds, train
from tensors import DTYPES, assert_same, awkward, bits, random
from torch import nn

import towline
from towline import Fused, Slice, Stacked

FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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


def test_tensors_that_partly_overlap_get_each_difference_once(pool):
    def halves(buffer):
        return {"a": buffer[:3000], "b": buffer[1000:]}

    source, worker = torch.arange(4000.0), torch.zeros(4000)
    reloader = towline.Reloader(halves(worker))
    for _ in range(2):
        source[2000] += 1
        pool.publish("w", halves(source))
    for base in (1, 2):
        pool.publish("w", base=base, delta=True)
        read_by_reload(pool, reloader)
    assert torch.equal(worker, source)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_memory_that_other_processes_share_is_read_densely(pool, monkeypatch, strategy):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    source = layers()
    worker = blank(source)
    shared = worker["h.1.w"].share_memory_()
    pair = Pair(pool, source, worker)
    nudge(source)
    pair.publish()
    assert pair.reload() == shared.nbytes


def test_a_private_mapping_of_a_file_gets_changes(pool, tmp_path):
    source = {"w": torch.randn(100_000)}
    (tmp_path / "w").write_bytes(bytes(400_000))
    Pair(pool, source, {"w": torch.from_file(str(tmp_path / "w"), size=100_000)}).step()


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
