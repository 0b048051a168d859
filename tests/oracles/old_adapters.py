"""Has the installed transformers and peft save bases, adapters and their merges: python old_adapters.py FOLDER

Each case gets a folder with `base`, `adapter` and `merged`. It is run with transformers 4.
"""

import sys
from pathlib import Path

import torch
import transformers as tf

from tests.support.bases import tuned

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 101,
    "pad_token_id": 0,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ALL = {"target_modules": "all-linear"}


def llava():
    config = tf.LlavaConfig(tf.CLIPVisionConfig(**VISION), tf.LlamaConfig(**TEXT))
    return tf.LlavaForConditionalGeneration(config)


def gemma3():
    config = tf.Gemma3Config(TEXT | {"head_dim": 8}, VISION, mm_tokens_per_image=4)
    return tf.Gemma3ForConditionalGeneration(config)


def qwen2_vl():
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    rope = {"type": "mrope", "mrope_section": [1, 1, 2]}
    config = tf.Qwen2VLConfig(vision_config=vision, rope_scaling=rope, **TEXT)
    return tf.Qwen2VLForConditionalGeneration(config)


def mixtral():
    return tf.MixtralForCausalLM(tf.MixtralConfig(**TEXT, num_local_experts=4))


def qwen2_moe():
    config = tf.Qwen2MoeConfig(**TEXT, **EXPERTS, shared_expert_intermediate_size=8)
    return tf.Qwen2MoeForCausalLM(config)


CASES = {
    "llava": (llava, {"modules_to_save": ["multi_modal_projector"], "target_modules": ["v_proj"]}),
    "gemma3": (gemma3, ALL),
    "qwen2_vl": (qwen2_vl, ALL | {"alpha_pattern": {"^visual.blocks.1.attn.qkv": 50}}),
    "mixtral": (mixtral, ALL | {"alpha_pattern": {"experts.2.w3": 50}}),
    "mixtral-all": (mixtral, ALL),
    "mixtral-w1": (mixtral, {"target_modules": ["1.w1"], "modules_to_save": ["gate"]}),
    "qwen2_moe": (qwen2_moe, ALL),
    "neox": (
        lambda: tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**TEXT)),
        {"target_modules": ["query_key_value"], "modules_to_save": ["embed_out"]},
    ),
    "vit": (
        lambda: tf.ViTForImageClassification(tf.ViTConfig(**VISION)),
        {"target_modules": ["query", "value", "dense"], "modules_to_save": ["classifier"]},
    ),
    "llama-qa": (
        lambda: tf.LlamaForQuestionAnswering(tf.LlamaConfig(**TEXT)),
        {"task_type": "QUESTION_ANS"},
    ),
}

if __name__ == "__main__":
    for name, (build, settings) in CASES.items():
        torch.manual_seed(0)
        folder, model = Path(sys.argv[1], name), build()
        model.save_pretrained(folder / "base")
        model = tuned(model, folder / "adapter", **settings)
        model.merge_and_unload().save_pretrained(folder / "merged")
