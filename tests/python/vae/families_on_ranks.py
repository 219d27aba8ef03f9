"""Tests diffusers' autoencoders against themselves alone. `test_vae.py` runs this on 4 ranks."""

import inspect
import re
import types

import diffusers
import numpy
import pytest
import tiny_vaes
import torch
from diffusers.models import autoencoders
from on_ranks import RANK, assert_same_bits, error
from tiny_vaes import MAIN, OTHERS, build, decode, encode, latent_of, picture
from torch.utils.flop_counter import FlopCounterMode

import towline

# These have no rows to split, or no `decoder` that works alone.
NOT_TRIED = re.compile(
    "Audio|Vocoder|Oobleck|SAME|Proteina|ConsistencyDecoderVAE|LTX2VideoDiffusionDecoderModel"
)


def clips(tiny):
    return tiny.frames or [None]


@pytest.mark.parametrize("family", MAIN)
def test_a_family_is_shared_at_odd_sizes_on_any_number_of_ranks(group, family):
    vae = build(tiny := MAIN[family])
    for frames in clips(tiny):
        image = picture(tiny, 9, 3, frames)
        latent, moments = latent_of(vae, image), encode(vae, image)
        reference = decode(vae, tiny, latent)
        for size in (2, 3, 4):
            with towline.parallelize_vae(vae, group, size=size) as parallel:
                assert error(decode(vae, tiny, latent), reference) < 2e-5
                assert (parallel.chosen, parallel.reason) == ("exact", "")
                shared = encode(vae, image)
                assert (parallel.chosen, parallel.reason) == ("exact", "")
            assert error(shared, moments) < 2e-5
            for theirs in group.all_gather(shared):
                assert_same_bits(theirs, shared)


@pytest.mark.parametrize("family", ["Wan 2.1", "HunyuanVideo", "CogVideoX"])
def test_an_image_that_is_no_multiple_of_the_compression_is_encoded(group, family):
    vae = build(tiny := MAIN[family])
    image = picture(tiny, 10, 3, 1)[..., :-3, :-1]
    reference = encode(vae, image)
    with towline.parallelize_vae(vae, group) as parallel:
        assert error(encode(vae, image), reference) < 2e-5
        assert parallel.reason == ""


def use_small_tiles(vae, scale):
    if isinstance(vae, diffusers.AutoencoderKLCogVideoX):
        vae.enable_tiling(4 * scale, 4 * scale, 0.25, 0.25)
    else:
        names = inspect.signature(vae.enable_tiling).parameters
        sizes = {"min_height": 4, "min_width": 4, "stride_height": 3, "stride_width": 3}
        assert {f"tile_sample_{name}" for name in sizes} <= set(names)
        vae.enable_tiling(**{f"tile_sample_{name}": size * scale for name, size in sizes.items()})


def with_flops(work):
    with FlopCounterMode(display=False) as counter:
        return work(), counter.get_total_flops()


@pytest.mark.parametrize("family", MAIN)
def test_a_familys_own_tiles_have_diffusers_bits(group, family):
    vae = build(tiny := MAIN[family])
    image = picture(tiny, 8, 5, clips(tiny)[-1])
    latent = latent_of(vae, image)
    whole = decode(vae, tiny, latent)
    use_small_tiles(vae, tiny.scale)
    reference, flops = with_flops(lambda: decode(vae, tiny, latent))
    assert not torch.equal(reference, whole)
    moments = encode(vae, image)
    with towline.parallelize_vae(vae, group, size=3) as parallel:
        shared, own_flops = with_flops(lambda: decode(vae, tiny, latent))
        assert parallel.chosen == "tile"
        assert_same_bits(shared, reference)
        assert own_flops < flops / 2
        assert error(encode(vae, image), moments) < 1e-6
    vae.disable_tiling()
    with towline.parallelize_vae(vae, group, "tile", root=2):
        assert_same_bits(decode(vae, tiny, latent), reference * (RANK == 2))
    assert not vae.use_tiling


def describe(pair, vae, work):
    """Says how a call is shared between two ranks, in the words of the documentation's table."""
    reference, flops = with_flops(work)
    with towline.parallelize_vae(vae, pair) as parallel:
        shared, own_flops = with_flops(work)
    assert error(shared, reference) < 2e-5
    if parallel.chosen != "exact":
        return f"`{parallel.chosen}`"
    most = torch.tensor(own_flops / flops)
    pair.all_reduce(most, "max")
    if most > 0.8:
        return "Hardly shared"
    return "`exact`, but for some layers" if parallel.reason else "`exact`"


