"""The folders of verl's trainers around a model's files: `global_step_N`, and `actor` within it."""

import shlex
from collections.abc import Iterable, Iterator

from reshard._core.checkpoint import Checkpoint
from reshard._core.deferring import Regex
from reshard._core.output import OutputFile, copied_file
from reshard._formats.contract import Source, Target, Written
from reshard._storage import files

TRACKER = "latest_checkpointed_iteration.txt"
_STEP = Regex(r"global_step_(\d+)")
_ROLES = ("actor", "critic")
_LOADER, _LOADER_OF_RANK = "data.pt", r"data_\d{1,5}\.pt"


def in_trainer_folders(
    written: Written, target: Target, is_recut: bool, has_rank_files: bool = True
) -> Written:
    """Put the files where the source of a recut has them below SRC, with the rest of its step.

    Other programs save rank files too, so only a dataloader's state shows that they are of a step.
    """
    checkpoint, folder = written.checkpoint, files.absolute(written.checkpoint.folder)
    role = files.basename(folder) if files.basename(folder) in _ROLES else None
    step = Source(files.parent(folder) if role else folder, target.reader)
    is_recut = is_recut and files.may_list(step.folder)
    is_whole_step = is_recut and (not has_rank_files or step.names(f"{_LOADER}|{_LOADER_OF_RANK}"))
    inner = _kept_folders(checkpoint, target.destination) if is_whole_step else []
    written = written._replace(files=_moved(written.files, inner))
    if role and inner:
        rest = _moved(_rest_of_step(step, target), inner[:-1])
        written = written._replace(files=[*rest, *written.files])
    elif is_whole_step and has_rank_files and not role:
        written = _with_loaders_of_ranks(written, step, inner, target.layout.ranks)
    checkpoint, outputs = written.checkpoint, list(written.files)
    if number := _STEP.fullmatch(inner[0] if inner else ""):
        outputs.append(OutputFile(TRACKER, number[1].encode(), commits=True))
    result = files.absolute(files.join(target.destination, *inner))
    checkpoint = _with_resume_path(checkpoint, result, role or _ROLES[0])
    if is_recut and role:
        checkpoint = _with_what_is_left(checkpoint, step, role, result, copies=bool(inner))
    return Written(outputs, checkpoint, "/".join(inner))


def _kept_folders(checkpoint: Checkpoint, destination: str) -> list[str]:
    """List the trainer's folders between SRC and the rank files, less those that DST ends in."""
    below = checkpoint.source.below_src.split("/")
    role = [below.pop()] if below[-1] in _ROLES else []
    step = [name for name in below[-1:] if _STEP.fullmatch(name)]
    last = files.basename(files.absolute(destination))
    if last in _ROLES:
        return []
    return role if _STEP.fullmatch(last) else step + role


def _moved(outputs: Iterable[OutputFile], folders: list[str]) -> list[OutputFile]:
    return [file.within("/".join(folders)) for file in outputs]


def _rest_of_step(step: Source, target: Target, prefix: str = "") -> Iterator[OutputFile]:
    """Copy all but the models: the dataloader's state, and the queue of an asynchronous run."""
    for name, found in step.listing.items():
        if name.startswith(".") or (not prefix and name in _ROLES):
            continue
        if not found.is_folder:
            yield copied_file(prefix + name, step.path(name), found.size)
        elif not files.link_target(step.path(name)) and not target.format.detect(step.child(name)):
            yield from _rest_of_step(step.child(name), target, f"{prefix}{name}/")


def _with_loaders_of_ranks(written: Written, step: Source, inner: list[str], ranks: int) -> Written:
    """Give each new rank a dataloader's state. The ranks of a supervised run save equal ones."""
    old, checkpoint, loaders = step.matching(_LOADER_OF_RANK), written.checkpoint, []
    for name in (f"data_{rank}.pt" for rank in range(ranks) if old):
        original = name if name in step.listing else old[0]
        loaders.append(copied_file(name, step.path(original), step.listing[original].size))
    if loaders and ranks != checkpoint.source.ranks:
        checkpoint = checkpoint.warn(
            "The dataloader's state counts each rank's samples. On another number of ranks, the "
            "rest of this epoch repeats or skips some."
        )
    return written._replace(files=[*_moved(loaders, inner), *written.files], checkpoint=checkpoint)


def _with_resume_path(checkpoint: Checkpoint, folder: str, role: str) -> Checkpoint:
    """Record the folder to resume from. verl takes the number of the step from its name."""
    is_role = files.basename(folder) in _ROLES
    step = files.parent(folder) if is_role else folder
    if _STEP.fullmatch(files.basename(step)):
        return checkpoint.with_traits(resume_path=shlex.quote(step))
    if is_role:
        return checkpoint.with_traits(unnumbered_step=shlex.quote(step))
    return checkpoint.with_traits(loose_folder=shlex.quote(folder), role=role)


def _with_what_is_left(
    checkpoint: Checkpoint, step: Source, role: str, result: str, copies: bool
) -> Checkpoint:
    """Record the parts of the source's step that do not lie beside the result."""
    beside = Source(files.parent(result), step.reader)
    is_in_step = files.basename(result) in _ROLES and files.may_list(beside.folder)
    there = beside.listing if is_in_step else ()
    lacking = step.listing.keys() - {role, *there}
    if _LOADER in lacking and not copies:
        checkpoint = checkpoint.with_traits(loader_to_copy=shlex.quote(step.path(_LOADER)))
    for other in lacking.intersection(_ROLES):
        checkpoint = checkpoint.with_traits(other_role=other)
    return checkpoint
