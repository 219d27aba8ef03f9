"""Builds a tiny model of every causal, sequence-to-sequence, masked and image-text architecture.

An architecture's id is its kind and its model type, such as "causal/llama". Set
HF_HUB_OFFLINE=1 before importing transformers, or importing GPT-Neo asks the hub for kernels.
"""

import torch
import transformers
from tiny_configs import tiny_config
from tiny_inputs import inputs_for, takes_image
from tiny_weights import build_perturbed
from transformers.models.auto import modeling_auto

__all__ = [
    "ARCHITECTURES",
    "NO_BF16",
    "NO_GENERATE",
    "UNBUILT",
    "auto_class",
    "build",
    "run",
    "takes_image",
]

KINDS = {
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (
        "AutoModelForSeq2SeqLM",
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
    "masked": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "image-text": (
        "AutoModelForImageTextToText",
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
}

# This list includes the architectures in UNBUILT.
ARCHITECTURES = sorted(f"{kind}/{name}" for kind, (_, names) in KINDS.items() for name in names)

# No tiny model of these can be built, saved, reloaded and run.
UNBUILT = {
    "causal/emu3": "the auto class loads neither its own nor an image-text checkpoint",
    "causal/gemma3n": "its vision tower needs timm",
    "causal/musicgen": "the auto class gives the whole model's config to the decoder",
    "causal/musicgen_melody": "the auto class gives the whole model's config to the decoder",
    "image-text/evolla": "the auto class does not recognise its own config",
    "image-text/fast_vlm": "its vision tower needs timm",
    "image-text/gemma3n": "its vision tower needs timm",
    "image-text/perception_lm": "its vision tower needs timm",
    "image-text/shieldgemma2": "it saves its weights under names that it does not load",
}

# Transformers itself runs these in fp32 but not in bf16.
NO_BF16 = {
    "causal/reformer": "its layer norm gets fp32 input with bf16 weights",
    "causal/xlnet": "an einsum mixes fp32 and bf16",
    "masked/fnet": "the FFT does not take bf16",
    "masked/mra": "its attention hands fp32 to a bf16 linear layer",
    "masked/reformer": "its layer norm gets fp32 input with bf16 weights",
}

# Transformers itself runs the forward of these but not `generate`, so `run` leaves it out.
NO_GENERATE = {
    "causal/gemma4_assistant": "it only drafts tokens for another model",
    "causal/gemma4_unified_assistant": "it only drafts tokens for another model",
}

# The auto class of these loads the language model out of an image-text checkpoint, and cannot load
# what that language model saves. So `build` returns the image-text model.
SAVED_AS_IMAGE_TEXT = {"causal/mllama"}

NEW_TOKENS = 3
GREEDY = {
    "min_new_tokens": NEW_TOKENS,
    "max_new_tokens": NEW_TOKENS,
    "do_sample": False,
    "num_beams": 1,
    "decoder_start_token_id": 21,
    "return_dict_in_generate": True,
    "output_logits": True,
}


def auto_class(architecture):
    return getattr(transformers, KINDS[architecture.split("/")[0]][0])


def build(architecture):
    """Returns the same fp32 model, in eval mode, on every call."""
    kind, model_type = architecture.split("/")

    def construct():
        config = tiny_config(model_type)
        if kind == "causal" and hasattr(config, "is_decoder"):
            config.is_decoder = True
        if architecture in SAVED_AS_IMAGE_TEXT:
            return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        return auto_class(architecture).from_config(config, dtype=torch.float32)

    return build_perturbed(construct)


def run(model):
    """Returns the forward's logits, then the sequences and the logits of three greedy tokens."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        # Some models draw random numbers in eval mode too, such as Reformer for its hashes.
        torch.manual_seed(0)
        outputs = [model(**inputs_for(model)).logits]
        if _generates(model):
            generated = model.generate(**inputs_for(model, NEW_TOKENS), **GREEDY)
            outputs += [generated.sequences, *(generated.logits or ())]
    return outputs


def _generates(model):
    class_names = {base.__name__ for base in type(model).__mro__}
    for architecture in NO_GENERATE:
        kind, model_type = architecture.split("/")
        if KINDS[kind][1].get(model_type) in class_names:
            return False
    return model.can_generate()
