"""Tests each kind of call on split tensors against PyTorch. `test_vae.py` runs this on 4 ranks."""

import logging

import pytest
import torch
from on_ranks import Calls, decoded, holding
from torch import nn
from torch.nn import functional

import towline

attend = functional.scaled_dot_product_attention


def attend_across_frames(x):
    tokens = x.flatten(2).transpose(1, 2)[:, None]
    frames = torch.arange(x.shape[2]).repeat_interleave(x.shape[3] * x.shape[4])
    mixed = attend(tokens, tokens, tokens, frames[:, None] >= frames)
    return mixed[:, 0].transpose(1, 2).reshape(x.shape)


def attend_along_time(x):
    tokens = x.permute(0, 3, 4, 2, 1).flatten(0, 2)
    mixed = attend(tokens, tokens, tokens, is_causal=True)
    return mixed.unflatten(0, (x.shape[0], *x.shape[3:])).permute(0, 4, 3, 1, 2)


def attend_linearly(x):
    tokens = x.flatten(2)
    return (tokens @ tokens.mT @ tokens / tokens.shape[-1]).view(x.shape)


def attend_by_products(x):
    tokens = x.flatten(2).mT
    return (torch.bmm(tokens, tokens.mT).softmax(-1) @ tokens).mT.view_as(x)


def assign_frames(x):
    x = x.clone()
    x[:, :, 0] = x[:, :, 1] / 2 + torch.arange(x.shape[3])[:, None]
    x[:, 1:].mul_(3)
    return x


def assign_row(x):
    x = x.clone()
    x[..., 4, :] = x[..., 0, :]
    return x


def as_from_cpp(x):
    with torch._C.DisableTorchFunctionSubclass():
        return x.tanh()


def clip(function):
    return lambda: Calls(lambda x: function(torch.stack([x, x.sin(), -x], 2)))


def call(function):
    return lambda: Calls(function)


def padded(mode, amounts=(1, 2, 1, 1)):
    return call(lambda x: functional.pad(x, amounts, mode))


SPLIT = {
    **{f"padding by {mode}": padded(mode) for mode in ("constant", "replicate", "reflect")},
    "circular padding": padded("circular"),
    "circular padding below": padded("circular", (0, 0, 0, 1)),
    "padding with a value": call(lambda x: functional.pad(x, (0, 0, 3, 5), value=2.0)),
    **{
        f"convolution with {mode}": lambda mode=mode: nn.Conv2d(4, 4, 3, 1, 1, padding_mode=mode)
        for mode in ("replicate", "reflect", "circular")
    },
    "no padding": lambda: nn.Conv2d(4, 4, 3),
    "more padding than kernel": lambda: nn.Conv2d(4, 4, 3, padding=3),
    "an even kernel": lambda: nn.Conv2d(4, 4, 2, padding=1),
    "a stride": lambda: nn.Conv2d(4, 4, 3, 2, 1),
    "a stride with gaps": lambda: nn.Conv2d(4, 4, 1, 2),
    "a stride after padding": lambda: nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 4, 3, 2)
    ),
    "a halo deeper than a band": lambda: nn.Sequential(
        nn.ZeroPad2d(4), nn.Conv2d(4, 4, 5, 1, 0, 2)
    ),
    "three dimensions": lambda: nn.Sequential(
        clip(lambda x: x)(), nn.Conv3d(4, 4, 3, (2, 2, 1), 1)
    ),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, 2, 2),
    "transposed with overlap": lambda: nn.ConvTranspose2d(4, 4, 4, 2, 1),
    "transposed with an odd kernel": lambda: nn.ConvTranspose2d(4, 4, 5, 3, 2, 2),
    "bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "bicubic": lambda: nn.Upsample(scale_factor=4, mode="bicubic"),
    "trilinear": clip(lambda x: functional.interpolate(x, scale_factor=2, mode="trilinear")),
    "to a size": call(lambda x: functional.interpolate(x, (3 * x.shape[2], 7))),
    "pooling": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.MaxPool2d(2)),
    "rows that are split unalike": call(
        lambda x: functional.pad(x, (0, 0, 3, 0)) * functional.pad(x, (0, 0, 0, 3))
    ),
    "a crop": call(lambda x: x[..., 1:-1, 1:].exp()),
    "a tensor that differs by row": call(lambda x: x + torch.arange(x.shape[2])[:, None]),
    "the number of rows": call(lambda x: x / x.shape[2] / torch.tensor(x.numel())),
    "a branch on the area": call(lambda x: x.tanh() if x.numel() > 300 else x.sigmoid()),
    "noise": call(lambda x: x + torch.randn(x.shape[2:])),
    "channels folded with rows": call(lambda x: x.reshape(2, 2, -1).exp().view(x.shape)),
    "repeats": call(lambda x: x.repeat(1, 2, 2, 1).repeat_interleave(2, -2)),
    "an expansion": call(lambda x: x[:, :1].expand(-1, 3, *x.shape[2:]) * 2),
    "reductions over channels": call(lambda x: (x.max(1).values + x.sum(-1, True).mean(1))[None]),
    "a stack by axis": call(lambda x: torch.stack([x, -x], axis=3).flatten(3)),
    "a flip of other dimensions": call(lambda x: x.flip(1, -1)),
    "a reshape after padding": call(
        lambda x: functional.pad(x, (0, 0, 1, 0)).view(2, -1).exp()[None]
    ),
    "assignments": clip(assign_frames),
    "attention across frames": clip(attend_across_frames),
    "attention along time": clip(attend_along_time),
    "linear attention": call(attend_linearly),
    "attention by products": call(attend_by_products),
}

