"""Gives verl a checkpoint engine that goes through a pool. Importing this registers `towline`."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_id, get_device_name

from .._common import arguments
from .._common.errors import InvalidArgumentError, MismatchError
from .._pool.pool import Pool, Weights
from .._reload.reloader import Reloader
from .._storage.slices import Shard
from .._transport.agent import Setting
from .._transport.awaiting import in_thread
from .._transport.group import Group
from ._pools import default_address

_Named = tuple[str, torch.Tensor]

# A smaller tensor is taken whole from rank 0. It may be a buffer, which each rank has its own of.
_LEAST_SPLIT_BYTES = 1 << 20


class TowlineCheckpointEngine(CheckpointEngine):
    """Publishes the trainer's weights to a pool, from which each rollout worker reads them.

    verl makes one in each process of either side, from `engine_kwargs.towline`. It has no use for
    verl's `bucket_size` and `is_master`.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        pool: str | None = None,
        name: str = "policy",
        dtype: str | None = None,
        delta: bool = False,
        max_copy: int | str = "16GiB",
        keep: int = 1,
        replicas: int | None = None,
        timeout: float = 1800.0,
        **settings: Setting,
    ) -> None:
        self._address = pool or default_address()
        self._name = arguments.text(name, "`name`")
        self._dtype = _float_dtype(dtype)
        self._delta = bool(delta)
        self._max_copy = arguments.size(max_copy, "`max_copy`")
        self._keep = arguments.whole_number(keep, "`keep`", least=1)
        self._replicas = arguments.optional_number(replicas, "`replicas`", least=1)
        self._timeout = timeout
        self._settings = settings
        self._client: Pool | None = None
        self._trainers: Group | None = None
        self._copy: _HostCopy | None = None
        self._update, self._after = "", 0

    @property
    def _pool(self) -> Pool:
        self._client = self._client or Pool(self._address, **self._settings)  # type: ignore[arg-type]
        return self._client

    def prepare(self) -> dict[str, Any]:
        """Reaches the pool, so that a wrong address fails before any process waits for another."""
        versions = [each.version for each in self._pool.list() if each.name == self._name]
        return {"newest": max(versions, default=0)}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """Gives every process the same mark for this update. Workers need no group to read it."""
        shared = {"update": uuid.uuid4().hex, "after": metadata[0]["newest"]}
        return (
            {key: [value] * actor_wg_world_size for key, value in shared.items()},
            {key: [value] * rollout_world_size for key, value in shared.items()},
        )

    def init_process_group(self, update: str, after: int) -> None:
        self._update, self._after = update, after

    def finalize(self) -> None:
        """Does nothing, since connections and copies serve the next update too."""

    async def send_weights(
        self, weights: Iterable[_Named], global_steps: int | None = None
    ) -> None:
        """Publishes this rank's part of each tensor. verl gives every rank the whole tensors.

        This stays on the loop's thread, because `weights` runs collectives on that thread's GPU.
        """
        if self._trainers is None and torch.distributed.is_initialized():
            self._trainers = Group.from_torch(timeout=self._timeout, **self._settings)  # type: ignore[arg-type]
        tags = {"update": self._update}
        if global_steps is not None:
            tags["step"] = str(global_steps)
        remaining = iter(weights)
        try:
            self._pool.publish(
                self._name,
                self._own_parts(remaining),
                group=self._trainers,
                delta=self._delta,
                keep=self._keep,
                replicas=self._replicas,
                tags=tags,
            )
        except Exception:
            for _ in remaining:  # The other ranks may be in a gather that needs this one.
                pass
            raise

    def _own_parts(self, weights: Iterable[_Named]) -> Iterator[tuple[str, torch.Tensor | Shard]]:
        # Each rank yields something for every tensor, so all reach verl's next gather together.
        ranks = self._trainers
        for name, tensor in weights:
            is_cast = tensor.dim() > 1 and tensor.is_floating_point() and tensor.element_size() > 1
            is_cast = is_cast and "scale" not in name.rpartition(".")[2]
            dtype = self._dtype if is_cast and self._dtype is not None else tensor.dtype
            if ranks is None or tensor.nbytes < _LEAST_SPLIT_BYTES:
                yield name, tensor.detach().to(dtype)
                continue
            dim = next((d for d, size in enumerate(tensor.shape) if size >= ranks.size), 0)
            start, end = (tensor.shape[dim] * (ranks.rank + i) // ranks.size for i in (0, 1))
            offset = [start if each == dim else 0 for each in range(tensor.dim())]
            part = tensor.detach().narrow(dim, start, end - start).to(dtype)
            yield name, Shard(part, offset, tensor.shape)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[_Named]:
        """Yields this update's tensors on the worker's device. The caller may change them."""
        update = self._update  # If the trainer fails, this call may last into the next update.
        weights = await self._pool.wait_async(self._name, self._after, timeout=self._timeout)
        if weights.tags.get("update") != update:
            raise MismatchError(
                f"version {weights.version} of {self._name!r} is not from this update "
                "(give each job that shares the pool a `name` of its own)"
            )
        kind = get_device_name()
        device = torch.device(kind) if kind == "cpu" else torch.device(kind, get_device_id())
        tensors: Iterable[_Named]
        if self._delta and weights.nbytes <= self._max_copy:
            copy = await in_thread(lambda: self._updated_copy(weights))
            tensors = ((name, each.to(device, copy=True)) for name, each in copy.items())
        else:
            self._copy = None
            read = weights.items(device if kind == "cuda" else None)
            tensors = ((name, each.to(device)) for name, each in read)
        for named in tensors:
            yield named
            await asyncio.sleep(0)

    def _updated_copy(self, weights: Weights) -> dict[str, torch.Tensor]:
        specs = list(weights.specs().items())
        if self._copy is None or self._copy.specs != specs:
            self._copy = None  # The old copy is freed before the new one is made.
            self._copy = _HostCopy(specs)
        self._copy.reloader.reload(weights)
        return self._copy.tensors


class _HostCopy:
    """A worker's copy of the last update, to which the next one's changes are added."""

    def __init__(self, specs: list[tuple[str, tuple[torch.dtype, tuple[int, ...]]]]) -> None:
        self.specs = specs
        self.tensors = {name: torch.empty(shape, dtype=dtype) for name, (dtype, shape) in specs}
        self.reloader = Reloader(self.tensors)


def _float_dtype(name: str | None) -> torch.dtype | None:
    if name is not None and name not in ("bfloat16", "float16", "float32"):
        raise InvalidArgumentError(f"`dtype` is bfloat16, float16 or float32, not {name!r}")
    return None if name is None else getattr(torch, name)


CheckpointEngineRegistry.register("towline")(TowlineCheckpointEngine)
