"""The names that trainers give to what they save beside a model, and the record of leaving it."""

import re

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._formats.contract import Source
from reshard._storage import files

_OPTIMIZER = r"optim(izer)?s?"
_OTHER_STATE = (
    r"opt|(lr_|step_)?schedulers?|(grad_)?scaler|sampler|rng|random|dataloader|dl|extra|recipe"
    r"|(latest_)?train(er|ing)?(_args)?|custom_checkpoint"
)
_STATE_ENDING = (
    r"(_?states?|_state_dict)?([-_]\d+(-of-\d+)?)?"
    r"(\.(json|bin|pth?|pkl|ckpt|pdparams|safetensors))?"
)


def is_optimizer_name(name: str) -> bool:
    return bool(re.fullmatch(rf"(?i){_OPTIMIZER}{_STATE_ENDING}|.*\.pdopt", name))


def is_state_name(name: str) -> bool:
    """Whether trainers call a file or a folder so that they only need to resume."""
    return is_optimizer_name(name) or bool(
        re.fullmatch(rf"(?i)({_OTHER_STATE}){_STATE_ENDING}", name)
    )


def state_on_the_way(given: Source, model: Source) -> list[str]:
    """List what is named like training state, in the folders that a search has passed."""
    steps = model.path(model.file or "").removeprefix(given.folder).strip("/").split("/")
    paths, folder = list[str](), given
    for step in filter(None, steps):
        paths += (folder.path(n) for n in folder.listing if n != step and is_state_name(n))
        folder = folder.child(step)
    return paths


def with_state_passed_over(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Record what the result will lack, so that no job takes it for one that a run resumes from."""
    checkpoint = checkpoint.with_source(passed_over=source.passed_over)
    apart = (path for path in source.passed_over if files.parent(path) != source.folder)
    optimizer = next((path for path in apart if is_optimizer_name(files.basename(path))), None)
    if optimizer is None or checkpoint.source.unread_state or checkpoint.of_kind(Kind.OPTIMIZER):
        return checkpoint
    return checkpoint.with_source(unread_state=f"in {optimizer}")
