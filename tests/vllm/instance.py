"""Runs all of a vLLM instance but its model, in one process.

That is its scheduler, cache manager and cache allocation, the GPU runner's calls to the connector,
and the merging of the ranks' outputs.

In the model's place are the layers of `fake_layers`, which check the cache on every step.
"""

import copy
import json
import math
import pickle
import time
import zlib
from collections import Counter, deque
from itertools import islice, product
from types import SimpleNamespace
from unittest import mock

import torch
from fake_layers import Attention, Model
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

BLOCKS, SAMPLED = 64, 7
init_none_hash(sha256)


def connector_config(role, policy="fail", label=None, engine_id=None, **settings):
    return KVTransferConfig(
        kv_connector="TowlineConnector",
        kv_connector_module_path="towline.integrations.vllm",
        kv_role=role,
        kv_load_failure_policy=policy,
        kv_connector_extra_config=settings | ({} if label is None else {"weights": label}),
        engine_id=engine_id,
    )


class Worker:
    """One rank of one stage, which is to its connector what a model runner is."""

    def __init__(self, config, plan, model, stage, rank, caches, group):
        self.model, self.rank, self.caches = model, rank, caches
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, plan)
        config.compilation_config.static_forward_context.update(model.attention_layers())
        ranks = SimpleNamespace(rank_in_group=rank, cpu_group=group)
        with (
            mock.patch.object(parallel_state, "_PP", SimpleNamespace(rank_in_group=stage)),
            mock.patch.object(parallel_state, "_TP", ranks),
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector),
        ):
            self.runner = ActiveKVConnector(config, plan, caches, None)
        self.place = stage, rank

    def get_model(self):
        return self.model


