"""Tests shared decodes against diffusers and PyTorch. `test_vae.py` runs this on 4 ranks."""

import copy
import types

import accelerate
import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderKLFlux2, AutoencoderKLWan, AutoencoderTiny
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.autoencoders.vae import DecoderOutput
from on_ranks import RANK, SIZES, Calls, assert_same_bits, decoded, error, holding
from torch import nn
from torch.nn import functional

import towline


def kl(channels=4, post_quant=True, sample_size=32, dtype=torch.float32):
    """Makes a VAE that scales by 4. Its latent tiles are a quarter of `sample_size`."""
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[8, 16, 16],
        norm_num_groups=4,
        latent_channels=channels,
        use_post_quant_conv=post_quant,
        sample_size=sample_size,
    )
    for layer in vae.modules():
        if isinstance(layer, nn.GroupNorm):
            nn.init.normal_(layer.weight, 1, 0.2)
            nn.init.normal_(layer.bias, 0, 0.2)
    return nn.Module.to(vae.eval(), dtype)


def wan(**config):
    vae = AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **config)
    return vae.eval()


KINDS = [
    pytest.param({}, (1, 4, 19, 13), id="odd"),
    pytest.param({"channels": 16, "post_quant": False}, (2, 16, 9, 16), id="batch"),
    pytest.param({}, (1, 4, 3, 11), id="fewer-pieces-than-ranks"),
    pytest.param({}, (1, 4, 1, 9), id="one-row"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("config", "shape"), KINDS)
def test_tiles_have_diffusers_bits(group, config, shape, dtype):
    vae, latent = kl(**config, dtype=dtype), torch.randn(shape).to(dtype)
    reference = vae.tiled_decode(latent).sample
    assert reference.shape[-2:] == (4 * shape[-2], 4 * shape[-1])
    for size in SIZES:
        assert_same_bits(decoded(vae, latent, group, "tile", size=size), reference)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("overlap", [0.0, 0.25, 0.75])
def test_tiles_blend_alike_at_any_overlap(group, overlap, dtype):
    vae, latent = kl(dtype=dtype), torch.randn(1, 4, 9, 5).to(dtype)
    vae.tile_overlap_factor = overlap
    reference = vae.tiled_decode(latent).sample
    assert_same_bits(decoded(vae, latent, group, "tile"), reference)


def test_an_overlap_that_would_stretch_the_image_is_one_error_on_every_rank(group):
    vae, latent = kl(), torch.randn(1, 4, 12, 12)
    vae.tile_overlap_factor = 0.3
    # This is the size that diffusers itself gives.
    assert vae.tiled_decode(latent).sample.shape[-1] == 54
    with pytest.raises(towline.Error, match="would make 54 pixels where the image has 48"):
        decoded(vae, latent, group, "tile")


def test_a_small_latent_is_tiled_only_where_diffusers_would(group):
    vae, latent = kl(), torch.randn(1, 4, 8, 7)
    whole, tiled = vae.decode(latent).sample, vae.tiled_decode(latent).sample
    assert not torch.equal(whole, tiled)
    with towline.parallelize_vae(vae, group, "tile"):
        assert_same_bits(vae.decode(latent).sample, whole)
        assert_same_bits(vae.tiled_decode(latent).sample, tiled)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"patch_size": 2, "scale_factor_spatial": 16, "is_residual": True}
        | {"in_channels": 12, "out_channels": 12},
    ],
    ids=["2.1", "2.2"],
)
def test_wans_video_tiles_have_diffusers_bits(group, config):
    vae, latent = wan(**config), 3 * torch.randn(1, 4, 2, 7, 5)
    ratio = vae.spatial_compression_ratio
    vae.enable_tiling(4 * ratio, 3 * ratio, 3 * ratio, 2 * ratio)
    reference = vae.decode(latent).sample
    assert reference.shape == (1, 3, 5, 7 * ratio, 5 * ratio)
    for size in SIZES:
        assert_same_bits(decoded(vae, latent, group, "tile", size=size), reference)

    vae, latent = nn.Module.bfloat16(vae), torch.randn(2, 4, 1, 4, 4).bfloat16()
    reference = vae.decode(latent).sample
    assert_same_bits(decoded(vae, latent, group, "tile", root=1), reference * (RANK == 1))

    vae.disable_tiling()
    reference = vae.decode(latent[..., :2, :2]).sample
    with towline.parallelize_vae(vae, group) as parallel:
        assert_same_bits(vae.decode(latent[..., :2, :2]).sample, reference)
        assert parallel.chosen == "exact"
    assert_same_bits(decoded(vae, latent[..., :2, :2], group, "patch", halo=1), reference)


