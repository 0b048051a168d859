"""--lora: peft's LoRA adapters, folded into their base weights or set apart."""

from reshard._edits.adapters.extracting import complete_settings, extract_adapter
from reshard._edits.adapters.names import as_peft_saves
from reshard._edits.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Settings

__all__ = [
    "ADAPTER_CONFIG",
    "ADAPTER_WEIGHTS",
    "Settings",
    "as_peft_saves",
    "complete_settings",
    "extract_adapter",
]
