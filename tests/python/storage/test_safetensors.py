import json
import os
import struct

import pytest
import safetensors.torch as reference
import torch
import transformers
from tensors import DTYPES, assert_same, awkward, random

import towline


def reference_takes(dtype):
    try:
        reference.save({"w": random(dtype, 2, 2)})
    except Exception:
        return False
    return True


def write(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.fixture
def sharded(tmp_path):
    """Returns a folder as transformers writes it, and its tensors."""
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path, max_shard_size="60KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    return tmp_path, {k: v.clone() for s in shards for k, v in reference.load_file(s).items()}


def test_every_dtype_both_ways(tmp_path):
    tensors = {str(dtype): random(dtype, 3, 6) for dtype in DTYPES if reference_takes(dtype)}
    assert {"torch.float8_e4m3fn", "torch.bfloat16", "torch.bool", "torch.complex64"} < set(tensors)
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(2, 0), 'é "\n': torch.ones(1)}
    reference.save_file(tensors, tmp_path / "theirs.safetensors", metadata={"by": "them"})
    assert_same(towline.load(tmp_path / "theirs.safetensors"), tensors)
    towline.save(tensors, tmp_path / "ours.safetensors")
    assert_same(reference.load_file(tmp_path / "ours.safetensors"), tensors)


@pytest.mark.parametrize("max_shard_size", [None, 100])
def test_views_are_saved_by_value_and_ties_come_back(tmp_path, max_shard_size):
    tensors = awkward()
    towline.save(tensors, tmp_path, max_shard_size=max_shard_size)
    files = tmp_path.glob("*.safetensors")
    assert_same({k: v for file in files for k, v in reference.load_file(file).items()}, tensors)
    arena = towline.load(tmp_path)
    assert_same(arena, tensors)
    assert list(arena) == list(tensors)
    assert arena["tied"].data_ptr() == arena["plain"].data_ptr()


def test_a_tie_is_dropped_when_another_tool_has_changed_one_side(tmp_path):
    path = tmp_path / "m.safetensors"
    weight = torch.zeros(4, dtype=torch.uint8)
    towline.save({"a": weight, "b": weight}, path)
    path.write_bytes(path.read_bytes()[:-1] + b"\7")
    assert {k: v.tolist() for k, v in towline.load(path).items()} == {
        "a": [0] * 4,
        "b": [0, 0, 0, 7],
    }


def test_a_folder_or_its_index_and_back_into_transformers(sharded):
    folder, tensors = sharded
    assert_same(towline.load(f"{folder}/"), tensors)
    arena = towline.load(folder / "model.safetensors.index.json")
    for max_shard_size in (None, "100 kb"):
        towline.save(arena, folder, max_shard_size=max_shard_size)
        state = transformers.GPT2LMHeadModel.from_pretrained(folder).state_dict()
        assert_same({name: state[name] for name in tensors}, tensors)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert {file.name for file in folder.glob("*.safetensors")} == set(index["weight_map"].values())


def test_a_cache_of_symlinks_and_an_index_saved_on_windows(sharded):
    folder, tensors = sharded
    index = folder / "model.safetensors.index.json"
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    files = list(folder.iterdir())
    (snapshot := folder / "snapshot").mkdir()
    for file in files:
        (snapshot / file.name).symlink_to(f"../{file.name}")
    assert_same(towline.load(snapshot), tensors)


def test_any_key_order_and_no_alignment(tmp_path):
    header = {"late": entry("F32", [1], [1, 5]), "early": entry("U8", [1], [0, 1])}
    arena = towline.load(write(tmp_path / "m", header, b"\7" + struct.pack("<f", 1.5)))
    assert (arena["early"].item(), arena["late"].item()) == (7, 1.5)


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"w": entry()}, 3, "cut short"),
        ({"w": entry()}, 5, "bytes follow its last tensor"),
        ({"w": entry(offsets=[1, 5])}, 5, "'w' follows a gap"),
        ({"v": entry(), "w": entry(offsets=[2, 6])}, 6, "'w' overlaps"),
        ({"w": entry(shape=[5])}, 4, "'w': its shape needs 5 bytes"),
        ({"w": entry(shape=[-4])}, 4, "not a list of whole numbers"),
        ({"w": entry(shape=[2**62, 4])}, 4, "too large"),
        ({"w": entry("F6_E2M3")}, 4, "no dtype for 'F6_E2M3'"),
        ({"w": 3}, 0, "'w': it has no dtype"),
        (b'{"w": {}, "w": {}}', 0, "lists 'w' twice"),
        (b'{"w": ', 0, "JSON is broken"),
        (b"[]", 0, "not a JSON object"),
        (b"[" * 1000, 0, "nested too deeply"),
    ],
)
def test_a_damaged_header(tmp_path, header, size, cause):
    with pytest.raises(towline.FormatError, match=f"bad.safetensors': .*{cause}"):
        towline.load(write(tmp_path / "bad.safetensors", header, bytes(size)))


def test_files_that_are_something_else(tmp_path):
    path = tmp_path / "model.safetensors"
    for content, cause in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (b"", "cut short"),
    ]:
        path.write_bytes(content)
        with pytest.raises(towline.FormatError, match=cause):
            towline.load(tmp_path)
    torch.save({}, path)
    with pytest.raises(towline.FormatError, match=r"torch\.save"):
        towline.load(path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(towline.FormatError, match="not a regular file"):
        towline.load(tmp_path / "pipe")
    with pytest.raises(towline.NotFoundError, match="absent': No such file"):
        towline.load(tmp_path / "absent")


def test_a_damaged_folder(sharded):
    folder, _ = sharded
    index = folder / "model.safetensors.index.json"
    good = json.loads(index.read_text())["weight_map"]
    name, shard = next(iter(good.items()))
    for change, cause in [
        ({name: f"../{folder.name}/{shard}"}, "outside its folder"),
        ({name: str(folder / shard)}, "outside its folder"),
        ({"ghost": shard}, f"'ghost' in '{shard}', which does not hold it"),
        ({name: "model-9.safetensors"}, "model-9.safetensors': No such file"),
    ]:
        index.write_text(json.dumps({"weight_map": good | change}))
        with pytest.raises(towline.Error, match=cause):
            towline.load(folder)
    index.unlink()
    with pytest.raises(towline.NotFoundError, match=r"but no \.safetensors\.index\.json"):
        towline.load(folder)


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path):
    old = {"w": torch.ones(4)}
    towline.save(old, tmp_path)
    new = {"w": torch.zeros(4), "z": torch.zeros(4, dtype=torch.complex128)}
    with pytest.raises(towline.InvalidArgumentError, match="'z' of dtype complex128"):
        towline.save(new, tmp_path, max_shard_size=16)
    assert [file.name for file in tmp_path.iterdir()] == ["model.safetensors"]
    assert_same(towline.load(tmp_path), old)
