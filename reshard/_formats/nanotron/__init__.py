"""nanotron's checkpoints: a folder for each module, and a safetensors file for each shard."""

from reshard._core.deferring import deferred
from reshard._formats import hf
from reshard._formats.contract import Format, Framework
from reshard._formats.nanotron.folders import detect, step_folder

FORMAT = Format(
    "nanotron",
    Framework("nanotron"),
    detect,
    deferred("reshard._formats.nanotron.read:read"),
    default_target=hf.FORMAT.name,
    whole=step_folder,
)
