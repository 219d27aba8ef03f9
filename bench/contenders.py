"""The libraries under test, each called from Python as its users would call it."""

import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from workloads import Tensors, Workload

import towline


class Contender(Protocol):
    def serve(self, work: Workload, tensors: Tensors, rendezvous: str) -> str:
        """In the owner: offers `tensors` from now on, and returns what `connect` needs."""

    def connect(self, work: Workload, address: str) -> Callable[[Tensors], None]:
        """In the reader: returns the function that builds one request and waits for it."""


class Towline:
    """Default settings, and every promise in force."""

    def serve(self, work: Workload, tensors: Tensors, rendezvous: str) -> str:
        self.agent = towline.Agent(backend="tcp")
        self.agent.expose("w", tensors)
        return self.agent.address

    def connect(self, work: Workload, address: str) -> Callable[[Tensors], None]:
        peer = towline.Agent(backend="tcp").connect(address)
        remote, local = work.remote_rows, work.local_rows
        return lambda into: peer.read("w", into, remote_rows=remote, local_rows=local).wait()


class Gloo:
    """A request, then a send and a receive for each tensor; pages go through a staging tensor.

    With `overlap`, all sends and receives are posted before any is awaited. Staging is reused.
    """

    def __init__(self, overlap: bool) -> None:
        self.overlap = overlap
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def serve(self, work: Workload, tensors: Tensors, rendezvous: str) -> str:
        def answer() -> None:
            group = self.join(rendezvous, 0)
            request, staging = self.scratch(work)
            while True:
                group.recv([request], 1, 0).wait()
                if work.remote_rows is None:
                    self.each(group.send, tensors, 1)
                else:
                    group.recv([rows := torch.empty_like(work.remote_rows)], 1, 0).wait()
                    torch.index_select(tensors["cache"], 0, rows, out=staging)
                    group.send([staging], 1, 0).wait()

        threading.Thread(target=answer, daemon=True).start()
        return rendezvous

    def connect(self, work: Workload, address: str) -> Callable[[Tensors], None]:
        group = self.join(address, 1)
        request, staging = self.scratch(work)

        def read(into: Tensors) -> None:
            group.send([request], 0, 0).wait()
            if work.local_rows is None:
                self.each(group.recv, into, 0)
            else:
                group.send([work.remote_rows], 0, 0).wait()
                group.recv([staging], 0, 0).wait()
                into["cache"].index_copy_(0, work.local_rows, staging)

        return read

    @staticmethod
    def join(rendezvous: str, rank: int) -> Any:
        """The group itself, which spares each call the checks of `dist.send` and `dist.recv`."""
        dist.init_process_group(
            "gloo",
            init_method=f"file://{rendezvous}",
            rank=rank,
            world_size=2,
            timeout=timedelta(hours=1),
        )
        return dist.group.WORLD

    @staticmethod
    def scratch(work: Workload) -> tuple[torch.Tensor, torch.Tensor]:
        if work.remote_rows is None:
            return torch.zeros(1), torch.empty(0)
        return torch.zeros(1), torch.zeros(len(work.remote_rows), work.shapes["cache"][1])

    def each(self, post: Callable[..., Any], tensors: Tensors, peer: int) -> None:
        posted = (post([tensor], peer, 0) for tensor in tensors.values())
        for pending in list(posted) if self.overlap else posted:
            pending.wait()


# A library's figure is that of its fastest variant.
CONTENDERS: dict[str, dict[str, Callable[[], Contender]]] = {
    "towline": {"tcp": Towline},
    "gloo": {"in turn": lambda: Gloo(False), "overlapped": lambda: Gloo(True)},
}
