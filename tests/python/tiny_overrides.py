"""What the rules of `tiny_configs` get wrong, by model type or by architecture id.

An entry also applies where its model type is a sub-configuration of another model.
"""


def text(**overrides):
    return {"text_config": overrides}


def vision(**overrides):
    return {"vision_config": overrides}


def multimodal_rope(*sections):
    return {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}


def layers(*kinds, key="layer_types"):
    return {"num_hidden_layers": len(kinds), key: list(kinds)}


LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
MROPE = {"rope_parameters": multimodal_rope(2, 3, 3)}
SHARED_KV = layers(SLIDING, FULL, SLIDING, FULL) | {"num_kv_shared_layers": 2}
ZAMBA = layers(LINEAR, "hybrid", LINEAR, "hybrid", key="layers_block_type")
QUANTIZER = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 2}
MOLMO = vision(image_size=[16, 16]) | {"adapter_config": {"vision_feature_layer": [1, 0]}}
SAM = {"global_attn_indexes": [1], "window_size": 2, "mlp_dim": 48}
SAM_TOWER = {"sam_config": SAM | {"downsample_channels": [16, 32]}}
TILED = {"image_grid_pinpoints": [[16, 16]]}
SQUARE = vision(image_size=[16, 16], patch_size=[4, 4])
BLIP = {"image_token_index": 250}
MINICPM = {"image_token_id": 250, "insert_layer_id": 0} | vision(insert_layer_id=0)
GEMMA4 = vision(pooling_kernel_size=2) | {"audio_config": {}}
OMNI = {"vision_start_token_id": 250}
ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0} | layers(
    SLIDING, FULL
)
VIBEVOICE = {"num_filters": 4, "depths": [2, 2], "downsampling_ratios": [2]}

OVERRIDES = {
    "apertus1p5": vision(**QUANTIZER, codebook_size=16)
    | {"image_token_offset": 100, "audio_token_offset": 116}
    | {"audio_config": {"codebook_size": 16, "num_filters": 4}},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": {
        "vocabulary_map": {"<image>": 250}
        | {f"IMGIMG{'ABCD'[code]}Z": 100 + code for code in range(4)},
        "vq_config": QUANTIZER | {"num_embeddings": 4, "resolution": 16},
    },
    "cohere_compass_text": layers(SLIDING, FULL)
    | {"rope_parameters": {kind: multimodal_rope(4, 2, 2) for kind in (SLIDING, FULL)}},
    "cosmos3_edge": text(**MROPE),
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": text(**DENSE_THEN_SPARSE),
    "diffusion_gemma": {"canvas_length": 4},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    "dots3_note": vision(adapter_in_dim=32, adapter_out_dim=32)
    | {"audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32}},
    "emu3": {
        "vocabulary_map": {"<image>": 250, "<|extra_200|>": 251}
        | {f"<|visual token {code:06}|>": 100 + code for code in range(4)},
        "vq_config": QUANTIZER | {"codebook_size": 4, "attn_resolutions": [1]},
    },
    "ernie4_5_vl_moe": text(
        rope_parameters=multimodal_rope(3, 3, 2), moe_intermediate_size=[24, 16]
    ),
    "esm": {"vocab_size": 64, "pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "florence2": vision(
        depths=[1, 2],
        patch_size=[7, 3],
        patch_stride=[4, 2],
        patch_padding=[3, 1],
        patch_prenorm=[False, True],
        embed_dim=[16, 32],
        num_heads=[2, 2],
        num_groups=[2, 2],
        window_size=2,
    ),
    "gemma3n_text": SHARED_KV | {"intermediate_size": 48},
    "gemma4_assistant": {"start_from": text(**ASSISTANT)}
    | text(**ASSISTANT, enable_moe_block=False),
    "gemma4_text": {"enable_moe_block": True, "global_head_dim": 32},
    "gemma4_unified_assistant": text(**layers(SLIDING, FULL)),
    "gemma4_unified_text": {"global_head_dim": 32},
    "glm4v_moe": text(rope_parameters=multimodal_rope(2, 1, 1)),
    "glm4v_text": MROPE,
    "glm5_next": text(index_kpool=2),
    "glm_ocr": text(**MROPE),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": vision(hidden_size=64)
    | {
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0, 1, 0, 1],
        "downsample_rate": "1/2",
    },
    "granite_speech_encoder": {"context_size": 8},
    "granite_speech_plus_encoder": {"context_size": 8},
    "granitemoehybrid": layers(LINEAR, FULL),
    "hunyuan_vl": text(rope_parameters=multimodal_rope(2, 2, 2, 2)),
    "hy_v4_vl": text(rope_parameters=multimodal_rope(2, 1, 1)),
    "janus": {"vq_config": QUANTIZER},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": layers(SLIDING, "indexed_attention", "indexed_attention")
    | {"mlp_only_layers": [0]},
    "led": {"attention_window": 4, "max_encoder_position_embeddings": 128},
    "lfm2": layers("conv", FULL),
    "lfm2_moe": layers("conv", FULL),
    "longcat_flash": {"head_dim": 8},
    "longformer": {"attention_window": 4},
    "mamba2": {"num_heads": 4},
    "molmo2": MOLMO,
    "molmo3": MOLMO | {"point_query_dims": [16, 16, 16]},
    "muse_spark": {"audio_config": {"hidden_sizes": [8, 8, 16, 16]}},
    "nemotron": {"num_key_value_heads": 1},
    "nemotron_h_omni": vision(video_temporal_patch_size=2) | {"image_token_id": 250},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "paddleocr_vl": text(**MROPE),
    "perceiver": {"d_latents": 32, "num_latents": 4, "num_self_attends_per_block": 2},
    "qwen2_5_omni_thinker": OMNI | text(**MROPE),
    "qwen2_5_vl_text": MROPE,
    "qwen2_vl_text": MROPE,
    "qwen3_omni_moe_thinker": OMNI,
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [1],
        "split_ngram_parts": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "axial_pos_embds_dim": [16, 16],
        "axial_pos_shape": [8, 16],
        "attn_layers": ["local", "lsh"],
    },
    "step3p7": text(sliding_window=4),
    "vibevoice_acoustic_tokenizer_encoder": VIBEVOICE,
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
}