def test_the_documented_table_has_every_autoencoder(group, root):
    tinies = {tiny.name: tiny for tiny in [*MAIN.values(), *OTHERS]}
    offered = {name for name, each in vars(autoencoders).items() if inspect.isclass(each)}
    assert {name for name in offered if not NOT_TRIED.search(name)} == set(tinies)
    # Each pair of ranks takes half of the VAEs.
    pair = group.subgroup([RANK // 2 * 2, RANK // 2 * 2 + 1])
    table = re.findall(
        r"^\| (`[A-Z].*) \| (.*) \| (.*) \|$", (root / "docs/vae.md").read_text(), re.M
    )
    documented = {name: cells for names, *cells in table for name in re.findall(r"`(\w+)`", names)}
    found = {}
    for name in sorted(tinies)[RANK // 2 :: 2]:
        vae = build(tiny := tinies[name])
        image = picture(tiny, 8, 8, clips(tiny)[-1])
        latent = latent_of(vae, image)
        found[name] = [
            describe(pair, vae, lambda: decode(vae, tiny, latent)),  # noqa: B023
            describe(pair, vae, lambda: encode(vae, image)),  # noqa: B023
        ]
    assert found == {name: documented.get(name) for name in found}


def test_ranks_may_encode_an_image_each_or_with_gradients(group, caplog):
    vae = build(tiny := MAIN["Wan 2.1"])
    image = picture(tiny, 4, 2, 1)
    reference = encode(vae, image + RANK)
    with towline.parallelize_vae(vae, group, "tile", root=0) as parallel:
        assert_same_bits(encode(vae, image + RANK), reference)
        assert "different inputs" in caplog.text
        vae.enable_slicing()
        batch = torch.cat([image + RANK] * (RANK + 1))
        assert_same_bits(encode(vae, batch), torch.cat([reference] * (RANK + 1)))
        vae.encoder.requires_grad_()
        with torch.enable_grad():
            encode(vae, image).sum().backward()
        assert (parallel.chosen, vae.encoder.conv_in.weight.grad.any()) == ("local", True)
    with towline.parallelize_vae(vae, group, encode=False):
        if RANK == 1:  # No other rank is needed.
            assert_same_bits(encode(vae, image + RANK), reference)


def test_a_rank_that_encodes_while_the_others_decode_is_told_at_once(group):
    vae = build(tiny := MAIN["DC-AE"])
    image, latent = picture(tiny, 8, 2), torch.ones(1, 4, 8, 2)
    refused = pytest.raises(towline.MismatchError, match="encode=False" if RANK == 1 else "called")
    with towline.parallelize_vae(vae, group), refused:
        vae.encode(image) if RANK == 1 else vae.decode(latent)


def tiny_named(name):
    return next(tiny for tiny in OTHERS if tiny.name == name)


def test_auto_keeps_a_tiling_in_time(group):
    vae, latent = build(tiny := tiny_named("AutoencoderVidTok")), torch.randn(1, 4, 5, 4, 4)
    whole = decode(vae, tiny, latent)
    vae.enable_tiling()
    reference = decode(vae, tiny, latent)
    assert error(whole, reference) > 1e-3
    with towline.parallelize_vae(vae, group):
        assert error(decode(vae, tiny, latent), reference) < 2e-5


def test_a_rank_with_no_work_gets_the_same_kind_of_result(group):
    vae, latent = build(tiny_named("AutoencoderRAE")), torch.randn(1, 64, 8, 8)
    reference = vae.decode(latent)
    with towline.parallelize_vae(vae, group, size=1):
        output = vae.decode(latent)
    assert type(output) is type(reference)
    assert_same_bits(output.sample, reference.sample)


def test_an_encoder_of_something_else_than_pictures_is_left_alone(group):
    vae = types.SimpleNamespace(encoder=torch.nn.Tanh(), decoder=torch.nn.Tanh())
    with towline.parallelize_vae(vae, group):
        assert_same_bits(vae.encoder(torch.ones(2, 3)), torch.ones(2, 3).tanh())


def test_ranks_whose_timesteps_differ_all_raise(group):
    vae = build(MAIN["LTX-Video 0.9.5"])
    with towline.parallelize_vae(vae, group), pytest.raises(towline.MismatchError):
        vae.decode(torch.ones(1, 4, 1, 8, 2), torch.tensor([RANK / 10]))


@pytest.mark.parametrize("output_type", ["np", "pil", "pt"])
def test_a_pipeline_runs_on_every_rank_with_a_root(group, output_type):
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=1,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        ffn_dim=8,
        num_layers=1,
    )
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = build(MAIN["Wan 2.1"]._replace(config=tiny_vaes.WAN | statistics))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(None, None, vae, scheduler, transformer)

    def generate():
        frames = pipeline(
            prompt_embeds=torch.ones(1, 3, 8),
            height=64,
            width=16,
            num_frames=5,
            num_inference_steps=1,
            guidance_scale=1,
            generator=torch.Generator().manual_seed(0),
            output_type=output_type,
        ).frames[0]
        return numpy.stack([numpy.asarray(frame, float) for frame in frames])

    reference = generate()
    with towline.parallelize_vae(vae, group, root=0) as parallel:
        frames = generate()
    assert (parallel.chosen, frames.shape) == ("exact", reference.shape)
    if RANK == 0:
        assert abs(frames - reference).max() <= (1 if output_type == "pil" else 1e-4)
    else:
        assert frames.min() == frames.max()
