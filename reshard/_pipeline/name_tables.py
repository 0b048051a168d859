"""The steps around renaming for a server, whose loader wants exactly its own release's keys."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from reshard._consumers.releases import Consumers, parse_consumers
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import BFLOAT16, CASTABLE, FLOAT16, FLOAT32, DType
from reshard._core.errors import ConversionError, some_of
from reshard._core.graph import Node
from reshard._edits.renaming import rename_weights
from reshard._formats.common.scalars import scalar_of
from reshard._formats.contract import Target
from reshard._formats.registry import format_of
from reshard._layout.mesh import Mesh
from reshard._models.buffers import is_attention_scale, is_extra, last_word
from reshard._models.matching import matched_by, try_matching
from reshard._models.namings import NAMINGS
from reshard._models.translation import Values, Wanted, translate
from reshard._pipeline.goal import Job

if TYPE_CHECKING:
    from reshard._models.name_tables import Extra, NameTable
    from reshard._models.server_keys import ServedWeights

_TRAIT = "name_table"


def leave_server(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Undo a server's widening to float32 before its weights go to another framework."""
    naming = job.goal.names.naming
    if naming is None or naming.has_name_tables or job.goal.reference:
        return checkpoint
    if (served := _served(checkpoint)) is None:
        return checkpoint
    stated = served.model.settings.get("dtype") or served.model.settings.get("torch_dtype")
    dtypes = [dtype for dtype in (BFLOAT16, FLOAT16) if dtype.name == stated]
    return _narrowed(checkpoint, {n: d for n in served.widened() for d in dtypes}, job)


