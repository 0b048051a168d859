"""Writing torch_dist within the folders of the trainer that saved the source, or --like."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import ConversionError
from reshard._core.output import OutputFile, copied_file
from reshard._formats.common.role_folders import in_trainer_folders
from reshard._formats.contract import Source, Target, Written
from reshard._formats.megatron import counters
from reshard._formats.megatron.dist_read import OPTIMIZER_KEY
from reshard._formats.megatron.exported import exported_files
from reshard._formats.megatron.keys import is_megatron_name
from reshard._formats.megatron.manifest import manifest_files
from reshard._formats.megatron.optimizer_settings import SCHEDULE
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.plan import Plan
from reshard._formats.megatron.rng_states import with_rng_for_new_ranks
from reshard._formats.megatron.settings_changes import changes_in, new_settings
from reshard._formats.megatron.trainer_read import Trainer
from reshard._formats.megatron.trainers import TrainerLayout
from reshard._storage import files

_Common = Mapping[Any, Any]
_RNG, _LOOP_STEP = "rng_state", "global_step"


class Dist(NamedTuple):
    """What one torch_dist folder would hold."""

    entries: Sequence[Entry]
    common: _Common
    files_of: Callable[[str, Sequence[Entry], _Common], list[OutputFile]]
    """Lays out a folder with some of the entries and of the common state."""


def kept_origin(checkpoint: Checkpoint, target: Target) -> Origin | None:
    """Return the origin whose trainer's folders the result gets, if there is one."""
    own, wanted = checkpoint.native(Origin), (target.like or checkpoint).native(Origin)
    if wanted is None or wanted.trainer is None or wanted.dist is None:
        return None
    if not wanted.trainer.has_sharded_weights:
        weights = checkpoint.weight_shapes()
        if weights and not any(map(is_megatron_name, weights)):
            raise ConversionError(
                f"The weights of {wanted.trainer.folder} are a Hugging Face folder that reshard "
                "cannot give Megatron's names, so it cannot recut them. That folder loads at any "
                "layout as it is, and `reshard merge` copies it."
            )
    return own if own and own.trainer and own.trainer.layout == wanted.trainer.layout else wanted


def fit_to_trainer(plan: Plan, source: Checkpoint, kept: Origin | None) -> Plan:
    needs_rng = kept and kept.trainer and kept.trainer.layout.needs_rng
    return with_rng_for_new_ranks(plan, source) if needs_rng else plan


def in_trainer_layout(plan: Plan, kept: Origin, dist: Dist, target: Target) -> Written:
    """Lay out the result. `kept` gives the settings, and the plan's template the weights' form."""
    trainer, form = kept.trainer, plan.template.trainer if plan.template else None
    assert trainer is not None and form is not None
    layout = trainer.layout
    parts = _parts(dist, layout, form.has_sharded_weights)
    exported, checkpoint = _export(plan, form, target)
    settings, checkpoint = _settings_files(plan._replace(checkpoint=checkpoint), kept)
    if layout.manifest and not trainer.manifest and trainer.has(layout.manifest):
        checkpoint = checkpoint.without({layout.manifest: "damaged, and no loader reads it"})
    folders = {*parts, *(files.parent(file.name) for file in exported)}
    outputs = [
        *(file for part, own in parts.items() for file in dist.files_of(part, *own)),
        *exported,
        *settings,
        *manifest_files(plan, trainer, folders),
    ]
    if kept is plan.origin:
        checkpoint = _without_derived_config(checkpoint, kept).with_source(trainer_files=())
    else:
        outputs += (f for name in layout.assets for f in _copies(trainer.folder, name, target))
    written = Written(
        outputs, _with_traits(plan._replace(checkpoint=checkpoint), form, dist.common)
    )
    if layout.has_roles:
        written = in_trainer_folders(written, target, kept is plan.origin, has_rank_files=False)
        return written._replace(config_folder=files.join(written.inner, layout.exported or ""))
    if layout.weights:
        return written
    return _in_step_folder(written, plan, [trainer, form], target)


def with_step_files(written: Written, plan: Plan, target: Target) -> Written:
    """Add the settings and counters that Megatron-LM saves beside its rank files from 0.20 on."""
    origin = plan.origin
    if not (origin and origin.trainer and target.has_format_of(written.checkpoint)):
        return written
    settings, checkpoint = _settings_files(plan._replace(checkpoint=written.checkpoint), origin)
    outputs = [file.within(plan.folder) for file in settings]
    if counters.saved_counters(plan):
        outputs += _files_of_step(plan, origin.trainer.layout, plan.folder, target)
    checkpoint = checkpoint.with_source(trainer_files=())
    return written._replace(files=[*outputs, *written.files], checkpoint=checkpoint)


def _is_megatron_lm(origin: Origin | None) -> bool:
    """Whether it saved this. From 0.20 on it has the files of Megatron-Bridge, but also args."""
    return origin is not None and origin.args.saved is not None


def _in_step_folder(
    written: Written, plan: Plan, trainers: Sequence[Trainer], target: Target
) -> Written:
    """Move the files into a step's folder, with counters if one of the trainers has them."""
    layout, counted = trainers[0].layout, list[OutputFile]()
    step, is_release = plan, plan.iteration is None and _is_megatron_lm(plan.template)
    if not is_release and any(trainer.has(layout.counters) for trainer in trainers):
        # Counters cannot name a `release`, so such a trainer saves weights alone as step 0.
        step = plan._replace(iteration=plan.iteration or 0)
        counted += _files_of_step(plan, layout, step.folder, target)
    outputs = [*(file.within(step.folder) for file in written.files), *counted, step.tracker]
    return Written(outputs, written.checkpoint, step.folder)


