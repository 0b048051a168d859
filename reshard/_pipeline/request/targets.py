"""Deciding the format and the layout that are to be written."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from reshard._consumers.releases import Consumers
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import UsageError
from reshard._core.facts import FamilyFiles
from reshard._formats.contract import Format, Target
from reshard._formats.folders.discovery import read_checkpoint
from reshard._formats.hf_trainer.runs import for_resuming
from reshard._formats.registry import all_formats, format_named, format_of, merged_format
from reshard._layout.mesh import Mesh
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._pipeline.architectures import without_stale
from reshard._pipeline.destinations import format_of_file
from reshard._pipeline.options import Options
from reshard._storage import files
from reshard._storage.reader import Reader

if TYPE_CHECKING:
    from reshard._consumers.profiles import Consumer


def decide_target(
    options: Options, source: Checkpoint, destination: str, reader: Reader, merging: bool
) -> Target:
    """Decide what is to be written at `destination`."""
    like = (
        None if options.like is None else _read_like(options.like, source, reader, options.family)
    )
    like = like and without_stale(_as_template(options, like, source, reader), source)
    by_suffix = file_format(options, destination, like)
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
    if options.quantize:
        _require_place_for_scales(chosen, options.for_)
    layout_file = None
    if options.layout:
        from reshard._formats.common.rank_files import read_layout_file

        layout_file = read_layout_file(options.layout, reader)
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
        layout_file=layout_file,
        max_shard_size=options.max_shard_size,
        vocab_multiple=options.vocab_multiple,
        zero_stage=options.zero,
        dtype=options.dtype,
        consumers=options.for_,
    )
    has_own_names = options.names in ("auto", "keep", USUAL_NAMING)
    may_resume = has_own_names and options.state in (None, "all") and not merging
    return for_resuming(target, source) if may_resume else target


def _as_template(
    options: Options, like: Checkpoint, source: Checkpoint, reader: Reader
) -> Checkpoint:
    """Take the Trainer's FSDP folder for what it resumes from, if there is state to resume."""
    from reshard._formats.hf_trainer.opening import with_adapter_names, with_training_state

    wants_model = options.to is not None and format_named(options.to).is_merged
    if wants_model or options.state == "model" or not source.of_kind(Kind.OPTIMIZER):
        return like
    whole = with_training_state(like, reader)
    return like if format_of(whole).is_plain else with_adapter_names(whole, reader)


def file_format(
    options: Options, destination: str, like: Checkpoint | None = None
) -> Format | None:
    """Give the format of a destination that is one file."""
    is_cut = options.mesh not in (None, Mesh()) or options.layout is not None
    is_one_rank = not is_cut and (like is None or like.source.ranks == 1)
    asked = format_named(options.to) if options.to else None
    return format_of_file(destination, asked, is_one_rank)


def _written_form(checkpoint: Checkpoint, asked: str | None = None) -> Format:
    own = format_of(checkpoint)
    if own.name == asked and own.write is not None:
        return own
    return format_named(own.default_target) if own.default_target else own


def _read_like(path: str, source: Checkpoint, reader: Reader, families: FamilyFiles) -> Checkpoint:
    """Lend it the source's config, if its slices cannot be joined without one."""
    like = read_checkpoint(path, reader, families=families)
    needs_config = format_of(like).reads_layout_file and like.source.problems and not like.config
    if needs_config and source.config and source.config.path:
        like = read_checkpoint(path, reader, config=source.config.path, families=families)
        return like.with_model(config=None)
    return like


def _agreed_format(wishes: Mapping[str, Format | None]) -> Format | None:
    """Give the one format that all the arguments which name any mean."""
    named = {argument: kind for argument, kind in wishes.items() if kind}
    if len(set(named.values())) > 1:
        meanings = (f"{argument} means the format {kind.name}" for argument, kind in named.items())
        raise UsageError(f"{', but '.join(meanings)}.")
    return next(iter(named.values()), None)


def _require_loadable(kind: Format, consumer: "Consumer", is_file: bool) -> None:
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


def _require_place_for_scales(kind: Format, consumers: Consumers) -> None:
    if trainers := [own for own in consumers.releases if not own.consumer.loads_fp8]:
        raise UsageError(f"{trainers[0]} trains plain weights. Leave out --quantize.")
    if kind.has_zero_stages or kind.has_one_trainer or not NAMINGS[kind.naming].takes_scales:
        raise UsageError(
            f"The format {kind.name} has no place for FP8 scales. Leave out --quantize, or write "
            "a Hugging Face folder with `reshard merge`."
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
