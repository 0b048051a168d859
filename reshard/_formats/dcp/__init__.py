"""PyTorch Distributed Checkpoint."""

from reshard._core.deferring import deferred
from reshard._formats.contract import ANY_LAYOUT, Format
from reshard._formats.dcp.read import (
    DATA_FILES,
    INDEX_FILES,
    PART_FOLDERS,
    detect,
    is_one_tree,
    read,
)
from reshard._formats.torch_framework import TORCH

FORMAT = Format(
    "dcp",
    TORCH,
    detect,
    read,
    deferred("reshard._formats.dcp.write:write"),
    index_files=[INDEX_FILES, f"{PART_FOLDERS}/{INDEX_FILES}"],
    data_files=[DATA_FILES, f"{PART_FOLDERS}/{DATA_FILES}"],
    has_index=True,
    side_state="meta.pt",
    has_trainers_tree=is_one_tree,
    consumers=[TORCH.name, "torchtitan"],
    fit_to_trainer=deferred("reshard._formats.dcp.torchtitan:fit_to_trainer"),
    suits_hf_trainer=deferred("reshard._formats.dcp.accelerate_forms:suits_hf_trainer"),
    holds_live_model=True,
    holds_optimizer=True,
    drops_foreign_values=True,
    axes=ANY_LAYOUT,
)