GATHERED = {
    "instance_norm": lambda: nn.InstanceNorm2d(4),
    "mean across the rows": call(lambda x: x - x.mean((2, 3), keepdim=True)),
    "sum across the rows": call(lambda x: x / x.abs().sum()),
    "max across the rows": call(lambda x: x / x.max()),
    "softmax across the rows": lambda: nn.Softmax(2),
    "__getitem__ and takes some of the rows": call(lambda x: x - x[:, :, :1]),
    "__getitem__ with a tensor": call(lambda x: x[:, :, torch.tensor([8, 0, 3])]),
    "cat across the rows": call(lambda x: torch.cat([x, x], axis=2)),
    "equal": call(lambda x: x * (2 + torch.equal(x, x.clamp(max=4)))),
    "flip across the rows": call(lambda x: x.flip(-1, -2)),
    "new_tensor": call(lambda x: x.new_tensor(x)),
    "rrelu": call(lambda x: functional.rrelu(x, training=True)),
    "keyword argument": call(lambda x: torch.matmul(other=x, input=torch.ones(3, 9))),
    "takes some of the rows": call(assign_row),
    "as in training": call(lambda x: functional.batch_norm(x, None, None, training=True)),
    "is_causal": call(lambda x: attend(x, x, x, is_causal=True)),
    "factor that is not whole": lambda: nn.Upsample((16, 16)),
    "weights that differ by row": lambda: nn.UpsamplingBilinear2d(scale_factor=2),
    "overlap or are padded": lambda: nn.AvgPool2d(3, 1, 1),
    "more rows than a rank has": padded("reflect", (0, 0, 7, 7)),
    "too few rows": lambda: nn.Conv2d(4, 4, 9, padding=(0, 4)),
    "spreads the rows": call(lambda x: x.reshape(2, 4, 5, -1)),
    "calls tanh": call(as_from_cpp),
}


def check(group, layer):
    """Compares a layer on 2, 3 and 4 ranks with the layer alone, and returns this rank's reason."""
    vae, latent = holding(nn.Identity(), layer), torch.randn(2, 4, 9, 5)
    latent[0, 0, -1, 0] = 5
    torch.manual_seed(1)
    reference = vae.decoder(latent)
    for size in (2, 3, 4):
        torch.manual_seed(1)
        with towline.parallelize_vae(vae, group, size=size) as parallel:
            torch.testing.assert_close(vae.decoder(latent), reference, rtol=1e-5, atol=1e-5)
            assert parallel.chosen == "exact"
    return parallel.reason


@pytest.mark.parametrize("kind", SPLIT)
def test_a_layer_is_split(group, kind):
    assert check(group, SPLIT[kind]()) == ""


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("why", GATHERED)
def test_a_layer_that_cannot_be_split_is_computed_whole_and_named(group, why):
    reason = check(group, GATHERED[why]())
    assert reason.startswith("'decoder.1' (")
    assert why in reason


def test_the_next_convolution_is_split_again(group):
    seen = []
    vae = holding(Calls(lambda x: x.flip(2)), nn.Conv2d(4, 4, 3, padding=1))
    latent = torch.randn(1, 4, 8, 5)
    reference = vae.decoder(latent)
    vae.decoder[1].register_forward_hook(lambda _, __, output: seen.append(output))
    torch.testing.assert_close(decoded(vae, latent, group, "exact"), reference)
    assert (seen[0].shape[2], seen[0].part.local.shape[2]) == (8, 2)
    with pytest.raises(towline.InvalidArgumentError, match="kept from inside a shared decode"):
        seen[0].sum()


def write_through_a_row(x):
    x = x.clone()
    x[:, :, 0].mul_(2)
    return x


def write_under_a_row(x):
    x = x.clone()
    row = x[:, :, :1]
    x += 1
    return x * row


def writing_through(enlarge, view):
    def function(x):
        x = enlarge(x)
        view(x).mul_(2)
        return functional.conv2d(x, torch.ones(1, 4, 3, 3))

    return function


def test_a_whole_tensor_that_a_model_keeps_works_afterwards(group):
    kept = {}
    vae = holding(Calls(lambda x: x * kept.setdefault("table", torch.arange(5).to(x))))
    latent = torch.randn(1, 4, 8, 5)
    assert torch.equal(decoded(vae, latent, group, "exact"), vae.decoder(latent))


@pytest.mark.parametrize(
    ("function", "why"),
    [
        *(
            (writing_through(enlarge, view), "written through a view")
            for enlarge in (nn.ZeroPad2d((0, 0, 1, 0)), nn.Upsample(None, 2, "bilinear"))
            for view in (nn.Flatten(), torch.Tensor.contiguous, lambda x: x.view(1, -1))
        ),
        (write_through_a_row, "written through a view"),
        (write_under_a_row, "written through a view"),
        (lambda x: x.clone().transpose_(2, 3), "changes a shape in place"),
        (lambda x: torch.tensor(x.numpy()), "needs the memory itself"),
    ],
)
def test_what_would_be_wrong_on_parts_is_decoded_locally_and_logged_once(
    group, function, why, caplog
):
    vae, latent = holding(Calls(function)), torch.randn(1, 4, 8, 5)
    with towline.parallelize_vae(vae, group, size=2) as parallel:
        for _ in range(2):
            assert torch.equal(vae.decoder(latent), function(latent))
            assert parallel.chosen == "local"
    [record] = [each for each in caplog.records if each.levelno == logging.WARNING]
    assert why in record.getMessage()
    with pytest.raises(towline.InvalidArgumentError, match=why):
        decoded(vae, latent, group, "exact")
