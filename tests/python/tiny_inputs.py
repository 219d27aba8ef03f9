"""Fixed inputs for the tiny transformers models, with an image for those that take one."""

import inspect

import torch
from tiny_configs import IMAGE_SIZE, PATCH_SIZE

SIDE = IMAGE_SIZE // PATCH_SIZE
PATCHES = SIDE * SIDE
PATCH_VALUES = 3 * PATCH_SIZE * PATCH_SIZE
TEXT = list(range(11, 19))

# A shape among the inputs stands for noise of that shape in the model's dtype.
IMAGE = torch.Size([1, 3, IMAGE_SIZE, IMAGE_SIZE])
TILES = torch.Size([1, 1, 3, IMAGE_SIZE, IMAGE_SIZE])
TWO_TILES = torch.Size([1, 2, 3, IMAGE_SIZE, IMAGE_SIZE])
FLAT_PATCHES = torch.Size([1, PATCHES, PATCH_VALUES])
SQUARE_PATCHES = torch.Size([PATCHES, 3, PATCH_SIZE, PATCH_SIZE])
POSITIONS = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))[None]


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def pixels(shape, **others):
    return {"pixel_values": shape, **others}


# These models take text alone.
TEXT_ONLY = set()

# How many placeholders an image takes in the prompt, where that is not one for each patch, or one
# for every four in a model that takes a grid.
PLACEHOLDERS = {
    model_type: count
    for count, model_types in {
        0: "blip git idefics kosmos-2 kosmos-2.5 pix2struct pp_formulanet udop vision-encoder-decoder",
        1: "mllama",
        4: "aya_vision blip-2 cohere2_vision gemma3 idefics2 idefics3 instructblip internvl lfm2_vl"
        " lighton_ocr llama4 mistral3 mistral_large4 qianfan_ocr shieldgemma2 smolvlm t5gemma2",
    }.items()
    for model_type in model_types.split()
}

# The inputs that replace or add to those that follow from the forward's signature.
SPECIAL_INPUTS = {
    "deepseek_vl_hybrid": {"high_res_pixel_values": IMAGE},
    "fuyu": pixels(None, image_patches=FLAT_PATCHES),
    "gemma4": pixels(FLAT_PATCHES, image_position_ids=POSITIONS),
    "gemma4_unified": pixels(FLAT_PATCHES, image_position_ids=POSITIONS),
    "granite4_vision": pixels(TWO_TILES),
    "granite_docling": pixels(TILES),
    "idefics": pixels(TILES, image_attention_mask=ones(1, len(TEXT), 1)),
    "idefics2": pixels(TILES),
    "idefics3": pixels(TILES),
    "instructblip": {"qformer_input_ids": torch.tensor([TEXT])},
    "instructblipvideo": pixels(TILES, qformer_input_ids=torch.tensor([TEXT])),
    "kosmos-2": {"image_embeds_position_mask": torch.tensor([[0, 1, 1, 1, 1, 0, 0, 0]])},
    "kosmos-2.5": {
        "flattened_patches": torch.cat(
            [POSITIONS + 1.0, torch.linspace(-1, 1, PATCHES * 32).view(1, PATCHES, 32)], dim=-1
        ),
        "image_embeds_position_mask": torch.tensor([[0, 1, 1, 1, 1, 0, 0, 0]]),
    },
    "lfm2_vl": pixels(
        FLAT_PATCHES,
        spatial_shapes=torch.tensor([[SIDE, SIDE]]),
        pixel_attention_mask=ones(1, PATCHES),
    ),
    "llava_next": pixels(TWO_TILES),
    "llava_next_video": pixels(TWO_TILES),
    "llava_onevision": pixels(TWO_TILES),
    "mllama": pixels(
        torch.Size([1, 1, 4, *IMAGE[1:]]),
        aspect_ratio_ids=ones(1, 1),
        aspect_ratio_mask=ones(1, 1, 4),
        cross_attention_mask=ones(1, len(TEXT) + 1, 1, 4),
    ),
    "paddleocr_vl": pixels(SQUARE_PATCHES),
    "pi0": pixels(
        TILES,
        pixel_attention_mask=ones(1, 1).bool(),
        state=torch.Size([1, 32]),
        timestep=torch.tensor([0.5]),
    ),
    "pi05": pixels(TILES, pixel_attention_mask=ones(1, 1).bool(), timestep=torch.tensor([0.5])),
    "pix2struct": {
        "flattened_patches": torch.cat(
            [POSITIONS + 1.0, torch.linspace(-1, 1, PATCHES * 32).view(1, PATCHES, 32)], dim=-1
        ),
        "input_ids": None,
        "attention_mask": None,
    },
    "pp_formulanet": {"input_ids": None, "attention_mask": None},
    "smolvlm": pixels(TILES),
    "udop": {"bbox": torch.linspace(0, 0.9, len(TEXT) * 4).view(1, -1, 4)},
    "video_llama_3": {"image_merge_sizes": torch.tensor([2])},
    "vision-encoder-decoder": {"input_ids": None, "attention_mask": None},
    "voxtral_realtime": {"input_features": torch.Size([1, 128, 8 * len(TEXT)])},
}


