"""The forms of a Universal Checkpoint. Which one loads depends on the release and the stage."""

from typing import NamedTuple

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import UsageError
from reshard._formats.contract import Target
from reshard._formats.deepspeed.model_states import Origin

_LARGEST_NODE = 16


class Form(NamedTuple):
    name: str
    """Its value in the trait `form`."""
    serves_whole: bool
    """Whether it has what stages 1 and 2 open: each tensor in a dict, and a step beside it."""
    rank_files: int
    """How many ranks of stage 3 find a model_states file."""


_FORMS = {
    form.name: form
    for form in (
        Form("mixed", serves_whole=True, rank_files=1),
        Form("stage-2", serves_whole=True, rank_files=0),
        Form("stage-3", serves_whole=False, rank_files=1),
        # The releases that want a file for each rank cut by the local rank, so they need one node.
        Form("stage-3-by-rank", serves_whole=False, rank_files=_LARGEST_NODE),
    )
}


def choose_form(checkpoint: Checkpoint, target: Target) -> Form:
    """Go by --zero or --like. Else take the usual form, the source's stage, or any for all."""
    if target.zero_stage == 0:
        raise UsageError("ZeRO 0 does not resume from a Universal Checkpoint. Use stage 1 to 3.")
    consumers = target.consumers
    stage = target.zero_stage or _stage_of(target.like)
    if stage is None and consumers.accept("form_for_all_stages", "mixed"):
        return _FORMS["mixed"]
    stage = stage or _stage_of(checkpoint)
    if stage is None and not consumers.accept("form_for_all_stages", "stage-2"):
        raise UsageError(
            f"{' and '.join(map(str, consumers.releases))}: ZeRO 3 needs other files than ZeRO 1 "
            "and 2. Pass the stage of the job that will load the result, as in --zero 3."
        )
    return _FORMS[consumers.choose("form_for_stage_3", "stage-3") if stage == 3 else "stage-2"]


def _stage_of(checkpoint: Checkpoint | None) -> int | None:
    origin = checkpoint.native(Origin) if checkpoint else None
    return origin.stage if origin else None
