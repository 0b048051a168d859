"""Real quantizers write tiny models, and judge what reshard makes of them.

python quantizers.py save OUT MODEL-METHOD ...   writes OUT/MODEL-METHOD
python quantizers.py compare SOURCE RESULT ...   prints, for each result, "same" or what is wrong
python quantizers.py near SOURCE RESULT ...      does so for a result in another dtype
"""

import json
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers as hf

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MODELS = {
    "qwen2": lambda: hf.Qwen2Config(**SIZES),
    "tied": lambda: hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "phi3": lambda: hf.Phi3Config(**SIZES, **TOKENS),
    "moe": lambda: hf.Qwen3MoeConfig(**SIZES, **EXPERTS, num_experts=4),
    "gemma2": lambda: hf.Gemma2Config(**SIZES),
    "neox": lambda: hf.GPTNeoXConfig(**SIZES),
    "gpt2": lambda: hf.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=4, **TOKENS),
    "llava": lambda: hf.LlavaConfig(
        text_config=hf.LlamaConfig(**SIZES),
        vision_config=hf.CLIPVisionConfig(**VISION, image_size=8, patch_size=4),
        image_token_index=63,
    ),
}


def model_class(config):
    is_vlm = hasattr(config, "vision_config")
    return hf.AutoModelForImageTextToText if is_vlm else hf.AutoModelForCausalLM


def on_loading(make_settings):
    def save(plain, folder):
        kind = model_class(hf.AutoConfig.from_pretrained(plain))
        model = kind.from_pretrained(plain, quantization_config=make_settings(), device_map="cpu")
        model.save_pretrained(folder)

    return save


def bitsandbytes(**settings):
    return on_loading(lambda: hf.BitsAndBytesConfig(**settings))


def torchao(name, **settings):
    from torchao import quantization

    return hf.TorchAoConfig(getattr(quantization, name)(**settings))


def compressed(weights, activations=None, **settings):
    def save(plain, folder):
        from compressed_tensors import ModelCompressor, quantization

        model = load(plain)
        group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
        config = quantization.QuantizationConfig(
            config_groups={"group_0": group}, ignore=["lm_head"], **settings
        )
        quantization.apply_quantization_config(model, config)
        for name, value in model.named_parameters():
            if name.endswith("_scale"):
                value.data.copy_(torch.rand(value.shape) * 0.01 + 0.01)
            elif name.endswith("_zero_point"):
                value.data.zero_()
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)

    return save


def quanto(bits):
    def save(plain, folder):
        from optimum.quanto import QuantizedModelForCausalLM

        model = QuantizedModelForCausalLM.quantize(load(plain), weights=bits, exclude="lm_head")
        model.save_pretrained(folder)

    return save


def hqq(plain, folder):
    from hqq.core.quantize import BaseQuantizeConfig
    from hqq.models.hf.base import AutoHQQHFModel

    model, settings = load(plain), BaseQuantizeConfig(nbits=4, group_size=16)
    AutoHQQHFModel.quantize_model(model, settings, compute_dtype=torch.bfloat16, device="cpu")
    AutoHQQHFModel.save_to_safetensors(model, str(folder), verbose=False)


FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
IN_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 16}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
METHODS = {
    "nf4": bitsandbytes(**FOUR_BITS),
    "nested": bitsandbytes(**FOUR_BITS, bnb_4bit_use_double_quant=True),
    "stored_bf16": bitsandbytes(**FOUR_BITS, bnb_4bit_quant_storage=torch.bfloat16),
    "int8": bitsandbytes(load_in_8bit=True),
    "w4a16": compressed(IN_GROUPS),
    "asymmetric": compressed(IN_GROUPS | {"symmetric": False}),
    "w8a8": compressed(
        {"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "strategy": "tensor"}
    ),
    "fp8": compressed(FP8, FP8, kv_cache_scheme=FP8),
    "nvfp4": compressed(
        IN_GROUPS
        | {"type": "float", "strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn}
    ),
    "ao_int8": on_loading(lambda: torchao("Int8WeightOnlyConfig")),
    "ao_fp8": on_loading(lambda: torchao("Float8WeightOnlyConfig")),
    "quanto4": quanto("qint4"),
    "quanto8": quanto("qint8"),
    "hqq": hqq,
}


def load(folder):
    if (Path(folder) / "quanto_qmap.json").exists():
        from optimum.quanto import QuantizedModelForCausalLM

        return QuantizedModelForCausalLM.from_pretrained(str(folder))._wrapped
    kind = model_class(hf.AutoConfig.from_pretrained(folder))
    model, info = kind.from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not info["missing_keys"], info["missing_keys"]
    return model


def logits(folder):
    with torch.no_grad():
        return load(folder).eval()(torch.arange(3, 11)[None]).logits.float()


def save(folder):
    model, method = folder.name.split("-")
    torch.manual_seed(0)
    config = MODELS[model]()
    with tempfile.TemporaryDirectory() as plain:
        model_class(config).from_config(config).bfloat16().save_pretrained(plain)
        METHODS[method](plain, folder)


def compare(source, result, tolerance):
    expected = logits(source)
    try:
        return "same" if (logits(result) - expected).abs().max() <= tolerance else "other logits"
    except Exception:
        return traceback.format_exc(-2)


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    action, *arguments = sys.argv[1:]
    if action == "save":
        for name in arguments[1:]:
            save(Path(arguments[0]) / name)
    else:
        tolerance = {"compare": 0, "near": 0.02}[action]
        pairs = zip(arguments[::2], arguments[1::2], strict=True)
        print(json.dumps({result: compare(source, result, tolerance) for source, result in pairs}))
