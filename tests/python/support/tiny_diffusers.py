"""Builds a tiny model of each of diffusers' main transformers and UNets.

An architecture's id is its kind and a short name, such as "transformer/flux".
"""

from typing import NamedTuple

import diffusers
import torch
from tiny_weights import build_perturbed

# The inputs below name these shapes for noise, which `run` makes in the model's dtype.
IMAGE = torch.Size([1, 4, 8, 8])
VIDEO = torch.Size([1, 4, 2, 8, 8])
FRAMES = torch.Size([1, 2, 4, 8, 8])
PATCHES = torch.Size([1, 16, 4])
TEXT = torch.Size([1, 6, 24])
POOLED = torch.Size([1, 12])

STEP = torch.tensor([7])
FRACTION = torch.tensor([0.5])
TEXT_MASK = torch.ones(1, 6, dtype=torch.bool)
POSITIONS = torch.cartesian_prod(*[torch.arange(float(size)) for size in (1, 4, 4)])

BLOCKS = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
STACK = BLOCKS | {"num_layers": 2}
FLUX = STACK | {"num_single_layers": 2, "joint_attention_dim": 24, "axes_dims_rope": (4, 6, 6)}
JOINT = {"joint_attention_dim": 24, "caption_projection_dim": 32, "out_channels": 4}
UNET = {"block_out_channels": (32, 64), "layers_per_block": 1}
CONDITIONED_UNET = UNET | {"cross_attention_dim": 24, "attention_head_dim": 8}

PROMPT = {"encoder_hidden_states": TEXT, "timestep": STEP}
MASKED_PROMPT = PROMPT | {"encoder_attention_mask": TEXT_MASK}
FLUX_INPUTS = {
    "hidden_states": PATCHES,
    "encoder_hidden_states": TEXT,
    "timestep": FRACTION,
    "img_ids": POSITIONS,
    "txt_ids": torch.zeros(6, 3),
}


class Recipe(NamedTuple):
    class_name: str
    config: dict
    inputs: dict


