"""Renaming a model of a family: from the stored names, through the roles, to another naming."""

from functools import partial

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError, NamingError, some_of
from reshard._edits.companions import no_place
from reshard._edits.quantization import QuantizedWeight, quantized_weights, scale_tensors
from reshard._formats.common.scalars import scalar_of
from reshard._formats.contract import Target
from reshard._formats.registry import format_of
from reshard._models import foreign_names, variants
from reshard._models.matching import MatchedWeights, match_weights
from reshard._models.model import Model, model_of
from reshard._models.name_maps import Match, NameMap, rival_of
from reshard._models.namings import NAMINGS, USUAL_NAMING, Naming
from reshard._models.parameters import translate_to_state_dict
from reshard._models.roles import ENDS
from reshard._models.translation import Values, Wanted, rotary_order, translate, wanted_like
from reshard._pipeline.goal import Goal, Job
from reshard._pipeline.paired_layers import record_pairing, with_pairing
from reshard._pipeline.release_names import with_release_names


def name_by_family(checkpoint: Checkpoint, model: Model, naming: Naming, job: Job) -> Checkpoint:
    weights = match_weights(checkpoint, model, job.source)
    if weights is None:
        names = list(checkpoint.weight_shapes() or checkpoint.entries or checkpoint.log.dropped)
        way = "Rename"
        if model.family.is_users:
            likely = NameMap(model, NAMINGS[checkpoint.model.likely_naming])
            names = [name for name in names if not likely.match(name)] or names
            way = "Put these names in that file (roots moves a prefix), rename"
        raise NamingError(
            f"{checkpoint.folder} has {some_of(names)}, which no framework calls the weights of "
            f"the {model}. {way} them with --rules, or pass the right --config."
        )
    own, name_map = weights.name_map.naming, NameMap(model, naming)
    if naming.keeps_root and own.framework == naming.framework:
        name_map = NameMap(model, naming, weights.name_map.root)
    name_map = with_release_names(name_map, job.goal.target)
    like = _like(name_map, job.goal)
    wanted = _wanted(weights, _with_multi_token_names(name_map, job.goal), job.goal, like)
    naming = wanted.name_map.naming
    if model.family.file.paired_layers:
        wanted = wanted._replace(name_map=with_pairing(wanted.name_map, weights, like, job.goal))
    doubts = []
    if model.family.is_users:
        from reshard._pipeline.own_families import check_names  # Most jobs start sooner without.

        doubts = check_names(weights, wanted.name_map)
    _require_translatable(weights, naming, job.goal)
    result = _translate(weights, wanted, like, job).warn(*doubts)
    result = _warn_of_rival(result, weights, job.source).with_model(given_naming=naming.name)
    return _report_translation(record_pairing(result, wanted.name_map), weights, wanted)


