"""--lora: peft's LoRA adapters, folded into their base weights or set apart."""
