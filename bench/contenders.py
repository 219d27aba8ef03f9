"""Defines the libraries under test, and the settings that each is tried with."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from peers import Gloo, Mooncake, Nixl
from workloads import KV_PAGE, Tensors, Workload

import towline


class Contender(Protocol):
    """One library, called from Python as its users would call it."""

    def serve(self, work: Workload, tensors: Tensors, rendezvous: str) -> object:
        """Exposes `tensors` in the owner's process, and returns what `connect` needs."""

    def connect(self, work: Workload, address: object, into: Tensors) -> Callable[[], None]:
        """Returns a function that builds one request and waits for it, in the reader's process."""


class Towline:
    """Runs Towline with its default settings, and so with every promise in force."""

    def __init__(self, backend: str) -> None:
        self.backend = backend

    def serve(self, work: Workload, tensors: Tensors, rendezvous: str) -> object:
        self.agent = towline.Agent(backend=self.backend)
        if work.handoff:
            assert work.remote_rows is not None
            self.cache = self.as_cache(self.agent, tensors)
            tokens = len(work.remote_rows) * KV_PAGE[0]
            offers = (self.cache.offer(work.remote_rows, tokens, lease=3600) for _ in range(1000))
            return [offer.ticket for offer in offers]
        self.agent.expose("w", tensors)
        return self.agent.address

    def connect(self, work: Workload, address: Any, into: Tensors) -> Callable[[], None]:
        agent, remote, local = (
            towline.Agent(backend=self.backend),
            work.remote_rows,
            work.local_rows,
        )
        if work.handoff:
            assert local is not None
            cache = self.as_cache(agent, into)
            return lambda: cache.pull(address.pop(), local).wait()
        peer = agent.connect(address)
        return lambda: peer.read("w", into, remote_rows=remote, local_rows=local).wait()

    @staticmethod
    def as_cache(agent: towline.Agent, layers: Tensors) -> towline.KvCache:
        return towline.KvCache(agent, [each.view(-1, *KV_PAGE) for each in layers.values()], "ptd")


Variants = dict[str, Callable[[], Contender]]

GLOO: Variants = {"in turn": partial(Gloo, False), "overlapped": partial(Gloo, True)}

# The contenders are listed by path and name. Each takes part with its fastest variant.
CONTENDERS: dict[str, dict[str, Variants]] = {
    "tcp": {
        "Towline": {"tcp": partial(Towline, "tcp")},
        "NIXL": {
            "8k segments": partial(Nixl, UCX_TLS="tcp"),
            "256k segments": partial(
                Nixl, UCX_TLS="tcp", UCX_TCP_TX_SEG_SIZE="256k", UCX_TCP_RX_SEG_SIZE="256k"
            ),
        },
        "Mooncake": {"pooled": Mooncake},
        "Gloo": GLOO,
    },
    "host": {
        "Towline": {"shm": partial(Towline, "shm")},
        "Towline, shared": {"shm": partial(Towline, "shm")},
        "NIXL": {
            "default": Nixl,
            "64k segments": partial(Nixl, UCX_MM_ERROR_HANDLING="y", UCX_MM_SEG_SIZE="64k"),
        },
        "Gloo": GLOO,
    },
}

# This contender's owner keeps its tensors in a shared arena. The others keep theirs on the heap.
SHARED = "Towline, shared"
