"""Encodes and decodes a clip on all ranks, and draws its frames beside one process's.

torchrun --nproc-per-node 2 examples/decode_video.py
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from decode_vae import load_photograph
from matplotlib import cbook, figure

import towline

MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
GAIN = 1000  # Differences are drawn this many times their size.
SHOWN = 5


def load_vae(name: str) -> tuple[Any, str]:
    """Returns the VAE, and a description of its weights."""
    try:
        return diffusers.AutoencoderKLWan.from_pretrained(name, subfolder="vae"), name
    except OSError:
        torch.manual_seed(0)  # Every rank must have the same weights.
        vae = diffusers.AutoencoderKLWan(base_dim=8)
        return vae.eval(), f"random weights, since {name} could not be loaded"


def pan_across(path: str, size: int, frames: int) -> torch.Tensor:
    """Makes a clip of [batch, colours, frames, rows, columns] that moves across a photograph."""
    step = max(size // 32, 1)
    photograph = load_photograph(path, size + step * frames)
    starts = range(0, step * frames, step)
    return torch.stack([photograph[..., :size, x : x + size] for x in starts], dim=2)


def draw(shared: torch.Tensor, alone: torch.Tensor, title: str, path: str) -> None:
    picture = figure.Figure(figsize=(10, 6.5), layout="constrained")
    picture.suptitle(title, parse_math=False)
    rows = {
        "shared": shared / 2 + 0.5,
        "alone": alone / 2 + 0.5,
        f"difference x{GAIN}": GAIN * (shared - alone).abs() / 2,
    }
    frames = torch.linspace(0, shared.shape[2] - 1, SHOWN).round().int().tolist()
    for row, (name, clip) in zip(picture.subplots(3, SHOWN), rows.items(), strict=True):
        row[0].set_ylabel(name)
        for axes, frame in zip(row, frames, strict=True):
            axes.imshow(clip[0, :, frame].permute(1, 2, 0).clamp(0, 1))
            axes.set(xticks=[], yticks=[], xlabel=f"frame {frame}")
    picture.savefig(path)
    print(f"wrote {path}")


def timed(work: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Wan pipeline on the hub, or its folder")
    parser.add_argument("--image", default=cbook.get_sample_data("grace_hopper.jpg", False))
    parser.add_argument("--size", type=int, default=192, help="in pixels")
    parser.add_argument("--frames", type=int, default=9, help="one more than a multiple of 4")
    parser.add_argument("--output", default="video.jpg")
    options = parser.parse_args()

    group = towline.Group.from_torch()
    vae, weights = load_vae(options.model)
    clip = pan_across(options.image, options.size, options.frames)
    shared: dict[str, torch.Tensor] = {}
    steps = {
        "encode": lambda: vae.encode(clip).latent_dist.mean,
        "decode": lambda: vae.decode(shared["encode"]).sample,
    }
    for name, step in steps.items():
        with towline.parallelize_vae(vae, group) as parallel:
            shared[name], seconds = timed(step)
        if group.rank == 0:
            alone, seconds_alone = timed(step)
            error = (shared[name] - alone).norm() / alone.norm()
            print(
                f"{name}: {parallel.chosen}, {seconds:.1f} s against {seconds_alone:.1f} s alone, "
                f"relative error {error:.1e}"
            )
        group.barrier()
    if group.rank == 0:
        title = f"{group.size} ranks, {weights}"
        print(title)
        draw(shared["decode"], alone, title, options.output)


if __name__ == "__main__":
    main()
