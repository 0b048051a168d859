"""Deciding what a job is to make of its source."""

from collections.abc import Sequence
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint
from reshard._edits.casting import Casting
from reshard._edits.companions import by_plain_names_too
from reshard._edits.selection import Selection
from reshard._formats.common.side_state import with_side_state
from reshard._formats.contract import Purpose, Target
from reshard._formats.lightning import needed_with_weights
from reshard._formats.registry import format_of
from reshard._formats.torch_files import takes_trainers_tree
from reshard._models.namings import NAMINGS, USUAL_NAMING, Naming
from reshard._models.parameters import as_parameters
from reshard._pipeline import fine_tunes, groups, naming, optimizer, rules
from reshard._pipeline.architectures import is_in_no_table
from reshard._pipeline.goal import Goal, Lora, Names
from reshard._pipeline.group_advice import require_names
from reshard._pipeline.options import Options
from reshard._pipeline.witness import find_witness
from reshard._storage.reader import Reader


def decide_goal(
    options: Options,
    source: Checkpoint,
    reader: Reader,
    default_state: str,
    target: Target | None,
    reference: Checkpoint | None,
) -> tuple[Checkpoint, Goal]:
    """Give the goal, and the source as the goal's steps expect it."""
    state = options.state or default_state
    if state != "model" and (target or options.state):
        source = optimizer.without_unread_state(source, is_required=bool(options.state))
    program = rules.read_rules(options.rules, options.reverse, reader)
    choice = _choose(options, source, reader, state, target, rules.source_keys(program))
    if target is not None:
        reference = target.like
    elif reference is not None:
        reference = groups.choose_alike(with_side_state(reference, reader), choice)
        choice = groups.with_chosen_copy(choice, reference)
    source = _prepared(options, choice.source, state, target, reference)
    if options.masters:
        source = optimizer.take_masters(source)
    source, names = _model_and_names(options, source, target, reference)
    if names.naming is not None and state != "model":
        source = as_parameters(source)
    trainer = target or optimizer.trainer_to_compare_with(reference, source, state, reader)
    return source, Goal(
        selection=choice.selection,
        dequantize=options.dequantize,
        lora=_lora(options, source, reader),
        rules=program,
        has_rules=bool(options.rules),
        names=names,
        witness=find_witness(options.config, source),
        reference=reference,
        trainer=trainer,
        route=optimizer.route_of(source, trainer),
        casting=Casting(options.dtype, tuple(map(choice.renamed, options.keep_dtype))),
        quantize=options.quantize is not None,
        target=target,
    )


def _lora(options: Options, source: Checkpoint, reader: Reader) -> Lora | None:
    if options.lora is None:
        return None
    settings = fine_tunes.read_adapter_settings(source, options.config, reader)
    return Lora(options.lora == "fold", settings)


def _choose(
    options: Options,
    source: Checkpoint,
    reader: Reader,
    state: str,
    target: Target | None,
    spelled: Sequence[str],
) -> groups.Choice:
    """Open the rest of the trainer's tree, and take the group that --include names."""
    selection = Selection(state, options.state is not None, options.include, options.exclude)
    if options.dequantize:
        selection = by_plain_names_too(selection, source)
    keeps_tree = target is not None and (
        target.keeps_containers(source) or takes_trainers_tree(source, target)
    )
    if target is None or target.format.is_plain:  # Other formats copy its file, or drop it.
        source = with_side_state(source, reader, is_required=keeps_tree and state == "all")
        if keeps_tree and state == "model":
            selection = replace(selection, also=needed_with_weights(source))
    choice = groups.choose_groups(source, selection, spelled)
    is_stored_so = keeps_tree and target is not None and not target.format.is_flat
    if target and not is_stored_so and options.rules is None and options.names != "keep":
        require_names(source, choice.groups)
    return choice


def _prepared(
    options: Options,
    source: Checkpoint,
    state: str,
    target: Target | None,
    reference: Checkpoint | None,
) -> Checkpoint:
    framework = format_of(source).framework
    wanted = target.format if target else format_of(reference) if reference else None
    if framework.prepare is None or wanted is None or wanted.framework is not framework:
        return source
    may_repack = options.rules is None and options.names in ("auto", wanted.naming)
    casting = Casting(options.dtype, options.keep_dtype)
    return framework.prepare(source, Purpose(target, reference, state, casting, may_repack))


def _model_and_names(
    options: Options, source: Checkpoint, target: Target | None, reference: Checkpoint | None
) -> tuple[Checkpoint, Names]:
    """Decide the names. A known model that is to get them has no average among its weights."""
    names = _names(options, source, target, reference)
    if not (names.naming or reference) or source.config is None or is_in_no_table(source):
        return source, names
    model = groups.with_averages_aside(source, reference)
    return model, names if model is source else _names(options, model, target, reference)


def _names(
    options: Options, source: Checkpoint, target: Target | None, reference: Checkpoint | None
) -> Names:
    name, is_asked = options.names, options.names != "auto"
    keeps = options.rules is not None or options.lora == "adapter"
    is_free = not keeps and reference is None
    if target and is_free and (names := naming.names_for_trainer(source, target, name)):
        return names
    if not is_asked:
        if keeps or naming.suits_as_stored(source, target, reference):
            return Names(None, is_asked)
        name = target.format.naming if target else USUAL_NAMING
        is_asked = target is not None and is_free and naming.must_rename(source, target)
    chosen = NAMINGS.get(name)
    return Names(_as_loaded(chosen, target) if chosen and target else chosen, is_asked)


def _as_loaded(chosen: Naming, target: Target) -> Naming:
    """Give the naming of the same framework that the target's loader has."""
    if chosen.name == target.format.naming:
        variant = NAMINGS[target.consumers.choose("naming_variant", chosen.name)]
        chosen = variant if variant.framework == chosen.framework else chosen
    if chosen.in_memory and target.format.holds_live_model:
        return NAMINGS[chosen.in_memory]
    return chosen