RECIPES = {
    "transformer/auraflow": Recipe(
        "AuraFlowTransformer2DModel",
        BLOCKS
        | JOINT
        | {"num_mmdit_layers": 2, "num_single_dit_layers": 2, "pos_embed_max_size": 64},
        PROMPT | {"hidden_states": IMAGE},
    ),
    "transformer/chroma": Recipe(
        "ChromaTransformer2DModel",
        FLUX | {"approximator_hidden_dim": 32, "approximator_layers": 2},
        FLUX_INPUTS,
    ),
    "transformer/cogvideox": Recipe(
        "CogVideoXTransformer3DModel",
        STACK
        | {"time_embed_dim": 16, "text_embed_dim": 24, "max_text_seq_length": 6}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5},
        PROMPT | {"hidden_states": FRAMES},
    ),
    "transformer/cogview4": Recipe(
        "CogView4Transformer2DModel",
        STACK | {"text_embed_dim": 24, "time_embed_dim": 16, "condition_dim": 8},
        PROMPT
        | {"hidden_states": IMAGE}
        | dict.fromkeys(["original_size", "target_size", "crop_coords"], torch.Size([1, 2])),
    ),
    "transformer/dit": Recipe(
        "DiTTransformer2DModel",
        STACK | {"sample_size": 8, "num_embeds_ada_norm": 10},
        {"hidden_states": IMAGE, "timestep": STEP, "class_labels": torch.tensor([3])},
    ),
    "transformer/flux": Recipe(
        "FluxTransformer2DModel",
        FLUX | {"pooled_projection_dim": 12, "guidance_embeds": True},
        FLUX_INPUTS | {"pooled_projections": POOLED, "guidance": FRACTION},
    ),
    "transformer/flux2": Recipe(
        "Flux2Transformer2DModel",
        FLUX | {"timestep_guidance_channels": 16},
        FLUX_INPUTS | {"guidance": FRACTION},
    ),
    "transformer/hunyuan_dit": Recipe(
        "HunyuanDiT2DModel",
        BLOCKS
        | {"num_layers": 4, "patch_size": 2, "sample_size": 8, "hidden_size": 32}
        | {"cross_attention_dim": 24, "cross_attention_dim_t5": 24, "pooled_projection_dim": 12}
        | {"text_len": 6, "text_len_t5": 6},
        PROMPT
        | {
            "hidden_states": IMAGE,
            "timestep": FRACTION,
            "text_embedding_mask": TEXT_MASK,
            "encoder_hidden_states_t5": TEXT,
            "text_embedding_mask_t5": TEXT_MASK,
            "image_meta_size": torch.Size([1, 6]),
            "style": torch.tensor([0]),
        },
    ),
    "transformer/hunyuan_video": Recipe(
        "HunyuanVideoTransformer3DModel",
        STACK
        | {"num_single_layers": 2, "rope_axes_dim": (4, 6, 6)}
        | {"text_embed_dim": 24, "pooled_projection_dim": 12},
        MASKED_PROMPT
        | {"hidden_states": VIDEO, "pooled_projections": POOLED, "guidance": FRACTION},
    ),
    "transformer/ltx": Recipe(
        "LTXVideoTransformer3DModel",
        STACK | {"out_channels": 4, "cross_attention_dim": 32, "caption_channels": 24},
        MASKED_PROMPT | {"hidden_states": PATCHES, "num_frames": 1, "height": 4, "width": 4},
    ),
    "transformer/lumina2": Recipe(
        "Lumina2Transformer2DModel",
        {"in_channels": 4, "hidden_size": 32, "num_layers": 2, "cap_feat_dim": 24}
        | {
            "num_attention_heads": 2,
            "num_kv_heads": 1,
            "multiple_of": 16,
            "axes_dim_rope": (4, 6, 6),
        },
        MASKED_PROMPT | {"hidden_states": IMAGE},
    ),
    "transformer/mochi": Recipe(
        "MochiTransformer3DModel",
        STACK | {"pooled_projection_dim": 16, "text_embed_dim": 24, "time_embed_dim": 16},
        MASKED_PROMPT | {"hidden_states": VIDEO},
    ),
    "transformer/pixart": Recipe(
        "PixArtTransformer2DModel",
        STACK | {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 24},
        PROMPT | {"hidden_states": IMAGE},
    ),
    "transformer/qwen_image": Recipe(
        "QwenImageTransformer2DModel",
        STACK | {"out_channels": 1, "joint_attention_dim": 24, "axes_dims_rope": (4, 6, 6)},
        PROMPT
        | {
            "hidden_states": PATCHES,
            "encoder_hidden_states_mask": TEXT_MASK,
            "img_shapes": [(1, 4, 4)],
        },
    ),
    "transformer/sana": Recipe(
        "SanaTransformer2DModel",
        STACK
        | {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 24}
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16},
        PROMPT | {"hidden_states": IMAGE},
    ),
    "transformer/sd3": Recipe(
        "SD3Transformer2DModel",
        STACK
        | JOINT
        | {"sample_size": 8, "pooled_projection_dim": 12, "pos_embed_max_size": 8}
        | {"dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        PROMPT | {"hidden_states": IMAGE, "pooled_projections": POOLED},
    ),
    "transformer/transformer_2d": Recipe(
        "Transformer2DModel",
        STACK | {"norm_num_groups": 2, "cross_attention_dim": 24},
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT},
    ),
    "transformer/wan": Recipe(
        "WanTransformer3DModel",
        STACK | {"text_dim": 24, "freq_dim": 16, "ffn_dim": 48, "rope_max_seq_len": 32},
        PROMPT | {"hidden_states": VIDEO},
    ),
    "transformer/z_image": Recipe(
        "ZImageTransformer2DModel",
        {"in_channels": 4, "dim": 32, "n_layers": 2, "n_heads": 2, "n_kv_heads": 2}
        | {"cap_feat_dim": 24, "axes_dims": [4, 6, 6]},
        {"x": [torch.Size([4, 1, 8, 8])], "t": FRACTION, "cap_feats": [TEXT[1:]]},
    ),
    "unet/1d": Recipe(
        "UNet1DModel",
        {"sample_size": 32, "block_out_channels": (32, 32, 64), "extra_in_channels": 64},
        {"sample": torch.Size([1, 2, 32]), "timestep": FRACTION},
    ),
    "unet/2d": Recipe(
        "UNet2DModel",
        UNET
        | {
            "in_channels": 4,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        {"sample": IMAGE, "timestep": STEP},
    ),
    "unet/3d": Recipe(
        "UNet3DConditionModel",
        CONDITIONED_UNET
        | {
            "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
            "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
        },
        PROMPT | {"sample": VIDEO},
    ),
    "unet/sd": Recipe(
        "UNet2DConditionModel",
        CONDITIONED_UNET
        | {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        },
        PROMPT | {"sample": IMAGE},
    ),
    "unet/sdxl": Recipe(
        "UNet2DConditionModel",
        CONDITIONED_UNET
        | {
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": (1, 2),
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 12 + 6 * 8,
        },
        PROMPT
        | {
            "sample": IMAGE,
            "added_cond_kwargs": {"text_embeds": POOLED, "time_ids": torch.Size([1, 6])},
        },
    ),
    "unet/spatio_temporal": Recipe(
        "UNetSpatioTemporalConditionModel",
        UNET
        | {
            "in_channels": 4,
            "down_block_types": ("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
            "up_block_types": ("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
            "cross_attention_dim": 24,
            "num_attention_heads": 2,
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 3 * 8,
        },
        PROMPT | {"sample": FRAMES, "added_time_ids": torch.Size([1, 3])},
    ),
}

ARCHITECTURES = sorted(RECIPES)

# Every architecture here builds, and runs in both dtypes.
UNBUILT = {}
NO_BF16 = {}


def auto_class(architecture):
    return getattr(diffusers, RECIPES[architecture].class_name)


def build(architecture):
    """Returns the same fp32 model, in eval mode, on every call."""
    return build_perturbed(lambda: auto_class(architecture)(**RECIPES[architecture].config))


def run(model):
    """Returns the outputs of one forward."""
    inputs = _materialize(_recipe_of(model).inputs, model, torch.Generator().manual_seed(0))
    with torch.no_grad():
        sample = model(**inputs, return_dict=False)[0]
    return sample if isinstance(sample, list) else [sample]


def _recipe_of(model):
    if isinstance(model, diffusers.UNet2DConditionModel):
        return RECIPES["unet/sdxl" if model.config.addition_embed_type else "unet/sd"]
    class_names = {base.__name__ for base in type(model).__mro__}
    return next(recipe for recipe in RECIPES.values() if recipe.class_name in class_names)


def _materialize(value, model, generator):
    if isinstance(value, torch.Size):
        return torch.randn(value, generator=generator).to(model.device, model.dtype)
    if isinstance(value, torch.Tensor):
        dtype = model.dtype if value.is_floating_point() else value.dtype
        return value.to(model.device, dtype, copy=True)
    if isinstance(value, dict):
        return {name: _materialize(item, model, generator) for name, item in value.items()}
    if isinstance(value, list):
        return [_materialize(item, model, generator) for item in value]
    return value
