"""A version holds what a model's loader needs, and `pull` writes a folder that the loader opens."""

import json
import os
import pickle
import re
import struct
import time
from pathlib import Path

import diffusers
import pytest
import safetensors
import safetensors.torch as reference
import torch
import transformers
from relay import Relay
from tensors import assert_same, awkward

import towline

TENSORS = {"a": torch.arange(9.0), "b": torch.ones(9)}
LORA = {"base_model.model.q.lora_A.weight": torch.ones(2, 4)}


@pytest.fixture
def run(node, command):
    """Runs a command that must succeed, and returns its result."""

    def run(*arguments):
        result = command(*arguments, "--pool", node.address)
        assert result.returncode == 0, result.stderr
        return result

    return run


@pytest.fixture
def refusal(node, command):
    """Runs a command that must fail, and returns its one line."""

    def refusal(*arguments):
        result = command(*arguments, "--pool", node.address)
        assert (result.returncode != 0, result.stdout) == (True, "")
        [line] = result.stderr.splitlines()
        return line

    return refusal


def put(folder, files):
    """Writes tensors as safetensors, and anything else as it is."""
    for name, contents in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, dict):
            reference.save_file(contents, path)
        else:
            path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return folder


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def gpt2(seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100)
    return transformers.GPT2LMHeadModel(config)


def vae(seed):
    torch.manual_seed(seed)
    return diffusers.AutoencoderKL(block_out_channels=(32,), norm_num_groups=8)


@pytest.mark.parametrize("make", [gpt2, vae])
@pytest.mark.parametrize("old_size", ["10GB", "60KB"])
@pytest.mark.parametrize("new_size", ["10GB", "100KB"])
def test_the_loader_opens_what_was_pulled_over_older_weights(
    run, tmp_path, make, old_size, new_size
):
    new, out = make(1), tmp_path / "out"
    new.save_pretrained(tmp_path / "new", max_shard_size="80KB")
    make(0).save_pretrained(out, max_shard_size=old_size)
    rival = "model" if make is vae else "diffusion_pytorch_model"
    put(out, {f"{rival}.safetensors": TENSORS})
    run("push", "m", tmp_path / "new")
    for folder in (out, tmp_path / "fresh"):
        assert run("pull", "m", "-o", folder, "--max-shard-size", new_size).stderr == ""
        assert_same(type(new).from_pretrained(folder).state_dict(), new.state_dict())
    assert contents(out) == contents(tmp_path / "fresh")


def test_only_configuration_and_tokenizer_files_are_carried(start_node, command, tmp_path):
    carried = [
        "config.json",
        "generation_config.json",
        "preprocessor_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "vocab.txt",
        "merges.txt",
        "spiece.model",
        "tokenizer.model",
        "sentencepiece.bpe.model",
        "source.spm",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
        "1_Pooling/config.json",
    ]
    others = [
        "modeling_x.py",
        "tokenization_x.py",
        "training_args.bin",
        "optimizer.pt",
        "rng_state.pth",
        ".env",
        ".hidden_config.json",
        ".git/config.json",
        "credentials.json",
        "trainer_state.json",
        "README.md",
        "word2vec.model",
        "checkpoint-5/config.json",
    ]
    files = {name: os.urandom(50).hex().encode() for name in carried}
    folder = put(
        tmp_path / "in", files | dict.fromkeys(others, "x") | {"model.safetensors": TENSORS}
    )
    node = start_node(f"served={folder}")
    assert command("push", "pushed", folder, "--pool", node.address).returncode == 0
    for name in ("served", "pushed"):
        assert command("pull", name, "-o", tmp_path / name, "--pool", node.address).returncode == 0
        pulled = contents(tmp_path / name)
        assert_same(reference.load(pulled.pop("model.safetensors")), TENSORS)
        assert pulled == files


