"""Tests both halves of the weight transfer on one rank, beside vLLM's default loader."""

import functools
import weakref
from unittest import mock

import in_process
import pytest
import tiny_models
import torch
from in_process import assert_equal, load, one_rank  # noqa: F401
from safetensors.torch import load_file
from vllm.config import WeightTransferConfig, set_current_vllm_config
from vllm.distributed.weight_transfer import (
    ModuleSource,
    ParamMeta,
    WeightSource,
    WeightTransferEngineFactory,
    WeightTransferTrainerFactory,
)
from vllm.model_executor.model_loader.reload.direct import loadable_tensors

import towline
from towline.integrations.vllm import TowlineTrainerInitInfo


class Worker:
    """A model with its transfer engine, which takes the calls that vLLM's worker passes on."""

    def __init__(self, path, **settings):
        self.config = in_process.configure(path, **settings)
        self.model = load(self.config)
        self.engine = WeightTransferEngineFactory.create_engine(
            WeightTransferConfig(backend="towline"), self.config, torch.device("cpu"), self.model
        )
        self.start_weight_update = self.engine.start_weight_update

    def init_weight_transfer_engine(self, info):
        self.engine.init_transfer_engine(self.engine.parse_init_info(info))

    def update_weights(self, info):
        with set_current_vllm_config(self.config):
            self.engine.receive_weights(self.engine.parse_update_info(info))

    def finish_weight_update(self, weight_version=None):
        self.engine.finish_weight_update()

    def assert_holds(self, model, path):
        model.save_pretrained(path / "expected")
        config = in_process.configure(path / "expected", dtype=self.config.model_config.dtype)
        assert_equal(self.model.state_dict(), load(config).state_dict())

    def logits(self):
        return self.model.compute_logits(torch.ones(1, 128))


@pytest.fixture
def start_worker(tmp_path, request):
    def start(model, **settings):
        model.save_pretrained(tmp_path / "start")
        worker = Worker(tmp_path / "start", **settings)
        request.addfinalizer(worker.engine.shutdown)
        return worker

    return start


@pytest.fixture
def name(request):
    return "".join(each if each.isalnum() else "-" for each in request.node.name)


@pytest.fixture
def start_trainer(address, name, request):
    def start(source, client, rank=0, **settings):
        info = TowlineTrainerInitInfo(address, name, rank=rank, **settings)
        source = ModuleSource(source) if isinstance(source, torch.nn.Module) else source
        trainer = WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)
        request.addfinalizer(trainer.shutdown)
        return trainer

    return start


@torch.no_grad()
def nudge(model):
    """Changes about one element in a hundred, as a step of training does."""
    for tensor in model.state_dict().values():
        tensor.add_(torch.rand_like(tensor) < max(0.01, 4 / tensor.numel()), alpha=0.5)


EXPERTS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "head_dim": 32,
}
LATENT = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim"], 32) | {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "first_k_dense_replace": 1,
}
MODELS = {
    "tied": ("dense", {"tie_word_embeddings": True, "vocab_size": 250}),
    "moe": ("moe", {}),
    "padded-moe": ("moe", {"moe_intermediate_size": 48}),
    "mixtral": ("dense", {"model_type": "mixtral", **EXPERTS}),
    "minimax": (
        "dense",
        {
            "model_type": "minimax_m2",
            "rotary_dim": 32,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            **EXPERTS,
        },
    ),
    "glm": ("dense", {"model_type": "glm4_moe", "n_routed_experts": 4, **EXPERTS}),
    "lfm": (
        "dense",
        {
            "model_type": "lfm2_moe",
            "num_dense_layers": 1,
            "layer_types": ["conv", "full_attention"],
            "num_experts": 4,
            **EXPERTS,
        },
    ),
    "deepseek": ("dense", {"model_type": "deepseek_v3", **LATENT, **EXPERTS}),
    "hybrid": ("hybrid", {}),
    "hybrid-moe": ("hybrid", {"num_local_experts": 4}),
}


# vLLM cannot begin a layerwise reload of its MiniMax.
CASES = [(each, "auto") for each in MODELS] + [(k, "layerwise") for k in MODELS if k != "minimax"]