def reorder_fused(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Keep the names, and put weights that are fused rank by rank in the new ranks' order."""
    if not _may_need_reordering(checkpoint, job.goal):
        return checkpoint
    model = model_of(checkpoint.config)
    weights = model and match_weights(checkpoint, model, job.source)
    if not weights or not weights.fuses_by_rank:
        return checkpoint
    weights.require_fitting_config()
    name_map = weights.name_map.preferring(weights.matches.values())
    wanted = _wanted(weights, name_map, job.goal, _like(name_map, job.goal))._replace(
        name_map=name_map, tied_names=(), vocab_rows=None, rotates_neighbours=None
    )
    return translate(weights, None, wanted, _values(job))


def _may_need_reordering(checkpoint: Checkpoint, goal: Goal) -> bool:
    target = goal.target
    if goal.rules is not None:
        return False
    if goal.reference is None:
        if target is None or target.keeps_cuts(checkpoint):
            return False
        if goal.names.is_asked and not (target.mesh or target.layout_file):
            return False  # With no layout, --names keep means the values as stored.
    signs = [naming.rank_order_sign for naming in NAMINGS.values() if naming.rank_order_sign]
    is_likely = NAMINGS[checkpoint.model.likely_naming].rank_order_sign is not None
    return is_likely or any(sign in name for sign in signs for name in checkpoint.entries)


def _translate(
    weights: MatchedWeights, wanted: Wanted, like: MatchedWeights | None, job: Job
) -> Checkpoint:
    """Give the weights their new names, and the buffers that the new framework's model has."""
    naming, rotates = wanted.name_map.naming, None
    doubts = [] if like else variants.check_variant(weights, naming)
    weights = variants.without_trainers_own(weights, naming, like, job.are_equal)
    if weights.name_map.naming.framework == naming.framework:
        wanted = wanted._replace(rotates_neighbours=None)
    else:
        rotates = rotary_order(weights.checkpoint, weights.name_map)
    result = translate_to_state_dict(weights, rotates, wanted, _values(job), like)
    if any(r.minus_one for own in weights.name_map.model.family.rules.values() for r in own):
        from reshard._pipeline.offsets import with_offsets

        result = with_offsets(result, weights, wanted.name_map, job)
    return variants.completed(result, weights, wanted.name_map, like).warn(*doubts)


def _require_translatable(weights: MatchedWeights, naming: Naming, goal: Goal) -> None:
    checkpoint = weights.checkpoint
    if weights.name_map.naming.framework != naming.framework:
        from reshard._models.megatron_settings import naming_refusal

        for side in (checkpoint, goal.reference):
            if side is not None and (refusal := naming_refusal(side, weights.name_map.model)):
                raise ConversionError(refusal)
        foreign_names.require_naming(weights.name_map.model, weights.name_map.naming, naming)
        _require_place_for_scales(weights, naming, goal)
    weights.require_fitting_config()
    if goal.target and checkpoint.of_kind(Kind.WEIGHT) and not goal.selection.has_globs:
        weights.require_whole_model()
    foreign_names.require_known(weights, naming)


def _require_place_for_scales(weights: MatchedWeights, naming: Naming, goal: Goal) -> None:
    checkpoint = weights.checkpoint
    has_others = not scale_tensors(checkpoint).isdisjoint(weights.unknown)
    is_served = goal.target is not None and goal.target.format.needs_own_names
    for weight in quantized_weights(checkpoint).values():
        # Of a server's quantized layers, only those for FP8 are known without files of its own.
        is_known = weight.is_fp8 or not naming.has_name_tables or goal.reference is not None
        is_known |= not is_served and _has_scaled_rows(weight, checkpoint)
        if not naming.takes_scales or has_others or not is_known:
            raise no_place(weight, f"and the {naming.name} naming has no place for such scales")


def _has_scaled_rows(weight: QuantizedWeight, checkpoint: Checkpoint) -> bool:
    shapes = (checkpoint.entries[name].tensor.shape for name in weight.companions)
    return not weight.is_packed and all(len(shape) == 2 for shape in shapes)


def _like(name_map: NameMap, goal: Goal) -> MatchedWeights | None:
    """Match the checkpoint whose names the result is to have, unless --names asks for others."""
    like = match_weights(goal.reference, name_map.model) if goal.reference else None
    is_alike = like and like.name_map.naming.framework == name_map.naming.framework
    return like if is_alike or not goal.names.is_required else None


def _with_multi_token_names(name_map: NameMap, goal: Goal) -> NameMap:
    """Name multi-token layers as the folder of --config does, since transformers has no say."""
    if goal.witness is None:
        return name_map
    matches = (name_map.match(name, shape) for name, shape in goal.witness.shapes.items())
    return name_map.preferring(m for m in matches if m and "{mtp}" in m.rule.pattern)


def _wanted(
    weights: MatchedWeights, name_map: NameMap, goal: Goal, like: MatchedWeights | None
) -> Wanted:
    """Work out the ties, the padding and the order of ranks that go with the new names."""
    model, naming, target = name_map.model, name_map.naming, goal.target
    if like:
        return wanted_like(like)
    checkpoint = weights.checkpoint
    tp = target.mesh.tp if target and target.mesh else 1
    keeps_cuts = target is not None and target.keeps_cuts(checkpoint)
    multiple = naming.vocab_multiple
    if naming.pads_for_each_rank:
        multiple = (target and target.vocab_multiple) or checkpoint.model.vocab_multiple or multiple
        multiple *= checkpoint.source.tp if keeps_cuts else tp
    ranks = weights.cuts if keeps_cuts else partial(_count_new_ranks, name_map, target, tp)
    rows = model.vocab + -model.vocab % multiple
    saves_both = naming.framework == USUAL_NAMING and model.family.file.saves_tied_head
    tied = ENDS if saves_both else naming.tied_names
    return Wanted(name_map, tied, rows, ranks, name_map.rotates_neighbours)


def _count_new_ranks(name_map: NameMap, target: Target | None, ranks: int, match: Match) -> int:
    """Count the ranks to fuse a tensor for: those of the layout file, or else `ranks`."""
    from reshard._models.parallel import require_fusable

    if target and target.layout_file:
        name = name_map.name(match._replace(parameter="weight"))
        ranks = target.layout_file.blocks_along(name, match.rule.row_axis)
    require_fusable(match, name_map.model, ranks)
    return ranks


def _warn_of_rival(result: Checkpoint, weights: MatchedWeights, source: Checkpoint) -> Checkpoint:
    """Warn if another framework's naming would explain the source just as well."""
    if format_of(source).needs_own_names or weights.checkpoint.model.recorded_naming:
        return result
    if weights.packed:  # Their shapes say nothing, and no other framework has them.
        return result
    own, rival = weights.name_map.naming, rival_of(weights.name_map, weights.shapes)
    if rival and not weights.checkpoint.log.origins:  # What was left out may tell them apart.
        rival = rival_of(weights.name_map, source.weight_shapes() | dict(weights.shapes))
    if rival is None:
        return result
    return result.warn(
        f"Shapes cannot tell whether {source.path} has the {own.framework} naming or the "
        f"{rival.naming.framework} naming, which stores {rival.name} differently. Taking it for "
        f"{own.framework}. If that is wrong, convert it with --rules."
    )


def _report_translation(result: Checkpoint, weights: MatchedWeights, wanted: Wanted) -> Checkpoint:
    model, old, new = weights.name_map.model, weights.name_map.naming, wanted.name_map.naming
    if weights.unknown and old.framework != new.framework:
        unknown = some_of(weights.unknown)
        result = result.warn(f"The {model} has no {unknown}. They stay as they are.")
    if wanted.vocab_rows == model.vocab < weights.vocab_rows:
        result = result.note(
            f"Cut the vocabulary from {weights.vocab_rows:,} rows to the config's {model.vocab:,}"
        )
    change = f"in the naming {new}" if str(old) == str(new) else f"from the naming {old} to {new}"
    return result.note(f"{model.family.title}, {change}")


def _values(job: Job) -> Values:
    return Values(partial(scalar_of, job.reader), job.are_equal)
