"""verl's rank files, and other folders of per-rank FSDP state dicts."""

from reshard._formats.common.role_folders import TRACKER
from reshard._formats.contract import Format
from reshard._formats.torch_framework import TORCH
from reshard._formats.verl.adapters import ADAPTER_RECORD
from reshard._formats.verl.read import MODEL_FILES, STATE_FILES, detect, is_one_tree, read
from reshard._formats.verl.write import write

FORMAT = Format(
    "verl",
    TORCH,
    detect,
    read,
    write,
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
    adapter_record=ADAPTER_RECORD,
    config_folder="huggingface",
    axes=["tp", "pp", "ep", "fsdp"],
)
