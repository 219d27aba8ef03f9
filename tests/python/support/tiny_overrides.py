"""Corrects what the rules of `tiny_configs` get wrong, by model type or by architecture id.

An entry also applies where its model type is a sub-configuration of another model. A nested dict
overrides a sub-configuration, and adds it if it is optional. "start_from" holds the arguments
without which a class cannot make its default configuration.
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
PLE = {"ple_layer_ids": [1], "split_ngram_parts": 2, "eos_token_id": 2}
OMNI = {"vision_start_token_id": 250}
ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0} | layers(
    SLIDING, FULL
)
VIBEVOICE = {"num_filters": 4, "depths": [2, 2, 2], "downsampling_ratios": [2, 2]}

OVERRIDES = {
    "apertus1p5": vision(**QUANTIZER, codebook_size=16)
    | {"image_token_offset": 100, "audio_token_offset": 116}
    | {"audio_config": {"codebook_size": 16, "num_filters": 4}},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": BLIP,
    "blt": {
        "encoder_hash_byte_group_vocab": 64,
        "num_hidden_layers": 2,
        "encoder_config": {"num_hidden_layers": 2},
    },
    "chameleon": {
        "vocabulary_map": {"<image>": 250}
        | {f"IMGIMG{'ABCD'[code]}Z": 100 + code for code in range(4)},
        "vq_config": QUANTIZER | {"num_embeddings": 4, "resolution": 16},
    },
    "cohere2_moe": DENSE_THEN_SPARSE,
    "cohere_compass_text": layers(SLIDING, FULL)
    | {"rope_parameters": {kind: multimodal_rope(4, 2, 2) for kind in (SLIDING, FULL)}},
    "cosmos3_edge": text(**MROPE),
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": text(**DENSE_THEN_SPARSE) | vision(**SAM_TOWER),
    "deepseek_vl_hybrid": {"high_res_vision_config": SAM},
    "diffusion_gemma": vision(pooling_kernel_size=2) | {"canvas_length": 4},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    "dots3_note": vision(adapter_in_dim=32, adapter_out_dim=32)
    | {"audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32}},
    "dots3_note_text": {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16,
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 8,
        "swa_v_head_dim": 16,
    },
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
    "flint": {"mlp_only_layers": [0]},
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
    "gemma4": GEMMA4,
    "gemma4_assistant": {"start_from": text(**ASSISTANT)}
    | text(**ASSISTANT, enable_moe_block=False, num_kv_shared_layers=2),
    "gemma4_text": {"enable_moe_block": True, "global_head_dim": 32},
    "gemma4_unified": GEMMA4,
    "gemma4_unified_assistant": text(**layers(SLIDING, FULL), num_kv_shared_layers=2),
    "gemma4_unified_text": {"global_head_dim": 32},
    "glm4v_moe": text(rope_parameters=multimodal_rope(2, 1, 1)),
    "glm4v_text": MROPE,
    "glm5_next": text(index_kpool=2),
    "glm_ocr": text(**MROPE),
    "got_ocr2": vision(**SAM),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": TILED
    | vision(hidden_size=64)
    | {
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0, 1, 0, 1],
        "downsample_rate": "2/4",
    },
    "granite_speech_encoder": {"context_size": 8},
    "granite_speech_plus_encoder": {"context_size": 8},
    "granitemoehybrid": layers(LINEAR, FULL),
    "granitemoeshared": {"shared_intermediate_size": 16},
    "hunyuan_vl": text(rope_parameters=multimodal_rope(2, 2, 2, 2)),
    "hy_v4_vl": text(rope_parameters=multimodal_rope(2, 1, 1)),
    "inkling2_loop": text(
        **layers("hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid_sliding"),
        mlp_layer_types=["dense", "sparse", "sparse", "sparse"],
        n_layers_per_attn_res_block=1,
        loop_layer_index_start=1,
        loop_layer_index_end=3,
    ),
    "inkling_mm_model": vision(num_hidden_layers=4),
    "inkling_text": layers("hybrid_sliding", "hybrid") | DENSE_THEN_SPARSE,
    "instructblip": BLIP,
    "instructblipvideo": {"video_token_index": 250},
    "internvl": SQUARE,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus": {"vq_config": QUANTIZER},
    "kolibri1_1": layers(SLIDING, "indexed_attention", "indexed_attention")
    | {"mlp_only_layers": [0]},
    "led": {"attention_window": 4, "max_encoder_position_embeddings": 128},
    "lfm2": layers("conv", FULL),
    "lfm2_moe": layers("conv", FULL),
    "llama4": vision(intermediate_size=128, vision_output_dim=32),
    "llava_next": TILED,
    "llava_next_video": TILED,
    "llava_onevision": TILED,
    "longcat_flash": {"head_dim": 8},
    "longformer": {"attention_window": 4},
    "mamba2": {"num_heads": 4},
    "minicpm_ocr": MINICPM,
    "minicpmv4_6": MINICPM,
    "minicpmv4_7": MINICPM,
    "minimax_m3_vl_text": layers(FULL, "indexed_attention")
    | DENSE_THEN_SPARSE
    | {"index_block_size": 4, "index_n_heads": 1},
    "mllama": vision(intermediate_layers_indices=[0], vision_output_dim=64)
    | text(num_hidden_layers=3, cross_attention_layers=[1]),
    "molmo2": MOLMO,
    "molmo3": MOLMO | {"point_query_dims": [32, 32, 32], "patch_position_embedding_size": 32},
    "muse_glimmer": {"out_hidden_size": 128},
    "muse_spark": {
        "out_hidden_size": 128,
        "audio_config": {
            "hidden_sizes": [8, 16],
            "patch_sizes": [4, 2],
            "depths": [2, 2],
            "num_hidden_layers": 2,
        },
    },
    "muse_spark_text": DENSE_THEN_SPARSE,
    "nemotron": {"num_key_value_heads": 1},
    "nemotron_h_omni": vision(video_temporal_patch_size=2) | {"image_token_id": 250},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "omniasr": {"audio_config": {"conv_dim": [16] * 7}},
    "paddleocr_vl": text(**MROPE),
    "perceiver": {"d_latents": 32, "num_latents": 4, "num_self_attends_per_block": 2},
    "phi4_multimodal": {"audio_config": {"nemo_conv_channels": 32}},
    "pp_chart2table": vision(**SAM),
    "pp_formulanet": vision(**SAM, post_conv_mid_channels=32),
    "qianfan_ocr": SQUARE,
    "qwen2_5_omni_thinker": OMNI | text(**MROPE),
    "qwen2_5_vl_text": MROPE,
    "qwen2_vl_text": MROPE,
    "qwen3_omni_moe_thinker": OMNI,
    "qwen4_exp_text": PLE
    | {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "qwen4_moe_text": PLE,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "axial_pos_embds_dim": [16, 16],
        "axial_pos_shape": [8, 16],
        "attn_layers": ["local", "lsh"],
    },
    "step3p7": text(sliding_window=4),
    "unlimited_ocr": vision(**SAM_TOWER),
    "vibevoice_acoustic_tokenizer_encoder": VIBEVOICE,
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
}
