"""Measures Stable Diffusion's and Wan's VAEs on two ranks, each with one thread on one core.

Run by `torchrun --nproc-per-node 2`. The weights are random, which the times do not depend on.
"""

import argparse
import copy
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
from figures import spread
from rigs import peak_memory
from workloads import MIB

import towline
from towline._vae.weights import WeightChecksum

# A contender returns the image on rank 0.
Contender = Callable[[], torch.Tensor | None]


def make_vae() -> Any:
    """Makes a VAE with the shape and the tiles of stabilityai/sd-vae-ft-mse."""
    torch.manual_seed(0)
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        sample_size=256,
    ).eval()


def gather_padded_tiles(vae: Any, latent: torch.Tensor) -> torch.Tensor | None:
    """Decodes the usual way: tiles dealt in turn, padded to one shape, and gathered over Gloo."""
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


def warm_up(decode: Contender) -> tuple[torch.Tensor | None, float]:
    """Returns the image, and the most MiB that PyTorch's allocator had given out at once."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        image = decode()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return image, max(itertools.accumulate(changes), default=0) / MIB


def sample(decode: Callable[[], object], group: towline.Group) -> torch.Tensor:
    """Returns the most seconds and growth in MiB on any rank, and all ranks' CPU seconds."""
    ctypes.CDLL(None).malloc_trim(0)
    before = peak_memory(reset=True)
    group.barrier()
    began, cpu = time.perf_counter(), time.process_time()
    decode()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    figures = torch.stack(
        group.all_gather(torch.tensor([seconds, (peak_memory() - before) / MIB, cpu]))
    )
    return torch.cat([figures[:, :2].amax(0), figures[:, 2:].sum(0)])


def race(title: str, contenders: dict[str, Contender], group: towline.Group, samples: int) -> float:
    """Compares contenders with the first of them, and returns the seconds of the fastest."""
    images, peaks = zip(*map(warm_up, contenders.values()), strict=True)
    tensors = torch.tensor(peaks)
    group.all_reduce(tensors, "max")
    rounds = [[sample(each, group) for each in contenders.values()] for _ in range(samples)]
    figures = torch.stack([torch.stack(each) for each in rounds])
    medians = figures.quantile(0.5, dim=0)
    fastest = float(medians[:, 0].min())
    if group.rank != 0:
        return fastest
    print(f"\n| {title} | Seconds | Speed | CPU s | Tensors, MiB | Resident, MiB | Error |")
    print("|---" * 7 + "|")
    for index, name in enumerate(contenders):
        (seconds, resident, cpu), times = medians[index], figures[:, index, 0]
        print(
            f"| {name} | {seconds:.3g} ({times.min():.3g}-{times.max():.3g}) "
            f"| {medians[0, 0] / seconds:.2f}x | {cpu:.3g} | {tensors[index]:.0f} | {resident:.0f} "
            f"| {(images[index] - images[0]).norm() / images[0].norm():.1g} |",
            flush=True,
        )
    return fastest


def report_check(vae: Any, decode_seconds: float, group: towline.Group) -> None:
    """Measures what comparing the weights adds to each decode, with both ranks doing it."""
    checksum = WeightChecksum(vae)
    first, *seconds = (float(sample(checksum.take, group)[0]) for _ in range(8))
    if group.rank == 0:
        print(
            f"\nComparing weights takes {spread(seconds, 1e3, 1)} ms, which is "
            f"{statistics.median(seconds) / decode_seconds:.2%} of the fastest decode above, "
            f"and {1e3 * first:.0f} ms after a change."
        )


def race_video(frames: int, size: int, group: towline.Group, samples: int) -> None:
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan().eval()  # The defaults are Wan 2.1's shape.
    clip = torch.rand(1, 3, frames, size, size) * 2 - 1
    latent = torch.randn(1, 16, (frames + 3) // 4, size // 8, size // 8)

    twin = copy.copy(vae)  # The copy shares the original's layers.
    towline.parallelize_vae(twin, group)

    def contenders(work: Callable[[Any], torch.Tensor]) -> dict[str, Contender]:
        return {
            "diffusers, one process": lambda: None if group.rank else work(vae),
            "`exact`": lambda: work(twin),
        }

    title = f"of {frames} frames, {size} pixels square"
    race(
        f"Wan's decode {title}", contenders(lambda each: each.decode(latent).sample), group, samples
    )
    encoding = contenders(lambda each: each.encode(clip).latent_dist.parameters)
    race(f"Wan's encode {title}", encoding, group, samples)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", type=int, nargs="*", default=[64], help="latent sizes")
    parser.add_argument("--tiled", type=int, nargs="*", default=[48, 64], help="latent sizes")
    parser.add_argument("--video", type=int, nargs="*", default=[192], help="sizes in pixels")
    parser.add_argument("--frames", type=int, default=9)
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
        twin = copy.copy(vae)  # The copy shares the original's layers.
        towline.parallelize_vae(twin, group, mode, size=size, root=0)
        return lambda: twin.decode(latent).sample

    for size in options.video:
        race_video(options.frames, size, group, options.samples)

    for size in options.whole:
        latent = torch.randn(1, 4, size, size)
        contenders = {
            "diffusers, one process": alone(vae.decode),
            "`exact`, one rank": shared("exact", 1),
            "`exact`": shared("exact"),
            "`patch`": shared("patch"),
        }
        fastest = race(f"{8 * size} pixels square", contenders, group, options.samples)
        report_check(vae, fastest, group)

    def race_tiles(title: str) -> None:
        contenders = {
            "Padded gather, tiles in turn": lambda: gather_padded_tiles(vae, latent),
            "`tile`": shared("tile"),
        }
        race(title, contenders, group, options.samples)

    for size in options.tiled:
        latent = torch.randn(1, 4, size, size)
        race_tiles(f"{8 * size} pixels, in tiles of 256")
    if options.tiled:
        latent = torch.randn(1, 4, 64, 64)
        vae.decoder = torch.nn.Sequential(
            torch.nn.Conv2d(4, 3, 1), torch.nn.Upsample(scale_factor=8)
        )
        race_tiles("512 pixels, with next to no decoder")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