@pytest.mark.parametrize(("config", "shape"), KINDS)
def test_exact_is_the_whole_images_decode(group, config, shape):
    vae, latent = kl(**config), torch.randn(shape)
    # The ramp makes the bands' statistics differ.
    latent += torch.linspace(-2, 2, shape[-2])[:, None]
    reference = vae.decode(latent).sample
    for size in SIZES:
        assert error(decoded(vae, latent, group, "exact", size=size), reference) < 1e-5


def test_exact_in_bf16_is_as_near_the_truth_as_diffusers(group):
    vae, latent = kl(dtype=torch.bfloat16), torch.randn(1, 4, 19, 13).bfloat16()
    truth = nn.Module.float(copy.deepcopy(vae)).decode(latent.float()).sample
    image = decoded(vae, latent, group, "exact")
    assert image.dtype == torch.bfloat16
    assert error(image.float(), truth) < 1.25 * error(vae.decode(latent).sample.float(), truth)


def test_exact_under_autocast_and_inference_mode(group):
    vae, latent = kl(), torch.randn(1, 4, 9, 6)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        reference = vae.decode(latent).sample
        assert error(decoded(vae, latent, group, "exact"), reference) < 0.05


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_exact_statistics_hold_over_a_large_flat_image(group, layout):
    vae = holding(nn.GroupNorm(2, 16))
    latent = (3.3 + 0.1 * torch.randn(1, 16, 512, 512)).contiguous(memory_format=layout)
    truth = functional.group_norm(latent.double().contiguous(), 2).float()
    assert error(decoded(vae, latent, group, "exact", size=2), truth) < 2e-5


def test_exact_follows_other_decoders(group):
    channels_last = Calls(lambda x: x.permute(0, 2, 3, 1))
    channels_first = Calls(lambda x: x.permute((0, 3, 1, 2)))
    vae = holding(
        nn.Conv2d(4, 8, 7, padding="same"),  # This layer's border is deeper than a band.
        nn.Conv2d(8, 8, (5, 3), padding=(4, 1), dilation=(2, 1), groups=2, bias=False),
        nn.BatchNorm2d(8),
        nn.LeakyReLU(inplace=True),
        Calls(lambda x: torch.cat([1 - x, x**2], dim=1).chunk(2, 1)[0] / x.abs().sum(1, True)),
        *(channels_last, nn.LayerNorm(8), nn.Linear(8, 36), nn.GELU(), channels_first),
        nn.PixelShuffle(3),
        nn.GroupNorm(2, 4, affine=False),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(4, 3, (3, 1), padding=(1, 0)),
    )
    latent = torch.randn(2, 4, 9, 5)
    assert error(vae.decoder(latent), decoded(vae, latent, group, "exact")) < 1e-5

    tiny = AutoencoderTiny(decoder_block_out_channels=[8] * 4).eval()
    assert error(tiny.decode(latent).sample, decoded(tiny, latent, group, "exact")) < 1e-5


@pytest.mark.parametrize("mode", ["exact", "tile", "patch"])
def test_a_loss_cannot_leave_the_decoders_weights_out_in_silence(group, mode):
    vae, latent = kl(), torch.randn(1, 4, 9, 5)
    other = torch.ones((), requires_grad=True)
    with torch.enable_grad():
        loss = decoded(vae, latent, group, mode).clamp_(-1, 1).sum() * other
        with pytest.raises(towline.InvalidArgumentError, match="records no gradients"):
            loss.backward()
        vae.requires_grad_(False).encoder.requires_grad_()
        assert not decoded(vae, latent, group, mode).requires_grad


def test_a_compiled_decoder_is_split_as_it_was_written(group):
    vae, latent = kl(), torch.randn(1, 4, 8, 8)
    reference = vae.decode(latent).sample
    vae.decoder = torch.compile(vae.decoder, backend="eager")
    assert error(decoded(vae, latent, group, "exact"), reference) < 1e-5
    vae.decode = torch.compile(vae.decode, backend="eager")
    assert error(decoded(vae, latent, group, "exact"), reference) < 1e-5


def test_a_decode_that_fails_by_chance_leaves_no_trace(group):
    vae, latent = kl(dtype=torch.float64), torch.randn(1, 4, 8, 8)
    with towline.parallelize_vae(vae, group) as parallel:
        with pytest.raises((RuntimeError, towline.RankError), match="type"):
            vae.decode(latent)
        nn.Module.float(vae).decode(latent)
        assert parallel.chosen == "exact"


