"""nanotron's checkpoints: a folder for each module, and a safetensors file for each shard."""

from reshard._core.checkpoint import Checkpoint
from reshard._formats import hf
from reshard._formats.contract import Format, Framework, Source
from reshard._formats.nanotron.folders import detect, step_folder


def _read(source: Source) -> Checkpoint:
    from reshard._formats.nanotron.read import read  # Most jobs detect this format.

    return read(source)


FORMAT = Format(
    "nanotron",
    Framework("nanotron"),
    detect,
    _read,
    default_target=hf.FORMAT.name,
    whole=step_folder,
)