def takes_image(model):
    """Returns whether `inputs_for` gives this model an image."""
    names = {"pixel_values", "flattened_patches"} & _parameters(model)
    return bool(names) and model.config.model_type not in TEXT_ONLY and _sees(model.config)


def inputs_for(model):
    """Returns the arguments that the forward and `generate` share."""
    config, parameters = model.config, _parameters(model)
    tokens, inputs = TEXT, {}
    if takes_image(model):
        gridded = "image_grid_thw" in parameters
        count = PLACEHOLDERS.get(config.model_type, PATCHES // 4 if gridded else PATCHES)
        image = [_image_token(config)] * count if count else []
        tokens = [*TEXT[:2], *image, *TEXT[2:]]
        marks = torch.tensor([[int(token in image) for token in tokens]])
        offered = {
            "pixel_values": _patch_rows(config.vision_config) if gridded else IMAGE,
            "image_grid_thw": torch.tensor([[1, SIDE, SIDE]]),
            "image_sizes": torch.tensor([[IMAGE_SIZE, IMAGE_SIZE]]),
            "mm_token_type_ids": marks,
            "token_type_ids": marks,
        }
        inputs = {name: value for name, value in offered.items() if name in parameters}
    inputs |= {"input_ids": torch.tensor([tokens]), "attention_mask": ones(1, len(tokens))}
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = torch.tensor([[21, 22, 23, 24]])
    inputs |= SPECIAL_INPUTS.get(config.model_type, {})
    generator = torch.Generator().manual_seed(0)
    return {
        name: _materialize(value, model, generator)
        for name, value in inputs.items()
        if value is not None
    }


def _parameters(model):
    return set(inspect.signature(type(model).forward).parameters)


def _sees(config):
    return getattr(config, "vision_config", True) is not None


def _image_token(config):
    config = getattr(config, "vlm_config", config)
    if getattr(config, "vocabulary_map", None):
        return config.vocabulary_map["<image>"]
    names = ("image_token_id", "image_token_index", "image_patch_id", "video_token_id")
    return next(token for name in names if (token := getattr(config, name, None)) is not None)


def _patch_rows(config):
    frames = getattr(config, "temporal_patch_size", getattr(config, "patch_temporal", 1))
    return torch.Size([PATCHES, frames * PATCH_VALUES])


def _materialize(value, model, generator):
    if isinstance(value, dict):
        return {name: _materialize(item, model, generator) for name, item in value.items()}
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple(_materialize(item, model, generator) for item in value)
    if isinstance(value, torch.Size):
        value = torch.randn(value, generator=generator)
    dtype = model.dtype if value.is_floating_point() else value.dtype
    return value.to(model.device, dtype, copy=True)
