"""verl's rank files, and other folders of per-rank FSDP state dicts."""

from reshard._core.deferring import deferred
from reshard._formats.common.role_folders import TRACKER
from reshard._formats.contract import AdapterRecord, Format
from reshard._formats.torch_framework import TORCH
from reshard._formats.verl.detection import MODEL_FILES, STATE_FILES, detect, is_one_tree

FORMAT = Format(
    "verl",
    TORCH,
    detect,
    deferred("reshard._formats.verl.read:read"),
    deferred("reshard._formats.verl.write:write"),
    index_files=[MODEL_FILES],
    data_files=[STATE_FILES],
    companions=[r"fsdp_config\.json"],
    has_trainers_tree=is_one_tree,
    consumers=[TORCH.name],
    holds_live_model=True,
    has_one_trainer=True,
    holds_optimizer=True,
    numbers_state=True,
    drops_foreign_values=True,
    marker=TRACKER,
    adapter_record=AdapterRecord(
        "lora_train_meta.json", deferred("reshard._formats.verl.adapters:read_settings")
    ),
    config_folder="huggingface",
    axes=["tp", "pp", "ep", "fsdp"],
)
