"""What verl records of a LoRA run, in the place of peft's own settings."""

from reshard._containers.json_files import read_object
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError
from reshard._edits.adapters.extracting import complete_settings
from reshard._edits.adapters.settings import Settings
from reshard._storage.reader import Reader


def read_settings(checkpoint: Checkpoint, path: str, reader: Reader) -> Settings:
    saved = read_object(path, reader)
    if not saved.get("lora_alpha"):  # verl writes 0 where the run had none.
        raise CheckpointError(
            f"{path} gives no lora_alpha, which is never guessed. Put the run's value there."
        )
    known = {key: v for key, v in saved.items() if key in ("r", "lora_alpha", "task_type")}
    return complete_settings(checkpoint, Settings(known, path))
