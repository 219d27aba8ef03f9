"""Has what the tests share that `test_vae.py` runs on 4 ranks."""

import os
import types

import torch
from torch import nn

import towline

RANK = int(os.environ["RANK"])
SIZES = [1, 2, 3, 4]


def holding(*layers):
    return types.SimpleNamespace(decoder=nn.Sequential(*layers).eval())


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def error(image, reference):
    assert (image.shape, image.dtype) == (reference.shape, reference.dtype)
    return ((image.double() - reference.double()).norm() / reference.double().norm()).item()


def assert_same_bits(image, reference):
    torch.testing.assert_close(image, reference, rtol=0, atol=0)


def decoded(vae, latent, group, mode, **options):
    with towline.parallelize_vae(vae, group, mode, **options) as parallel:
        image = vae.decode(latent).sample if hasattr(vae, "decode") else vae.decoder(latent)
        assert parallel.chosen == mode
        return image