def test_a_vae_that_stitches_its_own_tiles_has_each_of_them_shared(group):
    vae, latent = (
        AutoencoderTiny(decoder_block_out_channels=[8] * 4).eval(),
        torch.randn(1, 4, 9, 5),
    )
    vae.enable_tiling()
    vae.tile_latent_min_size, vae.tile_sample_min_size = 8, 64
    reference = vae.decode(latent).sample
    assert error(decoded(vae, latent, group, "exact"), reference) < 1e-5
    image = decoded(vae, latent, group, "exact", root=0)
    torch.testing.assert_close(image, reference * (RANK == 0))
    with pytest.raises(towline.InvalidArgumentError, match="stitches its tiles itself"):
        decoded(vae, latent, group, "tile")


def test_a_local_decode_for_the_root_or_of_any_result(group):
    vae = holding(Calls(lambda x: torch.from_numpy(-x.numpy())))
    latent = torch.randn(1, 4, 8, 8)
    with towline.parallelize_vae(vae, group, root=2) as parallel:
        assert_same_bits(vae.decoder(latent), -latent * (RANK == 2))
        assert parallel.chosen == "local"
    vae = holding(Calls(lambda x: (-x, "cache")))
    with towline.parallelize_vae(vae, group) as parallel:
        image, cache = vae.decoder(latent)
        assert (parallel.chosen, cache) == ("local", "cache")
        assert_same_bits(image, -latent)


def test_flux2_is_of_the_same_kind(group):
    config = {key: value for key, value in kl().config.items() if not key.startswith("_")}
    vae, latent = AutoencoderKLFlux2.from_config(config).eval(), torch.randn(1, 4, 11, 9)
    whole, tiled = vae.decode(latent).sample, vae.tiled_decode(latent).sample
    assert error(decoded(vae, latent, group, "exact"), whole) < 1e-5
    assert_same_bits(decoded(vae, latent, group, "tile"), tiled)


@pytest.mark.parametrize(
    ("size", "blocks"),
    [  # Each entry has a core's rows and columns, and what is decoded with it.
        (2, [((0, 10), (0, 13), (0, 15), (0, 13)), ((10, 19), (0, 13), (6, 19), (0, 13))]),
        (4, [((10, 19), (7, 13), (7, 19), (4, 13))]),
    ],
)
def test_patches_are_blocks_decoded_with_a_halo(group, size, blocks):
    vae, latent = kl(), torch.randn(2, 4, 19, 13)
    image = decoded(vae, latent, group, "patch", size=size)
    for (top, bottom), (left, right), rows, columns in blocks:
        block = vae.decode(latent[..., slice(*rows), slice(*columns)]).sample
        core = block[..., 4 * (top - rows[0]) :, 4 * (left - columns[0]) :]
        core = core[..., : 4 * (bottom - top), : 4 * (right - left)]
        assert_same_bits(image[..., 4 * top : 4 * bottom, 4 * left : 4 * right], core)
    whole = vae.decode(latent).sample
    assert error(image, whole) > 1e-4
    assert_same_bits(decoded(vae, latent, group, "patch", size=size, halo=19), whole)


def test_auto_keeps_what_the_vae_would_have_computed(group):
    vae, large, small = kl(), torch.randn(2, 4, 11, 9), torch.randn(2, 4, 8, 8)
    vae.enable_slicing()
    alone = copy.deepcopy(vae)
    parallel = towline.parallelize_vae(vae, group)
    assert parallel.chosen is None

    def check(latent, chosen):
        reference = alone.decode(latent).sample
        output = vae.decode(latent)
        assert parallel.chosen == chosen
        assert isinstance(output, DecoderOutput)
        assert error(output.sample, reference) <= (1e-5 if chosen == "exact" else 0)
        [image] = vae.decode(latent, False, None)
        assert_same_bits(image, output.sample)
        return image

    check(large, "exact")
    for each in (vae, alone):
        each.enable_tiling()
    check(large, "tile")
    check(small, "exact")
    with torch.enable_grad():
        check(large.requires_grad_(), "local").sum().backward()
    assert large.grad.abs().sum() > 0
    assert "gradient" in parallel.reason

    for each in (vae, alone):
        each.set_attn_processor(AttnProcessor())
    check(small, "exact")
    assert parallel.reason == ""


