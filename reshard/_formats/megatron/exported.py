"""Weights that a trainer keeps as a Hugging Face folder, beside Megatron's optimizer state.

They get Megatron's names when they are read, as that state has, and their own back when written.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, some_of
from reshard._core.output import OutputFile
from reshard._formats import hf
from reshard._formats.common.scalars import scalar_of
from reshard._formats.contract import Source, Target
from reshard._formats.megatron.origin import Origin
from reshard._models.matching import MatchedWeights, match_weights
from reshard._models.megatron_settings import ROTARY_ORDER, naming_refusal
from reshard._models.model import model_of, why_unknown
from reshard._models.name_maps import NameMap
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._models.translation import Values, Wanted, rotary_order, translate, wanted_like
from reshard._storage import files
from reshard._storage.reader import Reader

_NAMING = NAMINGS["megatron"]


def with_exported_weights(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Add the weights of the trainer's Hugging Face folder, if torch_dist has none."""
    origin = checkpoint.native(Origin)
    if origin is None or origin.trainer is None or origin.trainer.layout.exported is None:
        return checkpoint
    trainer, inner = origin.trainer, origin.trainer.layout.exported
    folder = source.child(inner)
    if not files.is_folder(folder.folder) or not hf.detect(folder):
        return checkpoint
    if checkpoint.of_kind(Kind.WEIGHT):
        names = folder.matching("|".join((*hf.FORMAT.index_files, *hf.FORMAT.data_files)))
        sizes = {f"{inner}/{name}": folder.listing[name].size for name in names}
        origin = replace(origin, trainer=trainer._replace(has_export=True))
        return checkpoint.with_source(files={**checkpoint.source.files, **sizes}, native=origin)
    export = hf.read(folder)
    sizes = {f"{inner}/{name}": size for name, size in export.source.files.items()}
    checkpoint = checkpoint.warn(*export.log.warnings).with_source(
        files={**checkpoint.source.files, **sizes},
        problems=(*checkpoint.source.problems, *export.source.problems),
    )
    stored = (
        entry._replace(shards=[s._replace(file=f"{inner}/{s.file}") for s in entry.shards])
        for entry in export.entries.values()
    )
    weights = replace(checkpoint.with_entries(stored), log=export.log._replace(warnings=()))
    try:
        weights = _under_own_names(weights, checkpoint, source.reader)
    except ConversionError as cause:
        checkpoint = _as_exported(checkpoint, folder.folder, str(cause))
    shapes, dtypes = weights.weight_shapes(), weights.entries.values()
    trainer = trainer._replace(has_export=True, has_sharded_weights=False).with_dtype_of(dtypes)
    origin = replace(origin, trainer=trainer, weight_shapes=shapes)
    checkpoint = checkpoint.with_entries([*weights.entries.values(), *checkpoint.entries.values()])
    return checkpoint.with_source(native=origin).without(export.log.dropped)


def _under_own_names(weights: Checkpoint, state: Checkpoint, reader: Reader) -> Checkpoint:
    """Name and pad the weights as their optimizer state is. Raise if that could lose anything."""
    exported = _matched(weights.with_model(usual_naming=USUAL_NAMING))
    exported.require_fitting_config()
    model = exported.name_map.model
    own = NameMap(model, _NAMING)
    wanted = Wanted(own, (), model.vocab, lambda _: 1, rotary_order(state, own))
    if named := match_weights(state.with_model(usual_naming=_NAMING.name), model):
        wanted = wanted_like(named)._replace(tied_names=())
    result = translate(exported, exported.name_map.rotates_neighbours, wanted, _values(reader))
    if lost := result.log.dropped.keys() - weights.log.dropped.keys():
        raise ConversionError(f"Megatron has no place for {some_of(sorted(lost))}.")
    return result.with_entries(entry._replace(place=None) for entry in result.entries.values())


def _matched(checkpoint: Checkpoint) -> MatchedWeights:
    model = model_of(checkpoint.config)
    if checkpoint.config is None:
        raise ConversionError("There is no config.json.")
    if model is None:
        raise ConversionError(f"The config is of no use, since {why_unknown(checkpoint.config)}.")
    if naming_refusal(checkpoint, model):
        raise ConversionError("The trainer's settings give the rows another meaning in Megatron.")
    weights = match_weights(checkpoint, model)
    if weights is None or weights.unknown:
        unknown = weights.unknown if weights else checkpoint.entries
        raise ConversionError(f"The {model} has no {some_of(unknown)}.")
    return weights


def _values(reader: Reader) -> Values:
    return Values(partial(scalar_of, reader), lambda one, other: one is other)


def _as_exported(checkpoint: Checkpoint, folder: str, cause: str) -> Checkpoint:
    """Record that the weights keep their Hugging Face names, which the optimizer state lacks."""
    why = f"The weights in {folder} cannot be matched with Megatron's optimizer state. {cause}"
    checkpoint = checkpoint.with_source(
        why_unnamed=checkpoint.source.why_unnamed or f"{why} {WEIGHTS_ALONE}"
    )
    return checkpoint.with_model(
        usual_naming=USUAL_NAMING,
        naming_refusal=None,
        keeps_names=False,
        trained_with={},
        rotary_interleaved=False,
    )


def exported_files(
    checkpoint: Checkpoint, template: Origin, folder: str, target: Target
) -> Iterator[OutputFile]:
    """Lay out the weights as a Hugging Face folder. Raise ConversionError if that cannot be."""
    weights = checkpoint.with_entries(checkpoint.of_kind(Kind.WEIGHT))
    if type(order := template.args.fields.get(ROTARY_ORDER)) is bool:
        weights = weights.with_model(
            trained_with={**weights.model.trained_with, ROTARY_ORDER: order}
        )
    own = _matched(weights)
    usual = NameMap(own.name_map.model, NAMINGS[USUAL_NAMING])
    wanted = Wanted(usual, (), usual.model.vocab, lambda _: 1, usual.rotates_neighbours)
    result = translate(own, rotary_order(weights, own.name_map), wanted, _values(target.reader))
    plain = Target(hf.FORMAT, target.reader, max_shard_size=target.max_shard_size)
    for file in hf.write(result, plain).files:
        yield file.within(folder)
