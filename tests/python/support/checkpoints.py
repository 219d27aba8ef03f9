"""Makes tiny checkpoints that are quantised as real ones are. Each function saves one."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}


def llama(folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(hidden_size=128, intermediate_size=256, **SIZES)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def _rewrite(folder, ending, quantise, **config):
    """Rewrites the weights. `quantise` returns a weight's replacements, by their names' suffix."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(ending)]:
        tensors |= {name + more: each for more, each in quantise(tensors.pop(name)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))


def fp8(folder, seed=0):
    def quantise(weight):
        scales = torch.rand([size // 64 for size in weight.shape]) / 100
        return {"": (weight * 100).to(torch.float8_e4m3fn), "_scale_inv": scales}

    llama(folder, seed)
    _rewrite(folder, "proj.weight", quantise, quant_method="fp8", weight_block_size=[64, 64])


def bitnet(folder, seed=0):
    def quantise(weight):
        codes = torch.randint(255, (weight.shape[0] // 4, weight.shape[1]), dtype=torch.uint8)
        return {"": codes, "_scale": torch.rand(1).bfloat16() + 20}

    llama(folder, seed)
    _rewrite(folder, "proj.weight", quantise, quant_method="bitnet")


def mxfp4(folder, seed=0):
    def quantise(weight):
        groups = weight.shape[0], weight.shape[2], weight.shape[1] // 32
        return {
            "_blocks": torch.randint(255, (*groups, 16), dtype=torch.uint8),
            "_scales": torch.randint(118, 122, groups, dtype=torch.uint8),
        }

    torch.manual_seed(seed)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    config = transformers.GptOssConfig(hidden_size=64, intermediate_size=64, **experts, **SIZES)
    transformers.GptOssForCausalLM(config).bfloat16().save_pretrained(folder)
    _rewrite(folder, ("gate_up_proj", "down_proj"), quantise, quant_method="mxfp4")


def _by_library(folder, config):
    llama(folder / "plain")
    kind = transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder / "plain", quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)


def torchao_int8(folder):
    from torchao.quantization import Int8WeightOnlyConfig

    _by_library(folder, transformers.TorchAoConfig(Int8WeightOnlyConfig()))


def bitsandbytes_nf4(folder):
    _by_library(
        folder, transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    )


def bitsandbytes_int8(folder):
    _by_library(folder, transformers.BitsAndBytesConfig(load_in_8bit=True))
