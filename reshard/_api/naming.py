"""--names."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from reshard._api import foreign_names
from reshard._api.comparing import are_equal
from reshard._api.options import Options
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError, some_of
from reshard._formats.contract import Target
from reshard._formats.megatron.origin import origin_of
from reshard._formats.megatron.spelling import as_saved_in, vocab_multiple
from reshard._formats.rank_files import read_layout_file
from reshard._formats.registry import format_named
from reshard._formats.remarks import RECORDED_NAMING
from reshard._formats.scalars import scalar_of
from reshard._layout.mesh import Mesh
from reshard._models.lexicon import Lexicon, Match, rival_of
from reshard._models.model import Model, model_of, why_unknown
from reshard._models.namings import IN_MEMORY, NAMINGS, Naming
from reshard._models.parallel import require_fusable
from reshard._models.reading import Reading, reading_of
from reshard._models.spellings import Order
from reshard._models.translation import Values, Wanted, translated
from reshard._storage.reader import Reader

NAMING = "naming"
"""In `Checkpoint.extras`: the naming that an edit gave it."""

_TRAINERS_FORMATS = ("dcp", "verl", "deepspeed-universal", "torch")


class Job(NamedTuple):
    options: Options
    reader: Reader
    opened: Checkpoint
    """The source before anything was left out."""
    target: Target | None
    twin: Checkpoint | None = None
    """A checkpoint whose spellings, padding and order of ranks the result is to have."""


def apply_naming(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    options, target = job.options, job.target
    if checkpoint.problems and options.names in ("auto", "keep"):
        return checkpoint
    if options.names == "keep" or (options.names == "auto" and _keeps_names(checkpoint, job)):
        result = _kept(checkpoint, job)
    else:
        result = _named(checkpoint, job)
    destination = target.format.name if target else job.twin.format if job.twin else ""
    return as_saved_in(result, destination, keeps_names=NAMING not in result.extras)


def likely_naming(checkpoint: Checkpoint) -> str:
    """What counts where names and shapes leave a doubt."""
    known: str | None = checkpoint.extras.get(NAMING) or checkpoint.extras.get(RECORDED_NAMING)
    return known or format_named(checkpoint.format).naming


def read_names(
    checkpoint: Checkpoint, model: Model, opened: Checkpoint | None = None
) -> Reading | None:
    """The naming is told from `opened`, which has all weights, unless an edit has renamed any."""
    likely = likely_naming(checkpoint)
    if opened is None or checkpoint.origins or opened.entries.keys() == checkpoint.entries.keys():
        return reading_of(checkpoint, model, likely)
    whole = reading_of(opened, model, likely)
    return whole and reading_of(checkpoint, model, likely, whole.lexicon)


def _keeps_names(checkpoint: Checkpoint, job: Job) -> bool:
    target = job.target
    if job.options.rules is not None or job.options.lora == "adapter":
        return True
    if job.twin is not None:
        own, wanted = _weight_shapes(job.opened), _weight_shapes(job.twin)
        model, bare = model_of(checkpoint.config), foreign_names.without_wrappers(job.opened)
        if model is not None and read_names(bare, model) and read_names(job.twin, model):
            return bool(own) and (
                wanted == own if target is None else wanted.items() <= own.items()
            )
        if target is None:
            return checkpoint.config is None or own == wanted or _weight_shapes(bare) != wanted
    if target is None:
        return True
    return (
        not target.merging and format_named(checkpoint.format).framework == target.format.framework
    )


def _weight_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {weight.name: weight.tensor.shape for weight in checkpoint.of_kind(Kind.WEIGHT)}


def _kept(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Paddle fuses some weights rank by rank, so other ranks need them in another order."""
    target, options = job.target, job.options
    is_recut = job.twin is not None or (target is not None and not _keeps_cuts(checkpoint, job))
    is_paddle = likely_naming(checkpoint) == "paddle"
    if not is_recut or not (is_paddle or any("up_gate_proj" in n for n in checkpoint.entries)):
        return checkpoint
    model = model_of(checkpoint.config) if options.rules is None else None
    reading = model and read_names(checkpoint, model, job.opened)
    is_as_stored = options.names == "keep" and not (job.twin or options.mesh or options.layout)
    if not reading or is_as_stored:
        return checkpoint
    if not any(match.spelling.order is Order.BY_RANK for match in reading.matches.values()):
        return checkpoint
    reading.require_fitting_config()
    lexicon = reading.lexicon.preferring(reading.matches.values())
    wanted = _wanted(reading, lexicon, job)._replace(
        lexicon=lexicon, tied_names=(), vocab_rows=None
    )
    return translated(reading, None, wanted._replace(rotates_neighbours=None), _values(job))


