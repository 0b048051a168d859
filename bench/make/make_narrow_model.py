"""python make_narrow_model.py OUT MODEL_TYPE LAYERS: a large model's names, with tiny tensors."""

import sys

import transformers

out, model_type, layers = sys.argv[1:]
narrow = {"hidden_size": 32, "intermediate_size": 32}
text = {**narrow, "num_hidden_layers": int(layers), "vocab_size": 64, "head_dim": 8}
text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 8}
config = transformers.AutoConfig.for_model(model_type)
if "vision_config" in config.sub_configs:
    vision = {**narrow, "num_hidden_layers": 27, "num_attention_heads": 4, "out_hidden_size": 32}
    config = type(config)(text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config)
else:
    model = transformers.AutoModelForCausalLM.from_config(type(config)(**text))
model.save_pretrained(out)
