"""Choosing the names of the result, and the step that gives them."""

from contextlib import suppress

from reshard._architectures.checks import misfits, unlisted_names
from reshard._architectures.reading import FP8_SCALES, Reading
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError, NamingError, some_of
from reshard._edits.quantization import quantized_weights
from reshard._formats.contract import Target
from reshard._formats.registry import format_of
from reshard._layout.mesh import Mesh
from reshard._models import foreign_names, variants
from reshard._models.matching import MatchedWeights, match_weights, model_for, try_matching
from reshard._models.model import DESCRIBE_IT, Model, model_of, why_unknown
from reshard._models.name_maps import namings_that_write
from reshard._models.namings import NAMINGS, USUAL_NAMING, Naming
from reshard._pipeline import architectures
from reshard._pipeline.architectures import Recognized, try_reading
from reshard._pipeline.bases.advice import is_adapter_alone
from reshard._pipeline.default_ties import untied_if_apart
from reshard._pipeline.family_naming import name_by_family, reorder_fused
from reshard._pipeline.fine_tunes import refuse_lone_adapter, way_to_base
from reshard._pipeline.goal import Job, Names
from reshard._pipeline.release_names import warn_of_other_releases_names
from reshard._pipeline.turned_experts import is_for_server, with_live_experts


def suits_as_stored(
    source: Checkpoint, target: Target | None, reference: Checkpoint | None
) -> bool:
    """Decide for --names auto whether the source's names are the wanted ones already."""
    if source.source.problems:
        return True
    if reference is not None and (suits := _suits_reference(source, target, reference)) is not None:
        return suits
    if target is None or (source.model.is_of_other_library and not target.format.needs_own_names):
        return True
    if target.merging or format_of(source).framework is not target.format.framework:
        return False
    is_kept = target.has_format_of(source) and not target.consumers.releases
    needs_its_own = target.format.has_one_trainer and not is_kept
    return not (needs_its_own and _has_other_names(source, NAMINGS[target.format.naming]))


def _suits_reference(
    source: Checkpoint, target: Target | None, reference: Checkpoint
) -> bool | None:
    """Whether the names are the reference's. None leaves that to the target's format."""
    own, wanted = source.weight_shapes(), reference.weight_shapes()
    model, bare = model_of(source.config), foreign_names.without_wrappers(source)
    described = reference.with_model(config=source.config)
    if source.model.has_numbered_layers and _is_described(described, model):
        return False
    if all(_is_described(side, model) for side in (bare, described)):
        return bool(own) and (wanted.items() <= own.items() if target else wanted == own)
    if target is not None and foreign_names.peft_names(reference) and wanted.items() <= own.items():
        return True
    if target is None:
        return source.config is None or own == wanted or bare.weight_shapes() != wanted
    return None


def _is_described(checkpoint: Checkpoint, model: Model | None) -> bool:
    return bool((model and match_weights(checkpoint, model)) or try_reading(checkpoint))


def must_rename(source: Checkpoint, target: Target) -> bool:
    """Whether a release of --for could not load the result if it fell back to the stored names."""
    kind = target.format
    is_strict = bool(target.consumers.releases) and (kind.is_merged or kind.has_one_trainer)
    return is_strict and _has_other_names(source, NAMINGS[kind.naming])


def _has_other_names(source: Checkpoint, wanted: Naming) -> bool:
    """Whether the weights are named as another framework's are. It needs no config."""
    names, frameworks = source.weight_shapes(), {own.framework for own in NAMINGS.values()}
    if namings_that_write(names, wanted.framework):
        return False
    if wanted.framework == USUAL_NAMING and try_reading(source):
        return False
    return any(namings_that_write(names, framework) for framework in frameworks)


