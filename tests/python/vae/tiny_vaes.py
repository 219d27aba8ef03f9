"""Builds a small VAE, with random weights, of each of diffusers' autoencoders for pictures."""

from typing import NamedTuple

import diffusers
import torch


class Tiny(NamedTuple):
    name: str
    config: dict
    scale: int  # The rows of an image that make one of its latent
    frames: tuple = ()  # The lengths of clip to try, or none for an image
    channels: int = 3
    decode_with: dict = {}  # noqa: RUF012


def blocks(down, up, count):
    return {"down_block_types": [down] * count, "up_block_types": [up] * count}


WIDTHS = {"block_out_channels": [8, 16, 16], "norm_num_groups": 4, "layers_per_block": 1}
KL = blocks("DownEncoderBlock2D", "UpDecoderBlock2D", 3) | WIDTHS
WAN = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
WAN_22 = WAN | {"patch_size": 2, "scale_factor_spatial": 16, "is_residual": True}
CAUSAL = {"block_out_channels": [8] * 4, "norm_num_groups": 4, "layers_per_block": 1}
HUNYUAN_15 = {"block_out_channels": [8] * 4, "latent_channels": 4, "layers_per_block": 1}
LTX = {"latent_channels": 4, "layers_per_block": [1] * 5, "patch_size": 2}
LTX_1 = LTX | {
    "block_out_channels": [8] * 4,
    "decoder_block_out_channels": [8] * 4,
    "decoder_layers_per_block": [1] * 5,
}
LTX_LATER = LTX | {
    "block_out_channels": [8, 16, 32, 64],
    "decoder_block_out_channels": [16, 32, 64],
    "decoder_layers_per_block": [1] * 4,
    "spatio_temporal_scaling": [True] * 4,
    "decoder_spatio_temporal_scaling": [True] * 3,
    "downsample_type": ["spatial", "temporal", "spatiotemporal", "spatiotemporal"],
    "upsample_residual": [True] * 3,
    "upsample_factor": [2] * 3,
}
DC = {
    "latent_channels": 4,
    "attention_head_dim": 8,
    "encoder_block_types": ["ResBlock", "ResBlock", "EfficientViTBlock"],
    "decoder_block_types": ["ResBlock", "ResBlock", "EfficientViTBlock"],
    "encoder_block_out_channels": [8, 16, 16],
    "decoder_block_out_channels": [8, 16, 16],
    "encoder_layers_per_block": [1] * 3,
    "decoder_layers_per_block": [1] * 3,
    "encoder_qkv_multiscales": [(), (), (5,)],
    "decoder_qkv_multiscales": [(), (), (5,)],
}
MINIMAX = {
    "latent_channels": 4,
    "block_out_channels": [8] * 4,
    "layers_per_block": 1,
    "spatial_downsample_factors": [2, 2, 1, 1],
    "temporal_downsample_factors": [1, 2, 2, 1],
    "norm_num_groups": 4,
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 2,
    "decoder_attention_head_dim": 48,
    "latents_mean": [0.0] * 4,
    "latents_std": [1.0] * 4,
}
RAE = {
    "encoder_hidden_size": 64,
    "encoder_patch_size": 4,
    "encoder_num_hidden_layers": 1,
    "encoder_input_size": 32,
    "decoder_hidden_size": 16,
    "decoder_num_hidden_layers": 1,
    "decoder_num_attention_heads": 2,
    "decoder_intermediate_size": 16,
    "patch_size": 4,
}

# These are the families that are tried at every size, with their own tiles too.
MAIN = {
    "Wan 2.1": Tiny("AutoencoderKLWan", WAN, 8, (1, 9)),
    "Wan 2.2": Tiny(
        "AutoencoderKLWan", WAN_22 | {"in_channels": 12, "out_channels": 12}, 16, (1, 9)
    ),
    "Qwen-Image": Tiny("AutoencoderKLQwenImage", WAN, 8, (1, 5)),
    "HunyuanVideo": Tiny("AutoencoderKLHunyuanVideo", CAUSAL | {"latent_channels": 4}, 8, (1, 21)),
    "LTX-Video": Tiny("AutoencoderKLLTXVideo", LTX_1, 16, (1, 9)),
    "LTX-Video 0.9.5": Tiny(
        "AutoencoderKLLTXVideo",
        LTX_LATER
        | {"down_block_types": ["LTXVideo095DownBlock3D"] * 4, "timestep_conditioning": True}
        | {"decoder_inject_noise": [False] * 4, "spatial_compression_ratio": 16},
        16,
        (1, 9),
        decode_with={"temb": torch.tensor([0.05])},
    ),
    "CogVideoX": Tiny("AutoencoderKLCogVideoX", CAUSAL | {"latent_channels": 4}, 8, (1, 17)),
    "Mochi": Tiny(
        "AutoencoderKLMochi",
        {"encoder_block_out_channels": [32] * 4, "decoder_block_out_channels": [32] * 4}
        | {"layers_per_block": [1] * 5},
        8,
        (1, 7),
    ),
    "DC-AE": Tiny("AutoencoderDC", DC, 4),
    "DC-AE for Sana": Tiny(
        "AutoencoderDC",
        DC | {"upsample_block_type": "interpolate", "downsample_block_type": "Conv"},
        4,
    ),
}

