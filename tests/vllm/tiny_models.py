"""Tiny random models that run on the kernels of `cpu_kernels`, on one rank or two."""

import torch
import transformers

KINDS = ["dense", "moe", "hybrid"]

# These are the arguments of an `LLM` that runs on the stand-ins.
ON_STAND_INS = {
    "enforce_eager": True,
    "dtype": "float32",
    "block_size": 32,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 64 << 20,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}

_SHARED = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # This makes the output depend on the whole prompt.
    "eos_token_id": None,
}

_OWN = {
    "dense": {"model_type": "llama"},
    "moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "hybrid": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "attention_multiplier": 32**-0.5,
        "mamba_n_heads": 8,
        "mamba_n_groups": 1,
        "mamba_d_state": 8,
        "mamba_chunk_size": 32,
    },
}


def build(kind, seed=0, **settings):
    """Returns transformers' model of that kind, with `settings` in its configuration."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**_SHARED | _OWN[kind] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.sub_(6)  # The recurrent state then remembers the whole prompt.
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)  # Each seed's norms differ.
    return model


def reference_tokens(model, prompt, count=8):
    """Returns the tokens that transformers decodes greedily after `prompt`."""
    made = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return made[0, len(prompt) :].tolist()
