"""The first two steps of a job: opening the source, and deciding the goal from the options."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from reshard._consumers.profiles import Consumer
from reshard._consumers.releases import Consumers
from reshard._core.arguments import PathLike
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import UsageError
from reshard._edits.casting import Casting
from reshard._edits.selection import Selection
from reshard._formats.common.rank_files import read_layout_file
from reshard._formats.common.side_state import with_side_state
from reshard._formats.contract import Format, Purpose, StateUse, Target
from reshard._formats.folders.discovery import read_checkpoint
from reshard._formats.hf_trainer.opening import (
    is_taken_unasked,
    with_adapter_names,
    with_training_state,
)
from reshard._formats.hf_trainer.runs import for_resuming
from reshard._formats.lightning import needed_with_weights
from reshard._formats.registry import all_formats, format_named, format_of, merged_format
from reshard._formats.torch_files import takes_trainers_tree
from reshard._layout.mesh import Mesh
from reshard._models.namings import NAMINGS, USUAL_NAMING, Naming
from reshard._models.parameters import as_parameters
from reshard._pipeline import fine_tunes, groups, naming, optimizer, rules
from reshard._pipeline.architectures import is_in_no_table, without_stale
from reshard._pipeline.destinations import format_of_file
from reshard._pipeline.goal import Goal, Job, Lora, Names
from reshard._pipeline.group_advice import require_names
from reshard._pipeline.options import Options, parse_options, with_absolute_paths
from reshard._pipeline.witness import find_witness
from reshard._storage import files
from reshard._storage.reader import Reader


class Request:
    """A command's checked options, which no other code reads."""

    def __init__(self, arguments: Mapping[str, Any], outlives_call: bool = False) -> None:
        options, self.settings = parse_options(arguments)
        self._options: Options = with_absolute_paths(options) if outlives_call else options

    @property
    def identity(self) -> list[tuple[str, object]]:
        """The options by which an interrupted job is known again."""
        return [(field.name, getattr(self._options, field.name)) for field in fields(Options)]

    @property
    def files(self) -> list[str]:
        """The layout and rule files that the options name."""
        options = self._options
        named = [options.layout, options.from_layout]
        if isinstance(options.rules, str | os.PathLike):
            named.append(files.normalized(options.rules))
        return list(filter(None, named))

    @property
    def is_state_asked(self) -> bool:
        return self._options.state is not None

    @property
    def selection(self) -> Selection:
        """What the options take, before a command has given --state its default."""
        options = self._options
        return Selection(options.state or "all", include=options.include, exclude=options.exclude)

    @property
    def gives_merged_names(self) -> bool:
        """Whether the options leave the names as `merge` would give them."""
        return self._options.names in ("auto", USUAL_NAMING) and self._options.rules is None

    def open(self, path: PathLike, reader: Reader) -> Checkpoint:
        """Read the index of the source, and find its config."""
        options, source = self._options, files.normalized(path)
        return read_checkpoint(
            source, reader, options.from_, options.config, options.from_layout, self.selection
        )

    def with_training_state(self, opened: Checkpoint, reader: Reader) -> Checkpoint:
        """Open what the Hugging Face Trainer saved beside a model, unless --state spares that."""
        options = self._options
        if options.state == "model":
            return opened
        return with_training_state(opened, reader, bool(options.from_), bool(options.state))

    def _file_format(self, destination: str, like: Checkpoint | None = None) -> Format | None:
        """Give the format of a destination that is one file."""
        options = self._options
        is_cut = options.mesh not in (None, Mesh()) or options.layout is not None
        is_one_rank = not is_cut and (like is None or like.source.ranks == 1)
        asked = format_named(options.to) if options.to else None
        return format_of_file(destination, asked, is_one_rank)

    def with_state_to_write(
        self, opened: Checkpoint, destination: str, reader: Reader, merging: bool
    ) -> Checkpoint:
        """Open the same for a job that writes it, and not a model with its side files."""
        options = self._options
        named = format_named(options.to) if options.to else self._file_format(destination)
        if merging:
            is_taken = self.is_state_asked
        elif named is None:
            is_taken = bool(options.like or options.mesh or options.layout)
        elif options.state or options.like:
            is_taken = self.takes_state(named.default_state)
        else:
            is_taken = is_taken_unasked(opened, Target(named, reader, consumers=options.for_))
        return self.with_training_state(opened, reader) if is_taken else opened

    def target(self, source: Checkpoint, destination: str, reader: Reader, merging: bool) -> Target:
        """Decide what is to be written at `destination`."""
        options = self._options
        like = None if options.like is None else _read_like(options.like, source, reader)
        like = like and without_stale(self._as_template(like, source, reader), source)
        by_suffix = self._file_format(destination, like)
        chosen = _agreed_format(
            {
                f"--to {options.to}": format_named(options.to) if options.to else None,
                f"--like {options.like}": _written_form(like, options.to) if like else None,
                f"the name {files.basename(destination)}": by_suffix,
            }
        )
        chosen = chosen or (merged_format() if merging else _written_form(source))
        for release in options.for_.releases:
            _require_loadable(chosen, release.consumer, is_file=by_suffix is not None)
        _require_writable(chosen, options)
        target = Target(
            chosen,
            reader,
            file=files.basename(destination) if by_suffix else None,
            destination=destination,
            merging=merging,
            is_format_asked=options.to is not None,
            mesh=options.mesh,
            given_axes=options.given_axes,
            like=like,
            layout_file=read_layout_file(options.layout, reader) if options.layout else None,
            max_shard_size=options.max_shard_size,
            vocab_multiple=options.vocab_multiple,
            zero_stage=options.zero,
            dtype=options.dtype,
            consumers=options.for_,
        )
        has_own_names = options.names in ("auto", "keep", USUAL_NAMING)
        may_resume = has_own_names and options.state in (None, "all") and not merging
        return for_resuming(target, source) if may_resume else target

    def _as_template(self, like: Checkpoint, source: Checkpoint, reader: Reader) -> Checkpoint:
        """Take the Trainer's FSDP folder for what it resumes from, if there is state to resume."""
        options = self._options
        wants_model = options.to is not None and format_named(options.to).is_merged
        if wants_model or options.state == "model" or not source.of_kind(Kind.OPTIMIZER):
            return like
        whole = with_training_state(like, reader)
        return like if format_of(whole).is_plain else with_adapter_names(whole, reader)

    def name_state(
        self, source: Checkpoint, reader: Reader, default_state: str, target: Target | None = None
    ) -> Checkpoint:
        """Find the weights that unnamed optimizer state belongs to, if the job takes that."""
        options, own_naming = self._options, format_of(source).naming
        if not self.takes_state(default_state) and not options.masters:
            return source
        is_renamed = options.rules is not None or options.names not in ("auto", "keep", own_naming)
        use = StateUse(
            reader,
            optimizer.rounding_check(self.settings, reader),
            target,
            self.selection,
            changes_weights=is_renamed or options.dequantize,
            wants_masters=options.masters,
        )
        return optimizer.name_state(source, use)

    def takes_state(self, default_state: str) -> bool:
        return (self._options.state or default_state) != "model"

    def decide(
        self,
        source: Checkpoint,
        reader: Reader,
        default_state: str,
        target: Target | None = None,
        reference: Checkpoint | None = None,
    ) -> Job:
        """Decide the goal of a job that writes `target`, or is compared with `reference`."""
        options, reference = self._options, target.like if target else reference
        state = options.state or default_state
        if state != "model" and (target or options.state):
            source = optimizer.without_unread_state(source, is_required=bool(options.state))
        program = rules.read_rules(options.rules, options.reverse, reader)
        choice = self._choose(source, reader, state, target, rules.source_keys(program))
        if reference is not None and target is None:
            reference = groups.choose_alike(with_side_state(reference, reader), choice)
        source = self._prepared(choice.source, state, target, reference)
        if options.masters:
            source = optimizer.take_masters(source)
        source, names = self._model_and_names(source, target, reference)
        if names.naming is not None and state != "model":
            source = as_parameters(source)
        trainer = target or optimizer.trainer_to_compare_with(reference, source, state, reader)
        lora = None
        if options.lora is not None:
            settings = fine_tunes.read_adapter_settings(source, options.config, reader)
            lora = Lora(options.lora == "fold", settings)
        goal = Goal(
            selection=choice.selection,
            dequantize=options.dequantize,
            lora=lora,
            rules=program,
            has_rules=bool(options.rules),
            names=names,
            witness=find_witness(options.config, source),
            reference=reference,
            trainer=trainer,
            route=optimizer.route_of(source, trainer),
            casting=Casting(options.dtype, tuple(map(choice.renamed, options.keep_dtype))),
            target=target,
        )
        return Job(source, goal, reader, self.settings)

    def _choose(
        self,
        source: Checkpoint,
        reader: Reader,
        state: str,
        target: Target | None,
        spelled: Sequence[str],
    ) -> groups.Choice:
        """Open the rest of the trainer's tree, and take the group that --include names."""
        options = self._options
        selection = Selection(state, options.state is not None, options.include, options.exclude)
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
        self, source: Checkpoint, state: str, target: Target | None, reference: Checkpoint | None
    ) -> Checkpoint:
        options, framework = self._options, format_of(source).framework
        wanted = target.format if target else format_of(reference) if reference else None
        if framework.prepare is None or wanted is None or wanted.framework is not framework:
            return source
        may_repack = options.rules is None and options.names in ("auto", wanted.naming)
        casting = Casting(options.dtype, options.keep_dtype)
        return framework.prepare(source, Purpose(target, reference, state, casting, may_repack))

    def _model_and_names(
        self, source: Checkpoint, target: Target | None, reference: Checkpoint | None
    ) -> tuple[Checkpoint, Names]:
        """Decide the names. A known model that is to get them has no average among its weights."""
        names = self._names(source, target, reference)
        if not (names.naming or reference) or source.config is None or is_in_no_table(source):
            return source, names
        model = groups.with_averages_aside(source, reference)
        return model, names if model is source else self._names(model, target, reference)

    def _names(
        self, source: Checkpoint, target: Target | None, reference: Checkpoint | None
    ) -> Names:
        options = self._options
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