@pytest.mark.parametrize(("which", "mode"), CASES)
def test_updates_equal_a_fresh_load(
    start_worker, start_trainer, tmp_path, monkeypatch, which, mode
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    kind, settings = MODELS[which]
    worker = start_worker(tiny_models.build(kind, **settings))
    addresses = [each.data_ptr() for each in worker.model.parameters()]
    model = tiny_models.build(kind, seed=1, **settings)
    trainer = start_trainer(model, worker)
    for _ in range(3):
        nudge(model)
        with in_process.whole_reads() as whole:
            trainer.send_weights()
        worker.assert_holds(model, tmp_path)
    trainer.update_workers()  # The same version must not be packed or added twice.
    worker.assert_holds(model, tmp_path)
    if mode == "auto":
        assert whole == [name for name in model.state_dict() if name.endswith("A_log")]
    assert worker.engine.bytes_received <= sum(each.nbytes for _, each in loadable_tensors(model))
    assert [each.data_ptr() for each in worker.model.parameters()] == addresses


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_changes_travel(start_worker, start_trainer, tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("TOWLINE_BACKEND", "tcp")
    model = tiny_models.build("dense")
    size = sum(each.nbytes for each in model.parameters())
    worker = start_worker(model, dtype=dtype)
    trainer = start_trainer(model, worker)
    trainer.send_weights()
    assert worker.engine.bytes_received == size
    for lost_values in [False, True]:
        if lost_values:  # vLLM's deepest sleep does this.
            for parameter in worker.model.parameters():
                parameter.data.zero_()
        nudge(model)
        trainer.send_weights()
        assert lost_values or 0 < worker.engine.bytes_received < size / 10
        worker.assert_holds(model, tmp_path)


def test_a_parameter_that_has_moved_is_still_updated(start_worker, start_trainer, tmp_path):
    model = tiny_models.build("dense")
    worker = start_worker(model)
    trainer = start_trainer(model, worker)
    trainer.send_weights()
    worker.model.lm_head.weight.data = worker.model.lm_head.weight.data.clone()
    nudge(model)
    trainer.send_weights()
    worker.assert_holds(model, tmp_path)


def test_whole_tensors_are_held_a_batch_at_a_time(
    start_worker, pool, address, name, monkeypatch, tmp_path
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    extra = {"pool": address, "name": name, "batch_bytes": 140_000}
    pool.publish(name, (first := tiny_models.build("dense", num_hidden_layers=8)).state_dict())
    worker = start_worker(first, load_format="towline", model_loader_extra_config=extra)
    pool.publish(name, (second := tiny_models.build("dense", 1, num_hidden_layers=8)).state_dict())
    read, alive, held = towline.Weights.read, weakref.WeakSet(), []

    def counting(weights, into):
        alive.update(tensor.untyped_storage() for tensor in into.values())
        held.append(sum(storage.nbytes() for storage in alive))
        read(weights, into)

    monkeypatch.setattr(towline.Weights, "read", counting)
    worker.update_weights({"name": name})
    # Beside a batch, vLLM holds the parts of a fused matrix, and the last tensor of each loop.
    assert max(held) <= 3 * 140_000 < sum(each.nbytes for each in second.parameters()) / 8
    worker.assert_holds(second, tmp_path)


def test_a_version_that_cannot_be_opened_changes_nothing(start_worker, address, tmp_path):
    model = tiny_models.build("moe")
    worker = start_worker(model)
    before = worker.logits()
    with pytest.raises(towline.NotFoundError, match="absent"):
        worker.update_weights({"pool": address, "name": "absent"})
    with pytest.raises(ValueError, match="verison"):
        worker.update_weights({"pool": address, "name": "llama", "verison": 1})
    with pytest.raises(towline.IncompleteError, match="no weights have arrived"):
        worker.finish_weight_update()
    assert_equal(worker.logits(), before)
    worker.assert_holds(model, tmp_path)


@pytest.mark.parametrize("mode", ["auto", "layerwise"])
def test_a_model_that_is_half_updated_does_not_run(
    start_worker, pool, address, name, tmp_path, monkeypatch, mode
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    worker = start_worker(tiny_models.build("moe"))
    pool.publish(name, tiny_models.build("moe", seed=1).state_dict())

    def then_fail(read):
        def failing(*arguments):
            read(*arguments)
            raise towline.ConnectionError("the link broke")

        return failing

    with monkeypatch.context() as patch:
        patch.setattr(towline.Reloader, "reload", then_fail(towline.Reloader.reload))
        patch.setattr(towline.Weights, "read", then_fail(towline.Weights.read))
        with pytest.raises(towline.ConnectionError, match="broke"):
            worker.update_weights({"pool": address, "name": name})
    for call in [worker.logits, worker.finish_weight_update, lambda: worker.model(None, None)]:
        with pytest.raises(towline.IncompleteError, match="update it again"):
            call()
    pool.publish(name, (right := tiny_models.build("moe", seed=2)).state_dict())
    worker.update_weights({"pool": address, "name": name})
    worker.finish_weight_update()
    assert worker.logits().isfinite().all()
    worker.assert_holds(right, tmp_path)


MISFITS = {
    "family": (lambda _: {"transformer.wte.weight": torch.ones(8, 8)}, "'transformer.wte.weight'"),
    "width": (
        lambda right: right | {"model.layers.1.self_attn.v_proj.weight": torch.zeros(64, 3)},
        r"version 1 of .* does not fit .*layers\.1\.self_attn\.v_proj.weight' of \[64, 3\]",
    ),
    "depth": (
        lambda right: {k: v for k, v in right.items() if "layers.1." not in k},
        r"layers\.1\.",
    ),
}


@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("misfit", MISFITS)
def test_a_version_that_does_not_fit_leaves_the_model_serving(
    start_worker, pool, address, name, tmp_path, kind, misfit
):
    worker = start_worker(first := tiny_models.build(kind))
    before, second = worker.logits(), tiny_models.build(kind, seed=1)
    spoil, why = MISFITS[misfit]
    pool.publish(name, spoil(second.state_dict()))
    with pytest.raises((towline.MismatchError, RuntimeError), match=why):
        worker.update_weights({"pool": address, "name": name})
    assert_equal(worker.logits(), before)
    worker.assert_holds(first, tmp_path)
    pool.publish(name, second.state_dict())
    worker.update_weights({"pool": address, "name": name})
    worker.assert_holds(second, tmp_path)


def test_a_trainer_is_told_what_the_server_said(start_trainer):
    client, refusal = mock.Mock(), OSError("500 Server Error")
    refusal.response = mock.Mock(text="it does not fit")
    client.update_weights.side_effect = refusal
    with pytest.raises(OSError, match="500 Server Error; the server said: it does not fit"):
        start_trainer(torch.nn.Linear(2, 2), client).send_weights()


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_missing_matrix_is_named(start_worker, pool, address, name, tmp_path, load_format):
    model = tiny_models.build("moe")
    worker = start_worker(model, load_format=load_format)
    pool.publish(name, {k: v for k, v in model.state_dict().items() if "1.mlp.experts" not in k})
    with pytest.raises((towline.NotFoundError, RuntimeError), match=r"layers\.1\.mlp\.experts"):
        worker.update_weights({"pool": address, "name": name})
    pool.publish(name, model.state_dict())
    worker.update_weights({"pool": address, "name": name})
    worker.assert_holds(model, tmp_path)


@pytest.mark.parametrize(
    ("kind", "lacking", "part"),
    [
        ("dense", "1.self_attn.k_proj.weight", r"1\.self_attn\.qkv_proj\.weight': its keys"),
        ("dense", "0.mlp.up_proj.weight", r"0\.mlp\.gate_up_proj\.weight': its second half"),
        ("moe", "1.mlp.experts.2.up_proj.weight", r"1\.mlp.*w13_weight': its local expert 2"),
        ("moe", "0.mlp.experts.3.down_proj.weight", r"0\.mlp.*w2_weight': its local expert 3"),
    ],
)
def test_a_missing_part_of_a_fused_parameter_is_named(
    start_worker, pool, address, name, tmp_path, kind, lacking, part
):
    worker = start_worker(tiny_models.build(kind))
    partial = load_file(tmp_path / "start" / "model.safetensors")
    del partial[f"model.layers.{lacking}"]
    pool.publish(name, partial)
    with pytest.raises(towline.NotFoundError, match=part):
        worker.update_weights({"pool": address, "name": name})
    extra = {"pool": address, "name": name}
    with pytest.raises(towline.NotFoundError, match=part):
        Worker(tmp_path / "start", load_format="towline", model_loader_extra_config=extra)


@pytest.mark.parametrize(
    ("failing", "finishes"), [("start_weight_update", []), ("update_weights", [mock.call("1")])]
)
def test_a_trainer_finishes_only_an_update_that_it_began(start_trainer, failing, finishes):
    client = mock.Mock()
    getattr(client, failing).side_effect = OSError("refused")
    with pytest.raises(OSError, match="refused"):
        start_trainer(torch.nn.Linear(2, 2), client).send_weights()
    assert client.finish_weight_update.call_args_list == finishes


def test_an_engine_that_may_sleep_keeps_no_client(start_worker, start_trainer, tmp_path):
    worker = start_worker(model := tiny_models.build("dense"))
    worker.config.model_config.enable_sleep_mode = True
    trainer = start_trainer(model, worker)
    for _ in range(2):
        nudge(model)
        with mock.patch.object(
            towline.Pool, "close", autospec=True, side_effect=towline.Pool.close
        ) as close:
            trainer.send_weights()
        close.assert_called_once()
        worker.assert_holds(model, tmp_path)


def test_data_parallel_experts_need_a_version(start_worker, address):
    worker = start_worker(tiny_models.build("moe"))
    worker.config.parallel_config.data_parallel_size = 2
    with pytest.raises(towline.InvalidArgumentError, match="give a `version`"):
        worker.update_weights({"pool": address, "name": "llama"})


def test_a_draft_and_its_target_are_updated_apart(start_worker, start_trainer, tmp_path):
    target = start_worker(large := tiny_models.build("moe"))
    draft = start_worker(small := tiny_models.build("dense"))
    trainers = start_trainer(large, target), start_trainer(small, target)
    for _ in range(2):
        nudge(large)
        trainers[0].send_weights()
        nudge(small)
        target.engine.set_weight_update_target(draft.model, draft.config.model_config)
        trainers[1].send_weights()
        target.engine.reset_weight_update_target()
        target.assert_holds(large, tmp_path)
        draft.assert_holds(small, tmp_path)


def test_a_modules_saved_buffers_are_published_and_not_cast(start_trainer, pool, name):
    model = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    model.register_buffer("routing", torch.tensor([1.0001]))
    model.register_buffer("derived", torch.ones(1), persistent=False)
    start_trainer(model, None, dtype=torch.bfloat16).publish()
    assert_equal(
        dict(pool.pull(name)), {"weight": model.weight.bfloat16(), "routing": model.routing}
    )


class Listed(WeightSource):
    def __init__(self, metadata, tensors):
        self._metadata, self._tensors = metadata, tensors

    @functools.cached_property
    def metadata(self):
        return self._metadata

    def iter_full(self):
        return iter(self._tensors)


def test_a_source_may_reuse_its_buffer(start_trainer, pool, name):
    def reusing(buffer):
        yield "a", buffer.fill_(1)
        yield "b", buffer.fill_(2)

    metadata = [ParamMeta(each, torch.float32, (4,)) for each in "ab"]
    start_trainer(Listed(metadata, reusing(torch.empty(4))), None, dtype=torch.bfloat16).publish()
    expected = {"a": torch.full([4], 1.0).bfloat16(), "b": torch.full([4], 2.0).bfloat16()}
    assert_equal(dict(pool.pull(name)), expected)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "gave None where its metadata has 'a'"),
        ([("a", torch.ones(4)), ("b", torch.ones(4))], "gave 'b' where its metadata has None"),
        ([("a", torch.ones(2))], r"gave 'a' as torch.float32\[2\]"),
    ],
)
def test_a_source_must_give_what_it_declares(start_trainer, pool, name, tensors, message):
    trainer = start_trainer(Listed([ParamMeta("a", torch.float32, (4,))], tensors), None)
    with pytest.raises(towline.MismatchError, match=message):
        trainer.publish()
    assert name not in pool


def test_a_trainers_mistakes_are_named(start_trainer):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(towline.InvalidArgumentError, match="must be a WeightSource"):
        start_trainer(None, None)
    with pytest.raises(towline.InvalidArgumentError, match="this process is rank 0 of 1"):
        start_trainer(model, None, rank=1)
    with pytest.raises(towline.InvalidArgumentError, match=r"belongs to ranks \[1\]"):
        start_trainer(Listed([ParamMeta("a", torch.float32, (4,), owners=(1,))], []), None)
    with pytest.raises(towline.InvalidArgumentError, match="nothing has been published"):
        start_trainer(model, None).update_workers()
    with pytest.raises(towline.InvalidArgumentError, match="no client"):
        start_trainer(model, None).send_weights()