def test_files_that_the_version_lacks_stay_and_are_named(run, tmp_path):
    run("push", "m", put(tmp_path / "in", {"model.safetensors": TENSORS, "config.json": "{}"}))
    kept = {"chat_template.jinja": b"old", "pytorch_model.bin": b"old", "notes.txt": b"mine"}
    warning = run("pull", "m", "-o", put(tmp_path / "out", kept)).stderr
    assert warning.endswith("may still read: 'pytorch_model.bin', 'chat_template.jinja'\n")
    assert contents(tmp_path / "out").items() > kept.items()


def test_a_file_of_no_standard_name_takes_none_of_its_neighbours(run, tmp_path):
    folder = put(tmp_path / "in", {"config.json": "{}", "mine.safetensors": TENSORS})
    run("push", "m", folder / "mine.safetensors")
    run("pull", "m", "-o", tmp_path / "out")
    assert list(contents(tmp_path / "out")) == ["model.safetensors"]


def test_files_survive_the_loss_of_a_replica(node, start_node, run, tmp_path):
    folder = put(
        tmp_path / "in", {"vocab.txt": os.urandom(300_000).hex(), "model.safetensors": TENSORS}
    )
    lost, _ = (start_node("--join", node.address) for _ in range(2))
    run("push", "m", folder, "--replicas", 2)
    lost.kill()
    run("pull", "m", "-o", tmp_path / "out")
    assert contents(tmp_path / "out")["vocab.txt"] == contents(folder)["vocab.txt"]


@pytest.mark.parametrize("output", [["one.safetensors"], ["shards", "--max-shard-size", 1]])
def test_metadata_comes_back(run, tmp_path, output):
    metadata = {"format": "pt", "lora_adapter_metadata": '{"lora_alpha": 32}', 'é "\n': ""}
    reference.save_file(TENSORS, tmp_path / "in.safetensors", metadata=metadata)
    run("push", "m", tmp_path / "in.safetensors")
    run("pull", "m", "-o", tmp_path / "out" / output[0], *output[1:])
    found = [
        safetensors.safe_open(f, "pt").metadata() for f in tmp_path.glob("out/**/*.safetensors")
    ]
    assert found == [metadata] * (1 if len(output) == 1 else 2)


@pytest.mark.parametrize("make", [gpt2, vae])
def test_sharded_variants_both_ways(run, tmp_path, make):
    folder, half = tmp_path / "in", make(1).half()
    half.save_pretrained(folder, variant="fp16", max_shard_size="40KB")
    run("push", "alone", folder)
    make(0).save_pretrained(tmp_path / "full")
    put(folder, contents(tmp_path / "full"))
    run("push", "chosen", folder, "--variant", "fp16")
    for name in ("alone", "chosen"):
        run("pull", name, "-o", tmp_path / name)
        loaded = type(half).from_pretrained(tmp_path / name, dtype=torch.float16)
        assert_same(loaded.state_dict(), half.state_dict())

    run("push", "full", folder)
    assert re.search("keeps older files .*fp16.json'", run("pull", "full", "-o", folder).stderr)
    assert_same(towline.load(next(folder.glob("*.fp16.json"))), towline.load(tmp_path / "alone"))
    run("pull", "full", "-o", folder, "--variant", "fp16", "--max-shard-size", "100KB")
    for variant in (None, "fp16"):
        loaded = type(half).from_pretrained(folder, variant=variant)
        assert_same(loaded.state_dict(), make(0).state_dict())


def index_of(*shards):
    return json.dumps({"weight_map": dict(zip(TENSORS, shards, strict=True))})


SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
HALVES = [{name: tensor} for name, tensor in TENSORS.items()]


