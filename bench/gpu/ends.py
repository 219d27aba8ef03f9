"""Defines the two ends of a transfer between processes, for Towline and for NIXL."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

import torch
from peers import Nixl, blocks, picks, regions
from rigs import ContenderError, Remote, Sample, answer_calls
from workloads import MIB, Workload, scattered_rows

import towline

from .environment import DEVICE, ON_GPU
from .timing import Trial, require_equal, wait_for_device

MOVED_BYTES = 256 * MIB if ON_GPU else MIB
PATIENCE_SECONDS = 15 if ON_GPU else 300


class Cache(NamedTuple):
    """Says what moves: a whole tensor, or half of its pages, scattered on both sides."""

    page: int | None = None

    def workload(self) -> Workload:
        if self.page is None:
            return Workload({"cache": (MOVED_BYTES // 4,)})
        moved = MOVED_BYTES // self.page
        remote, local = scattered_rows(2 * moved, moved, self.page)
        return Workload({"cache": (2 * moved, self.page // 4)}, remote, local)

    def zeros(self, on_device: bool) -> torch.Tensor:
        # PyTorch could otherwise cut the tensor from a larger buffer, which is not shared by IPC.
        torch.cuda.empty_cache()
        shape = self.workload().shapes["cache"]
        return torch.zeros(shape, dtype=torch.int32, device=DEVICE if on_device else "cpu")

    def source(self, on_device: bool) -> torch.Tensor:
        """Returns values of which none is zero or occurs twice, in an allocation of their own."""
        tensor = self.zeros(on_device)
        torch.arange(1, tensor.numel() + 1, out=tensor.view(-1))
        return tensor

    def checker(self, target: torch.Tensor, *, is_write: bool = False) -> Callable[[], None]:
        """Returns a check that `target` has what it should, and zeros everywhere else."""
        work, wanted = self.workload(), self.source(on_device=True)
        if work.remote_rows is not None and work.local_rows is not None:
            to, taken = work.local_rows, work.remote_rows
            to, taken = (taken, to) if is_write else (to, taken)
            source, wanted = wanted, self.zeros(on_device=True)
            wanted[to] = source[taken]
        return lambda: require_equal(target, wanted, "the cache")


class Owner:
    """Towline's passive end. It holds one grant for each contender."""

    def __init__(self) -> None:
        self.agent = towline.Agent()
        self.targets: dict[str, tuple[torch.Tensor, Callable[[], None]]] = {}

    def address(self) -> str:
        return self.agent.address

    def expose(self, name: str, cache: Cache, on_device: bool, is_writable: bool) -> None:
        tensor = cache.zeros(on_device) if is_writable else cache.source(on_device)
        self.agent.expose(name, tensor, is_writable)
        if is_writable:
            self.targets[name] = tensor, cache.checker(tensor, is_write=True)
        wait_for_device()

    def wipe(self, name: str) -> None:
        self.targets[name][0].zero_()
        wait_for_device()

    def check(self, name: str) -> None:
        self.targets[name][1]()


class NixlEnd:
    """Either end of NIXL's reads between GPUs. Its settings and lists are as in `peers.Nixl`."""

    MEMORY = "VRAM" if ON_GPU else "DRAM"

    def __init__(self) -> None:
        self.trials: dict[Cache, Trial] = {}
        self.sources: list[torch.Tensor] = []
        self.agent: Any = None

    def start(self, name: str) -> None:
        # Without this setting, UCX reads by CUDA IPC only where there is NVLink.
        nixl = Nixl(**{"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"} if ON_GPU else {}).nixl
        config = nixl.nixl_agent_config(enable_prog_thread=name == "owner")
        self.agent = nixl.nixl_agent(name, config)

    def register(self, cache: Cache, tensor: torch.Tensor) -> Any:
        wait_for_device()
        self.agent.register_memory(regions({"cache": tensor}), self.MEMORY)
        return blocks(cache.workload(), {"cache": tensor})

    def serve(self, cache: Cache) -> tuple[bytes, Any]:
        self.sources.append(cache.source(on_device=True))
        pages = self.register(cache, self.sources[-1])
        return self.agent.get_agent_metadata(), pages

    def connect(self, cache: Cache, metadata: bytes, remote_pages: Any, owner: int) -> None:
        agent, into = self.agent, cache.zeros(on_device=True)
        local = agent.prep_xfer_dlist("", self.register(cache, into), self.MEMORY)
        agent.add_remote_agent(metadata)
        remote = agent.prep_xfer_dlist("owner", remote_pages, self.MEMORY)
        remote_picks, local_picks = picks(cache.workload())

        def read() -> None:
            request = agent.make_prepped_xfer("READ", local, local_picks, remote, remote_picks)
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            request.release()
            if state != "DONE":
                raise RuntimeError("NIXL's read failed")

        self.trials[cache] = Trial(read, into.zero_, cache.checker(into), processes=[owner])

    def sample(self, cache: Cache) -> tuple[Sample, str]:
        return self.trials[cache]()


def obey(kind: type, pipe: Connection) -> None:
    if ON_GPU:
        torch.zeros(1, device=DEVICE)  # UCX looks for CUDA's context as it starts.
    answer_calls(kind(), pipe)


class RemoteEnd(Remote):
    """An end in a new process, with more in its environment. One that hangs is killed."""

    def __init__(self, kind: type, **environment: str) -> None:
        context: Any = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=obey, args=(kind, theirs), daemon=True)
        with mock.patch.dict(os.environ, environment):
            self.process.start()
        self.pid = int(self.process.pid or 0)
        theirs.close()

    def result(self) -> Any:
        if not self.pipe.poll(PATIENCE_SECONDS):
            self.process.kill()
            raise ContenderError(f"it gave no answer within {PATIENCE_SECONDS} s")
        return super().result()
