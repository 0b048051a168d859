"""--base: sharing the options among the adapter, the base and the model that they make."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError
from reshard._core.globs import GlobSet
from reshard._edits.quantization import quantized_weights
from reshard._edits.selection import select
from reshard._engine.settings import RunSettings
from reshard._formats.contract import Target
from reshard._formats.folders.tuned_files import with_tuned_files
from reshard._models.matching import model_for
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._pipeline.architectures import try_reading
from reshard._pipeline.bases.configs import with_runs_settings
from reshard._pipeline.bases.folding import fold_into
from reshard._pipeline.bases.opening import open_adapter, open_base, weights_beside
from reshard._pipeline.fine_tunes import (
    adapter_notes,
    compute_weights,
)
from reshard._pipeline.goal import Job
from reshard._pipeline.options import Options
from reshard._pipeline.request.goals import decide_goal
from reshard._pipeline.steps import apply_edits
from reshard._storage.reader import Reader

_KEEP = Options(names="keep")


class _Jobs:
    """Makes the jobs that come before the user's own. They write nothing."""

    def __init__(self, reader: Reader, settings: RunSettings) -> None:
        self._reader, self._settings = reader, settings

    def of(self, source: Checkpoint, options: Options, like: Checkpoint | None = None) -> Job:
        source, goal = decide_goal(options, source, self._reader, "model", None, like)
        return Job(source, goal, self._reader, self._settings)

    def selected(self, source: Checkpoint, options: Options) -> Checkpoint:
        job = self.of(source, options)
        return select(job.source, job.goal.selection)


def folded_source(
    options: Options,
    adapter: Checkpoint,
    reader: Reader,
    settings: RunSettings,
    target: Target | None,
) -> tuple[Checkpoint, Options]:
    """Give the base with the adapter folded in, and the options that are left for that."""
    path = options.base
    assert path is not None
    names_settings = adapter.config is not None and "peft_type" in adapter.config.values
    adapter, peft = open_adapter(adapter, options.config, options.family, reader)
    if names_settings:  # They may lie anywhere, and are no config for the model.
        adapter, options = adapter.with_model(config=None), options._replace(config=None)
    jobs = _Jobs(reader, settings)
    base = jobs.selected(open_base(path, adapter, options.config, options.family, reader), _KEEP)
    adapter = adapter.warn(*weights_beside(adapter, base, reader))
    base = _plain(base.note(f"Folding {adapter.path} into {base.path}"), options, jobs)
    is_foreign = _is_foreign(base)
    usual = apply_edits(jobs.of(base, Options(names=USUAL_NAMING))) if is_foreign else base
    own, rest = _share(options, adapter, usual)
    trained = {entry.parameter for entry in adapter.of_kind(Kind.OPTIMIZER) if entry.parameter}
    adapter = jobs.selected(adapter, own).note(*adapter_notes(peft))
    job = jobs.of(usual, _KEEP._replace(dtype=options.dtype, keep_dtype=options.keep_dtype))
    result = with_runs_settings(fold_into(adapter, peft, trained, job), adapter.config)
    if is_foreign and (options.names == "keep" or options.rules is not None):
        result = _named_like(base, result, jobs)
    if target is None or target.file is None:
        result = with_tuned_files(result, adapter, reader)
    if rest.include or rest.exclude:  # What a glob leaves out is traced only by stored names.
        result = replace(result, log=result.log._replace(origins={}))
    return result, rest


def _is_foreign(base: Checkpoint) -> bool:
    """Whether its names or its packing may be others than those of the model that peft wrapped."""
    facts = base.model
    if NAMINGS[facts.likely_naming].framework != USUAL_NAMING or facts.rank_orders:
        return True
    is_nameable = model_for(base) or (base.config and facts.has_numbered_layers)
    return bool(is_nameable) and try_reading(base) is None


def _named_like(base: Checkpoint, result: Checkpoint, jobs: _Jobs) -> Checkpoint:
    """Go back to the base's naming. A tied name would stay out if it still counted as left out."""
    dropped = {name: why for name, why in result.log.dropped.items() if name not in base.entries}
    result = replace(result, log=result.log._replace(dropped=dropped))
    return apply_edits(jobs.of(result, Options(), like=base))


def _share(options: Options, adapter: Checkpoint, base: Checkpoint) -> tuple[Options, Options]:
    """Give the options that are the adapter's, and those that are left for the result."""
    include = _adapters(options.include, adapter, base)
    exclude = _adapters(options.exclude, adapter, base)
    rest = options._replace(
        base=None,
        lora=None,
        masters=False,
        dequantize=False,
        include=tuple(own for own in options.include if own not in include),
        exclude=tuple(own for own in options.exclude if own not in exclude),
    )
    return _KEEP._replace(include=include, exclude=exclude, masters=options.masters), rest


def _plain(base: Checkpoint, options: Options, jobs: _Jobs) -> Checkpoint:
    """Dequantize a base, since a sum has no place in its codes."""
    if not quantized_weights(base):
        return base
    keep = _matching(options.keep_dtype, base.entries)
    job = jobs.of(base, _KEEP._replace(dequantize=True, dtype=options.dtype, keep_dtype=keep))
    note = f"{base.path} is quantized, so the adapter is folded into its dequantized weights"
    try:
        return compute_weights(job.source, job).note(note)
    except ConversionError as error:
        raise ConversionError(
            f"--base {base.path} is quantized in a way that reshard cannot undo, so pass the model "
            f"that it was made from. {error}"
        ) from None


def _adapters(globs: Sequence[str], adapter: Checkpoint, base: Checkpoint) -> tuple[str, ...]:
    """Pick the globs that match only the adapter's names. The others are for the result."""
    keys = (entry.place.key for entry in adapter.entries.values() if entry.place)
    of_base = _matching(globs, base.entries)
    return tuple(g for g in _matching(globs, [*adapter.entries, *keys]) if g not in of_base)


def _matching(globs: Sequence[str], names: Collection[str]) -> tuple[str, ...]:
    return tuple(globs[at] for at in sorted(GlobSet(globs).match(*names))) if globs else ()
