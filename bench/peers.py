"""Drives the other libraries, tuned. Each is imported only in the processes that measure it."""

import importlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from workloads import Tensors, Workload

import towline


def regions(tensors: Tensors) -> Any:
    """Returns a row of address, size and device for each tensor."""
    return np.array([(t.data_ptr(), t.nbytes, 0) for t in tensors.values()], dtype=np.uint64)


def blocks(work: Workload, tensors: Tensors) -> Any:
    """Returns such a row for each thing that a request can name: a tensor, or a page of one."""
    if work.remote_rows is None:
        return regions(tensors)
    [(count, width)] = set(work.shapes.values())
    table = np.repeat(regions(tensors), count, axis=0)
    table[:, 1] = 4 * width
    table[:, 0] += np.arange(len(table), dtype=np.uint64) % count * table[:, 1]
    return table


def picks(work: Workload) -> tuple[Any, Any]:
    """Says which of the remote blocks go to which of the local ones."""
    if work.remote_rows is None or work.local_rows is None:
        return (np.arange(len(work.shapes), dtype=np.int32),) * 2
    [(count, _)] = set(work.shapes.values())
    firsts = count * torch.arange(len(work.shapes))[:, None]
    remote, local = (firsts + rows for rows in (work.remote_rows, work.local_rows))
    return remote.flatten().int().numpy(), local.flatten().int().numpy()


class Nixl:
    """Runs NIXL. Descriptor lists are prepared on connecting, and a request names rows of them.

    The reader polls, and has no progress thread. `settings` are UCX's.
    """

    def __init__(self, **settings: str) -> None:
        os.environ.update(settings, UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        self.nixl = importlib.import_module("nixl")

    def start(self, name: str, tensors: Tensors) -> None:
        config = self.nixl.nixl_agent_config(enable_prog_thread=name == "owner")
        self.agent = self.nixl.nixl_agent(name, config)
        self.agent.register_memory(regions(tensors), "DRAM")

    def serve(self, work: Workload, tensors: Tensors, rendezvous: str) -> object:
        self.start("owner", tensors)
        return self.agent.get_agent_metadata(), blocks(work, tensors)

    def connect(self, work: Workload, address: Any, into: Tensors) -> Callable[[], None]:
        self.start("reader", into)
        agent, (metadata, remote_blocks) = self.agent, address
        agent.add_remote_agent(metadata)
        local = agent.prep_xfer_dlist("", blocks(work, into), "DRAM")
        remote = agent.prep_xfer_dlist("owner", remote_blocks, "DRAM")
        remote_picks, local_picks = picks(work)

        def read() -> None:
            request = agent.make_prepped_xfer("READ", local, local_picks, remote, remote_picks)
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                raise RuntimeError("NIXL's read failed")
            request.release()

        return read


class Mooncake:
    """Runs Mooncake with its largest batches, over pooled connections.

    The batches' lists are made on connecting.
    """

    MOST_QUEUED = 65535

    def __init__(self) -> None:
        os.environ.update(
            MC_FORCE_TCP="1",
            MC_TCP_ENABLE_CONNECTION_POOL="1",
            MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER=str(self.MOST_QUEUED),
            MC_TCP_SLICE_SIZE="1048576",
            MC_LOG_LEVEL="ERROR",
            GLOG_minloglevel="3",
        )
        self.module = importlib.import_module("mooncake.engine")

    @staticmethod
    def must(code: int) -> None:
        if code != 0:
            raise RuntimeError(f"Mooncake returned {code}")

    def start(self, tensors: Tensors) -> None:
        self.engine = self.module.TransferEngine()
        self.must(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        # Adjacent regions are registered as one. With 40,000 separate ones, Mooncake gives no
        # answer in two minutes.
        padded = [(start, size + 4096) for start, size, _ in regions(tensors).tolist()]
        starts, sizes = zip(*towline.merge_regions(padded), strict=True)
        self.must(self.engine.batch_register_memory(starts, sizes))

    def serve(self, work: Workload, tensors: Tensors, rendezvous: str) -> object:
        self.start(tensors)
        return f"127.0.0.1:{self.engine.get_rpc_port()}", blocks(work, tensors)

    def connect(self, work: Workload, address: Any, into: Tensors) -> Callable[[], None]:
        self.start(into)
        owner, remote_blocks = address
        remote_picks, local_picks = picks(work)
        local, sizes, _ = blocks(work, into)[local_picks].T.tolist()
        remote = remote_blocks[remote_picks, 0].tolist()
        batches = [
            [column[at : at + self.MOST_QUEUED] for column in (local, remote, sizes)]
            for at in range(0, len(sizes), self.MOST_QUEUED)
        ]

        def read() -> None:
            for batch in batches:
                self.must(self.engine.batch_transfer_sync_read(owner, *batch))

        return read


class Gloo:
    """Runs Gloo: a request, then a send and a receive for each tensor.

    Pages go through a staging tensor.

    With `overlap`, all sends and receives are posted before any is awaited. Staging is reused.
    """

    def __init__(self, overlap: bool) -> None:
        self.overlap = overlap
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def serve(self, work: Workload, tensors: Tensors, rendezvous: str) -> object:
        def answer() -> None:
            group = self.join(rendezvous, 0)
            request, staging = self.scratch(work)
            while True:
                group.recv([request], 1, 0).wait()
                if work.remote_rows is None:
                    self.each(group.send, tensors.values(), 1)
                else:
                    group.recv([rows := torch.empty_like(work.remote_rows)], 1, 0).wait()
                    gathered = (
                        torch.index_select(tensor, 0, rows, out=stage)
                        for tensor, stage in zip(tensors.values(), staging, strict=True)
                    )
                    self.each(group.send, gathered, 1)

        threading.Thread(target=answer, daemon=True).start()
        return rendezvous

    def connect(self, work: Workload, address: Any, into: Tensors) -> Callable[[], None]:
        group = self.join(address, 1)
        request, staging = self.scratch(work)

        def read() -> None:
            group.send([request], 0, 0).wait()
            if work.local_rows is None:
                self.each(group.recv, into.values(), 0)
            else:
                group.send([work.remote_rows], 0, 0).wait()
                landed = self.in_order(group.recv, staging, 0)
                for tensor, stage, _ in zip(into.values(), staging, landed, strict=True):
                    tensor.index_copy_(0, work.local_rows, stage)

        return read

    @staticmethod
    def join(rendezvous: str, rank: int) -> Any:
        """Returns the group itself, whose calls skip the checks of `dist.send` and `dist.recv`."""
        dist.init_process_group(
            "gloo",
            init_method=f"file://{rendezvous}",
            rank=rank,
            world_size=2,
            timeout=timedelta(hours=1),
        )
        return dist.group.WORLD

    def scratch(self, work: Workload) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns a request, and a staging tensor for each tensor. Without overlap they are one."""
        if work.remote_rows is None:
            return torch.zeros(1), []
        [(_, width)] = set(work.shapes.values())
        stages = torch.zeros(len(work.shapes) if self.overlap else 1, len(work.remote_rows), width)
        return torch.zeros(1), list(stages.expand(len(work.shapes), -1, -1))

    def in_order(
        self, post: Callable[..., Any], tensors: Iterable[torch.Tensor], peer: int
    ) -> Iterator[object]:
        """Yields as each tensor's transfer ends."""
        posted = (post([tensor], peer, 0) for tensor in tensors)
        return (pending.wait() for pending in (list(posted) if self.overlap else posted))

    def each(self, post: Callable[..., Any], tensors: Iterable[torch.Tensor], peer: int) -> None:
        for _ in self.in_order(post, tensors, peer):
            pass
