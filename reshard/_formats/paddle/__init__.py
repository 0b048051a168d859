"""Paddle's FlexCheckpoint, the PaddleFormers Trainer's folders, and plain `.pdparams` files."""

from reshard._formats.contract import ANY_LAYOUT, Format
from reshard._formats.paddle.framework import PADDLE
from reshard._formats.paddle.preparing import fit_ties
from reshard._formats.paddle.read import DATA_FILES, INDEX_FILES, PART_FOLDERS, detect, read, saves
from reshard._formats.paddle.unified_read import STATE_INDEXES, STATE_PARTS
from reshard._formats.paddle.write import write

FORMAT = Format(
    "paddle",
    PADDLE,
    detect,
    read,
    write,
    index_files=[INDEX_FILES, f"{PART_FOLDERS}/{INDEX_FILES}", STATE_INDEXES],
    consumers=["paddlepaddle", "paddleformers"],
    naming="paddle",
    fit_to_trainer=fit_ties,
    is_flat=True,
    data_files=[r"\d+_\d+\.distcp", f"{PART_FOLDERS}/{DATA_FILES}", STATE_PARTS],
    companions=[r"\d{1,6}_\d+\.safetensors"],
    saves=saves,
    suffixes=(".pdparams",),
    holds_optimizer=True,
    axes=ANY_LAYOUT,
)
