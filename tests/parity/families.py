"""A small model of each family, which uses all that the family has. Its sizes fill no vector and divide unevenly."""

import copy

import torch
import transformers

import reference

SIZES = {
    "vocab_size": 256,
    "max_position_embeddings": 80,
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
SECOND_SLIDES = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
SETTINGS = {
    "llama": {"hidden_act": "gelu"},
    "qwen2": SECOND_SLIDES,
    "qwen3": {
        "head_dim": 10,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, "factor": 2.5, "beta_fast": 3.0}
        | {"original_max_position_embeddings": 32},
    },
    "mistral": {"head_dim": 10, "sliding_window": 7},
    "gemma3_text": {
        "head_dim": 10,
        "query_pre_attn_scalar": 7,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0},
        },
    },
    # Records lie on both sides of its original context.
    "phi3": {
        "sliding_window": 11,
        "original_max_position_embeddings": 9,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 30.0, "partial_rotary_factor": 0.7}
        | {"short_factor": [1.1, 1.5], "long_factor": [2.0, 5.0]},
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "head_dim": 10,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 13,
        "norm_topk_prob": True,
    },
    # A record's first token can leave the DeltaNet's norm almost nothing. With the usual epsilon, that magnifies
    # rounding until PyTorch's own gradient norm in fp32 is off by 1e-4.
    "qwen3_5_text": {
        "rms_norm_eps": 1e-2,
        "head_dim": 12,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 6,
        "linear_value_head_dim": 10,
        "rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.5},
    },
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": TOWER | {"image_size": 8, "patch_size": 2}, "mm_tokens_per_image": 4}),
    "mistral3": (
        "mistral",
        {
            "vision_config": TOWER | {"model_type": "pixtral", "image_size": 8, "patch_size": 2},
            "tie_word_embeddings": False,
        },
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
            | {"out_hidden_size": 36, "num_position_embeddings": 4}
        },
    ),
}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | SETTINGS[family] | changes))


def save_model(folder, family, **changes):
    reference.random_model_of(config_of(family, **changes)).save_pretrained(folder)
    return folder


def save_multimodal_model(folder, model_type):
    family, settings = copy.deepcopy(MULTIMODAL[model_type])
    config = transformers.AutoConfig.for_model(model_type, text_config=config_of(family).to_dict(), **settings)
    torch.manual_seed(0)
    reference.perturb(transformers.AutoModelForImageTextToText.from_config(config)).bfloat16().save_pretrained(folder)
    return folder