def _written_form(checkpoint: Checkpoint, asked: str | None = None) -> Format:
    own = format_of(checkpoint)
    if own.name == asked and own.write is not None:
        return own
    return format_named(own.default_target) if own.default_target else own


def _read_like(path: str, source: Checkpoint, reader: Reader) -> Checkpoint:
    """Lend it the source's config, if its slices cannot be joined without one."""
    like = read_checkpoint(path, reader)
    needs_config = format_of(like).reads_layout_file and like.source.problems and not like.config
    if needs_config and source.config and source.config.path:
        return read_checkpoint(path, reader, config=source.config.path).with_model(config=None)
    return like


def _agreed_format(wishes: Mapping[str, Format | None]) -> Format | None:
    """Give the one format that all the arguments which name any mean."""
    named = {argument: kind for argument, kind in wishes.items() if kind}
    if len(set(named.values())) > 1:
        meanings = (f"{argument} means the format {kind.name}" for argument, kind in named.items())
        raise UsageError(f"{', but '.join(meanings)}.")
    return next(iter(named.values()), None)


def _require_loadable(kind: Format, consumer: Consumer, is_file: bool) -> None:
    is_merged_folder = kind.is_merged and not is_file
    if consumer.name in kind.consumers or (is_merged_folder and consumer.loads_merged):
        return
    loaded = [own.name for own in all_formats() if consumer.name in own.consumers]
    if kind.default_target in loaded:
        return  # The refusal of a format that is only read says more.
    what, way = f"the format {kind.name}", "Pass"
    if is_file:
        what, way = "this single file", "Name a folder, and pass"
    raise UsageError(
        f"{consumer.name} does not load {what}. {way} --to {' or --to '.join(loaded)}."
    )


