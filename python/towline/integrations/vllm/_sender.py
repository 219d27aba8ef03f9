"""Defines the trainer's half of vLLM's weight transfer."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from vllm.distributed import weight_transfer
from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine
from vllm.model_executor.model_loader.reload.direct import loadable_tensors

from ..._common import arguments
from ..._common.errors import InvalidArgumentError, MismatchError
from ..._pool.parts import published_dtype
from ..._pool.pool import Pool
from ..._storage.slices import Shard
from ..._transport.group import Group
from .._pools import default_address


@dataclass
class TowlineTrainerInitInfo(TrainerInitInfo):
    """Says where a trainer publishes. `dtype`, `delta`, `keep` and `replicas` go to `publish`.

    The trainer's ranks are those of `process_group`, which by default is `torch.distributed`'s
    world, if there is one. `settings` are the transport's.
    """

    backend: ClassVar[str] = "towline"

    pool: str = field(default_factory=default_address)
    name: str = "policy"
    dtype: torch.dtype | None = None
    delta: bool = True
    keep: int | None = 2
    replicas: int | None = None
    process_group: "dist.ProcessGroup | None" = None
    settings: Mapping[str, Any] = field(default_factory=dict)


class TowlineTrainerWeightTransferEngine(TrainerWeightTransferEngine):
    """Publishes each rank's own shards to a pool, and tells the workers which version to read.

    Every rank of the trainer makes each call. `version` is the one that was last published.
    """

    init_info_cls = TowlineTrainerInitInfo

    def __init__(self, info: TowlineTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self.version: int | None = None
        self._info = info
        self._group: Group | None = None
        with contextlib.ExitStack() as stack:
            if dist.is_initialized() and dist.get_world_size(info.process_group) > 1:
                self._group = stack.enter_context(
                    Group.from_torch(info.process_group, **info.settings)
                )
            with self._together():
                self._check()
                self._pool = stack.enter_context(Pool(info.pool, **info.settings))
                if self.is_sender and client is not None:
                    client.init_weight_transfer_engine({"pool": info.pool})
            self._resources = stack.pop_all()

    @classmethod
    def trainer_init(
        cls, init_info: TowlineTrainerInitInfo, *, client: Any, source: Any = None
    ) -> "TowlineTrainerWeightTransferEngine":
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        """Publishes the source's weights, and moves the client's workers to them."""
        self.publish()
        self.update_workers()

    def publish(self) -> int:
        """Publishes the source's weights and returns the version. The workers go on serving."""
        info, source = self._info, self.source
        remaining: Iterator[Any] = iter(())
        if type(source) is weight_transfer.ModuleSource:
            tensors, dtype = _module_tensors(source._module, info.dtype)
        else:
            remaining = _iterated(source)
            tensors, dtype = _own_parts(source, remaining, self.rank), info.dtype
        try:
            self.version = self._pool.publish(
                info.name,
                tensors,
                group=self._group,
                dtype=dtype,
                delta=info.delta,
                keep=info.keep,
                replicas=info.replicas,
            )
        except Exception:
            for _ in remaining:  # The other ranks may be in a gather that needs this one.
                pass
            raise
        return self.version

    def update_workers(self, client: Any = None) -> None:
        """Moves the workers of `client`, or of the engine's own, to the last published version.

        They may be any workers that can reach the pool, such as those of a server that is new.
        """
        client = self.client if client is None else client
        with self._together():
            if self.version is None:
                raise InvalidArgumentError("nothing has been published yet")
            if not self.is_sender:
                return
            if client is None:
                raise InvalidArgumentError("there is no client to reach the workers with")
            wanted = {"pool": self._info.pool, "name": self._info.name, "version": self.version}
            # A client may have several servers. This finds one that has left before any has begun.
            client.init_weight_transfer_engine({"pool": self._info.pool})
            client.start_weight_update()
            try:
                client.update_weights(wanted)
            except Exception as error:
                # vLLM's HTTP client leaves the server's reason out of its error.
                if reason := getattr(getattr(error, "response", None), "text", ""):
                    error.args = (f"{error}; the server said: {reason}",)
                # The servers that did not fail would otherwise stay in this update.
                with contextlib.suppress(Exception):
                    client.finish_weight_update(str(self.version))
                raise
            client.finish_weight_update(str(self.version))

    def shutdown(self) -> None:
        self._resources.close()

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._group is None else self._group.round()

    def _check(self) -> None:
        arguments.text(self._info.name, "`name`")
        if not (
            self._info.dtype is None
            or getattr(self._info.dtype, "is_floating_point", False) is True
        ):
            raise InvalidArgumentError(
                f"`dtype` must be a floating-point dtype, not {self._info.dtype!r}"
            )
        if not isinstance(self.source, weight_transfer.WeightSource):
            raise InvalidArgumentError(
                f"`source` must be a WeightSource, such as ModuleSource(model), not {self.source!r}"
            )
        rank, size = (0, 1) if self._group is None else (self._group.rank, self._group.size)
        if self.rank != rank:
            raise InvalidArgumentError(
                f"`rank` is {self.rank}, but this process is rank {rank} of {size} "
                "(give the trainer's `process_group`)"
            )
        if type(self.source) is weight_transfer.ModuleSource:
            return
        for meta in self.source.metadata:
            if max(meta.owners or [0]) >= size:
                raise InvalidArgumentError(
                    f"{meta.name!r} belongs to ranks {list(meta.owners)}, "
                    f"but the trainer has {size} (give the trainer's `process_group`)"
                )