def fit_to_server(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Give the weights the keys of the release that --for names, or those of the reference."""
    target, reference = job.goal.target, job.goal.reference
    kind = target.format if target else format_of(reference) if reference else None
    is_served = kind is not None and NAMINGS[kind.naming].has_name_tables
    if target is not None and (is_served or target.consumers.choose(_TRAIT, "")):
        from reshard._pipeline.server_configs import state_settings  # Few jobs need it.

        checkpoint = state_settings(checkpoint)
    if is_served:
        checkpoint = without_empty(checkpoint)
    if reference is not None:
        checkpoint = _fit_to_reference(checkpoint, reference, job)
    elif target is not None and is_served:
        checkpoint = _fit_to_release(checkpoint, target, job)
    return checkpoint if target is None else _warn_of_lost_values(checkpoint, job)


def without_empty(checkpoint: Checkpoint) -> Checkpoint:
    """Drop tensors of no elements, such as transformers' shared experts where there are none."""
    empty = (entry.name for entry in checkpoint.tensors() if not entry.tensor.box.volume)
    return checkpoint.without(dict.fromkeys(empty, "empty, which a server does not load"))


def _served(checkpoint: Checkpoint) -> "ServedWeights | None":
    """See the weights as a server's, if they have such a naming."""
    likely, names = checkpoint.model.likely_naming, checkpoint.entries
    servers = (naming for naming in NAMINGS.values() if naming.has_name_tables)
    if not any(naming.name == likely or naming.shows_in(names) for naming in servers):
        return None
    weights = try_matching(checkpoint)
    from reshard._models.server_keys import ServedWeights

    return ServedWeights(weights) if weights and weights.name_map.naming.has_name_tables else None


def _fit_to_release(checkpoint: Checkpoint, target: Target, job: Job) -> Checkpoint:
    from reshard._models.name_tables import name_tables

    if (served := _served(checkpoint)) is None:
        return checkpoint  # Placing the weights refuses this.
    was_staged = (checkpoint.native(Mesh) or Mesh()).pp > 1
    consumers = target.consumers if target.consumers.releases else _assumed(served, target)
    chosen = consumers.choose(_TRAIT, "")
    served.is_staged = was_staged and target.keeps_cuts(checkpoint)
    if not chosen:
        if was_staged and served.repeated_end:
            checkpoint = _without_repeat(checkpoint, *served.repeated_end, job)
        return _spared(checkpoint, _extras_in(served))
    table, release = name_tables()[chosen], consumers.releases[0]
    if obstacle := served.obstacle(table):
        raise ConversionError(f"{release} would not load the result. {obstacle}")
    if not served.is_packed_for(table):
        served = _repacked(served, table, job)
        checkpoint = served.weights.checkpoint
    names, extras, float32, copies = served.keys(table)
    if served.repeated_end and served.repeated_end[0] not in names:
        checkpoint = _without_repeat(checkpoint, *served.repeated_end, job)
    checkpoint = _with_extras(rename_weights(checkpoint, names), served, extras)
    buffers = sorted(checkpoint.weight_shapes().keys() - {*names.values(), *extras})
    checkpoint = checkpoint.without(dict.fromkeys(buffers, f"a buffer that {release} lacks"))
    repeats = [checkpoint.entries[old]._replace(name=new) for new, old in copies.items()]
    made_of = {new: [old] for new, old in copies.items()}
    checkpoint = checkpoint.derived([*checkpoint.entries.values(), *repeats], made_of)
    return _in_float32(_spared(checkpoint, extras), float32)


def _assumed(served: "ServedWeights", target: Target) -> Consumers:
    """Stand in for --for with the newest release, unless the usual names or the source's do."""
    from reshard._models.name_tables import name_tables, table_type

    kind, weights = table_type(served.model), served.weights
    if kind in weights.name_map.naming.usual_for or target.keeps_containers(weights.checkpoint):
        return target.consumers
    newest = parse_consumers(target.format.consumers[0], "--for")
    is_known = kind in name_tables()[newest.choose(_TRAIT, "")].model_types
    return newest if is_known else target.consumers


def _repacked(served: "ServedWeights", table: "NameTable", job: Job) -> "ServedWeights":
    from reshard._models.server_keys import ServedWeights

    weights, name_map = served.weights, served.packing_of(table)
    wanted = Wanted(name_map, (), None, weights.ranks, None)
    values = Values(partial(scalar_of, job.reader), job.are_equal)
    result = matched_by(translate(weights, None, wanted, values), name_map)
    return ServedWeights(result, served.is_staged)


def _without_repeat(checkpoint: Checkpoint, repeat: str, kept: str, job: Job) -> Checkpoint:
    if not job.are_equal(checkpoint.entries[repeat].tensor, checkpoint.entries[kept].tensor):
        raise ConversionError(
            f"{repeat} differs from {kept}, but tie_word_embeddings is true in the config. Correct "
            "the config, or --exclude one of the two."
        )
    return checkpoint.without({repeat: f"tied to {kept}"})


def _fit_to_reference(checkpoint: Checkpoint, reference: Checkpoint, job: Job) -> Checkpoint:
    """Take on the extras of a server's own files, and the float32 that they have or lack."""
    from reshard._models.name_tables import name_tables

    dtypes = {weight.name: weight.tensor.dtype for weight in reference.of_kind(Kind.WEIGHT)}
    if source := _served(job.source):
        wide, origins = set(source.widenable()), checkpoint.log.origins
        own = (name for name in dtypes if wide.intersection(origins.get(name, (name,))))
        checkpoint = _narrowed(checkpoint, {name: dtypes[name] for name in own}, job)
    served = _served(checkpoint)
    wanted = served and _served(reference.with_model(config=checkpoint.config))
    if not served or not wanted:
        return _with_attention_scales(checkpoint, reference) if job.goal.target else checkpoint
    if served.tied_end and wanted.tied_end and served.tied_end != wanted.tied_end:
        checkpoint = rename_weights(checkpoint, {served.tied_end: wanted.tied_end})
    followed = wanted.tables_followed()
    known = wanted.keys(name_tables()[followed[-1]]).extras if followed else {}
    extras = {n: _extra_like(n, wanted, known.get(n), job) for n in _extras_in(wanted)}
    checkpoint = _with_extras(checkpoint, served, {n: e for n, e in extras.items() if e})
    unset = (n for n in _extras_in(served) if n not in dtypes and n in checkpoint.entries)
    unset = (name for name in unset if not _is_calibrated(checkpoint.entries[name], job))
    checkpoint = checkpoint.without(dict.fromkeys(unset, f"a buffer that {reference.folder} lacks"))
    float32 = [name for name in wanted.widenable() if dtypes[name] == FLOAT32]
    return _in_float32(_spared(checkpoint, extras), float32)


def _with_attention_scales(checkpoint: Checkpoint, template: Checkpoint) -> Checkpoint:
    """Add the template's scales that vLLM gives every model, one with no name table too."""
    scales = (
        Entry(scale.name, Kind.WEIGHT, ops.filled(1, scale.tensor.shape))
        for scale in template.of_kind(Kind.WEIGHT)
        if is_attention_scale(scale.name) and scale.tensor.box.volume == 1
        if scale.name not in checkpoint.entries
    )
    return checkpoint.with_entries([*checkpoint.entries.values(), *scales])


def _extras_in(served: "ServedWeights") -> list[str]:
    return [name for name in served.weights.shapes if is_extra(name, served.weights.name_map)]


def _extra_like(
    name: str, served: "ServedWeights", known: "Extra | None", job: Job
) -> "Extra | None":
    """Give an extra of the reference the value that it starts with, unless that is in doubt."""
    from reshard._models.name_tables import Extra, all_changes, layer_of

    entry, features = served.weights.checkpoint.entries[name], served.features(layer_of(name))
    values = {
        extra.value
        for change in all_changes(served.model)
        if change.suits(features)
        for own, extra in change.extras.items()
        if (last_word(own), extra.shape) == (last_word(name), entry.tensor.shape)
    }
    if job.goal.target is None and len(values) > 1:  # Only a template's values are never read.
        values = {v for v in values if repr(v) == scalar_of(job.reader, entry)} or values
    if known and len(values) > 1:
        values = {known.value}
    if len(values) != 1 or entry.tensor.dtype not in CASTABLE:
        return None
    return Extra(values.pop(), entry.tensor.dtype.name, entry.tensor.shape)


def _with_extras(
    checkpoint: Checkpoint, served: "ServedWeights", extras: "Mapping[str, Extra]"
) -> Checkpoint:
    """Add the extras. One that the weights have under a moved name keeps its value."""
    from reshard._models.name_tables import layer_of

    own = {(layer_of(n), last_word(n)): n for n in _extras_in(served) if n not in extras}
    absent = [name for name in extras if name not in checkpoint.entries]
    moves = {old: new for new in absent if (old := own.pop((layer_of(new), last_word(new)), None))}
    checkpoint = rename_weights(checkpoint, moves)
    new = (Entry(n, Kind.WEIGHT, extras[n].tensor()) for n in absent if n not in checkpoint.entries)
    return checkpoint.with_entries([*checkpoint.entries.values(), *new])


def _in_float32(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    tensors = {n: checkpoint.entries[n].tensor for n in names if n in checkpoint.entries}
    wide = {n: ops.cast(t, FLOAT32) for n, t in tensors.items() if t.dtype in (BFLOAT16, FLOAT16)}
    return _spared(_with_tensors(checkpoint, wide), names)


def _spared(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Keep --dtype from casting these."""
    return checkpoint.with_model(keep_fp32={*checkpoint.model.keep_fp32, *names})


def _narrowed(checkpoint: Checkpoint, dtypes: Mapping[str, DType], job: Job) -> Checkpoint:
    """Cast float32 weights to these dtypes, where that loses nothing."""
    casts = {}
    for name in dtypes.keys() & checkpoint.entries.keys():
        tensor = checkpoint.entries[name].tensor
        if tensor.dtype == FLOAT32 and dtypes[name] in (BFLOAT16, FLOAT16):
            narrow = ops.cast(tensor, dtypes[name])
            if not job.source.source.problems and job.are_equal(tensor, ops.cast(narrow, FLOAT32)):
                casts[name] = narrow
    return _with_tensors(checkpoint, casts)


def _with_tensors(checkpoint: Checkpoint, tensors: Mapping[str, Node]) -> Checkpoint:
    changed = {n: checkpoint.entries[n]._replace(content=t) for n, t in tensors.items()}
    return replace(checkpoint, entries={**checkpoint.entries, **changed})


def _warn_of_lost_values(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Warn of the scales that a server had calibrated, and that the result has no place for."""
    source, like = _served(job.source), job.goal.reference
    if source is None:
        return checkpoint
    names = (name for name in checkpoint.entries if like is None or name in like.entries)
    kept = {old for name in names for old in checkpoint.log.origins.get(name, (name,))}
    entries = (job.source.entries[name] for name in _extras_in(source) if name not in kept)
    chosen = filter(job.goal.selection.passes_globs, entries)
    if not (lost := [entry.name for entry in chosen if _is_calibrated(entry, job)]):
        return checkpoint
    dropped = dict.fromkeys(lost, "a calibrated scale, which the result has no place for")
    return checkpoint.without(dropped).warn(
        f"{job.source.folder} has scales for an FP8 KV cache that are not 1, and the result has no "
        f"place for them: {some_of(lost)}. With such a cache, the model must be calibrated again."
    )


def _is_calibrated(scale: Entry, job: Job) -> bool:
    """Whether a scale has a value of its own. Servers mark an unset one with 1, 0 or -1."""
    return scalar_of(job.reader, scale) not in ("1.0", "0.0", "-1.0")
