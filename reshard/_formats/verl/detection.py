"""Telling folders of per-rank state dicts by their files."""

import re

from reshard._core.checkpoint import Checkpoint
from reshard._formats.contract import Source

MODEL_FILES = r"model_world_size_\d{1,5}_rank_\d{1,5}\.pt"
STATE_FILES = r"(optim|extra_state)_world_size_\d{1,5}_rank_\d{1,5}\.pt"


def detect(source: Source) -> bool:
    from reshard._formats.ranks.contents import Cuts
    from reshard._formats.ranks.sets import model_sets

    if source.layout_file is not None:
        return False
    if source.file is None and source.names(f"{MODEL_FILES}|{STATE_FILES}"):
        return True
    if source.file is not None and not any(map(str.isdigit, source.file)):
        return False
    has_wrapped = any(ranks.cuts is Cuts.IN_TENSORS for ranks in model_sets(source))
    # One file stands for its ranks only where the folder could not.
    is_meant = source.file is None or (has_wrapped and _has_several_models(source.folder))
    return has_wrapped and is_meant


def _has_several_models(folder: str) -> bool:
    from reshard._formats.ranks.sets import sets_in

    return sum(ranks.is_model for ranks in sets_in(folder)) > 1


def is_one_tree(checkpoint: Checkpoint) -> bool:
    """Whether each rank saved the trainer's whole tree in one file, where verl saves three."""
    return not any(re.fullmatch(MODEL_FILES, name) for name in checkpoint.source.files)