@pytest.mark.parametrize(
    ("files", "path", "cause"),
    [
        (dict(zip(SHARDS, HALVES, strict=True)), SHARDS[0], "is one shard of 2"),
        (
            {
                "x.safetensors": HALVES[0],
                "y.safetensors": HALVES[1],
                "model.safetensors.index.json": index_of("x.safetensors", "y.safetensors"),
            },
            "y.safetensors",
            "is one shard of 2 .*model.safetensors.index.json",
        ),
        ({SHARDS[0]: TENSORS}, "", "but no .safetensors.index.json"),
        (
            {"adapter_model.safetensors": LORA, "pytorch_model.bin": "x"},
            "",
            "both the adapter 'adapter_model.safetensors' and the model 'pytorch_model.bin'",
        ),
        ({"adapter_model.safetensors": LORA, "model.safetensors": TENSORS}, "", "both the adapter"),
        ({"lora.safetensors": LORA, "pytorch_model.bin": "x"}, "", "is 'pytorch_model.bin'"),
        ({"pytorch_model.bin": "x"}, "", "convert 'pytorch_model.bin' to safetensors"),
        (
            {"model_index.json": "{}", "unet/model.safetensors": TENSORS, "x.safetensors": LORA},
            "",
            "is a pipeline .*/unet'",
        ),
        ({f"model.{v}.safetensors": TENSORS for v in ("fp16", "bf16")}, "", "several checkpoints"),
        (
            {"model.safetensors": TENSORS, "tokenizer.model": pickle.dumps([])},
            "",
            "'tokenizer.model' is a pickle",
        ),
        (
            {"model.safetensors": TENSORS, "tokenizer.json": "version https://git-lfs.github.com"},
            "",
            "'tokenizer.json' is a Git LFS pointer",
        ),
    ],
)
def test_what_is_not_one_whole_model_is_refused(
    refusal, command, pool, tmp_path, files, path, cause
):
    path = put(tmp_path, files) / path
    assert re.search(cause, refusal("push", "m", path))
    assert pool.list() == []
    served = command("serve", f"m={path}", "--listen", "127.0.0.1:0")
    assert served.returncode != 0
    assert re.search(cause, served.stderr)


def test_load_still_takes_one_shard(tmp_path):
    assert_same(towline.load(put(tmp_path, {SHARDS[0]: HALVES[0]}) / SHARDS[0]), HALVES[0])


