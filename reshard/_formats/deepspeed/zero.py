"""What DeepSpeed's `save_checkpoint` writes, at ZeRO stages 0 to 3."""

from collections.abc import Collection

from reshard._core.checkpoint import Checkpoint
from reshard._formats.contract import Format, Source, Target, Written
from reshard._formats.deepspeed.framework import DEEPSPEED
from reshard._formats.deepspeed.model_states import (
    EXPERT_OPTIM_STATES,
    LAYER_FILES,
    MODEL_STATES,
    OPTIM_STATES,
)
from reshard._formats.lightning import is_lightnings
from reshard._layout.blocks import ONE_RANK

_FILES = [MODEL_STATES, OPTIM_STATES, EXPERT_OPTIM_STATES, LAYER_FILES]


def detect(source: Source) -> bool:
    return source.file is None and source.names(f"{MODEL_STATES}|{OPTIM_STATES}|{LAYER_FILES}")


def read(source: Source) -> Checkpoint:
    from reshard._formats.deepspeed.zero_read import read_zero  # Every job detects this format.

    return read_zero(source)


def saves(source: Source) -> list[Collection[str]]:
    from reshard._formats.deepspeed.zero_read import files_of_save

    return files_of_save(source)


def _fit(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    # Every job detects this format, and few need its writer.
    from reshard._formats.deepspeed.native.fit import fit_to_script

    return fit_to_script(checkpoint, source, target)


def _write(checkpoint: Checkpoint, target: Target) -> Written:
    from reshard._formats.deepspeed.native.write import write

    return write(checkpoint, target)


FORMAT = Format(
    "deepspeed",
    DEEPSPEED,
    detect,
    read,
    _write,
    data_files=_FILES,
    reads_layout_file=True,
    saves=saves,
    marker="latest",
    has_trainers_tree=is_lightnings,
    default_target="deepspeed-universal",
    consumers=["deepspeed"],
    holds_live_model=True,
    fit_to_trainer=_fit,
    fits_itself_to_like=True,
    holds_optimizer=True,
    axes=("fsdp", "ep"),
    has_zero_stages=True,
    place=lambda checkpoint, target: ONE_RANK,  # Flat partitions are no boxes.
)
