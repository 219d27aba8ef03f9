"""Runs verl's manager, FSDP2 trainer and rollout workers on Ray, with the options of the docs."""

import asyncio
import contextlib
import os
import re
import subprocess
from pathlib import Path

import hydra
import pytest
import ray
import tokenizers
import torch
import transformers
import verl
import workers
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineWorker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker

import towline
from towline.integrations.verl import TowlineCheckpointEngine

ROOT = Path(__file__).parents[2]
for variable in [each for each in os.environ if each.startswith("TOWLINE_")]:
    del os.environ[variable]
os.environ.update(TOWLINE_TOKEN="test", TOWLINE_BACKEND="tcp")


@contextlib.contextmanager
def serving(data, *flags):
    command = [ROOT / ".venv/bin/towline", "serve", "--listen", "127.0.0.1:0", *flags]
    environment = {**os.environ, "XDG_STATE_HOME": str(data)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as node:
        try:
            yield node.stdout.readline().split()[-1]
        finally:
            node.kill()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("node")) as started:
        yield started


@pytest.fixture(scope="module")
def config(address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    shape = transformers.LlamaConfig(
        vocab_size=4099,  # Two ranks cannot split this evenly.
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=8,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(shape).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a")
    tokenizer.save_pretrained(folder)
    page = (ROOT / "docs/verl.md").read_text().replace("node0:7700", address)
    pasted = re.findall(r"^ +'?(\+?actor_rollout_ref\.\S+?)'?(?: \\)?$", page, re.MULTILINE)
    assert len(pasted) == 3
    others = [
        f"model.path={folder}",
        "model.use_remove_padding=false",
        "+model.override_config.attn_implementation=sdpa",
        "actor.strategy=fsdp2",
        "actor.ppo_micro_batch_size_per_gpu=1",
        "rollout.name=vllm",
        "rollout.log_prob_micro_batch_size_per_gpu=1",
    ]
    overrides = pasted + [re.sub(r"^\+?", r"\g<0>actor_rollout_ref.", each) for each in others]
    with hydra.initialize_config_dir(f"{verl.__path__[0]}/trainer/config", version_base=None):
        return hydra.compose("ppo_trainer", overrides).actor_rollout_ref


class Job:
    """Two trainer ranks, and replicas of one rollout worker each."""

    def __init__(self, config):
        self.config = config
        self.trainers = self.start("trainer", 2, ActorRolloutRefWorker, config, "actor")
        self.trainers.init_model()
        self.engine_config = omega_conf_to_dataclass(config.rollout.checkpoint_engine)
        self.manager = CheckpointEngineManager(self.engine_config, self.trainers, [])
        self.groups, self.steps = [], 0
        self.add_replica()

    @staticmethod
    def start(name, ranks, kind, *arguments):
        pool = RayResourcePool([ranks], max_colocate_count=1, name_prefix=name)
        made = RayClassWithInitArgs(ray.remote(kind), *arguments)
        return RayWorkerGroup(pool, made, name_prefix=name, device_name="cuda")

    def add_replica(self):
        rollout = omega_conf_to_dataclass(self.config.rollout)
        name = f"rollout{len(self.groups)}"
        group = self.start(name, 1, CheckpointEngineWorker, rollout, None, workers.Server())
        self.groups.append(group)
        self.manager.add_replicas([workers.Replica(group.workers)])

    @property
    def rollouts(self):
        return [worker for replica in self.manager.replicas for worker in replica.workers]

    @property
    def everyone(self):
        return self.trainers.workers + self.rollouts

    def update(self, dtype=torch.bfloat16):
        """Trains, updates and checks the workers. Returns each process's share of dense bytes."""
        on(self.trainers.workers, workers.step)
        self.steps += 1
        before = on(self.everyone, workers.bytes_moved)
        self.manager.update_weights(global_steps=self.steps)
        after = on(self.everyone, workers.bytes_moved)
        trained = on(self.trainers.workers, workers.trained)[0]
        wanted = {k: v.to(dtype) if v.dim() > 1 else v for k, v in trained.items()}
        for received in on(self.rollouts, workers.received):
            assert list(received) == list(wanted)
            torch.testing.assert_close(received, wanted, rtol=0, atol=0)
        whole = sum(each.nbytes for each in wanted.values())
        return [(end - start) / whole for start, end in zip(before, after, strict=True)]


def on(actors, function, *arguments):
    return ray.get([each.__ray_call__.remote(function, *arguments) for each in actors])


@pytest.fixture(scope="module")
def job(config):
    # The GPUs are only numbers, by which verl places its workers.
    options = {"_node_ip_address": "127.0.0.1", "object_store_memory": 1 << 29}
    ray.init(num_cpus=4, num_gpus=4, include_dashboard=False, **options)
    try:
        yield Job(config)
    finally:
        ray.shutdown()


@pytest.fixture
def reconfigure(job):
    configured = dict(job.engine_config.engine_kwargs["towline"])
    yield lambda **options: on(job.everyone, workers.reconfigure, configured | options)
    on(job.everyone, workers.reconfigure, configured)


def test_workers_get_the_trainers_weights_as_they_join_and_leave(job, address):
    job.update()
    assert all(each < 0.1 for each in job.update())  # Changes travel as messages.
    [share] = on(job.rollouts, workers.share_loaded)
    print(f"a worker got {share:.2%} of the bytes")
    assert 0 < share < 0.05
    job.add_replica()
    assert job.update()[-1] >= 1
    job.manager.remove_replicas([absent := job.manager.replicas[0]])
    job.update()
    job.manager.add_replicas([absent])
    job.update()
    with towline.Pool(address) as pool:
        assert [each.tags["step"] for each in pool.list()] == [str(job.steps)]


def test_by_default_ranks_share_the_sending_and_nothing_is_cast(job, reconfigure):
    reconfigure(dtype=None, delta=False)
    shares = job.update(torch.float32)
    assert all(0.45 < each < 0.55 for each in shares[:2])
    assert all(1 <= each < 1.01 for each in shares[2:])


def test_a_worker_keeps_no_copy_above_its_limit(job, reconfigure):
    reconfigure(max_copy="1MiB")
    job.update()
    assert all(each >= 1 for each in job.update()[2:])


def test_a_pool_that_is_too_small_fails_the_update_and_not_the_trainer(job, reconfigure, tmp_path):
    with serving(tmp_path, "--capacity", "4MiB") as small:
        reconfigure(pool=small, delta=False, timeout=20)
        with pytest.raises(towline.ResourceError):
            job.update()
        assert len(on(job.trainers.workers, workers.trained)) == 2  # No rank is stuck in a gather.
    reconfigure()
    job.update()


def test_a_worker_refuses_another_jobs_version(address):
    engine = TowlineCheckpointEngine(0, pool=address, name="shared")
    _, told = engine.build_topology(1, 1, [engine.prepare()])
    engine.init_process_group(**{key: values[0] for key, values in told.items()})
    with towline.Pool(address) as other:
        other.publish("shared", {"w": torch.ones(2)})
    with pytest.raises(towline.MismatchError, match="a `name` of its own"):
        asyncio.run(workers.Server().update_weights(engine.receive_weights(), 0, "named_tensors"))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"dtype": "int8"}, "`dtype`"), ({"keep": 0}, "`keep`"), ({"detla": True}, "detla")],
)
def test_a_wrong_option_is_named(address, options, words):
    with pytest.raises(towline.InvalidArgumentError, match=words):
        TowlineCheckpointEngine(0, pool=address, **options).prepare()
