"""Finding the Trainer's folder around a checkpoint."""

import re
from contextlib import suppress

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import FLOAT16
from reshard._core.errors import Error
from reshard._formats.contract import Source, Target
from reshard._formats.registry import format_of
from reshard._storage import files
from reshard._storage.reader import Reader

STATE, SCHEDULER, SCALER = "trainer_state.json", "scheduler.pt", "scaler.pt"
OPTIMIZERS = ("optimizer.bin", "optimizer.pt")
RNG_STATES = r"rng_state(?:_(\d{1,6}))?\.pth"
SIGNS = (STATE, "rng_state.pth", "rng_state_0.pth")
"""Any of these shows the Trainer's folder. A save that was stopped lacks the first."""
_ADAPTER = "adapter_model."
_FSDPS_STAGE = 3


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
    return folder if folder and holds(folder, *SIGNS) else None


def ranks_of(run: Source | None) -> int:
    """Count a run's ranks by their RNG files, since whole files do not record them."""
    found = (re.fullmatch(RNG_STATES, name) for name in (run.listing if run else ()))
    return max((int(own[1] or 0) + 1 for own in found if own), default=0)


def ranks_to_resume(target: Target) -> int | None:
    if target.mesh is not None:
        return target.mesh.fsdp * target.mesh.tp * target.mesh.pp
    return ranks_of(run_of(target.like, target.reader)) or None


def unread_optimizers(checkpoint: Checkpoint, reader: Reader) -> list[str]:
    folder = folder_of(checkpoint, reader) if checkpoint.source.files else None
    unread = (name for name in OPTIMIZERS if name not in checkpoint.source.files)
    return [name for name in unread if folder and holds(folder, name)]


def is_resumable(target: Target) -> bool:
    """Whether the target can take a form that the Trainer resumes from."""
    suits = target.format.suits_hf_trainer
    return suits(target) if suits else target.format.framework.saves_beside_merged


def for_resuming(target: Target, source: Checkpoint) -> Target:
    """Mark a target that the Trainer resumes from, if the source or --like is the Trainer's."""
    if not (is_resumable(target) and all(map(source.of_kind, (Kind.WEIGHT, Kind.OPTIMIZER)))):
        return target
    run = run_of(source, target.reader)
    if run is None and run_of(target.like, target.reader) is None:
        return target
    if run is not None and target.like is None:
        target = _as_trained(target, source, run)
    return target._replace(is_for_hf_trainer=True)


def _as_trained(target: Target, source: Checkpoint, run: Source) -> Target:
    """Take the precision and the ZeRO stage that an FSDP run stands for, unless they are given."""
    # FSDP saves fp32 weights in any precision, and DeepSpeed's files bring their own loss scaler.
    if target.dtype is None and holds(run, SCALER):
        target = target._replace(dtype=FLOAT16)
    fits_one_stage = target.format.has_zero_stages and target.format.axes
    has_ep = target.mesh is not None and target.mesh.ep > 1  # ZeRO 3 has none.
    is_fsdp = format_of(source).suits_hf_trainer is not None
    if target.zero_stage is None and fits_one_stage and is_fsdp and not has_ep:
        target = target._replace(zero_stage=_FSDPS_STAGE)
    return target
