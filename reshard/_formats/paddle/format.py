"""Paddle as the registry sees it."""

from reshard._formats.contract import ANY_LAYOUT, Format
from reshard._formats.paddle.read import DATA_FILES, INDEX_FILES, PART_FOLDERS, detect, read, saves
from reshard._formats.paddle.training import paddle_training
from reshard._formats.paddle.write import write

FORMAT = Format(
    "paddle",
    "paddle",
    detect,
    read,
    write,
    index_files=[INDEX_FILES, f"{PART_FOLDERS}/{INDEX_FILES}"],
    naming="paddle",
    is_flat=True,
    data_files=[r"\d+_\d+\.distcp", f"{PART_FOLDERS}/{DATA_FILES}"],
    companions=[r"\d{1,6}_\d+\.safetensors"],
    saves=saves,
    training=paddle_training,
    axes=ANY_LAYOUT,
)
