"""Finding the Trainer's folder around a checkpoint."""

from contextlib import suppress
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import FLOAT16
from reshard._core.errors import Error
from reshard._formats.contract import Source, Target
from reshard._formats.registry import format_of
from reshard._storage import files
from reshard._storage.reader import Reader

STATE, SCHEDULER, SCALER = "trainer_state.json", "scheduler.pt", "scaler.pt"
OPTIMIZERS = ("optimizer.bin", "optimizer.pt")
RNG_STATES = r"rng_state(_\d+)?\.pth"
_ADAPTER = "adapter_model."


def folder_of(checkpoint: Checkpoint, reader: Reader) -> Source | None:
    """Give the folder in which a Trainer that saved the checkpoint would have put its own files."""
    kind, folder = format_of(checkpoint), checkpoint.folder
    if kind.framework.saves_beside_merged:
        is_plain = files.basename(folder) not in (".", "..")
        return Source(files.parent(folder if is_plain else files.absolute(folder)), reader)
    is_own = checkpoint.source.owns_folder or files.basename(checkpoint.path).startswith(_ADAPTER)
    is_usual = kind.is_merged or kind.suits_hf_trainer is not None or kind.is_plain
    return Source(folder, reader) if is_own and is_usual else None


def holds(folder: Source, *names: str) -> bool:
    with suppress(Error):  # The user may have no right to a folder that they did not name.
        return any(files.file_size(folder.path(name)) is not None for name in names)
    return False


def run_of(checkpoint: Checkpoint | None, reader: Reader) -> Source | None:
    """Give the `checkpoint-N` folder, if the Trainer saved the checkpoint."""
    folder = folder_of(checkpoint, reader) if checkpoint else None
    return folder if folder and holds(folder, STATE) else None


def unread_optimizers(checkpoint: Checkpoint, reader: Reader) -> list[str]:
    folder = folder_of(checkpoint, reader) if checkpoint.source.files else None
    unread = (name for name in OPTIMIZERS if name not in checkpoint.source.files)
    return [name for name in unread if folder and holds(folder, name)]


def for_resuming(target: Target, source: Checkpoint) -> Target:
    """Mark a target that the Trainer resumes from, if the source or --like is the Trainer's."""
    kind = target.format
    suits = kind.suits_hf_trainer(target) if kind.suits_hf_trainer else False
    if not (suits or kind.framework.saves_beside_merged) or not source.of_kind(Kind.OPTIMIZER):
        return target
    run = run_of(source, target.reader)
    if run is None and run_of(target.like, target.reader) is None:
        return target
    # FSDP saves fp32 weights in any precision, and DeepSpeed's files bring their own loss scaler.
    is_fp16 = run is not None and target.like is None and holds(run, SCALER)
    dtype = target.dtype or (FLOAT16 if is_fp16 else None)
    return replace(target, is_for_hf_trainer=True, dtype=dtype)