@pytest.mark.parametrize("mode", ["exact", "tile", "patch"])
def test_the_root_alone_or_a_subgroup_without_rank_0(group, mode):
    vae, latent = kl(), torch.randn(2, 4, 13, 9)
    everywhere = decoded(vae, latent, group, mode, size=2)
    calls = []
    vae.decoder.register_forward_pre_hook(lambda *_: calls.append(True))
    image = decoded(vae, latent, group, mode, size=2, root=3)
    assert_same_bits(image, everywhere * (RANK == 3))
    assert any(calls) == (RANK in (3, 0))
    if part := group.subgroup([3, 1]):
        assert_same_bits(decoded(vae, latent, part, mode), everywhere)


@pytest.mark.parametrize("mode", ["auto", "exact", "tile", "patch"])
def test_ranks_that_differ_or_fail_all_raise_and_go_on(group, mode):
    vae, latent = kl(), torch.randn(1, 4, 13, 9)
    with towline.parallelize_vae(vae, group, mode):
        reference = vae.decode(latent).sample
        changed = latent.clone()
        changed[0, 3, 12, 8] += 1e-6
        for other in (changed, latent[..., :8]):
            with pytest.raises(towline.MismatchError, match=r"the same latent.*broadcast it first"):
                vae.decode(other if RANK == 2 else latent)
        with pytest.raises(towline.Error, match="a latent is a tensor, not list"):
            vae.decode([] if RANK == 2 else latent)

        def fail(*_):
            if RANK == 1:
                raise KeyError("no luck")

        raises = pytest.raises(KeyError if RANK == 1 else towline.RankError, match="no luck")
        with vae.decoder.up_blocks[1].register_forward_hook(fail), raises:
            vae.decode(latent)
        assert_same_bits(vae.decode(latent).sample, reference)
    with pytest.raises(towline.MismatchError, match="in the same way"):
        decoded(vae, latent, group, "tile" if RANK == 0 else "patch")


def assert_weights_differ(decode, latent):
    with pytest.raises(towline.MismatchError, match="must hold the same weights"):
        decode(latent)


@pytest.mark.parametrize("mode", ["auto", "exact", "tile", "patch"])
def test_ranks_whose_weights_differ_all_raise_and_go_on(group, mode):
    vae, latent = kl(), torch.randn(1, 4, 9, 5)
    weight = vae.decoder.up_blocks[1].resnets[0].conv1.weight
    kept = weight.clone()
    with towline.parallelize_vae(vae, group, mode, size=2):
        reference = vae.decode(latent).sample
        if RANK == 3:  # This rank decodes nothing, and its weights differ by one bit.
            weight.data.view(torch.int32)[3, 2, 1, 0] ^= 1
        assert_weights_differ(vae.decode, latent)
        weight.data.copy_(kept)
        assert_same_bits(vae.decode(latent).sample, reference)
        weight.data.neg_()  # Every rank makes the same edit.
        assert error(vae.decode(latent).sample, reference) > 0.01


def swap_layers(vae):
    vae.decoder[1], vae.decoder[2] = vae.decoder[2], vae.decoder[1]


CHANGES = {
    "numpy": lambda vae: vae.decoder[0].bias.detach().numpy().put(2, 7.0),
    "negated": lambda vae: vae.decoder[1].weight.data.neg_(),
    "flipped": lambda vae: vae.decoder[1].weight.data.copy_(vae.decoder[1].weight.flip(0)),
    "rebound": lambda vae: setattr(vae.decoder[2], "bias", nn.Parameter(torch.zeros(160))),
    "strides": lambda vae: vae.decoder[1].weight.transpose_(0, 1),
    "last-element": lambda vae: vae.decoder[4].bias.data[-1:].add_(1),
    "buffer": lambda vae: vae.decoder[3].running_mean.add_(1),
    "swapped": swap_layers,
}


def wide_decoder():
    """Makes a decoder whose weights fill several checksum batches, the last of an odd size."""
    wide = (nn.Conv2d(160, 160, 3, padding=1) for _ in range(2))
    return holding(nn.Conv2d(4, 160, 1), *wide, nn.BatchNorm2d(160), nn.Conv2d(160, 3, 1))


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_to_one_ranks_weights_is_noticed(group, change):
    vae, latent = wide_decoder(), torch.randn(1, 4, 4, 4)
    with towline.parallelize_vae(vae, group, "tile"):
        vae.decoder(latent)
        if RANK == 1:
            CHANGES[change](vae)
        assert_weights_differ(vae.decoder, latent)


