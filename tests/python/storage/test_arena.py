import gc
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensors import DTYPES, assert_same, awkward, random

import towline
from towline import Arena


def test_every_dtype_packs_into_one_aligned_region():
    tensors = {str(dtype): random(dtype, 3, 4).t() for dtype in DTYPES}
    arena = Arena.pack(tensors)
    assert_same(arena, tensors)
    [(start, size)] = arena.regions
    assert size == arena.nbytes
    for tensor in arena.values():
        assert tensor.data_ptr() % 256 == 0
        assert start <= tensor.data_ptr() <= start + size - tensor.nbytes


def test_dtypes_are_grouped_in_the_given_order():
    kinds = {"a": torch.float16, "b": torch.int64, "c": torch.float16, "d": torch.int64}
    arena = Arena.empty({name: (dtype, (5,)) for name, dtype in kinds.items()})
    assert list(arena) == ["a", "b", "c", "d"]
    assert sorted(arena, key=lambda name: arena[name].data_ptr()) == ["a", "c", "b", "d"]


def test_awkward_views_keep_their_values_strides_and_ties():
    tensors = awkward()
    arena = Arena.pack(tensors)
    assert_same(arena, tensors)
    for name in ("plain", "transposed", "expanded", "channels_last"):
        assert arena[name].stride() == tensors[name].stride()
    assert arena["left"].stride() == arena["right"].stride() == (3, 1)
    assert arena["expanded"].untyped_storage().nbytes() == 12

    arena["plain"][2, 1] = 99
    assert arena["tied"][2, 1] == arena["transposed"][1, 2] == arena["row"][1] == 99
    assert tensors["plain"][2, 1] != 99


def test_a_gapped_tensor_keeps_its_dimension_order():
    gapped = torch.randn(4, 6, 8)[:, ::2, :4].permute(2, 0, 1)
    packed = Arena.pack({"w": gapped})["w"]
    assert torch.equal(packed, gapped)
    assert packed.stride() == (1, 12, 4)


def test_aliases_are_stored_once():
    weight = torch.randn(1000, 100)
    arena = Arena.pack({"a": weight, "b": weight, "c": weight.t(), "d": weight.view(torch.int16)})
    assert arena.nbytes == weight.nbytes


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    strides = [draw(st.integers(0, 12)) for _ in shape]
    return shape, strides, draw(st.integers(0, 40))


@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
@given(st.lists(views(), min_size=1, max_size=4))
def test_any_views_of_one_storage_share_elements_exactly_as_before(specs):
    storage = torch.arange(200)
    tensors = {str(i): storage.as_strided(*spec) for i, spec in enumerate(specs)}
    arena = Arena.pack(tensors)
    assert_same(arena, tensors)

    # Each element's value is its place in the storage, so equal values in two tensors are aliases.
    def places(name):
        tensor = arena[name]
        first = tensor.data_ptr() // 8
        where = torch.arange(first, first + 400).as_strided(tensor.shape, tensor.stride())
        return set(zip(tensor.flatten().tolist(), where.flatten().tolist(), strict=True))

    for first in arena:
        for second in set(arena) - {first}:
            common = {value for value, _ in places(first)} & {value for value, _ in places(second)}
            assert {value for value, _ in places(first) & places(second)} == common


def test_adopt_keeps_parameters_ties_and_training():
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.1)

    arena = Arena.adopt(model)
    assert_same(arena, before)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    model(torch.randn(8, 4)).square().sum().backward()
    optimizer.step()
    assert not torch.equal(arena["2.weight"], before["2.weight"])
    assert_same(arena, model.state_dict())


def test_a_tensor_outlives_its_arena_and_is_saved_alone():
    small = Arena.pack({"big": torch.zeros(1_000_000), "small": torch.arange(4.0)})["small"]
    gc.collect()
    file = io.BytesIO()
    torch.save(small, file)
    assert file.tell() < 10_000
    assert small.tolist() == [0, 1, 2, 3]


def test_reshaping_a_tensor_in_place_does_not_change_the_arena():
    arena = Arena.pack({"w": torch.zeros(2, 3)})
    arena["w"].t_()
    assert arena["w"].shape == (2, 3)


def test_nothing_at_all():
    assert (Arena.pack({}).nbytes, Arena.pack({}).regions) == (0, [])
    assert Arena.empty({"w": (torch.int8, (0, 5))})["w"].shape == (0, 5)


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.empty(3, device="meta"), "'w'.*meta device"),
        (lambda: torch.eye(3).to_sparse(), "'w'.*sparse"),
        (lambda: [1, 2], "'w' is a list, not a tensor"),
        (freed, "'w'.*freed or shrunk"),
    ],
)
def test_what_cannot_be_packed_is_named(make, cause):
    with pytest.raises(towline.InvalidArgumentError, match=cause):
        Arena.pack({"w": make()})


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ((torch.int8, (-1, 4)), "a size of 'w'"),
        (((4,), torch.int8), r"'w' needs a \(dtype, shape\)"),
        ((torch.int8, (2**40, 2**40)), "too large"),
        ((torch.int8, (2**50,)), "cannot allocate 1.0 PiB"),
        ((torch.qint8, (4,)), "int_repr"),
    ],
)
def test_bad_specs(spec, cause):
    with pytest.raises(towline.Error, match=cause):
        Arena.empty({"w": spec})


def test_merge_regions():
    assert towline.merge_regions([(100, 10), (110, 20), (125, 10)]) == [(100, 35)]
    with pytest.raises(towline.Error, match="a size must be from 0"):
        towline.merge_regions([(100, -1)])


def test_a_set_that_is_nearly_the_last_one_is_described_anew():
    base = torch.arange(32.0)
    square = base[16:].view(4, 4)
    usual = {"a": base[:16], "b": square}
    for changed in [
        {"a": base[:16], "c": square},
        {"a": base[:16], "b": square.t()},
        {"a": base[:16], "b": square[:3]},
        {"a": base[:16], "b": square.view(torch.int32)},
        {"a": base[16:], "b": square},
        {"a": base[8:24], "b": square},
    ]:
        for tensors in (usual, changed):
            packed = towline.Arena.pack(tensors)
            assert list(packed) == list(tensors)
            assert_same(packed, tensors)