def _keeps_cuts(checkpoint: Checkpoint, job: Job) -> bool:
    target = job.target
    asks_for_layout = target is None or target.mesh or target.file or job.options.layout
    return target is not None and not asks_for_layout and target.keeps_containers(checkpoint)


def _warned_of_rival(result: Checkpoint, reading: Reading, opened: Checkpoint) -> Checkpoint:
    kind, own = format_named(opened.format), reading.lexicon.naming
    if kind.needs_own_names or RECORDED_NAMING in reading.checkpoint.extras:
        return result
    rival = rival_of(reading.lexicon, reading.shapes)
    if rival and not reading.checkpoint.origins:  # What was left out may tell them apart.
        rival = rival_of(reading.lexicon, _weight_shapes(opened) | dict(reading.shapes))
    if rival is None:
        return result
    return result.warn(
        f"Shapes cannot tell whether {opened.path} has the {own.framework} naming or the "
        f"{rival.naming.framework} naming, which stores {rival.name} differently. Taking it for "
        f"{own.framework}. If that is wrong, convert it with --rules."
    )


def _named(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    options, target = job.options, job.target
    name = options.names
    if name == "auto":
        name = target.format.naming if target else "hf"
    if checkpoint.config is None:
        return _without_config(checkpoint, name, job)
    foreign_names.refuse_adapters(checkpoint)
    checkpoint = foreign_names.without_wrappers(checkpoint)
    model = model_of(checkpoint.config)
    if model is None:
        return _undescribed(checkpoint, name)
    reading = read_names(checkpoint, model, job.opened)
    if reading is None:
        names = [weight.name for weight in checkpoint.of_kind(Kind.WEIGHT)] or checkpoint.entries
        raise ConversionError(
            f"{checkpoint.folder} has {some_of(names or checkpoint.dropped)}, which no framework "
            "calls the weights of "
            f"the {model}. Rename them with --rules, pass the right --config, or pass --names keep."
        )
    is_in_memory = name == "hf" and target is not None and target.format.name in _TRAINERS_FORMATS
    lexicon = Lexicon(model, NAMINGS[IN_MEMORY if is_in_memory else name])
    if name == "hf" == reading.lexicon.naming.framework:  # Each class of model has its own root.
        lexicon = Lexicon(model, lexicon.naming, reading.lexicon.root)
    wanted = _wanted(reading, lexicon, job)
    source, naming = reading.lexicon.naming, wanted.lexicon.naming
    _require_translatable(reading, naming, job)
    if source.framework == naming.framework:
        rotates, wanted = None, wanted._replace(rotates_neighbours=None)
    else:
        rotates = _rotates_neighbours(checkpoint, source)
    result = translated(reading, rotates, wanted, _values(job))
    result = _warned_of_rival(result, reading, job.opened)
    if reading.unknown and source.framework != naming.framework:
        result = result.warn(
            f"The {model} has no {some_of(reading.unknown)}. They stay as they are."
        )
    if (rows := reading.vocab_rows) > (
        wanted.vocab_rows or rows
    ) and wanted.vocab_rows == model.vocab:
        result = result.note(
            f"Cut the vocabulary from {rows:,} rows to the config's {model.vocab:,}"
        )
    result = replace(result, extras={**result.extras, NAMING: naming.name})
    shown = [side.name.replace(IN_MEMORY, "hf") for side in (source, naming)]
    return result.note(f"{model.family.title}, from the naming {shown[0]} to {shown[1]}")


def _require_translatable(reading: Reading, naming: Naming, job: Job) -> None:
    model, checkpoint = reading.lexicon.model, reading.checkpoint
    is_foreign = reading.lexicon.naming.framework != naming.framework
    for side in (checkpoint, job.twin) if is_foreign else ():
        if side is not None and (refusal := side.extras.get("naming_refusal")):
            raise ConversionError(refusal)
    if is_foreign and model.config.values.get("rope_interleave") is False:
        raise ConversionError(
            f"{model.config.path} has rope_interleave off, and reshard does not know that order "
            f"of the rotary rows in the {naming.name} naming. Pass --names keep."
        )
    if is_foreign and naming.name == "meta" and not model.family.has_meta_naming:
        raise ConversionError(
            f"The meta naming is for Llama and Mistral, not {model.family.title}."
        )
    reading.require_fitting_config()
    if (
        job.target is not None
        and checkpoint.of_kind(Kind.WEIGHT)
        and not (job.options.include or job.options.exclude)
    ):
        reading.require_whole_model()
    foreign_names.require_known(reading, naming)


def _without_config(checkpoint: Checkpoint, name: str, job: Job) -> Checkpoint:
    lack = checkpoint.extras.get("config_lacks", "")
    must_be_named = job.target is not None and job.target.format.needs_own_names
    if job.options.names != "auto" or must_be_named:
        raise ConversionError(
            f"The {name} naming needs the model's config.json, and {checkpoint.folder} has none. "
            f"{lack}{' ' * bool(lack)}Pass --config."
        )
    return _kept(checkpoint, job).note(
        f"No config.json found, so the names stay as they are. {lack}{' ' * bool(lack)}"
        f"--config gives the {name} naming"
    )


def _undescribed(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Its names must be the wanted ones already."""
    own = foreign_names.apparent_framework(_weight_shapes(checkpoint), likely_naming(checkpoint))
    if NAMINGS[own].framework != NAMINGS[name].framework:
        raise ConversionError(
            f"{checkpoint.folder} has the {own} naming, and {why_unknown(checkpoint.config)}, so "
            f"it cannot give it the {name} naming. Use --rules, or pass --names keep."
        )
    return checkpoint


def _wanted(source: Reading, lexicon: Lexicon, job: Job) -> Wanted:
    model, naming, target = lexicon.model, lexicon.naming, job.target
    twin = job.twin and read_names(job.twin, model)
    if twin and (
        job.options.names in ("auto", "keep") or twin.lexicon.naming.framework == naming.framework
    ):
        return _like(twin)
    mesh = target.mesh if target and target.mesh else Mesh()
    keeps_cuts = _keeps_cuts(source.checkpoint, job)
    multiple = naming.vocab_multiple
    if naming.pads_for_each_rank:
        origin = origin_of(source.checkpoint)
        tp = origin.mesh.tp if origin and keeps_cuts else mesh.tp
        multiple = vocab_multiple(source.checkpoint, job.options.vocab_multiple) * tp
    described = job.options.layout and read_layout_file(job.options.layout, job.reader)

    def ranks(match: Match) -> int:
        if keeps_cuts:
            return source.cuts(match)
        count = mesh.tp
        if described:
            name = lexicon.name(match._replace(parameter="weight"))
            count = described.blocks_along(name, int(match.spelling.transposed))
        require_fusable(match, model, count)
        return count

    rows = model.vocab + -model.vocab % multiple
    return Wanted(lexicon, naming.tied_names, rows, ranks, naming.rotates_neighbours)


def _like(twin: Reading) -> Wanted:
    model, naming = twin.lexicon.model, twin.lexicon.naming
    ends = {m.module: name for name, m in twin.matches.items() if m.module in ("embedding", "head")}
    rows = model.vocab
    if naming.vocab_multiple > 1 and ends:
        rows = max(rows, (twin.shapes[next(iter(ends.values()))] or (0,))[0])
    tied = sorted(ends, key=lambda module: (-len(twin.entries[ends[module]]), module))
    return Wanted(
        twin.lexicon.preferring(twin.matches.values()),
        tied or naming.tied_names,
        rows,
        twin.ranks,
        _rotates_neighbours(twin.checkpoint, naming),
    )


def _rotates_neighbours(checkpoint: Checkpoint, naming: Naming) -> bool | None:
    return bool(checkpoint.extras.get("rotary_interleaved")) or naming.rotates_neighbours


def _values(job: Job) -> Values:
    return Values(partial(scalar_of, job.reader), partial(are_equal, job.options, job.reader))
