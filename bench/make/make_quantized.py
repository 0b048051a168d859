"""The 2.2 GB model, quantized: python make_quantized.py OUT METHOD MODEL CONFIG"""

import sys
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

out, method, source, config_file = sys.argv[1:]
BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


def load(**settings):
    config = hf.LlamaConfig.from_json_file(config_file)
    settings |= {"generation_config": hf.GenerationConfig()}  # The folder has none.
    return hf.AutoModelForCausalLM.from_pretrained(
        source, config=config, dtype=torch.bfloat16, device_map="cpu", **settings
    )


def compress(preset):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = load(), quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in (own for own in model.modules() if hasattr(own, "weight_scale")):
        groups, overall = module.weight.data.view(*module.weight_scale.shape, -1), None
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = overall = generate_gparam(groups.min(), groups.max())
        scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, overall)
        module.weight_scale.data.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)


def mxfp4():
    """Random codes in gpt-oss's shapes, since transformers quantizes to MXFP4 only on a GPU."""
    config = hf.GptOssConfig(num_hidden_layers=3, num_local_experts=11, vocab_size=32000)
    with torch.device("meta"):
        model = hf.GptOssForCausalLM(config)
    weights = {}
    for name, own in model.state_dict().items():
        shape = own.shape
        if name.endswith(("gate_up_proj", "down_proj")):
            blocks = shape[0], shape[2], shape[1] // 32
            weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(115, 125, blocks, dtype=torch.uint8)
        else:
            weights[name] = torch.randn(shape, dtype=torch.bfloat16)
    config.architectures, config.dtype = ["GptOssForCausalLM"], torch.bfloat16
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(out)
    save_file(weights, Path(out) / "model.safetensors", {"format": "pt"})


if method == "mxfp4":
    mxfp4()
elif method in BITSANDBYTES:
    load(quantization_config=hf.BitsAndBytesConfig(**BITSANDBYTES[method])).save_pretrained(out)
else:
    compress(method)
