"""A rank-16 LoRA on all linear layers, saved by peft: python make_adapter.py OUT CONFIG"""

import sys

import peft
import torch
import transformers

out, config = sys.argv[1:]
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_json_file(config))
    settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, settings)
torch.manual_seed(0)
trained = {n: torch.randn(p.shape) / 50 for n, p in model.named_parameters() if p.requires_grad}
model.save_pretrained(out, state_dict=trained)