def test_a_pipeline_goes_by_components(run, refusal, tmp_path):
    put(tmp_path, {"model_index.json": "{}"})
    vae(0).save_pretrained(tmp_path / "vae")
    run("push", "m", tmp_path / "vae")
    assert "is a pipeline" in refusal("pull", "m", "-o", tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["model_index.json", "vae"]


def test_an_adapter_and_a_model_leave_each_other_alone(run, refusal, tmp_path):
    adapter = {"adapter_model.safetensors": LORA | TENSORS, "adapter_config.json": "adapter"}
    model = {"model.safetensors": TENSORS, "config.json": "model"}
    both = put(tmp_path / "both", adapter | model)
    run("push", "alone", put(tmp_path / "alone", adapter | {"config.json": "the adapter's"}))
    for name, files in [("adapter_model", adapter), ("model", model)]:
        run("push", name, both / f"{name}.safetensors")
        run("pull", name, "-o", tmp_path / name)
        assert set(contents(tmp_path / name)) == set(files)

    put(both, {"other.safetensors": LORA, "notes.txt": "mine"})
    for name, replaced in [("alone", "adapter_model.safetensors"), ("model", "model.safetensors")]:
        before = contents(put(both, {replaced: {"old": torch.zeros(1)}}))
        run("pull", name, "-o", both)
        after = contents(both)
        assert_same(reference.load(after[replaced]), (adapter | model)[replaced])
        assert after == before | {replaced: after[replaced]}
    assert "reads one file" in refusal("pull", "alone", "-o", both, "--max-shard-size", 1)


@pytest.mark.parametrize("how", ["pull", "save"])
def test_bare_tensors_take_the_name_of_their_earlier_version(run, pool, tmp_path, how):
    def write(tensors, folder):
        if how == "save":
            return towline.save(tensors, folder)
        pool.publish("m", tensors)
        return run("pull", "m", "-o", folder)

    vae(0).save_pretrained(tmp_path / "vae")
    write(vae(1).state_dict(), tmp_path / "vae")
    loaded = diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae")
    assert_same(loaded.state_dict(), vae(1).state_dict())

    folder = put(tmp_path / "tuned", {"adapter_model.safetensors": LORA})
    trained = {name: tensor + 1 for name, tensor in LORA.items()}
    write(trained, folder)
    write(TENSORS, folder)
    assert_same(reference.load_file(folder / "adapter_model.safetensors"), trained)
    assert_same(reference.load_file(folder / "model.safetensors"), TENSORS)


def test_other_tensors_do_not_replace_a_diffusers_model(tmp_path):
    vae(0).save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(towline.InvalidArgumentError, match="holds another model"):
        towline.save(LORA, tmp_path)
    assert contents(tmp_path) == before


def test_a_stale_file_of_the_other_stem_is_not_taken_for_the_model(tmp_path):
    vae(0).save_pretrained(put(tmp_path, {"model.safetensors": TENSORS}))
    assert_same(towline.load(tmp_path), vae(0).state_dict())


def test_replaced_files_keep_their_mode_and_links_are_not_followed(run, tmp_path):
    run("push", "m", put(tmp_path / "in", {"model.safetensors": TENSORS, "config.json": "new"}))
    out = put(tmp_path / "out", {"model.safetensors": LORA})
    blob = put(tmp_path, {"blob": "old"}) / "blob"
    (out / "config.json").symlink_to(blob)
    (out / "model.safetensors").chmod(0o600)
    blob.chmod(0o664)
    for sharding in ([], ["--max-shard-size", 1], []):
        run("pull", "m", "-o", out, *sharding)
        modes = {path.name: path.stat().st_mode & 0o777 for path in out.iterdir()}
        assert modes.pop("config.json") == 0o664
        assert list(modes.values()) == [0o600] * (3 if sharding else 1)
    assert (blob.read_text(), (out / "config.json").read_text()) == ("old", "new")


def test_part_files_go_once_their_writer_is_dead(node, pool, run, start_command, tmp_path):
    tensors = {"small": torch.ones(1), "large": torch.ones(4 << 20)}
    pool.publish("m", tensors)

    def parts():
        return set(tmp_path.glob(".*"))

    with Relay(node.address, hold=True) as relay:
        settings = ["--max-shard-size", 4, "--backend", "tcp", "--peer-timeout", 600]
        stalled = start_command("pull", "m", "-o", tmp_path, "--pool", relay.address, *settings)
        assert relay.reached.wait(60)
        left = parts()
        run("pull", "m", "-o", tmp_path)
        assert parts() == left != set()
        stalled.kill()
        stalled.wait()
    run("pull", "m", "-o", tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(reference.load_file(tmp_path / "model.safetensors"), tensors)


def test_tensors_of_any_strides_are_pulled_by_value(run, pool, tmp_path):
    tensors = awkward() | {
        "tall": torch.randn(3, 1_500_000).t(),
        "wide": torch.randn(1_500_000, 3).t(),
        "images": torch.randn(2, 150, 100, 90).to(memory_format=torch.channels_last),
    }
    pool.publish("m", tensors)
    run("pull", "m", "-o", tmp_path)
    assert_same(reference.load_file(tmp_path / "model.safetensors"), tensors)


def sparse_checkpoint(path, size):
    """Writes one tensor that is zero but for its last byte, and takes no room on the disk."""
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\7")
    return path


def peak_memory(process):
    """Waits for the process to end, and returns its peak memory."""
    peak = 0
    while process.poll() is None:
        found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max(peak, int(found[1]) << 10 if found else 0)
        time.sleep(0.002)
    assert process.returncode == 0, process.stderr.read()
    return peak


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_one_huge_tensor_passes_through_bounded_memory(node, start_command, tmp_path, backend):
    size = 400 << 20
    source, out = sparse_checkpoint(tmp_path / "in.safetensors", size), tmp_path / "out.safetensors"
    for arguments in (["push", "m", source], ["pull", "m", "-o", out]):
        process = start_command(*arguments, "--pool", node.address, "--backend", backend)
        assert 16 << 20 < peak_memory(process) < 80 << 20
    pulled = safetensors.safe_open(out, "pt").get_slice("w")
    assert (pulled.get_shape(), pulled[size - 2 :].tolist()) == ([size], [0, 7])
    out.unlink()


def test_what_cannot_fit_is_refused_before_it_is_read(refusal, command, pool, tmp_path):
    # No memory could hold a terabyte, and reading one would outlast the command's time limit.
    huge = sparse_checkpoint(tmp_path / "huge.safetensors", 1 << 40)
    assert "the pool is full: 'm' needs 1.0 TiB" in refusal("push", "m", huge)
    small = sparse_checkpoint(tmp_path / "small.safetensors", 3 << 20)
    for served, cause in [([f"m={huge}"], "1.0 TiB"), ([f"a={small}", f"m={small}"], "3.0 MiB")]:
        result = command("serve", *served, "--capacity", "4MiB", "--listen", "127.0.0.1:0")
        assert (result.returncode, result.stdout) == (1, "")
        assert f"the pool is full: 'm' needs {cause}" in result.stderr
    huge.unlink()

    pool.publish("m", {"w": torch.zeros(1).expand(1 << 55)})
    assert "the disk is too full" in refusal("pull", "m", "-o", tmp_path / "new/out")
    assert not (tmp_path / "new").exists()


def test_ls_shows_a_names_tensors_files_age_and_pins(run, refusal, pool, tmp_path):
    began = time.time()
    run("push", "m", put(tmp_path, {"model.safetensors": TENSORS, "config.json": "{}"}))
    pool.publish("m", {"line\nbreak": torch.ones(2, 3, dtype=torch.bfloat16)})
    pinned = pool["m"]
    first, second = json.loads(run("ls", "m", "--version", 1, "--json").stdout)
    assert (first["tensors"], first["pins"], second["pins"]) == (2, 0, 1)
    assert 0 <= second["age"] <= first["age"] <= time.time() - began + 0.001
    assert first["files"] == [{"name": "config.json", "nbytes": 2}]
    assert first["layout"] == [{"name": name, "dtype": "float32", "shape": [9]} for name in TENSORS]

    newest = run("ls", "m").stdout
    assert re.search(r"AGE +PINS\nm +1 +2 .* s +0\nm +2 +1 .* s +1\n", newest)
    assert re.search(r"\nline\\x0abreak +bfloat16 +\[2, 3\] +12 B\n", newest)
    assert re.search(r"\nconfig.json +2 B\n", run("ls", "m", "--version", 1).stdout)
    assert "the pool has no 'ghost'" in refusal("ls", "ghost")
    assert "no version 3" in refusal("ls", "m", "--version", 3)
    del pinned


def test_weights_that_are_not_the_old_version_survive_a_save(tmp_path):
    others = {"model.ckpt.safetensors": TENSORS, "model.pt.safetensors": TENSORS}
    towline.save(TENSORS, put(tmp_path / "a", others))
    assert contents(tmp_path / "a").keys() == {*others, "model.safetensors"}

    diffusion = {"config.json": '{"_diffusers_version": "0"}', "model.safetensors": LORA}
    folder = put(tmp_path / "b", diffusion | {"diffusion_pytorch_model.safetensors": TENSORS})
    towline.save(TENSORS, folder)
    assert_same(reference.load_file(folder / "model.safetensors"), LORA)


def test_an_old_adapter_that_the_loader_would_apply_is_named(run, tmp_path):
    gpt2(0).save_pretrained(tmp_path / "model")
    run("push", "m", tmp_path / "model")
    folder = put(tmp_path / "out", {"adapter_model.safetensors": LORA})
    assert "may still read: 'adapter_model.safetensors'" in run("pull", "m", "-o", folder).stderr


def test_a_tensor_that_the_index_leaves_out_is_carried(run, pool, tmp_path):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = json.dumps({"weight_map": {"a": shards[0], "c": shards[1]}})
    files = {shards[0]: TENSORS, shards[1]: {"c": torch.ones(1)}}
    run("push", "m", put(tmp_path, files | {"model.safetensors.index.json": index}))
    assert_same(dict(pool.pull("m")), {"a": TENSORS["a"], "c": torch.ones(1), "b": TENSORS["b"]})