OTHERS = [
    Tiny(
        "AsymmetricAutoencoderKL",
        blocks("DownEncoderBlock2D", "UpDecoderBlock2D", 2)
        | {"down_block_out_channels": [32, 32], "up_block_out_channels": [32, 32]},
        2,
    ),
    Tiny("AutoencoderKL", KL, 4),
    Tiny("AutoencoderKLAllegro", CAUSAL | {"sample_size": 64}, 8, (24,)),
    Tiny(
        "AutoencoderKLCosmos",
        {"encoder_block_out_channels": [8] * 4, "decode_block_out_channels": [8] * 4}
        | {"num_layers": 1},
        8,
        (9,),
    ),
    Tiny("AutoencoderKLFlux2", KL | {"latent_channels": 4}, 4),
    Tiny(
        "AutoencoderKLHunyuanImage",
        {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "layers_per_block": 1}
        | {"block_out_channels": [32] * 3, "spatial_compression_ratio": 4, "sample_size": 128},
        4,
    ),
    Tiny(
        "AutoencoderKLHunyuanImageRefiner", HUNYUAN_15 | {"spatial_compression_ratio": 8}, 8, (1,)
    ),
    Tiny("AutoencoderKLHunyuanVideo15", HUNYUAN_15 | {"spatial_compression_ratio": 8}, 8, (9,)),
    Tiny("AutoencoderKLKVAE", {"channels": 32, "ch_mult": [1, 1, 1], "z_channels": 4}, 4),
    Tiny("AutoencoderKLKVAEVideo", {"ch": 32, "ch_mult": [1] * 4, "num_res_blocks": 1}, 8, (5,)),
    Tiny("AutoencoderKLLTX2Video", LTX_LATER | {"spatial_compression_ratio": 16}, 16, (9,)),
    Tiny("AutoencoderKLMagvit", CAUSAL | {"latent_channels": 4}, 8, (9,)),
    Tiny("AutoencoderKLMiniMaxH3", MINIMAX, 4, (22,)),
    Tiny("AutoencoderKLMiniMaxH3Image", MINIMAX, 4),
    Tiny("AutoencoderKLPH3Image", MINIMAX, 4, (1,)),
    Tiny("AutoencoderKLPImageOSS", MINIMAX, 4, (1,)),
    Tiny(
        "AutoencoderKLQwenImage21",
        WAN | {"decoder_base_dim": 4, "dim_mult": [1, 1, 2, 2, 2]},
        16,
        (1,),
        channels=4,
    ),
    Tiny(
        "AutoencoderKLTemporalDecoder",
        {"down_block_types": ["DownEncoderBlock2D"] * 2, "block_out_channels": [32, 32]},
        2,
        decode_with={"num_frames": 1},
    ),
    Tiny("AutoencoderRAE", RAE, 4),
    Tiny(
        "AutoencoderTiny",
        {"encoder_block_out_channels": [8] * 4, "decoder_block_out_channels": [8] * 4},
        8,
    ),
    Tiny("AutoencoderVidTok", {"ch": 8, "ch_mult": [1] * 4, "num_res_blocks": 1}, 8, (5,)),
    Tiny(
        "Kandinsky6SRVAE",
        {"encoder_block_out_channels": [32] * 5, "decoder_block_out_channels": [32] * 5}
        | {"latent_channels": 4, "layers_per_block": 1},
        16,
        (5,),
    ),
    Tiny("VQModel", KL | {"norm_type": "spatial", "block_out_channels": [32] * 3}, 4),
]


def build(tiny):
    torch.manual_seed(0)
    vae = getattr(diffusers, tiny.name)(**tiny.config).eval().requires_grad_(False)
    if tiny.name == "AutoencoderKLAllegro":
        vae.enable_tiling()  # It works in no other way.
        vae.kernel, vae.stride = (24, 32, 32), (16, 24, 16)
        vae.tile_overlap_h, vae.tile_overlap_w = 8, 16
    # Some layers start as zeros or as the identity, which would hide a wrong row.
    for parameter in vae.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return vae


def picture(tiny, rows, columns, frames=None):
    """Makes an image or a clip that differs from top to bottom. The sizes are its latent's."""
    clip = [] if frames is None else [frames]
    shape = 1, tiny.channels, *clip, rows * tiny.scale, columns * tiny.scale
    return torch.randn(shape) / 3 + torch.linspace(-1, 1, shape[-2])[:, None]


def _first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def encode(vae, image):
    """Returns the parameters of the distribution, or the latent of a VAE that has none."""
    output = _first(vae.encode(image))
    return getattr(output, "parameters", output)


def latent_of(vae, image):
    output = _first(vae.encode(image))
    return output if isinstance(output, torch.Tensor) else output.mode()


def decode(vae, tiny, latent):
    return _first(vae.decode(latent, **tiny.decode_with))
