"""Moves named tensors between processes and machines, and tells compute when they are ready."""

from . import _extension  # noqa: F401 - it comes first, since it makes `_core` importable

# isort: split
from . import _old_pickles  # noqa: F401 - it is imported for its effect
from ._build import VERSION as __version__
from ._common.errors import (
    AccessError,
    CancelledError,
    ChecksumError,
    ConnectionError,
    Error,
    FormatError,
    IncompleteError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    RankError,
    ResourceError,
    RevokedError,
    TimeoutError,
)
from ._core import Event, KvOffer, KvPull, Transfer
from ._kv.cache import KvCache
from ._offload.deferred import DeferredLinear, WorkQueue
from ._offload.initialize import initialize
from ._offload.offload import offload
from ._offload.pretrained import from_pretrained
from ._offload.streamer import Streamer, streamer_of
from ._pool.pool import NodeInfo, Pool, VersionInfo, Weights
from ._reload.reloader import Reloader
from ._storage.arena import Arena, cat, load, merge_regions, save
from ._storage.modules import meta_parameters
from ._storage.slices import Fused, Shard, Slice, Stacked
from ._transport.agent import Agent, Grant, Peer, Prepared
from ._transport.group import Group
from ._vae.decode import ParallelVAE, parallelize_vae

__all__ = [
    "AccessError",
    "Agent",
    "Arena",
    "CancelledError",
    "ChecksumError",
    "ConnectionError",
    "DeferredLinear",
    "Error",
    "Event",
    "FormatError",
    "Fused",
    "Grant",
    "Group",
    "IncompleteError",
    "InvalidArgumentError",
    "KvCache",
    "KvOffer",
    "KvPull",
    "MismatchError",
    "NodeInfo",
    "NotFoundError",
    "ParallelVAE",
    "Peer",
    "Pool",
    "Prepared",
    "RankError",
    "Reloader",
    "ResourceError",
    "RevokedError",
    "Shard",
    "Slice",
    "Stacked",
    "Streamer",
    "TimeoutError",
    "Transfer",
    "VersionInfo",
    "Weights",
    "WorkQueue",
    "__version__",
    "cat",
    "from_pretrained",
    "initialize",
    "load",
    "merge_regions",
    "meta_parameters",
    "offload",
    "parallelize_vae",
    "save",
    "streamer_of",
]
