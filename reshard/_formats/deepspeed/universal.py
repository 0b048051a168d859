"""A Universal Checkpoint: a folder for each parameter, with a file for each slot."""

from reshard._core.deferring import deferred
from reshard._formats.contract import Format, Source
from reshard._formats.deepspeed.files import MARKER, MODEL_STATES, SLOT_FILES
from reshard._formats.deepspeed.framework import DEEPSPEED, NO_EXPERT_RANKS


def detect(source: Source) -> bool:
    zero = source.listing.get("zero") if source.file is None else None
    if zero is None or not zero.is_folder:
        return False
    return source.names(MODEL_STATES) or "optimizer_state.pt" in source.child("zero").listing


FORMAT = Format(
    "deepspeed-universal",
    DEEPSPEED,
    detect,
    deferred("reshard._formats.deepspeed.universal_read:read_universal"),
    deferred("reshard._formats.deepspeed.universal_write:write"),
    index_files=[r"zero/optimizer_state\.pt"],
    companions=[f"zero/.*/{SLOT_FILES}"],
    marker=MARKER,
    consumers=["deepspeed"],
    holds_live_model=True,
    holds_optimizer=True,
    why_no_axis={"ep": NO_EXPERT_RANKS},
    has_zero_stages=True,
)
