"""The problem of a save that holds placeholders, with the place where its weights really are."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import Error, Problem
from reshard._edits.selection import Selection
from reshard._formats.common.placeholders import Placeholders, placeholders_among
from reshard._formats.contract import Source
from reshard._storage import files
from reshard._storage.reader import Reader

_STEP = r"global_step\d+|pytorch_model_fsdp_\d+"
_TRAINERS_FOLDER = r"checkpoint-\d+"
_OTHER_FILES = r"(?!\.|optim|training_args|sched).*\.(index\.json|safetensors|bin)"
_MOST_TRIED = 6

Read = Callable[[str, Reader], Checkpoint]


def report_placeholders(checkpoint: Checkpoint, selection: Selection, read: Read) -> Checkpoint:
    """Record a problem if the job takes any placeholder. `read` opens another path unchecked."""
    found = _in_weights(checkpoint)
    if found and not found.is_sure:
        checkpoint = checkpoint.warn(
            f"{found.names[0]} has the shape [0]. Unless it is meant to be empty, "
            f"{checkpoint.path} was saved under ZeRO-3 or FSDP without gathering it."
        )
    elif found:
        entries = map(checkpoint.entries.__getitem__, found.names)
        if selection.state != "optimizer" and any(_is_taken(e, selection) for e in entries):
            return _with_problem(checkpoint, found, read)
        checkpoint = checkpoint.warn(f"{checkpoint.path} has {found.finding}. They are left out.")
    beside = [
        entry
        for entry in checkpoint.of_kind(Kind.OTHER)
        if entry.is_tensor and not checkpoint.nesting.is_optimizer_setting(entry)
    ]
    if not (found := placeholders_among(filter(selection.passes_globs, beside))):
        return checkpoint
    if selection.include or not checkpoint.of_kind(Kind.WEIGHT):
        return _with_problem(checkpoint, found, read)
    return checkpoint.warn(f"Beside the model, {checkpoint.path} has {found.finding}.")


def _is_taken(weight: Entry, selection: Selection) -> bool:
    key = weight.place.key if weight.place else None  # A glob may start with the container.
    return selection.includes(weight.name, key) and not selection.excludes(weight.name)


def _in_weights(checkpoint: Checkpoint) -> Placeholders | None:
    has_config = checkpoint.config is not None and "model_type" in checkpoint.config.values
    return placeholders_among(checkpoint.of_kind(Kind.WEIGHT), has_config)


def _with_problem(checkpoint: Checkpoint, found: Placeholders, read: Read) -> Checkpoint:
    real = _real_weights(checkpoint, found, read)
    way_on = f"The real weights may be in {real}: pass that." if real else found.remedy
    problem = Problem(f"{checkpoint.path} has {found.finding}. {way_on}")
    return checkpoint.with_source(problems=(*checkpoint.source.problems, problem))


def _real_weights(checkpoint: Checkpoint, found: Placeholders, read: Read) -> str | None:
    # With a reader of its own, these files are no part of the job's source.
    with Reader() as reader:
        for path, is_step in islice(_places(checkpoint, reader), _MOST_TRIED):
            with suppress(Error):
                other = read(path, reader)
                names = other.weight_shapes().keys()
                is_same_model = bool(names) and (is_step or not names.isdisjoint(found.names))
                if is_same_model and not other.source.problems and not _in_weights(other):
                    return path
    return None


def _places(checkpoint: Checkpoint, reader: Reader) -> Iterator[tuple[str, bool]]:
    """Yield where trainers leave the whole weights, each with whether it is a step of the run."""
    own = Source(checkpoint.folder, reader)
    with suppress(Error):  # The user may have no right to list a folder that they did not name.
        yield from ((path, True) for path in _folders(own, _STEP))
        others = set(own.matching(_OTHER_FILES)) - checkpoint.source.files.keys()
        whole = (name for name in others if "-of-" not in name)
        for name in sorted(whole, key=lambda name: (not name.endswith(".json"), name)):
            yield own.path(name), False
        above = Source(files.parent(files.absolute(own.folder)), reader)
        yield from ((path, True) for path in _folders(above, _STEP))
        for run in (own, above):
            for step in _folders(run, _TRAINERS_FOLDER):
                yield from ((path, True) for path in _folders(Source(step, reader), _STEP))


def _folders(source: Source, pattern: str) -> list[str]:
    """List the subfolders that match, from the latest step down."""
    names = [n for n, at in source.listing.items() if at.is_folder and re.fullmatch(pattern, n)]
    return [source.path(name) for name in sorted(names, key=lambda n: (len(n), n), reverse=True)]
