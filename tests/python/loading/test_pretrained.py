"""Tests `towline.from_pretrained`, and the libraries' checkpoints on the other paths."""

import copy
import gc
import json
import os
import subprocess
import sys
import weakref

import checkpoints
import diffusers
import pytest
import tiny_diffusers
import torch
import transformers
from hub import downloaded
from launching import run_script
from loads import OFF_META, on_every_path
from tensors import assert_same
from transformers import AutoModelForCausalLM as Causal

import towline

IDS = torch.tensor([[1, 5, 9, 2]])


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


def logits(model):
    return model(IDS).logits


def mixtral(folder, seed=0, layers=2, **saving):
    """Makes a model with fused, stacked experts, whose checkpoint has a matrix for each."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        **checkpoints.SIZES | {"num_hidden_layers": layers}, **sizes
    )
    model = transformers.MixtralForCausalLM(config).eval()
    model.generation_config.eos_token_id = [3, 7]
    model.save_pretrained(folder, **saving)
    return model


@pytest.fixture
def serve(start_node):
    """Gives a client of a node that holds each folder under its own name."""
    with_pools = []

    def start(*folders, **options):
        node = start_node(*(f"{folder.name}={folder}" for folder in folders))
        with_pools.append(towline.Pool(node.address, **options))
        return with_pools[-1]

    yield start
    for pool in with_pools:
        pool.close()


@pytest.mark.parametrize(
    "backend", ["shm", "tcp"] if "TOWLINE_TEST_BACKEND" not in os.environ else ["auto"]
)
def test_fused_experts_stream_with_no_copy_beyond_the_transfer(serve, tmp_path, backend):
    reference = mixtral(tmp_path / "m")
    pool = serve(tmp_path / "m", backend=backend)
    assert pool.backend == os.environ.get("TOWLINE_TEST_BACKEND", backend)
    assert "model.layers.0.block_sparse_moe.experts.7.w3.weight" in pool["m"].specs()
    # This budget has room for one block and the rest, and so for no buffer.
    sizes = {name: -(-each.nbytes // 256) * 256 for name, each in reference.state_dict().items()}
    budget = sum(size for name, size in sizes.items() if ".layers.1." not in name) + 512
    model = towline.from_pretrained(Causal, pool["m"], budget=budget)
    assert torch.equal(logits(model), logits(reference))
    stats = towline.streamer_of(model).stats()
    assert (stats["slots"], stats["fetches"]) == (1, 2)
    assert towline.streamer_of(model).version == 1


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("source", ["pool", "folder", "subfolder", "sharded variant"])
def test_each_source_gives_the_librarys_model(serve, tmp_path, source, stream):
    saving = {"variant": "v", "max_shard_size": "40KB"} if source == "sharded variant" else {}
    mixtral(tmp_path / "m", **saving)
    where, options = {
        "pool": (lambda: serve(tmp_path / "m")["m"], {}),
        "folder": (lambda: tmp_path / "m", {}),
        "subfolder": (lambda: str(tmp_path), {"subfolder": "m"}),
        "sharded variant": (lambda: tmp_path / "m", {"variant": "v"}),
    }[source]
    own = {"dtype": torch.bfloat16, "attn_implementation": "eager", "rms_norm_eps": 0.1}
    model = towline.from_pretrained(Causal, where(), stream=stream, **options, **own)
    reference = Causal.from_pretrained(tmp_path / "m", variant=saving.get("variant"), **own)
    assert torch.equal(logits(model), logits(reference))
    assert model.generation_config.eos_token_id == [3, 7]
    assert not model.training
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
    if stream:
        towline.streamer_of(model).detach()
    with pytest.raises(towline.NotFoundError, match="not being streamed"):
        towline.streamer_of(model)

    model.save_pretrained(tmp_path / "again")
    assert_same(Causal.from_pretrained(tmp_path / "again").state_dict(), reference.state_dict())
    assert torch.equal(logits(copy.deepcopy(model)), logits(reference))


def test_gradients_are_the_librarys_and_the_model_can_be_freed(tmp_path):
    reference = mixtral(tmp_path)
    with torch.inference_mode():
        model = towline.from_pretrained(Causal, tmp_path)
    with torch.enable_grad():
        for each in (model, reference):
            each(IDS, labels=IDS).loss.backward()
    assert_same(*({k: v.grad for k, v in m.named_parameters()} for m in (model, reference)))
    streamer = weakref.ref(towline.streamer_of(model))
    del model, each
    gc.collect()
    assert streamer() is None


def test_a_file_that_is_rewritten_under_the_model_is_an_error(tmp_path):
    mixtral(tmp_path / "m", layers=4)
    model = towline.from_pretrained(Causal, tmp_path / "m")
    mixtral(tmp_path / "new", seed=1, layers=4)
    (tmp_path / "m/model.safetensors").write_bytes(
        (tmp_path / "new/model.safetensors").read_bytes()
    )
    with pytest.raises(towline.FormatError, match=r"cannot load the block.*model\.safetensors"):
        logits(model)


@on_every_path
@pytest.mark.parametrize("made_by", ["program", "library"])
def test_a_checkpoint_is_converted_on_every_path(serve, tmp_path, load, made_by):
    reference, model = mixtral(tmp_path / "new", seed=1), mixtral(tmp_path / "old")
    if made_by == "library":
        model = towline.from_pretrained(Causal, tmp_path / "old", stream=False)
    load(serve(tmp_path / "new"), "new", model)
    assert torch.equal(logits(model), logits(reference))


def test_the_record_is_reused_for_later_versions_of_any_kind(serve, command, tmp_path, monkeypatch):
    mixtral(tmp_path / "m")
    pool = serve(tmp_path / "m")
    model = towline.from_pretrained(Causal, pool["m"], dtype=torch.bfloat16)
    newer = mixtral(tmp_path / "new", seed=1)
    expected = logits(Causal.from_pretrained(tmp_path / "new", dtype=torch.bfloat16))
    command("push", "m", tmp_path / "new", "--pool", pool.nodes()[0].address)
    pool.publish("trained", newer.state_dict())

    monkeypatch.setattr(type(model), "from_pretrained", None)
    for name, number in [("m", 2), ("trained", 1)]:
        towline.streamer_of(model).update(pool.open("m", 1))
        assert not torch.equal(logits(model), expected)
        towline.streamer_of(model).update(pool[name])
        assert torch.equal(logits(model), expected)
        assert towline.streamer_of(model).version == number


def test_a_later_version_that_unties_the_head_is_noticed(pool, command, tmp_path):
    config = transformers.LlamaConfig(hidden_size=16, tie_word_embeddings=True, **checkpoints.SIZES)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path)
    for head in (model.lm_head.weight, torch.rand(64, 16)):
        state = {name: each.clone() for name, each in model.state_dict().items()}
        towline.save(state | {"lm_head.weight": head.clone()}, tmp_path)
        command("push", "m", tmp_path, "--pool", pool.nodes()[0].address)
    tied = towline.from_pretrained(Causal, pool.open("m", 1))
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    with pytest.raises(towline.MismatchError, match="are tied in the model, but differ"):
        towline.streamer_of(tied).update(pool["m"])
    assert torch.equal(towline.from_pretrained(Causal, pool["m"]).lm_head.weight, head)


@pytest.mark.parametrize("stream", [True, False])
def test_a_later_version_with_another_configuration_is_refused(serve, tmp_path, stream):
    changes = {"first": {}, "trained": {"use_cache": False}, "other": {"hidden_act": "relu"}}
    for seed, (name, settings) in enumerate(changes.items()):
        checkpoints.llama(tmp_path / name, seed)
        config = tmp_path / name / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    pool = serve(*(tmp_path / name for name in changes))
    model = towline.from_pretrained(Causal, pool["first"], stream=stream, device_map=None)
    load = towline.streamer_of(model).update if stream else towline.Reloader(model).reload
    load(pool["trained"])
    with pytest.raises(towline.MismatchError, match=r"differs from the model's in hidden_act \("):
        load(pool["other"])
    assert torch.equal(logits(model), logits(Causal.from_pretrained(tmp_path / "trained")))


def test_a_cast_of_a_streamed_model_is_refused_before_it_changes_anything(tmp_path):
    reference = mixtral(tmp_path)
    model = towline.from_pretrained(Causal, tmp_path)
    for change in (model.half, lambda: model.to("meta")):
        with pytest.raises(towline.InvalidArgumentError, match="cannot cast or move"):
            change()
    assert torch.equal(logits(model.float().to("cpu")), logits(reference))
    towline.streamer_of(model).detach()
    assert model.half().dtype == torch.float16


def test_a_deeper_checkpoint_is_refused_and_a_new_head_is_initialised(tmp_path):
    mixtral(tmp_path, layers=3)
    for kind in (Causal, transformers.AutoModel):
        with pytest.raises(towline.MismatchError, match=r"layers\.2\..*`strict`"):
            towline.from_pretrained(kind, tmp_path, num_hidden_layers=2)
    part = towline.from_pretrained(Causal, tmp_path, num_hidden_layers=2, strict=False)
    assert torch.equal(logits(part), logits(Causal.from_pretrained(tmp_path, num_hidden_layers=2)))

    kind, outputs = transformers.AutoModelForSequenceClassification, []
    for load in (kind.from_pretrained, lambda *a, **k: towline.from_pretrained(kind, *a, **k)):
        torch.manual_seed(0)
        outputs.append(logits(load(tmp_path, num_labels=3)))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("load", OFF_META)
def test_a_model_built_on_meta_gets_its_float32_parts_and_buffers(serve, tmp_path, load):
    [wan] = [each for each in tiny_diffusers.ARCHITECTURES if each.endswith("/wan")]
    tiny_diffusers.build(wan).save_pretrained(tmp_path / "m")
    kind = diffusers.WanTransformer3DModel
    reference = kind.from_pretrained(tmp_path / "m", torch_dtype=torch.bfloat16)
    with torch.device("meta"):
        model = kind.from_config(kind.load_config(tmp_path / "m")).bfloat16().eval()
    load(serve(tmp_path / "m"), "m", model, cast=True)
    assert_same(model.state_dict(), reference.state_dict())
    assert all(map(torch.equal, tiny_diffusers.run(model), tiny_diffusers.run(reference)))


def test_buffers_that_a_cast_rounded_are_restored_for_a_loaded_folder(tmp_path):
    checkpoints.llama(tmp_path)
    reference = Causal.from_pretrained(tmp_path)
    with towline.meta_parameters():
        model = type(reference)(reference.config).bfloat16().eval()
    towline.offload(model, towline.load(tmp_path))
    assert_same(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert torch.equal(logits(model), logits(reference))


def test_a_head_of_another_size_is_initialised_on_request(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    saved = kind.from_config(transformers.LlamaConfig(hidden_size=16, **checkpoints.SIZES))
    saved.save_pretrained(tmp_path)
    model = towline.from_pretrained(kind, tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert logits(model).shape == (1, 5)
    assert_same(model.model.state_dict(), saved.model.state_dict())


def test_a_library_does_not_change_the_default_dtype_during_a_pass(tmp_path, monkeypatch):
    mixtral(tmp_path / "m")
    model = towline.from_pretrained(Causal, tmp_path / "m", dtype=torch.bfloat16)
    newer = mixtral(tmp_path / "new", seed=1).state_dict() | {"unused": torch.ones(1)}
    defaults, set_default = [], torch.set_default_dtype
    monkeypatch.setattr(torch, "set_default_dtype", lambda d: (defaults.append(d), set_default(d)))
    with model.lm_head.register_forward_hook(lambda *_: towline.streamer_of(model).update(newer)):
        logits(model)
    assert defaults == []
    expected = logits(Causal.from_pretrained(tmp_path / "new", dtype=torch.bfloat16))
    defaults.clear()
    assert torch.equal(logits(model), expected)
    assert torch.bfloat16 in defaults


@pytest.mark.parametrize("save", [checkpoints.fp8, checkpoints.mxfp4, checkpoints.bitnet])
def test_quantised_checkpoints(serve, tmp_path, save):
    for seed in (0, 1):
        save(tmp_path / str(seed), seed)
    pool = serve(tmp_path / "0", tmp_path / "1")
    expected = [logits(Causal.from_pretrained(tmp_path / seed)) for seed in "01"]
    streamed = towline.from_pretrained(Causal, pool["0"])
    whole = towline.from_pretrained(Causal, tmp_path / "0", stream=False)
    assert all(torch.equal(logits(model), expected[0]) for model in (streamed, whole))
    towline.streamer_of(streamed).update(pool["1"])
    towline.Reloader(whole).reload(pool["1"])
    assert all(torch.equal(logits(model), expected[1]) for model in (streamed, whole))


@on_every_path
def test_a_plain_model_does_not_drop_fp8_scales(serve, tmp_path, load):
    checkpoints.fp8(tmp_path / "fp8")
    checkpoints.llama(tmp_path / "plain")
    with pytest.raises(towline.MismatchError, match=r"weight_scale_inv.*would drop"):
        load(serve(tmp_path / "fp8"), "fp8", Causal.from_pretrained(tmp_path / "plain"), cast=True)


@pytest.mark.full
def test_checkpoints_of_torchao_and_bitsandbytes(node, command, root, tmp_path):
    packages = ["--no-deps", "--target", tmp_path / "site", "torchao", "bitsandbytes"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *packages], check=True)
    script = """
        import checkpoints, launching, pathlib, pytest, subprocess, sys, torch, towline
        from transformers import AutoModelForCausalLM as Causal
        pool, ids = towline.Pool(sys.argv[1]), torch.tensor([[1, 5, 9]])
        for name in "torchao_int8", "bitsandbytes_nf4", "bitsandbytes_int8":
            getattr(checkpoints, name)(folder := pathlib.Path(sys.argv[2], name))
            push = [launching.COMMAND, "push", name, folder, "--pool", sys.argv[1]]
            subprocess.run(push, check=True)
            model = towline.from_pretrained(Causal, pool[name])
            with torch.no_grad():
                assert torch.equal(model(ids).logits, Causal.from_pretrained(folder)(ids).logits)
            assert towline.streamer_of(model).stats()["fetches"] == 2
            if name == "bitsandbytes_nf4":
                with pytest.raises(towline.MismatchError, match="outside its parameters"):
                    towline.streamer_of(model).update(pool[name])
    """
    path = f"{tmp_path}/site:{root}/tests/python/support"
    run_script(script, node.address, tmp_path, PYTHONPATH=path, TORCHDYNAMO_DISABLE="1")


@pytest.mark.parametrize("source", ["pool", "folder"])
def test_the_model_is_never_whole_in_the_process(start_node, tmp_path, source):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(**checkpoints.SIZES | sizes)
    # The model takes 256 MiB.
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "m")
    checkpoints.llama(tmp_path / "small")
    script = """
        import re, sys, torch, towline, transformers
        def peak():
            return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
        def run(source):
            kind = transformers.AutoModelForCausalLM
            with torch.no_grad():
                towline.from_pretrained(kind, source, dtype=torch.bfloat16)(torch.tensor([[1, 2]]))
        run(sys.argv[1] + "/small")
        open("/proc/self/clear_refs", "w").write("5")
        before = peak()
        run(towline.Pool(sys.argv[2], "tcp")["m"] if sys.argv[2:] else sys.argv[1] + "/m")
        print(peak() - before)
    """
    address = [start_node(f"m={tmp_path}/m").address] if source == "pool" else []
    # Two slots take 16 MiB, and the buffers of the cast 8. In bf16 the model takes 128.
    assert 16 <= int(run_script(script, tmp_path, *address).stdout) < 56


def test_a_wrong_call_is_named(pool, tmp_path):
    mixtral(tmp_path / "m")
    pool.publish("bare", {"w": torch.ones(1)})
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    towline.save({"w": torch.ones(1)}, tmp_path / "adapter/adapter_model.safetensors")
    checkpoints.llama(tmp_path / "other")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=64)
    for kind, source, options, cause in [
        (torch.nn.Linear, tmp_path / "m", {}, "expected a model's class"),
        (diffusers.DiffusionPipeline, tmp_path / "m", {}, "for a pipeline"),
        (Causal, tmp_path / "none", {}, "none' is not a folder"),
        (Causal, "./no/such/folder", {}, "is not a folder, and the hub"),
        (Causal, tmp_path / "m", {"device_map": "auto"}, "`device_map` cannot be used"),
        (Causal, tmp_path / "m", {"stream": False, "budget": 1}, "`budget` is for streaming"),
        (Causal, tmp_path / "m", {"budget": 1}, "too small"),
        (Causal, tmp_path / "m", {"config": config}, "lacks most of a GPT2LMHeadModel"),
        (Causal, tmp_path / "adapter", {}, "it is an adapter"),
        (Causal, pool["bare"], {}, r"version 1 of 'bare'.*has no config\.json"),
        (Causal, pool["bare"], {"subfolder": "unet"}, "has no `subfolder`"),
        (transformers.AutoTokenizer, pool["bare"], {}, "has no files"),
    ]:
        with pytest.raises(towline.Error, match=cause):
            towline.from_pretrained(kind, source, **options)


def test_a_published_state_dict_needs_only_a_config(pool, tmp_path):
    trained = mixtral(tmp_path)
    pool.publish("m", trained.state_dict())
    model = towline.from_pretrained(Causal, pool["m"], config=trained.config)
    assert torch.equal(logits(model), logits(trained))


def test_flan_t5_answers_from_a_pool_alone(start_node):
    folder = downloaded("google/flan-t5-small")
    weights = towline.Pool(start_node(f"m={folder}").address)["m"]
    assert json.loads(weights.files()["config.json"])["model_type"] == "t5"
    assert weights.metadata() == {"format": "pt"}
    tokenizer = towline.from_pretrained(transformers.AutoTokenizer, weights)
    kind = transformers.AutoModelForSeq2SeqLM
    with towline.meta_parameters():
        built = kind.from_config(towline.from_pretrained(transformers.AutoConfig, weights)).eval()
    towline.offload(built, weights)
    prompt = tokenizer("Translate to German: The house is wonderful.", return_tensors="pt")
    for model in (towline.from_pretrained(kind, weights), built):
        answer = model.generate(**prompt, max_new_tokens=10)[0]
        assert tokenizer.decode(answer, skip_special_tokens=True) == "Das Haus ist schön."


@pytest.mark.parametrize(
    ("hub_id", "kind", "inputs"),
    [
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", (1, 80, 3000)),
        pytest.param(
            "google-bert/bert-base-uncased", "AutoModelForMaskedLM", None, marks=pytest.mark.full
        ),
        pytest.param("google-bert/bert-base-uncased", "AutoModel", None, marks=pytest.mark.full),
        pytest.param("openai-community/gpt2", "AutoModelForCausalLM", None, marks=pytest.mark.full),
        pytest.param(
            "google/vit-base-patch16-224",
            "AutoModelForImageClassification",
            (1, 3, 224, 224),
            marks=pytest.mark.full,
        ),
    ],
)
def test_real_models_from_the_hub_and_from_a_node(start_node, hub_id, kind, inputs):
    folder, kind = downloaded(hub_id), getattr(transformers, kind)
    given = IDS if inputs is None else torch.randn(inputs)

    def run(model):
        if "whisper" not in hub_id:
            return model(given)[0]
        how = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True}
        return torch.stack(model.generate(given, **how).scores)

    expected = run(kind.from_pretrained(folder))
    for source in (hub_id, towline.Pool(start_node(f"m={folder}").address)["m"]):
        model = towline.from_pretrained(kind, source)
        assert torch.equal(run(model), expected)
        assert towline.streamer_of(model).stats()["fetches"] > 0
