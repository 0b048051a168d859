"""peft adapts a model that bitsandbytes has quantized, as a QLoRA run does.

python qlora.py FOLDER   reads FOLDER/base, and writes for each of nf4 and int8:

KIND/quantized  the base as bitsandbytes saves it
KIND/adapter    peft's folder, with the run's config.json beside it, as axolotl leaves it
KIND/whole      the run's whole state dict
KIND/merged.pt  the adapter, merged by peft into the library's dequantized weights
"""

import sys
from pathlib import Path

import peft
import torch
import transformers as hf

KINDS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def load(folder, **settings):
    return hf.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **settings)


def run(base, folder, quantization):
    model = load(base, quantization_config=quantization)
    model.save_pretrained(folder / "quantized")
    settings = peft.LoraConfig(
        target_modules="all-linear", modules_to_save=["lm_head"], init_lora_weights=False
    )
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), settings)
    model.save_pretrained(folder / "adapter")
    model.config.save_pretrained(folder / "adapter")
    settings.save_pretrained(folder / "whole")
    model.config.save_pretrained(folder / "whole")
    torch.save(model.state_dict(), folder / "whole/pytorch_model.bin")
    wide = load(folder / "quantized").dequantize()
    merged = peft.PeftModel.from_pretrained(wide, folder / "adapter").merge_and_unload()
    torch.save(merged.state_dict(), folder / "merged.pt")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for kind, settings in KINDS.items():
        run(root / "base", root / kind, hf.BitsAndBytesConfig(**settings))