def require_model_folder(result: Checkpoint, target: Target, job: Job) -> None:
    """Refuse a Hugging Face folder that the programs of --for would not take for a model."""
    kind, releases = target.format, target.consumers.releases
    if not kind.is_merged or not releases:
        return
    if result.of_kind(Kind.OPTIMIZER):
        why = "It takes only weights from such a folder. Pass --state model."
    elif adapters := foreign_names.peft_names(result):
        refuse_lone_adapter(job, f"which {releases[0]} would not load as a model")
        why = f"It is a peft model ({adapters[0]}). Run `reshard merge` with --lora fold."
    elif _has_other_names(result, NAMINGS[kind.naming]):
        why = f"Its weights have another framework's names. Pass --names {kind.naming}."
    elif result.config is None:
        why = f"{result.folder} has no config.json. Pass --config."
    else:
        return
    raise ConversionError(f"{releases[0]} would not load the result. {why}")


def names_for_trainer(source: Checkpoint, target: Target, asked: str) -> Names | None:
    """Give the names that the program of --for needs, if they are not the format's usual ones."""
    if asked not in ("auto", target.consumers.choose("naming_option", "auto")):
        return None
    naming = NAMINGS.get(target.consumers.choose("naming", ""))
    if naming is None or naming.framework == NAMINGS[target.format.naming].framework:
        return None
    if target.format.is_merged:
        variants.require_family(source, naming)
        return None
    is_own_save = not source.nesting.weights or source.nesting.flat_optimizer is not None
    is_named_so = naming.name in namings_that_write(source.weight_shapes(), naming.framework)
    if is_named_so and (source.config is None or (is_own_save and target.has_format_of(source))):
        return Names(None, is_asked=False)
    variants.require_family(source, naming)
    return Names(naming, is_asked=True)


