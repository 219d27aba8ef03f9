"""Measures shared decodes of Stable Diffusion's VAE on two ranks, each with one thread on one core.

Run by `torchrun --nproc-per-node 2`. The weights are random, which the times do not depend on.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from rigs import peak_memory
from workloads import MIB

import towline

# Returns the image on rank 0.
Contender = Callable[[], torch.Tensor | None]


def make_vae() -> Any:
    """With the shape and the tiles of stabilityai/sd-vae-ft-mse."""
    torch.manual_seed(0)
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        sample_size=256,
    ).eval()


def gather_padded_tiles(vae: Any, latent: torch.Tensor) -> torch.Tensor | None:
    """The usual way: tiles dealt in turn, padded to one shape, and gathered over Gloo."""
    size, pixels = vae.tile_latent_min_size, vae.tile_sample_min_size
    stride = int(size * (1 - vae.tile_overlap_factor))
    blend = int(pixels * vae.tile_overlap_factor)
    rows, columns = (range(0, length, stride) for length in latent.shape[-2:])
    parts = [latent[..., y : y + size, x : x + size] for y, x in itertools.product(rows, columns)]
    rank, ranks = dist.get_rank(), dist.get_world_size()
    padded = torch.zeros(-(-len(parts) // ranks), 1, 3, pixels, pixels)
    for slot, part in zip(padded, parts[rank::ranks], strict=False):
        tile = vae.decoder(vae.post_quant_conv(part))
        slot[..., : tile.shape[-2], : tile.shape[-1]] = tile
    gathered = [torch.empty_like(padded) for _ in range(ranks)] if rank == 0 else None
    dist.gather(padded, gathered)
    if gathered is None:
        return None
    tiles: list[torch.Tensor] = []
    for index, part in enumerate(parts):
        height, width = (length * pixels // size for length in part.shape[-2:])
        tile = gathered[index % ranks][index // ranks][..., :height, :width]
        if index >= len(columns):
            tile = vae.blend_v(tiles[-len(columns)], tile, blend)
        if index % len(columns):
            tile = vae.blend_h(tiles[-1], tile, blend)
        tiles.append(tile)
    kept = [tile[..., : pixels - blend, : pixels - blend] for tile in tiles]
    starts = range(0, len(kept), len(columns))
    return torch.cat([torch.cat(kept[at : at + len(columns)], -1) for at in starts], -2)


def race(title: str, contenders: dict[str, Contender], group: towline.Group, samples: int) -> None:
    """The first contender is the reference. The first round warms up."""
    figures: dict[str, list[torch.Tensor]] = {name: [] for name in contenders}
    images = {}
    for _ in range(samples + 1):
        for name, decode in contenders.items():
            ctypes.CDLL(None).malloc_trim(0)
            before = peak_memory(reset=True)
            group.barrier()
            began, cpu = time.perf_counter(), time.process_time()
            images[name] = decode()
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
            most, total = (
                torch.tensor([seconds, (peak_memory() - before) / MIB]),
                torch.tensor([cpu]),
            )
            group.all_reduce(most, "max")
            group.all_reduce(total)
            figures[name].append(torch.cat([most, total]))
    if group.rank != 0:
        return
    print(f"\n| {title} | Seconds | Speed | CPU s | MiB on a rank | Memory | Relative error |")
    print("|---" * 7 + "|")
    medians = {name: torch.stack(each[1:]).quantile(0.5, 0) for name, each in figures.items()}
    first = next(iter(contenders))
    for name, (seconds, memory, cpu) in medians.items():
        times = [float(each[0]) for each in figures[name][1:]]
        image, reference = images[name], images[first]
        assert image is not None and reference is not None
        print(
            f"| {name} | {seconds:.2f} ({min(times):.2f}-{max(times):.2f}) "
            f"| {medians[first][0] / seconds:.2f}x | {cpu:.1f} "
            f"| {memory:.0f} | {memory / medians[first][1]:.2f}x "
            f"| {(image - reference).norm() / reference.norm():.1g} |",
            flush=True,
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", type=int, nargs="*", default=[64], help="latent sizes")
    parser.add_argument("--tiled", type=int, nargs="*", default=[48, 64], help="latent sizes")
    parser.add_argument("--samples", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])
    dist.init_process_group("gloo")
    group, vae = towline.Group.from_torch(), make_vae()

    def alone(decode: Callable[[torch.Tensor], Any]) -> Contender:
        return lambda: decode(latent).sample if group.rank == 0 else None

    def shared(mode: Any, size: int | None = None) -> Contender:
        with torch.device("meta"):
            twin = make_vae()
        twin.load_state_dict(vae.state_dict(), assign=True)
        towline.parallelize_vae(twin, group, mode, size=size, root=0)
        return lambda: twin.decode(latent).sample

    for size in options.whole:
        latent = torch.randn(1, 4, size, size)
        contenders = {
            "diffusers, one process": alone(vae.decode),
            "`exact`, one rank": shared("exact", 1),
            "`exact`": shared("exact"),
            "`patch`": shared("patch"),
        }
        race(f"{8 * size} pixels square", contenders, group, options.samples)
    for size in options.tiled:
        latent = torch.randn(1, 4, size, size)
        contenders = {
            "Padded gather, tiles in turn": lambda: gather_padded_tiles(vae, latent),  # noqa: B023
            "`tile`": shared("tile"),
        }
        race(f"{8 * size} pixels, in tiles of 256", contenders, group, options.samples)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
