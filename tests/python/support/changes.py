"""Changes tensors as a training step does, and counts the bytes that a call moves densely."""

import pytest
import torch
from tensors import bits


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