def rename(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    goal, naming = job.goal, job.goal.names.naming
    if naming is None and checkpoint.source.problems:
        return checkpoint
    if naming is None:
        checkpoint = _keep_names(reorder_fused(checkpoint, job), job)
    elif checkpoint.config is None:
        checkpoint = _fall_back(checkpoint, naming, job)
    else:
        whole = checkpoint if goal.has_rules else job.source
        try:
            checkpoint = _give_naming(with_named_layers(checkpoint, whole), naming, job)
        except NamingError as error:
            raise ConversionError(f"{error} {_how_to_keep_names(goal.target)}") from None
    kind = format_of(goal.reference) if goal.reference else None
    if goal.target is not None:
        kind = goal.target.format
        if kind.needs_own_names and goal.selection.has_globs:
            checkpoint = _warn_of_left_out(checkpoint)
    return kind.adjust_names(checkpoint) if kind and kind.adjust_names else checkpoint


def _warn_of_left_out(checkpoint: Checkpoint) -> Checkpoint:
    """Such a format serves only to load a model, and its loader may pass over a missing weight."""
    weights = try_matching(checkpoint)
    if weights is None or weights.name_map.naming.has_name_tables:  # Its releases refuse that.
        return checkpoint
    if lacking := weights.as_written().lacking():
        return checkpoint.warn(
            f"The result lacks {some_of(lacking)}, which the {weights.name_map.model} has. A job "
            "that builds that model would fail to load it, or keep its initial values there."
        )
    return checkpoint


def _how_to_keep_names(target: Target | None) -> str:
    """Offer --names keep for this job only if it would not be refused, or fail to load."""
    if target is not None:
        kind, mesh = target.format, target.mesh or Mesh()
        is_model = kind.is_merged and target.file is None
        needs_names = kind.needs_own_names or mesh != Mesh(fsdp=mesh.fsdp)
        if is_model or needs_names:
            return "For the tensors alone, run `reshard merge SRC FILE.safetensors --names keep`."
    return "--names keep takes the tensors as they are."


def with_named_layers(checkpoint: Checkpoint, whole: Checkpoint) -> Checkpoint:
    name_layers = checkpoint.model.has_numbered_layers and format_of(whole).framework.name_layers
    return name_layers(checkpoint, whole) if name_layers else checkpoint


def _keep_names(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Check what is written under the stored names. Rules may well mean to leave the model."""
    target = job.goal.target
    may_be_other = job.goal.has_rules or checkpoint.model.has_numbered_layers
    if target is None or (may_be_other and not target.format.is_merged):
        return checkpoint
    if checkpoint.model.is_of_other_library and not job.goal.has_rules:
        return checkpoint
    found = architectures.recognize(checkpoint, job, job.source)
    result = warn_of_other_releases_names(
        architectures.report(found.checkpoint, found, job), target
    )
    return _say_unchecked(result.warn(*architectures.warn_unless_live(found, job)), job)


def _say_unchecked(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    config, witness = checkpoint.config, job.goal.witness
    if config is None or job.goal.target is None or not architectures.is_in_no_table(checkpoint):
        return checkpoint
    if witness is not None:
        return checkpoint.note(f"The names are checked only against those in {witness.folder}")
    return checkpoint.warn(
        f"The names are unchecked, since reshard does not know the model of {config.path}. To "
        "have them compared with a whole model's, name that model's folder as the config."
    )


def _fall_back(checkpoint: Checkpoint, naming: Naming, job: Job) -> Checkpoint:
    """Keep the names for want of a config, or refuse where that will not do."""
    target, why = job.goal.target, checkpoint.model.why_no_config
    why = f"{why} " if why else ""
    if job.goal.names.is_asked or (target is not None and target.format.needs_own_names):
        refuse_lone_adapter(job, f"and the {naming} naming is for whole models")
        raise ConversionError(
            f"The {naming} naming needs the model's config.json, and {checkpoint.folder} has "
            f"none. {why}Pass --config."
        )
    return checkpoint.note(
        f"No config.json found, so the names stay as they are. {why}--config gives the {naming} "
        "naming"
    )


def _give_naming(checkpoint: Checkpoint, naming: Naming, job: Job) -> Checkpoint:
    """Rename by the model's family, if it has one, or else by transformers' own rules."""
    alone = way_to_base(job) if is_adapter_alone(job.source) else None
    is_merging = bool(job.goal.target and job.goal.target.merging)
    foreign_names.refuse_adapters(checkpoint, is_merging, alone)
    found = architectures.recognize(untied_if_apart(checkpoint, job), job, job.source)
    wanted = _naming_of_reference(found.checkpoint, naming, job)
    if wanted.framework != USUAL_NAMING or is_for_server(job):
        found = with_live_experts(found, job)
    checkpoint, reading = found.checkpoint, found.reading
    if as_stored := _as_quantized(found, naming, job):
        result = as_stored.with_model(given_naming=naming.name)
        return result.note("The model is quantized, so its names stay as they are")
    naming = wanted
    if model := model_for(checkpoint, naming.name):
        return _give_family_naming(found, model, naming, job)
    if reading is None or naming.framework != USUAL_NAMING:
        checkpoint = foreign_names.without_wrappers(checkpoint)
        _require_named_so(checkpoint, naming, USUAL_NAMING if reading else None)
        return _say_unchecked(architectures.report(checkpoint, found, job), job)
    checkpoint = architectures.report(checkpoint, found, job)
    if found.faults and architectures.has_own_code(checkpoint):
        bare = foreign_names.without_wrappers(architectures.without_prefix(checkpoint, reading))
        return bare.note("The model has its own code, so its names stay as they are")
    if found.faults and (reading.gaps or misfits(reading)):
        raise NamingError(found.faults[0])
    return architectures.give_form(checkpoint, reading, naming, job)


def _naming_of_reference(checkpoint: Checkpoint, naming: Naming, job: Job) -> Naming:
    """Take the reference's naming, if only that gives a family which is `only_for` some a say."""
    reference = job.goal.reference
    if reference is None or job.goal.names.is_required or model_for(checkpoint, naming.name):
        return naming
    weights = try_matching(reference.with_model(config=checkpoint.config))
    return weights.name_map.naming if weights else naming


def _as_quantized(found: Recognized, naming: Naming, job: Job) -> Checkpoint | None:
    """Leave a quantizer's own folder as it is, since its settings and header go by these names.

    So too a live model's stacked experts that cannot be taken apart: transformers loads them.
    """
    checkpoint, reading = found.checkpoint, found.reading
    if naming.name != USUAL_NAMING or job.goal.reference or reading is None or reading.prefix:
        return None
    weights = quantized_weights(checkpoint).values()
    has_stacks = any(not weight.name.endswith("weight") for weight in weights)
    if not format_of(checkpoint).is_merged and not has_stacks:
        return None
    if reading.foreign and any(weight.method.has_own_loader for weight in weights):
        return checkpoint  # That library has its own names for experts and towers.
    if _can_be_repacked(checkpoint) or found.faults or reading.is_rerooted:
        return None
    return architectures.report(checkpoint, found, job)


def _can_be_repacked(checkpoint: Checkpoint) -> bool:
    """A family can repack any weight that is not packed, and the table only one with FP8 blocks."""
    weights = quantized_weights(checkpoint).values()
    return not any(weight.is_packed for weight in weights) and (
        model_for(checkpoint) is not None
        or all(own.companions == (own.name + FP8_SCALES,) for own in weights)
    )


def _give_family_naming(found: Recognized, model: Model, naming: Naming, job: Job) -> Checkpoint:
    """Translate, and check whichever side has transformers' names against its table."""
    checkpoint, reading = found.checkpoint, found.reading
    if reading is None:
        architectures.report(checkpoint, found, job)
    else:
        checkpoint = _in_familys_form(checkpoint, reading, model, job)
    result = name_by_family(foreign_names.without_wrappers(checkpoint), model, naming, job)
    if naming.framework != USUAL_NAMING:
        if model.family.tower_modules:  # Only the table knows all that a tower must have.
            return architectures.report(result, found._replace(doubts=()), job)
        return result
    if reading is None:
        found = architectures.recognize(result, job, None)
        result = found.checkpoint
    if model.family.file.only_for and found.reading and not found.faults:
        result = architectures.give_form(result, found.reading, naming, job)
        if unlisted_names(found.reading):  # The family has checked what the table cannot.
            found = found._replace(doubts=())
    return architectures.report(result, found, job) if job.goal.target else result


def _in_familys_form(
    checkpoint: Checkpoint, reading: Reading, model: Model, job: Job
) -> Checkpoint:
    """A family that leaves transformers' forms to the table may know only the live one."""
    bare = architectures.without_prefix(checkpoint, reading)
    if not (model.family.file.only_for or (model.family.is_users and model.family.tower_modules)):
        return bare
    weights = match_weights(bare, model)
    is_known = weights is not None and not weights.unknown
    if weights and is_known and not _has_older_tower(weights, reading):
        return bare
    naming = NAMINGS[NAMINGS[USUAL_NAMING].in_memory or USUAL_NAMING]
    if model.family.file.only_for and not is_known:
        return architectures.give_form(checkpoint, reading, naming, job, keeps_rest=True)
    with suppress(ConversionError):
        live = architectures.give_form(checkpoint, reading, naming, job, keeps_rest=True)
        if (known := match_weights(live, model)) and not known.unknown:
            return live
    return bare


def _has_older_tower(weights: MatchedWeights, reading: Reading) -> bool:
    """Whether a tower that stays as it is has other names within it than transformers' module."""
    modules = weights.name_map.model.modules
    live = {name: own.live[0] for own in reading.packings for name in own.names}
    return any(
        name in live and not live[name].endswith(match.parameter)
        for name, match in weights.matches.items()
        if modules[match.module].as_is
    )


def _require_named_so(checkpoint: Checkpoint, naming: Naming, known: str | None) -> None:
    """Refuse a model of no family, unless its names are the wanted ones already."""
    names, likely = checkpoint.weight_shapes(), checkpoint.model.likely_naming
    own = known or foreign_names.apparent_framework(names, likely)
    if NAMINGS[own].framework != naming.framework:
        raise NamingError(
            f"{checkpoint.folder} has the {own} naming, and {why_unknown(checkpoint.config)}, so "
            f"it cannot give it the {naming} naming. "
            + (naming.other_way or f"{DESCRIBE_IT}, or use --rules.")
        )
