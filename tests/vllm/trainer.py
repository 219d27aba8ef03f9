"""A trainer of two FSDP2 ranks in processes of their own, which a test commands through pipes."""

import functools
import multiprocessing
import traceback
from unittest import mock

import tiny_models
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from vllm.distributed.weight_transfer import (
    ModuleSource,
    ParamMeta,
    WeightSource,
    WeightTransferTrainerFactory,
)

from towline._pool import parts
from towline.integrations.vllm import TowlineTrainerInitInfo


class OwnSource(ModuleSource):
    """A source that is not vLLM's own class, and so is read through `iter_local`."""


class Gathering(WeightSource):
    """Gathers each shared tensor as it is asked for. Only the last rank owns the first two."""

    @functools.cached_property
    def metadata(self):
        own = [
            ParamMeta(k, torch.float32, v, owners=(1,)) for k, v in [("scale", ()), ("own", (2,))]
        ]
        return own + [ParamMeta(name, torch.float32, (2,)) for name in "abcd"]

    def iter_full(self):
        if dist.get_rank() == 1:
            yield from [("scale", torch.tensor(7.0)), ("own", torch.ones(2))]
        for index, name in enumerate("abcd"):
            whole = torch.empty(2)
            dist.all_gather(list(whole.split(1)), torch.tensor([10.0 * index + dist.get_rank()]))
            yield name, whole


class PipedClient:
    """Has the test's process make each call, since that is where the `LLM` is."""

    def __init__(self, pipe):
        self._pipe = pipe

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            if error := self._pipe.recv():
                raise RuntimeError(error)

        return call


class Rank:
    def __init__(self, pipe):
        self._client, self._engine = PipedClient(pipe), None

    def begin(self, address, name, kind, is_own_source):
        if self._engine:
            self._engine.shutdown()
        self._model = tiny_models.build(kind)
        for module in [*self._model.model.layers, self._model]:
            fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        self._engine = WeightTransferTrainerFactory.trainer_init(
            TowlineTrainerInitInfo(address, name, rank=dist.get_rank()),
            client=self._client,
            source=(OwnSource if is_own_source else ModuleSource)(self._model),
        )

    @torch.no_grad()
    def send(self, state):
        for name, parameter in self._model.named_parameters():
            parameter.to_local().copy_(state[name].chunk(2)[dist.get_rank()])
        self._engine.send_weights()

    def publish_gathered(self, address, name, failing_rank):
        """Publishes a `Gathering`. The failing rank cannot send its third part."""
        info = TowlineTrainerInitInfo(address, name, rank=dist.get_rank())
        engine = WeightTransferTrainerFactory.trainer_init(info, client=None, source=Gathering())
        faults = [mock.DEFAULT, mock.DEFAULT, OSError("injected")]
        faults = faults if dist.get_rank() == failing_rank else None
        try:
            with mock.patch.object(parts, "_part_of", wraps=parts._part_of, side_effect=faults):
                engine.publish()
        finally:
            engine.shutdown()

    def update_workers(self):
        self._engine.update_workers()


def serve(rank, pipe, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    DTensor.full_tensor = DTensor.redistribute = None  # Nothing may be gathered.
    trainer = Rank(pipe)
    while True:
        method, arguments = pipe.recv()
        try:
            getattr(trainer, method)(*arguments)
            pipe.send((None, None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


class Trainer:
    """Runs a method of `Rank` on both ranks, and passes their calls on to `client`."""

    def __init__(self, store):
        self.client = None
        self._pipes, self._processes = [], []
        context = multiprocessing.get_context("spawn")
        for rank in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, theirs, store), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def errors_of(self, method, *arguments):
        for pipe in self._pipes:
            pipe.send((method, arguments))
        return [self._answer(pipe) for pipe in self._pipes]

    def run(self, method, *arguments):
        assert self.errors_of(method, *arguments) == [None, None]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()

    def _answer(self, pipe):
        while (call := pipe.recv())[0]:
            try:
                getattr(self.client, call[0])(*call[1])
                pipe.send(None)
            except Exception as error:
                pipe.send(repr(error))
        return call[1]
