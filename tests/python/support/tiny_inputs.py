"""Makes fixed inputs for the tiny transformers models, with an image for those that take one."""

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
GRID = torch.tensor([[SIDE, SIDE]])
POSITIONS = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))[None]


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def pixels(shape, **others):
    return {"pixel_values": shape, **others}


# This says how many placeholders an image takes in the prompt. The default is one for each patch,
# or one for every four in a model that takes a grid.
PLACEHOLDERS = {
    model_type: count
    for count, model_types in {
        0: "blip git idefics kosmos-2 kosmos-2.5 pix2struct pp_formulanet udop"
        " vision-encoder-decoder",
        1: "got_ocr2 granite_docling minicpmv4_6 minicpmv4_7 mllama modernvbert pp_chart2table"
        " step3p7 ultravbert",
        3: "unlimited_ocr",
        4: "aria aya_vision blip-2 cohere2_vision diffusion_gemma gemma3 gemma4 gemma4_unified"
        " idefics2 idefics3 inkling_mm_model instructblip instructblipvideo internvl lfm2_vl"
        " lighton_ocr llama4 minicpm_ocr mistral3 mistral_large4 molmo2 molmo3 nemotron_h_omni"
        " qianfan_ocr shieldgemma2 smolvlm t5gemma2",
        5: "florence2",
        6: "hy_v4_vl",
        8: "hunyuan_vl",
        10: "granite4_vision",
        36: "llava_next llava_next_video llava_onevision",
        64: "apertus1p5 chameleon",
        72: "emu3",
        145: "deepseek_ocr2",
    }.items()
    for model_type in model_types.split()
}

# Each patch comes with its row and column, and the tiny patch width is 32.
NUMBERED_PATCHES = torch.cat(
    [POSITIONS + 1, torch.linspace(-1, 1, PATCHES * 32).view(1, -1, 32)], dim=-1
)
NO_PROMPT = {"input_ids": None, "attention_mask": None}
KOSMOS = {"image_embeds_position_mask": torch.tensor([[0, 1, 1, 1, 1, 0, 0, 0]])}
MINICPM = pixels(torch.Size([1, 3, PATCH_SIZE, PATCHES * PATCH_SIZE]), target_sizes=GRID)
MOLMO = pixels(
    FLAT_PATCHES,
    image_token_pooling=torch.arange(PATCHES).view(4, 4),
    image_grids=torch.tensor([[2, 2, 0, 0]]),
)
INKLING = pixels(torch.Size([4, 8, 8, 3]), image_grid_thw=torch.tensor([[1, 2, 2]]))
ASSISTANT = {
    "inputs_embeds": torch.Size([1, 1, 64]),
    "shared_kv_states": {
        "sliding_attention": (torch.Size([1, 1, 4, 16]),) * 2,
        "full_attention": (torch.Size([1, 1, 4, 32]),) * 2,
    },
}

