"""Defines the model that is streamed and published, a node for it, and a bare copy of its bytes."""

import contextlib
import os
from collections.abc import Iterator, Mapping

import torch
from network import COMMAND, started
from torch import nn

import towline

from .environment import DEVICE, ON_GPU
from .timing import Trial, require_equal

BLOCKS = 8
# On a GPU, a block has 192 MiB.
WIDTH = 4096 if ON_GPU else 64


class Block(nn.Module):
    """A gated MLP, as in Llama."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        self.gate = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor, twin: nn.Module | None) -> torch.Tensor:
        """Given a twin, this also compares their weights, since rounding can hide a wrong one."""
        if twin is not None:
            for name, wanted in twin.named_parameters():
                require_equal(self.get_parameter(name), wanted, name)
        normal = self.norm(x)
        change: torch.Tensor = self.down(nn.functional.silu(self.gate(normal)) * self.up(normal))
        return x + change


class Model(nn.Module):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        # diffusers prefetches only for a model that has weights outside its blocks.
        self.norm = nn.RMSNorm(WIDTH)

    def forward(self, x: torch.Tensor, twin: "Model | None" = None) -> torch.Tensor:
        for number, block in enumerate(self.blocks):
            x = block(x, None if twin is None else twin.blocks[number])
        output: torch.Tensor = self.norm(x)
        return output


def make_model(seed: int = 0, blocks: int = BLOCKS) -> Model:
    torch.manual_seed(seed)
    with DEVICE:
        return Model(blocks).to(torch.bfloat16).eval()


def size_of(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def require_same(got: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in wanted.items():
        require_equal(got[name], tensor, name)


def pinned_copy(nbytes: int, *, to_device: bool) -> Trial:
    """Returns the bus's limit: one cudaMemcpyAsync to or from pinned memory."""
    wanted = torch.arange(1, nbytes // 4 + 1, dtype=torch.int32, device=DEVICE)
    there = wanted.clone()
    pinned = torch.empty(len(wanted), dtype=torch.int32, pin_memory=ON_GPU).copy_(wanted)
    source, target = (pinned, there) if to_device else (there, pinned)
    return Trial(
        run=lambda: target.copy_(source, non_blocking=True),
        prepare=target.zero_,
        check=lambda: require_equal(target, wanted, "the pinned copy"),
    )


@contextlib.contextmanager
def local_pool() -> Iterator[tuple[towline.Pool, int]]:
    """Starts a node on this host, and yields a client and the node's process id."""
    command = [os.environ.get("TOWLINE_TEST_COMMAND", str(COMMAND)), "serve"]
    command += ["--listen", "127.0.0.1:0", "--data-dir", "none"]
    with started(command) as (node, address), towline.Pool(address) as pool:
        yield pool, node.pid


def route_of(pool: towline.Pool) -> str:
    return pool._core.peer().route