class Instance:
    def __init__(
        self,
        folder,
        role,
        *,
        block=16,
        kernel_block=None,
        ranks=1,
        stages=None,
        layers=None,
        layout="LBHNC",
        attention="FLASH_ATTN",
        latent=False,
        overlap=False,
        weights=0,
        blocks=BLOCKS,
        engine=None,
        parallel=None,
        group=None,
        **settings,
    ):
        """`stages` has the number of layers in each pipeline stage.

        With a `group`, this is one rank under `external_launcher`, which has yet to shake hands.
        """
        layers = [Attention(heads=1, latent=True)] * 2 if latent else layers or [Attention()] * 2
        stages = stages or [len(layers)]
        arguments = EngineArgs(
            folder,
            skip_tokenizer_init=True,
            enforce_eager=True,
            dtype="float32",
            max_model_len=256,
            max_num_batched_tokens=64,
            block_size=block,
            num_gpu_blocks_override=blocks,
            kv_transfer_config=connector_config(role, **settings),
            **{"max_num_seqs": 8} | (engine or {}),
        )
        with mock.patch.object(VllmConfig, "_validate_model_runner"):  # No runner is used.
            config = self.config = arguments.create_engine_config()
        # The CPU platform would refuse or undo these.
        changes, parallel = parallel or {}, config.parallel_config
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size = ranks, len(stages)
        parallel.world_size = ranks * len(stages)
        vars(parallel).update(changes)
        config.scheduler_config.async_scheduling = overlap
        config.cache_config.kv_cache_layout = layout
        config.cache_config.num_gpu_blocks = blocks

        named = iter((f"model.layers.{index}.mixer", layer) for index, layer in enumerate(layers))
        by_stage = [dict(islice(named, count)) for count in stages]
        places = list(product(range(len(stages)), range(ranks)))
        needs = [
            {name: layer.needs(config, ranks) for name, layer in by_stage[stage].items()}
            for stage, _ in places
        ]
        groups = get_global_kv_cache_groups(config, needs)
        self.plan, plans = plan_kv_cache(config, needs, [1 << 24] * len(places), groups)
        self.workers = []
        for (stage, rank), plan in zip(places, plans, strict=True):
            if group and rank != group.rank:
                continue
            sizes = [kernel_block or each.block_size for each in plan.kv_cache_groups]
            caches = allocate_kv_cache(plan, torch.device("cpu"), KVCacheLayout[layout], sizes)
            model = Model(by_stage[stage], attention, weights)
            self.workers.append(Worker(config, plan, model, stage, rank, caches, group))

        size = math.lcm(*(group.block_size for group in groups))
        hashed = block if config.cache_config.enable_prefix_caching else size
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=self.plan,
            structured_output_manager=StructuredOutputManager(config),
            block_size=size,
            hash_block_size=hashed,
        )
        if not group:
            self.shake_hands()
        self.merger = KVOutputAggregator.from_connector(self.scheduler.connector, len(self.workers))
        self.hasher = get_request_block_hasher(hashed, sha256)
        self.in_flight = deque()
        self.finished = {}
        self.computed = Counter()
        self.failed_loads = set()
        self.checks = True

    def shake_hands(self):
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {worker.place: worker.connector.get_handshake_metadata() for worker in self.workers}
        )

    def apply_model(self, function):
        """Runs `function` on each rank's model, through the engine's own method for such calls."""

        def call_workers(*_):
            return [function(worker.model) for worker in self.workers]

        core = SimpleNamespace(model_executor=SimpleNamespace(collective_rpc=call_workers))
        EngineCore.collective_rpc(core, "apply_model")

    def add(self, name, prompt, params=None, new_tokens=3, **inputs):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=new_tokens, extra_args=extra)
        self.scheduler.add_request(
            Request(name, prompt, sampling, None, block_hasher=self.hasher, **inputs)
        )

    def prefill(self, name, prompt, **inputs):
        """Prefills, and returns with the response, before the workers have made their offers."""
        self.add(name, prompt, {"do_remote_decode": True}, new_tokens=1, **inputs)
        run([self], until=lambda: name in self.finished)
        return self.finished[name].kv_transfer_params

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def step(self):
        scheduled = self.scheduler.has_requests()
        if scheduled:
            batch = self.scheduler.schedule()
            outputs = [self.execute(worker, batch) for worker in self.workers]
            self.computed.update(batch.num_scheduled_tokens)
            self.in_flight.append((batch, self.merger.aggregate(outputs)))
        while len(self.in_flight) > (self.config.max_concurrent_batches - 1 if scheduled else 0):
            batch, output = self.in_flight.popleft()
            self.failed_loads |= output.kv_connector_output.failed_recving
            for client in self.scheduler.update_from_output(batch, output).values():
                self.finished |= {each.request_id: each for each in client.outputs if each.finished}
            if drafts := self.config.num_speculative_tokens:
                names = [request.request_id for request in self.scheduler.running]
                guesses = [[SAMPLED] * drafts for _ in names]
                self.scheduler.update_draft_token_ids(DraftTokenIds(names, guesses))

    def execute(self, worker, batch):
        batch = copy.copy(batch)
        batch.kv_connector_metadata = pickle.loads(pickle.dumps(batch.kv_connector_metadata))
        worker.runner.pre_forward(batch)
        counts = batch.num_scheduled_tokens
        drafts = batch.scheduled_spec_decode_tokens
        sampled = [
            self.forward(worker, name, count) * (1 + len(drafts.get(name, ())))
            for name, count in counts.items()
        ]
        worker.runner.finish_forward()
        output = ModelRunnerOutput(
            req_ids=list(counts),
            sampled_token_ids=sampled,
            kv_connector_output=worker.runner.post_forward(batch.finished_req_ids),
        )
        if take_polled_results := worker.runner.transfer_results_taker():
            take_polled_results(output)
        return output

    def forward(self, worker, name, count):
        request = self.scheduler.requests[name]
        end = request.num_computed_tokens
        tokens = [*request.all_token_ids[: request.num_prompt_tokens], *[SAMPLED] * end][:end]
        seeds = worker.model.seeds(tokens)
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        share = worker.rank, self.config.parallel_config.tensor_parallel_size
        for group, table in zip(self.plan.kv_cache_groups, tables, strict=True):
            for layer, spec in group.kv_cache_specs.items():
                if layer in worker.caches:
                    own = [zlib.crc32(layer.encode(), seed) for seed in seeds]
                    cache = worker.caches[layer]
                    found = worker.model.layers[layer].run(spec, cache, table, own, count, share)
                    assert found or not self.checks
        return [SAMPLED] if end >= request.num_prompt_tokens else []

    @property
    def idle(self):
        return not self.scheduler.has_requests() and not self.in_flight

    @property
    def blocks_in_use(self):
        # One block is vLLM's null block.
        pool = self.scheduler.kv_cache_manager.block_pool
        return self.plan.num_blocks - 1 - pool.get_num_free_blocks()

    def close(self):
        for worker in self.workers:
            worker.connector.shutdown()


def run(instances, until):
    deadline = time.monotonic() + 20  # This is less than a lease, so that no lease can hide a leak.
    while not until():
        assert time.monotonic() < deadline
        for instance in instances:
            instance.step()
        time.sleep(0.002)


def settle(*instances):
    """Runs until nothing is left, when every block must be free."""
    run(instances, until=lambda: all(each.idle for each in instances))
    assert [each.blocks_in_use for each in instances] == [0] * len(instances)