# These inputs replace or add to those that follow from the forward's signature. None removes an
# input.
SPECIAL_INPUTS = {
    "deepseek_vl_hybrid": {"high_res_pixel_values": IMAGE},
    "diffusion_gemma": pixels(FLAT_PATCHES, image_position_ids=POSITIONS),
    "fuyu": pixels(None, image_patches=FLAT_PATCHES),
    "gemma4": pixels(FLAT_PATCHES, image_position_ids=POSITIONS),
    "gemma4_assistant": NO_PROMPT | ASSISTANT,
    "gemma4_unified": pixels(
        torch.Size([1, 4, 4 * PATCH_VALUES]), image_position_ids=POSITIONS[:, :4]
    ),
    "gemma4_unified_assistant": NO_PROMPT | ASSISTANT,
    "granite4_vision": pixels(TWO_TILES),
    "granite_docling": pixels(TILES, pixel_attention_mask=ones(1, 1).bool()),
    "idefics": pixels(TILES, image_attention_mask=ones(1, len(TEXT), 1)),
    "idefics2": pixels(TILES),
    "idefics3": pixels(TILES),
    "inkling2": INKLING,
    "inkling2_loop": INKLING,
    "inkling_mm_model": pixels(torch.Size([4, 2, PATCH_SIZE, PATCH_SIZE, 3])),
    "instructblip": {"qformer_input_ids": torch.tensor([TEXT])},
    "instructblipvideo": pixels(TILES, qformer_input_ids=torch.tensor([TEXT])),
    "kimi_k25": pixels(SQUARE_PATCHES),
    "kosmos-2": KOSMOS,
    "kosmos-2.5": KOSMOS | {"flattened_patches": NUMBERED_PATCHES},
    "lfm2_vl": pixels(FLAT_PATCHES, spatial_shapes=GRID, pixel_attention_mask=ones(1, PATCHES)),
    "llava": {"image_sizes": None},
    "llava_next": pixels(TWO_TILES),
    "llava_next_video": pixels(TWO_TILES),
    "llava_onevision": pixels(TWO_TILES),
    "minicpm_ocr": MINICPM,
    "minicpmv4_6": MINICPM,
    "minicpmv4_7": MINICPM,
    "mllama": pixels(
        torch.Size([1, 1, 4, *IMAGE[1:]]),
        aspect_ratio_ids=ones(1, 1),
        aspect_ratio_mask=ones(1, 1, 4),
        cross_attention_mask=ones(1, len(TEXT) + 1, 1, 4),
    ),
    "modernvbert": pixels(TILES),
    "molmo2": MOLMO,
    "molmo3": MOLMO | {"image_position_ids": torch.nn.functional.pad(POSITIONS, (1, 0))},
    "nemotron_h_omni": pixels(FLAT_PATCHES[1:], image_grid_hw=GRID),
    "neomme": pixels(FLAT_PATCHES[1:]),
    "paddleocr_vl": pixels(SQUARE_PATCHES),
    "pi0": pixels(
        TILES,
        pixel_attention_mask=ones(1, 1).bool(),
        state=torch.Size([1, 32]),
        timestep=torch.tensor([0.5]),
    ),
    "pi05": pixels(TILES, pixel_attention_mask=ones(1, 1).bool(), timestep=torch.tensor([0.5])),
    "pix2struct": NO_PROMPT | {"flattened_patches": NUMBERED_PATCHES},
    "pp_formulanet": NO_PROMPT,
    "smolvlm": pixels(TILES),
    "udop": {"bbox": torch.linspace(0, 0.9, len(TEXT) * 4).view(1, -1, 4)},
    "ultravbert": pixels(TILES),
    "video_llama_3": {"image_merge_sizes": torch.tensor([2])},
    "video_llava": pixels(None, pixel_values_images=IMAGE),
    "vision-encoder-decoder": NO_PROMPT,
}


def takes_image(model):
    """Returns whether `inputs_for` gives this model an image."""
    offered = _parameters(model) | set(SPECIAL_INPUTS.get(model.config.model_type, ()))
    names = {"pixel_values", "flattened_patches"} & offered
    return bool(names) and getattr(model.config, "vision_config", True) is not None


def inputs_for(model, new_tokens=0):
    """Returns the inputs of the forward, or of a `generate` that adds `new_tokens`."""
    config, parameters = model.config, _parameters(model)
    tokens, inputs = TEXT, {}
    if takes_image(model):
        gridded = "image_grid_thw" in parameters
        count = PLACEHOLDERS.get(config.model_type, PATCHES // 4 if gridded else PATCHES)
        image = [_image_token(config)] * count if count else []
        start, end = TEXT[1:3]
        if config.model_type == "ovis2_5":
            start, end = config.image_start_token_id, config.image_end_token_id
        tokens = [TEXT[0], start, *image, end, *TEXT[3:]]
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
    if "decoder_input_ids" in parameters and not getattr(
        config, "use_decoder_only_language_model", False
    ):
        inputs["decoder_input_ids"] = torch.tensor([[21, 22, 23, 24]])
    if config.model_type == "voxtral_realtime":
        # This model needs eight frames of audio for each token, generated ones included.
        inputs["input_features"] = torch.Size([1, 128, 8 * (len(tokens) + new_tokens)])
    inputs |= SPECIAL_INPUTS.get(config.model_type, {})
    generator = torch.Generator().manual_seed(0)
    return {
        name: _materialize(value, model, generator)
        for name, value in inputs.items()
        if value is not None
    }


def _parameters(model):
    return set(inspect.signature(type(model).forward).parameters)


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
