"""Moves named tensors between processes and machines, and tells compute when they are ready."""

from . import _torch_check  # noqa: F401 - first: it loads the libraries that the extension needs
from ._arena import Arena, cat, load, merge_regions, save
from ._build import VERSION as __version__
from ._core import Event, Transfer
from ._deferred import DeferredLinear, WorkQueue
from ._errors import (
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
from ._group import Group
from ._initialize import initialize
from ._kv import KvCache, KvOffer, KvPull
from ._model import meta_parameters
from ._offload import offload
from ._pool import NodeInfo, Pool, VersionInfo, Weights
from ._pretrained import from_pretrained
from ._reload import Reloader
from ._slices import Fused, Shard, Slice, Stacked
from ._streamer import Streamer, streamer_of
from ._transport import Agent, Grant, Peer, Prepared
from ._vae import ParallelVAE, parallelize_vae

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