def _without_derived_config(checkpoint: Checkpoint, origin: Origin) -> Checkpoint:
    """Write no config that was derived from the settings, which the result has too."""
    if checkpoint.config is None or checkpoint.config.path or origin.args.saved is not None:
        return checkpoint
    warnings = tuple(line for line in checkpoint.log.warnings if line not in origin.config_doubts)
    return replace(checkpoint, log=checkpoint.log._replace(warnings=warnings)).with_model(
        config=None
    )


def _parts(
    dist: Dist, layout: TrainerLayout, shards_weights: bool
) -> dict[str, tuple[list[Entry], _Common]]:
    """Deal the entries and the common state out to the folders that have any entry."""
    with_optimizer = layout.optimizer or layout.weights
    # A trainer with one folder for all opens it even if it holds nothing.
    held: dict[str, list[Entry]] = {} if layout.optimizer else {layout.weights: []}
    for entry in dist.entries:
        if OPTIMIZER_KEY.match(entry.name):
            held.setdefault(with_optimizer, []).append(entry)
        elif entry.name.startswith(_RNG):
            held.setdefault(layout.rng or layout.weights, []).append(entry)
        elif shards_weights:
            held.setdefault(layout.weights, []).append(entry)
    whole = _as_trainer_has_it(dist.common, layout)
    shared = {k: v for k, v in whole.items() if k not in ("optimizer", layout.schedule_key)}
    return {part: (own, whole if part == with_optimizer else shared) for part, own in held.items()}


def _as_trainer_has_it(common: _Common, layout: TrainerLayout) -> _Common:
    schedule = layout.schedule_key or SCHEDULE
    own = {schedule if key == SCHEDULE else key: value for key, value in common.items()}
    if layout.lists_optimizer and isinstance(own.get("optimizer"), dict):
        own["optimizer"] = [own["optimizer"]]
    return own


def _export(plan: Plan, form: Trainer, target: Target) -> tuple[list[OutputFile], Checkpoint]:
    checkpoint, folder = plan.checkpoint, form.layout.exported
    if not (form.has_export and folder and plan.template and checkpoint.of_kind(Kind.WEIGHT)):
        return [], checkpoint
    try:
        return list(exported_files(checkpoint, plan.template, folder, target)), checkpoint
    except ConversionError as cause:
        if not form.has_sharded_weights:
            raise ConversionError(f"The weights cannot be written to {folder}/. {cause}") from cause
        reason = "a second copy of the weights, which reshard cannot make anew"
        return [], checkpoint.without({f"{folder}/*.safetensors": reason})


def _settings_files(plan: Plan, kept: Origin) -> tuple[list[OutputFile], Checkpoint]:
    trainer, checkpoint, outputs = kept.trainer, plan.checkpoint, []
    assert trainer is not None
    new = new_settings(plan, trainer, kept.weight_shapes.get(plan.language.embedding, (None,))[0])
    for name, file in trainer.settings.items():
        path = files.join(trainer.folder, name)
        if isinstance(file, str):
            checkpoint = checkpoint.warn(f"{path} is copied with its old sizes, since {file}.")
        elif changes := changes_in(file, trainer.layout.settings[name], new):
            outputs.append(OutputFile(name, file.changed(changes).encode()))
            changed = ", ".join(sorted({key for own in changes.values() for key in own}))
            checkpoint = checkpoint.note(f"Brought {name} up to date: {changed}")
            continue
        outputs.append(copied_file(name, path, files.file_size(path) or 0))
    return outputs, checkpoint


def _files_of_step(
    plan: Plan, layout: TrainerLayout, folder: str, target: Target
) -> Iterator[OutputFile]:
    """Yield the counters and, with the source's own, the state of its dataloaders."""
    name, latest = layout.counters or "", layout.latest_counters or ""
    yield from counters.counter_files(plan, name, latest, folder, target.reader)
    if layout.loader_states and (own := counters.saved_counters(plan)):
        yield from _copies(files.parent(own.folder), f"{layout.loader_states}/{folder}", target)


def _copies(root: str, folder: str, target: Target) -> Iterator[OutputFile]:
    source = Source(files.join(root, folder), target.reader)
    for name, found in source.listing.items() if files.is_folder(source.folder) else ():
        if not found.is_folder:
            yield copied_file(f"{folder}/{name}", source.path(name), found.size)
        elif not files.link_target(source.path(name)):
            yield from _copies(root, f"{folder}/{name}", target)


def _with_traits(plan: Plan, form: Trainer, common: _Common) -> Checkpoint:
    """Record what the advice for this trainer goes by."""
    checkpoint, layout = plan.checkpoint, form.layout
    if _is_megatron_lm(plan.template) and not layout.weights:
        return checkpoint
    has = {
        "model": checkpoint.of_kind(Kind.WEIGHT),
        "optimizer": checkpoint.of_kind(Kind.OPTIMIZER),
        "extra": any(name.startswith(_RNG) for name in checkpoint.entries),
    }
    progress = "step" if plan.iteration else "none"
    is_counted = counters.saved_counters(plan) or counters.consumed_samples(plan)
    if is_counted if layout.counters else _LOOP_STEP in common:
        progress = "kept"
    # Its settings serve in the place of Megatron's args.
    traits: dict[str, object] = {"trainer": layout.trainer, "args": "present", "progress": progress}
    if layout.exported:
        # It loads only the contents that it is asked for.
        traits |= {"shards_weights": form.has_sharded_weights, "weights": "optional"}
    if layout.needs_rng and has["extra"]:
        traits |= {"rng_tp": plan.mesh.tp, "rng_pp": plan.mesh.pp}
    if not all(has.values()):
        traits["contents"] = ",".join(filter(has.__getitem__, has))
    return checkpoint.with_traits(**traits)
