"""Shrinks the default configuration of a transformers architecture by rules on attribute names."""

import copy
import dataclasses
import re

import transformers
from tiny_overrides import OVERRIDES

VOCABULARY = 256
FIRST_SPECIAL_TOKEN = 200
IMAGE_SIZE = 16
PATCH_SIZE = 4

DEPTH = (
    r"(.*_)?(num_hidden|num|n|encoder|decoder)_layers|n_layer|depth|layers|num_blocks"
    r"|num_global_layers|resampler_depth"
)

# An integer attribute is capped by the first pattern that matches its whole name.
CAPS = {
    DEPTH: 2,
    r"type_vocab_size|additional_vocab_size": 8,
    r".*vocab_size(_per_layer_input|_base)?|codebook_size|num_embeddings": VOCABULARY,
    r"(.*_)?(kv|key_value)_heads|num_query_groups": 1,
    r"mamba_(n|num)_heads": 4,
    r"(.*_)?heads?": 2,
    r"qk_(no|ro)pe_head_dim|rotary_dim|(.*_)?state_size|mamba_d_state": 8,
    r".*head_dim|.*d_head|.*dim_head|d_kv|kv_channels|attention_head_size": 16,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input": 16,
    r".*(moe|expert|shared).*_(size|dim)": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|n_inner|mlp_dim": 48,
    r"feed_forward_size|hidden_dim": 48,
    r".*hidden_(size|dim)|.*embed(ding)?_(dim|size)|d_model|n_embd|dim|emb_dim|lru_width": 32,
    r"hidden_size_global|codebook_dim|latent_channels|output_proj_dims": 32,
    r"projection_dim|word_embed_proj_dim|.*(in|out)(put)?_channels?|projector_(in|out)put_dim": 32,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r".*num_experts|num_local_experts|n_routed_experts|zero_expert_num": 4,
    r"n_groups?|num_expert_group|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    r"num_dense_layers": 1,
    r"max_.*pos(ition)?_emb(eddings)?|n_positions|n_ctx|max_seq_len": 256,
    r"max_(source|target)_positions": 256,
    r"(mamba_)?chunk_size|index_topk": 8,
    r"image_size|max_(image|img)_size": IMAGE_SIZE,
    r"position_embedding_size|mm_posemb_size|num_position_embeddings": 64,
    r"patch_size": PATCH_SIZE,
    r"num_query_tokens|resampler_n(um)?_latents|latent_query_num|mm_tokens_per_image": 4,
}

# These are capped even where the configuration would derive them from other attributes.
NEVER_DERIVED = r".*head_dim|.*vocab_size.*|.*intermediate_size"

# Some defaults leave these unset although the model needs them.
REQUIRED = (
    r"(indexer_)?head_dim|num_experts(_per_tok)?|(n_routed|top_k)_experts"
    r"|(moe|expert)_intermediate_size"
)

TOKEN = r".*_token_(id|index)|.*_(start|end|newline|(sub)?patch|loc|mask|res)_id"


def tiny_config(model_type):
    return _shrink(transformers.CONFIG_MAPPING[model_type], None, {}, {})


def _shrink(config_class, default, overrides, tokens):
    """Returns a tiny form of `default`. What the class derives is left for it to derive again."""
    overrides = copy.deepcopy(OVERRIDES.get(config_class.model_type, {}) | overrides)
    if default is None:
        default = config_class(**overrides.pop("start_from", {}))
    values = vars(default)
    values = values | {
        alias: values[name] for alias, name in config_class.attribute_map.items() if name in values
    }
    fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    arguments = {}
    for name, value in values.items():
        if name not in fields or name in config_class.sub_configs:
            continue
        derived = fields[name] in (None, "auto")
        if re.fullmatch(TOKEN, name):
            arguments[name] = _token(value, tokens)
        elif name == "deepstack_visual_indexes":
            arguments[name] = [0, 1]
        elif value is None and re.fullmatch(REQUIRED, name):
            arguments[name] = _cap(name, 1024)
        elif type(value) is int:
            if not derived or re.fullmatch(NEVER_DERIVED, name):
                arguments[name] = _cap(name, value)
        elif value != fields[name] and not derived:
            arguments[name] = copy.deepcopy(value)
    heads = values.get("num_attention_heads")
    if "num_key_value_heads" in fields and heads and values.get("num_key_value_heads") == heads:
        arguments["num_key_value_heads"] = _cap("num_attention_heads", heads)
    arguments.update(_one_layer_of_each_kind(values, fields, overrides))
    for name, sub_class in config_class.sub_configs.items():
        sub_default = values.get(name)
        if sub_default is not None:
            sub_class = type(sub_default)
        elif name not in overrides:
            continue
        arguments[name] = _shrink(sub_class, sub_default, overrides.pop(name, {}), tokens).to_dict()
    return config_class(**arguments | overrides)


def _cap(name, value):
    return min(value, next((cap for key, cap in CAPS.items() if re.fullmatch(key, name)), value))


def _token(value, tokens):
    """Moves a special token into the tiny vocabulary. Equal tokens stay equal, and others apart."""
    if isinstance(value, list | tuple):
        return [_token(item, tokens) for item in value]
    if value is None or value < 10:
        return value
    return tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(tokens))


def _one_layer_of_each_kind(values, fields, overrides):
    """Cuts the lists that describe each layer down to the first layer of each kind."""
    name = next((name for name in ("num_hidden_layers", "num_layers") if name in values), None)
    if name is None or name in overrides:
        return {}
    depth = values[name]
    lists = {
        key: value
        for key, value in values.items()
        if key in fields and isinstance(value, list | tuple) and len(value) == depth > 3
    }
    if not lists:
        return {}
    names = [value for value in lists.values() if isinstance(value[0], str)]
    kinds = [tuple(value[layer] for value in names) for layer in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    if len(kept) < 2:
        kept = [0, 1]
    return {key: [value[layer] for layer in kept] for key, value in lists.items()} | {
        name: len(kept)
    }
