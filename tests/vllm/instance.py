"""Runs all of a vLLM instance but its model, in one process.

That is its scheduler, cache manager and cache allocation, the GPU runner's calls to the connector,
and the merging of the ranks' outputs.

In the model's place, each step writes values that depend on the whole prefix, and first checks that
every earlier token's are in the cache, bit for bit.
"""

import copy
import json
import pickle
import time
import zlib
from collections import Counter, deque
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, MLAAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

LAYERS = [f"model.layers.{index}.self_attn.attn" for index in range(2)]
HEADS, HEAD_SIZE, BLOCKS, SAMPLED = 2, 32, 64, 7
init_none_hash(sha256)


def connector_config(role, policy="fail", **settings):
    return KVTransferConfig(
        kv_connector="TowlineConnector",
        kv_connector_module_path="towline.integrations.vllm",
        kv_role=role,
        kv_load_failure_policy=policy,
        kv_connector_extra_config=settings,
    )


def values_of(tokens, width):
    """Returns the cache's expected values, as [layer, token, head, the rest]."""
    rows, seed = [], 0
    for token in tokens:
        seed = zlib.crc32(bytes([token]), seed)
        dice = torch.Generator().manual_seed(seed)
        rows.append(torch.randn(len(LAYERS), HEADS, width, generator=dice))
    return torch.stack(rows, 1)


class Instance:
    def __init__(
        self,
        folder,
        role,
        *,
        block=16,
        kernel_block=None,
        ranks=1,
        layout="LBHNC",
        attention="FLASH_ATTN",
        latent=False,
        overlap=False,
        **settings,
    ):
        config = self.config = EngineArgs(
            folder,
            skip_tokenizer_init=True,
            enforce_eager=True,
            dtype="float32",
            max_model_len=256,
            max_num_batched_tokens=64,
            max_num_seqs=8,
            block_size=block,
            num_gpu_blocks_override=BLOCKS,
            kv_transfer_config=connector_config(role, **settings),
        ).create_engine_config()
        # The CPU platform would refuse or undo these.
        config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = ranks
        config.scheduler_config.async_scheduling = overlap
        config.cache_config.kv_cache_layout = layout
        config.cache_config.num_gpu_blocks = BLOCKS
        backend = SimpleNamespace(get_name=lambda: attention)
        layer = SimpleNamespace(get_attn_backend=lambda: backend)
        config.compilation_config.static_forward_context.update(dict.fromkeys(LAYERS, layer))

        heads = 1 if latent else HEADS
        self.spec = (MLAAttentionSpec if latent else AttentionSpec)(
            block_size=block,
            num_kv_heads=max(heads // ranks, 1),
            head_size=HEAD_SIZE,
            dtype=torch.float32,
        )
        layers = [dict.fromkeys(LAYERS, FullAttentionManager.layer_config(self.spec))] * ranks
        groups = get_global_kv_cache_groups(config, layers)
        self.plan, plans = plan_kv_cache(config, layers, [1 << 24] * ranks, groups)
        self.workers = []
        for rank, plan in enumerate(plans):
            caches = allocate_kv_cache(
                plan, torch.device("cpu"), KVCacheLayout[layout], [kernel_block or block]
            )
            connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, plan)
            with (
                mock.patch.object(parallel_state, "_TP", SimpleNamespace(rank_in_group=rank)),
                mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", connector),
            ):
                runner = ActiveKVConnector(config, plan, caches, None)
            first = rank * heads // ranks
            own = slice(first, first + self.spec.num_kv_heads)
            self.workers.append(
                SimpleNamespace(connector=connector, runner=runner, caches=caches, heads=own)
            )

        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=self.plan,
            structured_output_manager=StructuredOutputManager(config),
            block_size=block,
            hash_block_size=block,
        )
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {
                (0, rank): worker.connector.get_handshake_metadata()
                for rank, worker in enumerate(self.workers)
            }
        )
        self.merger = KVOutputAggregator.from_connector(self.scheduler.connector, ranks)
        self.hasher = get_request_block_hasher(block, sha256)
        self.in_flight = deque()
        self.finished = {}
        self.computed = Counter()
        self.invalid_blocks = set()

    def add(self, name, prompt, params=None, new_tokens=3):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=new_tokens, extra_args=extra)
        self.scheduler.add_request(Request(name, prompt, sampling, None, block_hasher=self.hasher))

    def prefill(self, name, prompt):
        """Prefills, and returns with the response, before the workers have made their offers."""
        self.add(name, prompt, {"do_remote_decode": True}, new_tokens=1)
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
            self.invalid_blocks |= output.kv_connector_output.invalid_block_ids
            for client in self.scheduler.update_from_output(batch, output).values():
                self.finished |= {each.request_id: each for each in client.outputs if each.finished}

    def execute(self, worker, batch):
        batch = copy.copy(batch)
        batch.kv_connector_metadata = pickle.loads(pickle.dumps(batch.kv_connector_metadata))
        worker.runner.pre_forward(batch)
        counts = batch.num_scheduled_tokens
        sampled = [self.forward(worker, name, count) for name, count in counts.items()]
        return ModelRunnerOutput(
            req_ids=list(counts),
            sampled_token_ids=sampled,
            kv_connector_output=worker.runner.post_forward(batch.finished_req_ids),
        )

    def forward(self, worker, name, count):
        request = self.scheduler.requests[name]
        end = request.num_computed_tokens
        [blocks] = self.scheduler.kv_cache_manager.get_block_ids(name)
        size = self.spec.block_size
        slots = (torch.tensor(blocks)[:, None] * size + torch.arange(size)).flatten()[:end]
        tokens = [*request.prompt_token_ids, *[SAMPLED] * end][:end]
        values = values_of(tokens, self.spec.head_size + self.spec.head_size_v)[:, :, worker.heads]
        for layer, expected in zip(LAYERS, values, strict=True):
            cache = worker.caches[layer]
            pages, offsets = slots // cache.shape[2], slots % cache.shape[2]
            cache[pages[-count:], :, offsets[-count:]] = expected[-count:]
            assert torch.equal(cache[pages, :, offsets], expected)
        return [SAMPLED] if end >= request.num_prompt_tokens else []

    @property
    def idle(self):
        return not self.scheduler.has_requests() and not self.in_flight

    @property
    def blocks_in_use(self):
        # One block is vLLM's null block.
        return BLOCKS - 1 - self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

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
