"""Defines `Pool`, the client of a weight pool, and `Weights`, a version that it has pinned."""

import builtins
import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist

from .. import _core
from .._common import arguments
from .._common.arguments import Device
from .._common.closing import Closing, close_at_exit
from .._common.errors import InvalidArgumentError
from .._loading.in_place import InPlaceLoad
from .._storage.arena import Arena, Tensors, borrow
from .._storage.slices import Sharded, Slices
from .._storage.wrappers import is_dtensor
from .._transport.agent import Agent, Setting
from .._transport.awaiting import in_thread
from .._transport.group import Group
from .parts import PART_BYTES, NamedValues, Parts

_Into = TypeVar("_Into", bound=torch.nn.Module | Sharded)


@dataclass(frozen=True)
class VersionInfo:
    """One version of one name in a pool. It is lost if `live_replicas` is 0."""

    name: str
    version: int
    tensors: int
    nbytes: int
    replicas: int = 1
    live_replicas: int = 1
    durable: bool = False
    tags: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class NodeInfo:
    """One node of a pool, with its sizes in bytes.

    `used` is the memory that a new version cannot have. `reclaimable` is further memory that is in
    use, but that a new version can take. `repairing` is what the node has yet to receive of the
    replicas that it is making.
    """

    address: str
    capacity: int
    used: int
    reclaimable: int = 0
    disk_capacity: int = 0
    disk_used: int = 0
    repairing: int = 0
    draining: bool = False


def _identify(name: str, version: int | None) -> tuple[str, int | None]:
    return arguments.text(name, "a name"), arguments.optional_number(version, "a version", least=1)


def _checked_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(tags, Mapping | None):
        raise InvalidArgumentError(f"`tags` is a mapping of strings to strings, not {tags!r}")
    return {
        arguments.text(key, "a tag's key"): arguments.text(value, f"the tag {key!r}")
        for key, value in (tags or {}).items()
    }


