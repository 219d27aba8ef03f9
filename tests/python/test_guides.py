"""Follows each guide from top to bottom, with its own programs and on real models."""

from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from guides import follow
from hub import SMOLLM2, downloaded

GUIDES = Path(__file__).parents[2] / "docs/guides"
STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"


def save_tiny_stable_diffusion(folder):
    torch.manual_seed(0)
    words = ["<|startoftext|>", "<|endoftext|>", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {word: number for number, word in enumerate(words)}
    text = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[32]),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(vocabulary, merges=[], model_max_length=77),
        unet=diffusers.UNet2DConditionModel(
            sample_size=32, block_out_channels=[32] * 4, layers_per_block=1, cross_attention_dim=32
        ),
        scheduler=diffusers.PNDMScheduler(steps_offset=1, skip_prk_steps=True),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


@pytest.mark.parametrize("name", sorted(path.stem for path in GUIDES.glob("*.md")))
def test_a_guide_prints_what_it_shows(name, tmp_path):
    page = (GUIDES / f"{name}.md").read_text()
    downloaded(SMOLLM2)
    if STABLE_DIFFUSION in page:
        # A folder of this name is taken before the hub's model, which is gigabytes.
        save_tiny_stable_diffusion(tmp_path / STABLE_DIFFUSION)
    printed = follow(page, tmp_path)
    # diffusers itself passes huggingface_hub an argument that is deprecated.
    lines = [line for line in printed.splitlines() if "`local_dir_use_symlinks`" not in line]
    assert [line for line in lines if "deprecat" in line.lower()] == []