def test_equal_weights_agree_however_they_are_kept(group):
    vae, latent = wide_decoder(), torch.randn(1, 4, 4, 4)
    reference, source = vae.decoder(latent), copy.deepcopy(vae.decoder.state_dict())
    if RANK == 1:
        vae.decoder.to(memory_format=torch.channels_last)
    elif RANK == 2:
        streamer = towline.offload(vae.decoder, source, blocks=["1", "2"])
    elif RANK == 3:
        accelerate.cpu_offload(vae.decoder, "cpu", state_dict=source)
    with towline.parallelize_vae(vae, group, "tile"):
        assert_same_bits(vae.decoder(latent), reference)
        changed = source | {"2.bias": source["2.bias"] + 1}
        if RANK == 2:
            streamer.update(changed)
        assert_weights_differ(vae.decoder, latent)
        if RANK == 2:
            streamer.update(source)
        assert_same_bits(vae.decoder(latent), reference)
        if RANK == 3:
            source["2.bias"] += 1
        assert_weights_differ(vae.decoder, latent)


def test_ranks_may_differ_in_their_encoders(group):
    vae, latent = kl(), torch.randn(1, 4, 4, 4)
    reference = vae.decode(latent).sample
    vae.encoder.conv_in.weight += RANK
    assert_same_bits(decoded(vae, latent, group, "tile"), reference)


def test_any_object_with_a_decoder(group):
    latent = torch.randn(1, 4, 70, 9)
    reused = torch.empty(1, 4, 128, 18)

    def enlarge(z, factor=1.0, mask=None):
        image = reused[..., : 2 * z.shape[2], :]
        return image.copy_(functional.interpolate(z, scale_factor=2) * factor)

    vae = types.SimpleNamespace(decoder=enlarge)
    reference = 3 * latent.repeat_interleave(2, 2).repeat_interleave(2, 3)
    with towline.parallelize_vae(vae, group, "tile", size=1):
        torch.testing.assert_close(vae.decoder(latent, 3), reference)
        torch.testing.assert_close(vae.decoder(z=latent, factor=3), reference)
        with pytest.raises(towline.InvalidArgumentError, match="more than a latent"):
            vae.decoder(latent, mask=latent)
    assert vae.decoder is enlarge

    for decoder, why in [
        (lambda z: z[..., 1:, :], "ends in whole multiples"),
        (lambda z: (z,), "must return a tensor, not tuple"),
    ]:
        with pytest.raises(towline.Error, match=why):
            decoded(types.SimpleNamespace(decoder=decoder), latent, group, "tile")


def test_a_second_call_changes_nothing_and_undo_restores(group):
    vae, latent = kl(), torch.randn(1, 4, 8, 8)
    before, names, reference = dict(vars(vae)), list(vae.state_dict()), vae.decode(latent).sample
    parallel = towline.parallelize_vae(vae, group, "exact")
    during = dict(vars(vae))
    assert towline.parallelize_vae(vae, group, "exact") is parallel
    with pytest.raises(towline.InvalidArgumentError, match=r"already parallel.*undo\(\)"):
        towline.parallelize_vae(vae, group, "tile")
    assert (vars(vae), list(vae.state_dict())) == (during, names)
    parallel.undo()
    parallel.undo()
    assert vars(vae) == before
    if RANK == 1:  # No other rank is needed now.
        assert_same_bits(vae.decode(latent).sample, reference)

    vae = holding(nn.Tanh())
    with towline.parallelize_vae(vae, group):
        inner = vae.decoder.forward
        vae.decoder.forward = lambda x: -inner(x)  # Another library might wrap it like this.
    assert_same_bits(vae.decoder(latent + RANK), -(latent + RANK).tanh())


def test_bad_arguments_are_named(group):
    vae = kl()
    for arguments, options, why in [
        ((vae, None), {}, "expected a towline.Group"),
        ((vae, group, "fast"), {}, "mode must be"),
        ((vae, group), {"size": 5}, "cannot decode on 5 ranks"),
        ((vae, group), {"size": 0}, "size must be from 1"),
        ((vae, group), {"root": 4}, "no rank 4"),
        ((vae, group), {"encode": "no"}, "encode must be True or False"),
        ((vae, group), {"halo": 2}, "for mode 'patch'"),
        ((vae, group, "patch"), {"halo": -1}, "halo must be from 0"),
        ((vae.decoder, group), {}, "a Decoder has no `decoder`"),
    ]:
        with pytest.raises(towline.InvalidArgumentError, match=why):
            towline.parallelize_vae(*arguments, **options)
    for mode in ("exact", "tile", "patch"):
        for shape in [(4,), (0, 4, 8, 8), (1, 4, 0, 8)]:
            with pytest.raises(towline.InvalidArgumentError, match=r"a latent is|only images"):
                decoded(vae, torch.zeros(shape), group, mode)
