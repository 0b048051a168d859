"""The weights in the model folder of --config, as one more witness to what a model has."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from reshard._architectures.extras import is_computed
from reshard._architectures.reading import Reading
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import Error, some_of
from reshard._core.ties import HEAD
from reshard._edits.quantization import owner_of
from reshard._edits.renaming import rename_weights
from reshard._formats.common.libraries import library_of
from reshard._formats.common.model_files import library_models
from reshard._formats.contract import Source
from reshard._formats.registry import merged_format
from reshard._storage import files
from reshard._storage.reader import Reader


class Witness(NamedTuple):
    folder: str
    shapes: dict[str, Shape]


class Testimony(NamedTuple):
    checkpoint: Checkpoint
    """For a model that is in no table: without a wrapper's prefix, and with a true vocab_size."""
    doubts: tuple[str, ...] = ()
    names: Collection[str] = ()
    """The checkpoint's names that the witness has too."""


def find_witness(config: str | None, source: Checkpoint) -> Witness | None:
    """Read the headers in the folder that --config names, if it has a whole model of its own."""
    if config is None or not files.is_folder(config):
        return None
    if files.resolved(config) == files.resolved(source.folder):
        return None
    # With a reader of its own, these files are no part of the job's source.
    with Reader() as reader:
        folder = Source(config, reader)
        names = library_models(folder)
        library = library_of(names[0]) if len(names) == 1 else None
        # One that needs settings of its own has other names, or is only an adapter.
        if library is None or library.settings or ".safetensors" not in names[0]:
            return None
        try:
            model = merged_format().read(replace(folder, file=names[0], is_whole_model=True))
        except Error:
            return None  # Users fetch such a folder for its config, and often without its weights.
    return None if model.source.problems else Witness(config, model.weight_shapes())


def hear_witness(
    witness: Witness, checkpoint: Checkpoint, reading: Reading | None, renames: bool
) -> Testimony:
    if reading is None:
        return _of_unknown_model(witness, checkpoint, renames)
    theirs = Reading(reading.architecture, witness.shapes, True)
    weights, ties = reading.architecture.weights, reading.architecture.ties
    own = {reading.bare(name): name for name in reading.shapes}
    unlisted = [
        packing.names[0]
        for name, packing in theirs.live.items()
        if name not in reading.live and name not in ties
        if name not in weights or not weights[name].is_certain
    ]
    beside = [name for name in theirs.passed_over if name not in own and not owner_of(name)]
    doubts = _lacking(witness, checkpoint, [*unlisted, *beside])
    return Testimony(checkpoint, doubts, [own[name] for name in witness.shapes if name in own])


def _of_unknown_model(witness: Witness, checkpoint: Checkpoint, renames: bool) -> Testimony:
    from reshard._architectures.wrappers import find_prefix

    stored, theirs = checkpoint.weight_shapes(), witness.shapes
    prefix = find_prefix(stored, lambda names: theirs.keys() & names)
    bare = {name: name.removeprefix(prefix) for name in stored}
    ours = {bare[name]: shape for name, shape in stored.items()}
    if renames:
        checkpoint = rename_weights(checkpoint, bare)
    quantized = set(map(owner_of, theirs))
    wrong = {n: own for n, own in ours.items() if theirs.get(n, own) != own and n not in quantized}
    if resized := _with_true_vocabulary(checkpoint, wrong, witness):
        checkpoint, wrong = resized, {}
    doubts = list(_lacking(witness, checkpoint, _only_in(theirs, ours)))
    # A folder lacks a tied head.
    if foreign := [name for name in _only_in(ours, theirs) if not HEAD.search(name)]:
        doubts.append(f"{checkpoint.path} has {some_of(foreign, 8)}, which {witness.folder} lacks.")
    for name in list(wrong)[:1]:
        doubts.append(
            f"{name} has the shape {list(wrong[name])}, but {list(theirs[name])} in "
            f"{witness.folder}, so that config may not fit."
        )
    return Testimony(checkpoint, tuple(doubts))


def _only_in(one: Collection[str], other: Collection[str]) -> list[str]:
    """List what the other side lacks. A weight and the parts of a quantized one are alike."""
    held = {*other, *filter(None, map(owner_of, other))}
    return [n for n in one if n not in held and owner_of(n) not in held and not is_computed(n)]


def _lacking(witness: Witness, checkpoint: Checkpoint, names: list[str]) -> tuple[str, ...]:
    if not names:
        return ()
    return (
        f"{checkpoint.path} lacks {some_of(names, 8)}, which the model in {witness.folder} has.",
    )


def _with_true_vocabulary(
    checkpoint: Checkpoint, wrong: dict[str, Shape], witness: Witness
) -> Checkpoint | None:
    """Correct `vocab_size`, if all that differs from the witness is that one length."""
    config = checkpoint.config
    stated = config.values.get("vocab_size") if config else None
    sized = {name for name, shape in witness.shapes.items() if shape[:1] == (stated,)}
    rows = {
        shape[0] for name, shape in wrong.items() if shape[1:] == witness.shapes[name][1:] and shape
    }
    if config is None or not wrong or len(rows) != 1 or wrong.keys() != sized:
        return None
    values = {**config.values, "vocab_size": (count := rows.pop())}
    return checkpoint.with_model(config=config._replace(values=values, edited=True)).note(
        f"Changed the config: vocab_size from {stated:,} to {count:,}, as the embedding has it"
    )
