"""Changes tensors as a training step does, and counts the bytes that a call moves densely."""

import pytest
import torch
from tensors import assert_same, bits
from torch import nn

import towline


def full(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def seeds(quick, in_all):
    return [*range(quick), *full(*range(quick, in_all))]


def nudge(tensors, share=0.01):
    """Gives random bits to about that share of the elements of each tensor, in place."""
    for tensor in tensors.values():
        integers = bits(tensor)
        least = torch.iinfo(integers.dtype).min
        flips = torch.empty_like(integers, memory_format=torch.contiguous_format)
        flips = flips.fill_(1) if tensor.dtype == torch.bool else flips.random_(least, None)
        integers ^= flips * (torch.rand(integers.shape) < share)


def train(tensors, share=0.01):
    """Does the same to floats, but gives them only finite values."""
    for tensor in tensors.values():
        chosen = torch.rand(tensor.shape) < share
        tensor.detach()[chosen] = torch.randn(int(chosen.sum())).to(tensor.dtype)


def blank(tensors, dtype=None):
    return {
        name: torch.zeros(each.shape, dtype=dtype or each.dtype) for name, each in tensors.items()
    }


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def written_by_publish(pool, *arguments, **options):
    """Publishes, and returns the bytes that went densely. Changes travel as messages."""
    before = pool.agent.stats()["bytes_written"]
    pool.publish(*arguments, **options)
    return pool.agent.stats()["bytes_written"] - before


def read_by_reload(pool, reloader, name="w", version=None):
    """Reloads, and returns the bytes that came densely."""
    weights = pool.open(name, version)
    before = pool.agent.stats()["bytes_read"]
    assert reloader.reload(weights) == reloader.version == weights.version
    progress = reloader.progress()
    assert progress["bytes_loaded"] == progress["bytes_expected"]
    return pool.agent.stats()["bytes_read"] - before


def layers(count=3, dtype=torch.bfloat16):
    return {f"h.{index}.w": torch.randn(200, 301).to(dtype) for index in range(count)}


class Pair:
    """A trainer's tensors, and a worker that has loaded their first version."""

    def __init__(self, pool, source, worker=None, *, publish=(), expect=None, **options):
        self.pool, self.source, self.options = pool, source, {"delta": True, **dict(publish)}
        self.worker = blank(source) if worker is None else worker
        self.expect = expect or (lambda: source)
        self.reloader = towline.Reloader(self.worker, **options)
        self.publish()
        self.reload()

    def publish(self, **options):
        return written_by_publish(self.pool, "w", self.source, **self.options | options)

    def reload(self):
        read = read_by_reload(self.pool, self.reloader)
        is_module = isinstance(self.worker, nn.Module)
        assert_same(self.worker.state_dict() if is_module else self.worker, self.expect())
        return read

    @property
    def loaded(self):
        return self.reloader.progress()["bytes_loaded"]

    def step(self, change=nudge):
        """Changes a hundredth, which must travel as changes on both sides."""
        change(self.source)
        assert self.publish() == 0
        assert self.reload() == 0
        assert 0 < self.loaded < nbytes(self.source) / 10


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(500, 64)
        self.h = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
        self.head = nn.Linear(64, 500, bias=False)
        self.head.weight = self.words.weight