def _module_tensors(module: Any, dtype: torch.dtype | None) -> tuple[Any, torch.dtype | None]:
    """Returns what to publish of a module, and the dtype that the pool is to cast it to."""
    # vLLM's source leaves out buffers, such as a router's bias, which its models need. It also
    # gathers the DTensors of FSDP2 over tensor parallelism, which the pool takes as they are.
    tensors = dict(loadable_tensors(module))
    buffers = tensors.keys() - dict(module.named_parameters()).keys()
    if all(published_dtype(tensors[name], dtype) == tensors[name].dtype for name in buffers):
        return tensors, dtype
    # A router's bias is kept in float32 because rounding it changes the routing.
    return (
        (name, each if name in buffers else each.detach().to(published_dtype(each, dtype)))
        for name, each in tensors.items()
    ), None


def _iterated(source: Any) -> Iterator[tuple[str, torch.Tensor]]:
    yield from source.iter_local() if source.implements_iter_local() else source.iter_full()


def _own_parts(
    source: Any, given: Iterator[tuple[str, torch.Tensor]], rank: int
) -> Iterator[tuple[str, torch.Tensor | Shard]]:
    """Yields this rank's part of each tensor, which is empty unless it is the first to hold that.

    A publish waits for every rank's first part, so all must reach that before the source's next
    gather. A scalar cannot be empty, so the scalars come last.
    """
    scalars = []
    for meta in source.metadata:
        offset, is_first = [0] * len(meta.shape), False
        tensor = torch.empty(0, dtype=meta.dtype, device="cpu")
        if meta.owners is None or rank in meta.owners:
            offset, shape, is_first = _block_of(meta, rank, source.implements_iter_local())
            tensor = _next_tensor(given, meta, shape)
        if not meta.shape:
            scalars += [(meta.name, tensor.clone())] if is_first else []
        elif is_first:
            yield (
                meta.name,
                tensor if tensor.shape == meta.shape else Shard(tensor, offset, meta.shape),
            )
        else:
            nothing = [0] * len(meta.shape)
            yield meta.name, Shard(tensor.new_empty(nothing), nothing, meta.shape)
    if (extra := next(given, None)) is not None:
        raise MismatchError(f"the source gave {extra[0]!r} where its metadata has None")
    yield from scalars


def _next_tensor(
    given: Iterator[tuple[str, torch.Tensor]], meta: Any, shape: list[int]
) -> torch.Tensor:
    name, tensor = next(given, (None, torch.empty(0)))
    if name != meta.name:
        raise MismatchError(f"the source gave {name!r} where its metadata has {meta.name!r}")
    if (tensor.dtype, list(tensor.shape)) != (meta.dtype, shape):
        raise MismatchError(
            f"the source gave {name!r} as {tensor.dtype}{list(tensor.shape)}, "
            f"and its metadata says {meta.dtype}{shape}"
        )
    return tensor


def _block_of(meta: Any, rank: int, is_local: bool) -> tuple[list[int], list[int], bool]:
    """Returns the offset and shape of a rank's block, and whether it is the first to hold that."""
    offset, shape = [0] * len(meta.shape), list(meta.shape)
    if meta.placements is None or not is_local:
        return offset, shape, rank == (meta.owners or [0])[0]
    place = torch.unravel_index(torch.tensor(meta.owners.index(rank)), meta.mesh_shape)
    is_first = True
    for index, ranks, cut in zip(map(int, place), meta.mesh_shape, meta.placements, strict=True):
        if isinstance(cut, weight_transfer.Shard):
            chunk = -(-shape[cut.dim] // ranks)
            start = min(index * chunk, shape[cut.dim])
            offset[cut.dim] += start
            shape[cut.dim] = min(chunk, shape[cut.dim] - start)
        else:
            is_first &= index == 0
    return offset, shape, is_first
