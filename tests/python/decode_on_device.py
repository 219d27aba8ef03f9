"""Runs one of two ranks that share decodes on the named device. It needs only PyTorch."""

import sys
import types

import torch
from torch import nn
from torch.nn import functional

import towline


class Attention(nn.Module):
    def forward(self, x):
        if x.is_cuda:  # The delay makes work that is not ordered on the stream find stale values.
            torch.cuda._sleep(50_000_000)
        tokens = x.flatten(2).transpose(1, 2).unsqueeze(1).contiguous()
        mixed = functional.scaled_dot_product_attention(tokens, tokens, tokens)
        return mixed.squeeze(1).transpose(1, 2).reshape(x.shape) + x


def two_tiles(decoder, latent):
    """Decodes tiles of 64 rows that are 48 apart, and blends them as diffusers does."""
    top, bottom = decoder(latent[:, :, :64]), decoder(latent[:, :, 48:])
    for y in range(32):
        bottom[:, :, y] = top[:, :, y - 32] * (1 - y / 32) + bottom[:, :, y] * (y / 32)
    return torch.cat([top[:, :, :96], bottom], 2)


def two_patches(decoder, latent):
    """Decodes patches of 35 rows each, with a halo of 8."""
    return torch.cat(
        [decoder(latent[:, :, :43])[:, :, :70], decoder(latent[:, :, 27:])[:, :, 16:]], 2
    )


@torch.no_grad()
def check(group, mode, reference, device, dtype):
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 16, 3, padding=1), nn.GroupNorm(4, 16), Attention(), nn.SiLU()]
    layers += [nn.Upsample(scale_factor=2), nn.GroupNorm(4, 16), nn.Conv2d(16, 3, 3, padding=1)]
    vae = types.SimpleNamespace(decoder=nn.Sequential(*layers).to(device, dtype))
    latent = torch.randn(2, 4, 70, 12).to(device, dtype)
    expected = reference(vae.decoder, latent).float()
    with towline.parallelize_vae(vae, group, mode):
        image = vae.decoder(latent)
    assert (image.device, image.dtype, image.shape) == (device, dtype, expected.shape)
    allowed = 0 if mode != "exact" else 1e-4 if dtype == torch.float32 else 0.02
    assert (image - expected).norm() <= allowed * expected.norm(), (mode, dtype)


def main(device):
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
        torch.cuda.set_stream(torch.cuda.Stream(device))
    references = {"exact": nn.Module.__call__, "tile": two_tiles, "patch": two_patches}
    with towline.Group.from_torch(timeout=60) as group:
        for mode, reference in references.items():
            for dtype in (torch.float32, torch.bfloat16):
                check(group, mode, reference, device, dtype)
            print(f"{mode} agrees", flush=True)


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
