"""verl as the registry sees it."""

from reshard._formats.contract import Format
from reshard._formats.param_groups import torch_training
from reshard._formats.verl.read import MODEL_FILES, STATE_FILES, detect, read
from reshard._formats.verl.write import write

FORMAT = Format(
    "verl",
    "torch",
    detect,
    read,
    write,
    index_files=[MODEL_FILES],
    data_files=[STATE_FILES],
    companions=[r"fsdp_config\.json"],
    training=torch_training,
    config_folder="huggingface",
    axes=["fsdp"],
)
