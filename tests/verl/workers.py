"""Stands in for an inference server, and has the functions that tests run in verl's workers."""

import torch
from verl.checkpoint_engine import CheckpointEngineRegistry


class Server:
    """Takes the place of the adapter that hands a worker's tensors to vLLM or SGLang."""

    received = None

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        self.received = None
        received = {}
        async for name, tensor in weights:
            received[name] = tensor.clone()
            tensor.zero_()  # A server may quantise in place.
        self.received = received


class Replica:
    """Has what verl's manager needs of a rollout replica."""

    def __init__(self, workers):
        self.workers = workers

    async def _nothing(self, **options):
        pass

    abort_all_requests = release_kv_cache = resume_kv_cache = resume_generation = _nothing


def received(worker):
    return worker.server_adapter.received


def trained(worker):
    state = worker.actor.engine.module.state_dict()
    return {name: each.full_tensor() for name, each in state.items()}


def step(worker):
    """Changes about 1% of this rank's own elements."""
    for parameter in worker.actor.engine.module.parameters():
        own = parameter.data.to_local()
        own += 0.1 * torch.randn_like(own) * (torch.rand_like(own) < 0.01)


def bytes_moved(worker):
    stats = worker.checkpoint_engine._pool.agent.stats()
    return stats["bytes_read"] + stats["bytes_written"]


def share_loaded(worker):
    copy = worker.checkpoint_engine._copy
    whole = sum(each.nbytes for each in copy.tensors.values())
    return copy.reloader.progress()["bytes_loaded"] / whole


def reconfigure(worker, options):
    worker.checkpoint_engine = CheckpointEngineRegistry.new("towline", bucket_size=0, **options)
