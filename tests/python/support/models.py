"""Builds small models to stream: one of our own, and those of transformers and diffusers."""

import diffusers
import torch
import transformers
from torch import nn

NAMES = ["gpt2", "llama", "t5", "flux"]
X = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))


class Stack(nn.Module):
    """A model of unequal blocks, which it can run in any order."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(width, 8))
            for width in (16, 4, 64, 32)
        )

    def forward(self, x, order=(0, 1, 2, 3)):
        x = self.first(x)
        for index in order:
            x = x + self.blocks[index](x)
        return x


def build(name):
    """Builds a model with the same random weights each time, and no dropout."""
    torch.manual_seed(0)
    tiny = {"vocab_size": 60, "bos_token_id": 0, "eos_token_id": 0}
    if name == "gpt2":
        config = transformers.GPT2Config(n_layer=4, n_embd=32, n_head=2, **tiny)
        return transformers.GPT2LMHeadModel(config).eval()
    if name == "llama":
        config = transformers.LlamaConfig(
            num_hidden_layers=3, hidden_size=32, intermediate_size=48, num_attention_heads=2, **tiny
        )
        return transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
    if name == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_heads": 2}
        config = transformers.T5Config(decoder_start_token_id=0, **sizes, **tiny)
        return transformers.T5ForConditionalGeneration(config).eval()
    return diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=3,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=12,
        axes_dims_rope=(2, 2, 4),
    ).eval()


def run(model):
    """Returns the model's output, for the same input each time."""
    numbers = torch.Generator().manual_seed(1)
    if isinstance(model, transformers.PreTrainedModel):
        ids = torch.randint(60, (2, 7), generator=numbers)
        more = {"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {}
        return model(ids, use_cache=False, **more).logits
    shapes = {
        "hidden_states": (2, 6, 4),
        "encoder_hidden_states": (2, 3, 12),
        "pooled_projections": (2, 12),
        "timestep": (2,),
        "img_ids": (6, 3),
        "txt_ids": (3, 3),
    }
    return model(**{name: torch.rand(size, generator=numbers) for name, size in shapes.items()})[0]


def reset(module):
    getattr(module, "reset_parameters", dict)()


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def backward(model):
    run(model).float().square().mean().backward()
