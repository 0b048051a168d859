"""A Universal Checkpoint: a folder for each parameter, with a file for each slot."""

from reshard._core.checkpoint import Checkpoint
from reshard._formats.contract import Format, Source, Target, Written
from reshard._formats.deepspeed.framework import DEEPSPEED
from reshard._formats.deepspeed.model_states import MODEL_STATES
from reshard._formats.deepspeed.universal_forms import MARKER, NO_EXPERT_RANKS, SLOT_FILES


def detect(source: Source) -> bool:
    zero = source.listing.get("zero") if source.file is None else None
    if zero is None or not zero.is_folder:
        return False
    return source.names(MODEL_STATES) or "optimizer_state.pt" in source.child("zero").listing


def read(source: Source) -> Checkpoint:
    from reshard._formats.deepspeed.universal_read import read_universal  # Every job detects it.

    return read_universal(source)


def write(checkpoint: Checkpoint, target: Target) -> Written:
    from reshard._formats.deepspeed import universal_write

    return universal_write.write(checkpoint, target)


FORMAT = Format(
    "deepspeed-universal",
    DEEPSPEED,
    detect,
    read,
    write,
    index_files=[r"zero/optimizer_state\.pt"],
    companions=[f"zero/.*/{SLOT_FILES}"],
    marker=MARKER,
    consumers=["deepspeed"],
    holds_live_model=True,
    holds_optimizer=True,
    why_no_axis={"ep": NO_EXPERT_RANKS},
    has_zero_stages=True,
)
