"""What DeepSpeed's `save_checkpoint` writes, at ZeRO stages 0 to 3."""

from reshard._core.deferring import deferred
from reshard._formats.contract import Format, Source
from reshard._formats.deepspeed.files import (
    EXPERT_OPTIM_STATES,
    LAYER_FILES,
    MODEL_STATES,
    OPTIM_STATES,
)
from reshard._formats.deepspeed.framework import DEEPSPEED
from reshard._formats.lightning import is_lightnings
from reshard._layout.blocks import ONE_RANK

_FILES = [MODEL_STATES, OPTIM_STATES, EXPERT_OPTIM_STATES, LAYER_FILES]


def detect(source: Source) -> bool:
    return source.file is None and source.names(f"{MODEL_STATES}|{OPTIM_STATES}|{LAYER_FILES}")


FORMAT = Format(
    "deepspeed",
    DEEPSPEED,
    detect,
    deferred("reshard._formats.deepspeed.zero_read:read_zero"),
    deferred("reshard._formats.deepspeed.native.write:write"),
    data_files=_FILES,
    reads_layout_file=True,
    saves=deferred("reshard._formats.deepspeed.zero_read:files_of_save"),
    marker="latest",
    has_trainers_tree=is_lightnings,
    default_target="deepspeed-universal",
    consumers=["deepspeed"],
    holds_live_model=True,
    fit_to_trainer=deferred("reshard._formats.deepspeed.native.fit:fit_to_script"),
    fits_itself_to_like=True,
    holds_optimizer=True,
    axes=("fsdp", "ep"),
    has_zero_stages=True,
    place=lambda checkpoint, target: ONE_RANK,  # Flat partitions are no boxes.
)
