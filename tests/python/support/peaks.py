"""Measures the most memory that PyTorch's allocator holds on a device during a call."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile


def peak_of(call, device):
    """Returns the most bytes that the call held at once, beyond those that were held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        call()
    events = [
        each for each in profiled.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


def weights_held(streamer):
    """Returns the bytes of the streamer's slots and resident tensors."""
    stats = streamer.stats()
    return stats["slots"] * stats["slot_bytes"] + stats["resident_bytes"]
