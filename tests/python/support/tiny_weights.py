"""Builds a model whose tensors all differ, so that a swapped or dropped one changes its output."""

import torch

MOST_ELEMENTS = 5_000_000


def build_perturbed(construct):
    """Returns `construct()`, seeded and in eval mode, with noise on every floating-point tensor."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):
            sizes = {name: tensor.numel() for name, tensor in construct().state_dict().items()}
        if sum(sizes.values()) > MOST_ELEMENTS:
            largest = max(sizes, key=sizes.get)
            raise ValueError(f"{sum(sizes.values())} elements are not tiny: shrink {largest}")
        torch.manual_seed(0)
        model = construct().float().eval()
        # A tied tensor appears under several names and is perturbed once.
        state = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
        for tensor in state.values():
            if tensor.is_floating_point():
                # Clipping bounds start infinite, and noise would not tell those apart.
                tensor.nan_to_num_(nan=torch.nan, posinf=10, neginf=-10)
                tensor.add_(torch.randn_like(tensor), alpha=0.02)
    return model
