"""PyTorch Distributed Checkpoint."""

from reshard._formats.contract import ANY_LAYOUT, Format
from reshard._formats.dcp.read import DATA_FILES, INDEX_FILES, PART_FOLDERS, detect, read
from reshard._formats.dcp.write import write
from reshard._formats.param_groups import torch_training

FORMAT = Format(
    "dcp",
    "torch",
    detect,
    read,
    write,
    index_files=[INDEX_FILES, f"{PART_FOLDERS}/{INDEX_FILES}"],
    data_files=[DATA_FILES, f"{PART_FOLDERS}/{DATA_FILES}"],
    has_index=True,
    training=torch_training,
    axes=ANY_LAYOUT,
)