class Weights:
    """One version in a pool. The nodes keep it while this object lives, even if it is removed."""

    def __init__(self, pool: "Pool", core: _core.Weights) -> None:
        self._pool = pool
        self._core = core
        info = VersionInfo(**core.info)
        self.name, self.version, self.nbytes = info.name, info.version, info.nbytes
        self.tags = info.tags

    def specs(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """Returns each tensor's dtype and shape, in the form that `Arena.empty` takes."""
        listed = self._core.entries()
        return {name: (getattr(torch, dtype), shape) for name, dtype, shape, *_ in listed}

    def files(self) -> dict[str, bytes]:
        """Reads the configuration and tokenizer files of the version's checkpoint."""
        return self._core.files()

    def metadata(self) -> dict[str, str]:
        """Reads the safetensors metadata of the version's checkpoint."""
        return self._core.metadata()

    def read(self, into: Tensors) -> None:
        """Fills each tensor of `into` from the version's tensor of the same name."""
        self._core.read(borrow(into))

    def items(self, device: Device | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each tensor with its name, for a loader such as a model's `load_weights`.

        It reads about 64 MiB at a time, or one tensor if that is larger. Each tensor is the
        caller's own, and is freed when the caller drops it.
        """
        return self._items_on(arguments.device("cpu" if device is None else device))

    def _items_on(self, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        batch: dict[str, torch.Tensor] = {}
        size = 0
        for name, (dtype, shape) in self.specs().items():
            nbytes = math.prod(shape) * dtype.itemsize
            if size + nbytes > PART_BYTES:
                yield from self._read_and_give_up(batch)
                size = 0
            batch[name] = torch.empty(shape, dtype=dtype, device=device)
            size += nbytes
        yield from self._read_and_give_up(batch)

    def _read_and_give_up(
        self, batch: dict[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        if batch:
            self.read(batch)
        for name in builtins.list(batch):
            yield name, batch.pop(name)

    def map(self) -> Arena:
        """Maps the one copy that a node on this host keeps for every process that asks.

        A write copies the page for this process alone. The tensors outlast the version and node.
        """
        return Arena(_core.Arena(self._core.map()))

    def __repr__(self) -> str:
        return f"<towline.Weights {self.name!r} version {self.version}>"


class Pool(Closing):
    """A client of a pool: at the `HOST:PORT` of the node that began it, or at `etcd://HOST:PORT`.

    After a lost connection, the next call reconnects. The client makes an agent from `backend` and
    `options`, unless it is given one. For fan-out, the agent must `listen`.
    """

    def __init__(
        self,
        address: str,
        backend: str = "auto",
        *,
        agent: Agent | None = None,
        listen: str | None = None,
        advertise: str | None = None,
        token: str | None = None,
        **options: Setting,
    ) -> None:
        if agent is not None and (backend != "auto" or listen or advertise or token or options):
            raise InvalidArgumentError("give the backend and other options to the agent itself")
        self._owns_agent = agent is None
        self.agent = agent or Agent(listen, backend, advertise=advertise, token=token, **options)
        self._core = _core.Pool(arguments.text(address, "an address"), self.agent._core)
        self._world: Group | None = None
        close_at_exit(self._core)

    @property
    def backend(self) -> str:
        """The backend that moves bytes from the first node, such as `shm`, `verbs` or `tcp`."""
        return self._core.peer().backend

    def publish(
        self,
        name: str,
        tensors: Sharded | NamedValues = (),
        *,
        replicas: int | None = None,
        keep: int | None = None,
        durable: bool = False,
        group: Group | None = None,
        dtype: torch.dtype | None = None,
        delta: bool = False,
        tags: Mapping[str, str] | None = None,
        base: int | Weights | None = None,
    ) -> int:
        """Copies `tensors` to the pool, whole or not at all, and returns the new version.

        `tensors` is a mapping, or an iterator of names and tensors, which is never held whole.
        `dtype` casts those that are floats of 16 bits or more. With a `base`, which is a version of
        this name or any `Weights`, the version also has all of the base's other tensors.

        `replicas` nodes hold each byte. By default one does, and the nodes make a second copy while
        they have room. With `keep`, only that many of the newest versions are kept. With `durable`,
        this returns once the version would survive a power cut.

        With `delta`, a `Reloader` that holds an earlier version gets only what has changed. Where
        that is faster, only the changes are sent from here too. This client then keeps a copy of
        what it published, on the same devices.

        With a `group`, each of its ranks calls this with the tensors that it has: DTensors,
        `Shard`s or whole tensors. DTensors that span all of `torch.distributed`'s ranks need no
        `group`.
        """
        if not isinstance(group, Group | None):
            raise InvalidArgumentError(f"`group` must be a towline.Group, not {group!r}")
        with contextlib.ExitStack() as stack:
            # The round comes first, so that the other ranks hear of an iterator that fails at once.
            if group is not None:
                stack.enter_context(group.round())
            if base is None and isinstance(tensors, tuple) and not tensors:
                raise InvalidArgumentError(
                    "give the tensors to publish, or a `base` to roll back to"
                )
            parts = Parts(tensors)
            if group is None and (group := self._group_of(parts.known_values())) is not None:
                stack.enter_context(group.round())
            name = arguments.text(name, "a name")
            options = _core.PublishOptions(
                arguments.optional_number(replicas, "`replicas`", least=1),
                arguments.optional_number(keep, "`keep`", least=1),
                bool(durable),
                bool(delta),
                _checked_tags(tags),
                self._base(name, base),
            )
            return parts.publish(self._core, name, dtype, group, options)

    def _base(self, name: str, base: int | Weights | None) -> _core.Weights | None:
        if base is None or isinstance(base, Weights):
            return None if base is None else base._core
        return self.open(name, arguments.whole_number(base, "`base`", least=1))._core

    def _group_of(self, values: Iterable[Any]) -> Group | None:
        meshes = (each.device_mesh for each in values if is_dtensor(each))
        if not any(mesh.size() == dist.get_world_size() for mesh in meshes):
            return None
        self._world = self._world or Group.from_torch()
        return self._world

    def open(self, name: str, version: int | None = None) -> Weights:
        """Pins `version`, or the one that is newest now."""
        return Weights(self, self._core.open(*_identify(name, version)))

    def wait(self, name: str, after: int | None = 0, *, timeout: float | None = None) -> Weights:
        """Pins the newest version, as soon as there is one above `after`, or any for `None`."""
        known = (
            arguments.text(name, "a name"),
            arguments.optional_number(after, "`after`", least=0) or 0,
        )
        return Weights(self, self._core.wait(*known, arguments.seconds(timeout)))

    async def wait_async(
        self, name: str, after: int | None = 0, *, timeout: float | None = None
    ) -> Weights:
        """Does as `wait`, for asyncio. A cancellation ends the wait, and leaves nothing pinned."""
        return await in_thread(lambda: self.wait(name, after, timeout=timeout))

    def __getitem__(self, name: str) -> Weights:
        return self.open(name)

    def __contains__(self, name: str) -> bool:
        """Returns true if the name has a version, and its newest can be read."""
        copies = [info.live_replicas for info in self.list() if info.name == name]
        return bool(copies) and copies[-1] > 0

    @overload
    def pull(
        self,
        name: str,
        version: int | None = None,
        *,
        into: None = None,
        fan_out: bool = False,
        device: Device | None = None,
        pinned: bool = False,
    ) -> Arena: ...
    @overload
    def pull(
        self,
        name: str,
        version: int | None = None,
        *,
        into: _Into,
        slices: Slices | None = None,
        cast: bool = False,
        fan_out: bool = False,
        device: Device | None = None,
        pinned: bool = False,
        strict: bool = True,
    ) -> _Into: ...
    def pull(
        self,
        name: str,
        version: int | None = None,
        *,
        into: _Into | None = None,
        slices: Slices | None = None,
        cast: bool = False,
        fan_out: bool = False,
        device: Device | None = None,
        pinned: bool = False,
        strict: bool = True,
    ) -> Arena | _Into:
        """Reads a version into a new arena, or in place into a module or a mapping.

        A module gets what its own loader would give it. The version may not have more blocks than
        the module, or more tensors in a layer, unless `strict` is false or there are `slices`.

        `slices` says which part of the version fills a tensor of `into`, and a DTensor or a `Shard`
        takes its own part. With `cast`, dtypes may differ. With `fan_out`, readers that want the
        same bytes get them from each other, and this client keeps a copy in host memory for them.

        `device` and `pinned` place new memory: the arena, or that for tensors on `meta`. By default
        those go where the others are. A mismatch changes nothing. A transfer that fails leaves the
        values of `into` undefined, and a module then refuses to run until it is loaded again.
        """
        where = arguments.location_if_given(device, pinned)
        weights = self.open(name, version)._core
        if into is None:
            if slices is not None or cast:
                raise InvalidArgumentError("`slices` and `cast` need tensors to pull `into`")
            source = weights.fan_out() if fan_out else weights
            return Arena(_core.Arena(source.pull(where or arguments.location(None))))
        load = InPlaceLoad(into, slices, cast=bool(cast), strict=bool(strict))
        load.pull(weights, where, fan_out=bool(fan_out))
        return into

    def list(self) -> builtins.list[VersionInfo]:
        """Returns every version, sorted by name and then by number."""
        return [VersionInfo(**info) for info in self._core.list()]

    def nodes(self) -> builtins.list[NodeInfo]:
        """Returns the nodes that answer."""
        return [NodeInfo(**node) for node in self._core.nodes()]

    def remove(self, name: str, version: int | None = None) -> builtins.list[VersionInfo]:
        """Removes `version`, or every version of the name, and returns those that it removed."""
        return [VersionInfo(**info) for info in self._core.remove(*_identify(name, version))]

    def reader_token(self) -> str:
        """Returns a token that lets other processes read this pool, but not publish or remove."""
        return _core.reader_token(self.agent._core)

    def close(self) -> None:
        """Cancels the client's reads and releases its pins. An agent that was given stays open."""
        self._core.close()
        if self._owns_agent:
            self.agent.close()
