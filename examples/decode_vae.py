"""Decodes a photograph's latent in each mode, and draws the results and their errors.

torchrun --nproc-per-node 2 examples/decode_vae.py
"""

import argparse
import time
from typing import Any

import diffusers
import numpy
import torch
from matplotlib import cbook, figure
from PIL import Image, ImageOps

import towline

MODEL = "stabilityai/sd-vae-ft-mse"
GAIN = 10  # Errors are drawn this many times their size.


def load_vae(name: str) -> tuple[Any, str]:
    """Returns the VAE, and a description of its weights."""
    try:
        return diffusers.AutoencoderKL.from_pretrained(name, low_cpu_mem_usage=False), name
    except OSError:
        torch.manual_seed(0)  # Every rank must have the same weights.
        blocks = ["DownEncoderBlock2D"] * 4, ["UpDecoderBlock2D"] * 4
        vae = diffusers.AutoencoderKL(3, 3, *blocks, block_out_channels=[32] * 4, sample_size=64)
        return vae.eval(), f"random weights, since {name} could not be loaded"


def load_photograph(path: str, size: int) -> torch.Tensor:
    with Image.open(path) as photograph:
        square = ImageOps.fit(photograph.convert("RGB"), (size, size))
    return torch.from_numpy(numpy.array(square)).permute(2, 0, 1)[None] / 127.5 - 1


def draw(images: dict[str, torch.Tensor], whole: torch.Tensor, title: str, path: str) -> None:
    picture = figure.Figure(figsize=(9, 6.5), layout="constrained")
    picture.suptitle(title, parse_math=False)
    for column, (mode, image) in zip(picture.subplots(2, 3).T, images.items(), strict=True):
        above, below = column
        error = (image - whole).norm() / whole.norm()
        above.imshow((image[0].permute(1, 2, 0) / 2 + 0.5).clamp(0, 1))
        above.set_title(mode)
        below.imshow(GAIN * (image - whole)[0].abs().mean(0) / 2, cmap="gray", vmin=0, vmax=1)
        below.set_title(f"difference x{GAIN}; relative L2 {error:.1e}", fontsize=10)
        for axes in column:
            axes.set_axis_off()
        print(f"{mode}: relative error {error:.1e}")
    picture.savefig(path)
    print(f"wrote {path}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--image", default=cbook.get_sample_data("grace_hopper.jpg", False))
    parser.add_argument("--size", type=int, default=512, help="in pixels")
    parser.add_argument("--output", default="vae.jpg")
    options = parser.parse_args()

    group = towline.Group.from_torch()
    vae, weights = load_vae(options.model)
    latent = vae.encode(load_photograph(options.image, options.size)).latent_dist.mean
    group.broadcast(latent)  # Ranks on different processors may have rounded differently.

    images = {}
    for mode in ("exact", "tile", "patch"):
        began = time.perf_counter()
        with towline.parallelize_vae(vae, group, mode, root=0):
            images[mode] = vae.decode(latent).sample
        if group.rank == 0:
            print(f"{mode}: decoded in {time.perf_counter() - began:.1f} s")
    if group.rank == 0:
        title = f"{group.size} ranks, {weights}"
        print(title)
        draw(images, vae.decode(latent).sample, title, options.output)


if __name__ == "__main__":
    main()