def _format_with(axis: str, consumers: Consumers, refusing: Format) -> str:
    """Name a format that takes a layout option, if possible one that the same program loads."""
    loaders = {release.consumer.name for release in consumers.releases} or set(refusing.consumers)
    able = (f.name for f in all_formats() if axis in f.axes and loaders & set(f.consumers))
    return next(able, "dcp")


def _why_not(kind: Format, axis: str, consumers: Consumers) -> str:
    if axis in kind.why_no_axis:
        return kind.why_no_axis[axis]
    has = "holds whole tensors, so it has no parallel layout"
    if kind.axes:
        has = f"takes only --{', --'.join(kind.axes)}"
    return (
        f"The format {kind.name} {has}. Leave out --{axis}, or choose another --to, such as "
        f"{_format_with(axis, consumers, kind)}."
    )


def _require_writable(kind: Format, options: Options) -> None:
    if kind.write is None:
        raise UsageError(
            f"reshard reads {kind.name} but does not write it. Try --to {kind.default_target}."
        )
    asked = [axis for axis, size in (options.mesh or Mesh())._asdict().items() if size > 1]
    if options.layout is not None:
        asked.append("layout")
    if refused := [axis for axis in asked if axis not in kind.axes]:
        raise UsageError(_why_not(kind, refused[0], options.for_))
    if options.zero is not None and not kind.has_zero_stages:
        raise UsageError(f"--zero is DeepSpeed's ZeRO stage, but this writes {kind.name}.")
    namings = filter(None, map(NAMINGS.get, (kind.naming, options.names)))
    if options.vocab_multiple and not any(own.pads_for_each_rank for own in namings):
        raise UsageError(
            "--vocab-multiple pads Megatron's vocabulary, but this writes other names."
        )
