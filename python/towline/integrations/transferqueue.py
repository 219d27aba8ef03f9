"""Adds the storage backend `Towline` to TransferQueue when it is imported."""

import itertools
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import ray
import torch
from omegaconf import OmegaConf
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tensordict import TensorDict
from transfer_queue.storage.bootstrap import StorageBootstrapProvider
from transfer_queue.storage.clients.base import StorageClientFactory, StorageKVClient
from transfer_queue.storage.managers.base import KVStorageManager, StorageManagerFactory
from transfer_queue.utils import serial_utils

from .. import _core
from .._common import arguments
from .._common.closing import close_at_exit
from .._common.errors import InvalidArgumentError
from .._pool.pool import Pool
from .._storage.arena import borrow_values, cat
from .._transport.agent import Agent, settings

NAME = "Towline"
_TENSOR, _ENCODED = 0, 1


class _StoreSpec:
    """Says which nodes hold the values, and how to connect to them.

    It travels in TransferQueue's configuration, whose log then omits the token. Unpickling it
    imports this module, so a process that joins later has the backend too.
    """

    def __init__(self, nodes: list[str], options: dict[str, Any]) -> None:
        self.name = f"TransferQueue-{secrets.token_hex(8)}"
        self.nodes = nodes
        self.options = options

    def open(self) -> tuple[Agent, _core.Store]:
        agent = Agent(None, **self.options)
        store = _core.Store(agent._core, self.name, self.nodes)
        close_at_exit(store)
        return agent, store


class _NodeActor:
    """A Ray actor that runs one node of a pool."""

    def __init__(self, options: dict[str, Any], capacity: int | None) -> None:
        host = ray.util.get_node_ip_address()
        listen = f"[{host}]:0" if ":" in host else f"{host}:0"
        self._node = _core.PoolNode(settings({**options, "listen": listen}), capacity)

    def address(self) -> str:
        return self._node.address

    def keep(self, spec: _StoreSpec) -> None:
        """Opens the store, so that the node keeps its values while no client is connected."""
        spec.nodes = [self._node.address]
        self._client = spec.open()


def _start_nodes(options: dict[str, Any], capacity: int | None) -> tuple[_StoreSpec, object]:
    options.setdefault("token", secrets.token_hex(32))
    actors = [
        ray.remote(_NodeActor)
        .options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(host["NodeID"], False)
        )
        .remote(options, capacity)
        for host in ray.nodes()
        if host["Alive"]
    ]
    spec = _StoreSpec(ray.get([actor.address.remote() for actor in actors]), options)
    ray.get([actor.keep.remote(spec) for actor in actors])
    return spec, actors


def _use_pool(address: str, options: dict[str, Any]) -> tuple[_StoreSpec, object]:
    if token := os.environ.get("TOWLINE_TOKEN"):
        options.setdefault("token", token)
    with Pool(address, **options) as pool:
        spec = _StoreSpec([node.address for node in pool.nodes() if not node.draining], options)
    return spec, spec.open()


def _bootstrap(conf: Any) -> object:
    """Starts the store. It lasts until the result is dropped and the clients have closed."""
    section = conf.backend.get(NAME) or OmegaConf.create()
    options = OmegaConf.to_container(section, resolve=True)
    pool, capacity = options.pop("pool", None), options.pop("capacity", None)
    if pool is not None and capacity is not None:
        raise InvalidArgumentError("`capacity` is for new nodes; those of a `pool` have their own")
    Agent(None, **options).close()  # A wrong setting is named here, and not in an actor.
    if pool is None:
        size = None if capacity is None else arguments.size(capacity, "`capacity`")
        spec, holder = _start_nodes(options, size)
    else:
        spec, holder = _use_pool(pool, options)
    conf.backend[NAME] = OmegaConf.create({"site": spec}, flags={"allow_objects": True})
    return holder


def _is_plain(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def _encode(value: object) -> torch.Tensor:
    frames = serial_utils.encode(value)
    packed = torch.empty(serial_utils.calc_packed_size(frames), dtype=torch.uint8)
    serial_utils.pack_into(packed.numpy(), frames)
    return packed


def _decode(packed: torch.Tensor) -> object:
    # This decodes a copy, because an array in the result would keep the whole batch's memory.
    return serial_utils.decode(serial_utils.unpack_from(packed.clone().numpy()))


class TowlineClient(StorageKVClient):
    """A client that any thread may use. `agent.stats()` counts its bytes and registrations."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if not isinstance(spec := config.get("site"), _StoreSpec):
            raise InvalidArgumentError(
                "pass the Towline section that `transfer_queue.init` returned"
            )
        self.agent, self._store = spec.open()

    def put(self, keys: list[str], values: list[Any]) -> None:
        latest = dict(zip(keys, values, strict=True))
        tags = [_TENSOR if _is_plain(value) else _ENCODED for value in latest.values()]
        for key in itertools.compress(list(latest), tags):
            latest[key] = _encode(latest[key])
        self._store.put(borrow_values(latest), tags)

    def get(
        self,
        keys: list[str],
        shapes: Any = None,
        dtypes: Any = None,
        custom_backend_meta: Any = None,
    ) -> list[Any]:
        # The keys are "SAMPLE@FIELD", one field after another.
        fields = len({key.partition("@")[2] for key in keys})
        values, tags = self._store.get(keys, len(keys) // max(fields, 1))
        return [_decode(value) if tag else value for value, tag in zip(values, tags, strict=True)]

    def clear(self, keys: list[str], custom_backend_meta: Any = None) -> None:
        self._store.erase(keys)

    def close(self) -> None:
        self._store.close()
        self.agent.close()


def _as_jagged(rows: Sequence[Any]) -> torch.Tensor | None:
    """Returns a jagged view of rows that lie end to end, or else `None`."""
    if not all(type(row) is torch.Tensor and row.dim() > 0 for row in rows):
        return None
    try:
        values = cat(rows, copy=False)
    except (InvalidArgumentError, RuntimeError):
        return None
    lengths = [row.shape[0] for row in rows]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
    )


class TowlineManager(KVStorageManager):
    def __init__(self, controller_info: Any, config: Any, zmq_context: Any = None) -> None:
        super().__init__(controller_info, {**config, "client_name": NAME}, zmq_context)

    def _merge_tensors_to_tensordict(self, metadata: Any, values: list[Any]) -> Any:
        """Merges as the base class does, but does not copy a field that arrived in one piece."""
        size, fields = len(metadata.global_indexes), {}
        for index, name in enumerate(sorted(metadata.field_names) if values else []):
            rows = values[index * size : (index + 1) * size]
            if (field := _as_jagged(rows)) is None:
                field = super()._merge_tensors_to_tensordict(metadata.select_fields([name]), rows)
                field = field.get(name)
            fields[name] = field
        return TensorDict(fields, batch_size=size)

    def close(self) -> None:
        if hasattr(self, "storage_client"):
            self.storage_client.close()
        super().close()


StorageBootstrapProvider.register_provider(NAME)(_bootstrap)
StorageClientFactory.register(NAME)(TowlineClient)
StorageManagerFactory.register(NAME)(TowlineManager)
