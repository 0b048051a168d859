"""Paddle's FlexCheckpoint, the PaddleFormers Trainer's folders, and plain `.pdparams` files."""

from reshard._core.deferring import deferred
from reshard._formats.contract import ANY_LAYOUT, Format, Framework
from reshard._formats.paddle.detection import (
    DATA_FILES,
    INDEX_FILES,
    PART_FOLDERS,
    STATE_INDEXES,
    STATE_PARTS,
    detect,
)
from reshard._optimizer.checks import ADAM_OR_SGD

PADDLE = Framework(
    "paddle",
    deferred("reshard._formats.paddle.training:read_optimizer"),
    deferred("reshard._formats.paddle.framework:export_optimizer"),
    prepare=deferred("reshard._formats.paddle.preparing:prepare"),
    read_step=deferred("reshard._formats.paddle.trainer_files:read_step"),
    slot_sets=ADAM_OR_SGD,
    keeps_masters=True,
    has_own_slot_names=True,
)

FORMAT = Format(
    "paddle",
    PADDLE,
    detect,
    deferred("reshard._formats.paddle.read:read"),
    deferred("reshard._formats.paddle.write:write"),
    index_files=[INDEX_FILES, f"{PART_FOLDERS}/{INDEX_FILES}", STATE_INDEXES],
    consumers=["paddlepaddle", "paddleformers"],
    naming="paddle",
    fit_to_trainer=deferred("reshard._formats.paddle.preparing:fit_ties"),
    is_flat=True,
    data_files=[r"\d+_\d+\.distcp", f"{PART_FOLDERS}/{DATA_FILES}", STATE_PARTS],
    companions=[r"\d{1,6}_\d+\.safetensors"],
    saves=deferred("reshard._formats.paddle.read:saves"),
    suffixes=(".pdparams",),
    holds_optimizer=True,
    axes=ANY_LAYOUT,
)
