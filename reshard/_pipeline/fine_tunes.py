"""The step that computes weights: --dequantize and --lora."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from reshard._containers.json_files import read_object
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import CheckpointError, ConversionError, Error
from reshard._edits.adapters.settings import ADAPTER_CONFIG, Settings
from reshard._formats.folders.side_files import adapter_records
from reshard._pipeline.bases.advice import how_to_fold, is_adapter_alone, is_adapter_file
from reshard._pipeline.goal import Job
from reshard._storage import files
from reshard._storage.reader import Reader


def compute_weights(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    lora, casting = job.goal.lora, job.goal.casting
    if job.goal.dequantize:
        from reshard._pipeline import dequantized_models  # Most jobs start sooner without.

        checkpoint = dequantized_models.dequantize_model(checkpoint, job)
    if lora is None:
        return _tell_of_lone_adapter(checkpoint, job)
    if checkpoint.of_kind(Kind.OPTIMIZER):
        raise ConversionError(
            "--lora writes weights, which the optimizer state does not fit. Pass --state model."
        )
    from reshard._pipeline.adapted_models import fold, set_apart

    checkpoint = checkpoint.note(*adapter_notes(lora.settings))
    if not lora.folds:
        return set_apart(checkpoint, lora.settings, job)
    refuse_lone_adapter(job, "so there is nothing to fold it into")
    return fold(checkpoint, lora.settings, casting, job)


def adapter_notes(settings: Settings) -> list[str]:
    note = (
        f"Using r and lora_alpha of {settings.path}. If the run began from an adapter with rsLoRA "
        f"or an alpha_pattern, put its {ADAPTER_CONFIG} beside that"
    )
    return [note] if settings.is_derived else []


def refuse_lone_adapter(job: Job, consequence: str) -> None:
    """Refuse a job that needs a whole model, and name the base that is missing."""
    if is_adapter_alone(job.source):
        raise ConversionError(
            f"{job.source.path} has only an adapter, {consequence}. {way_to_base(job)}"
        )


def _tell_of_lone_adapter(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Tell whoever merges an adapter that the result is no model yet."""
    goal = job.goal
    is_plain_merge = goal.target and goal.target.merging and not goal.names.is_asked
    if not is_plain_merge or goal.has_rules or not is_adapter_alone(checkpoint):
        return checkpoint
    said = f"The result is an adapter, and no whole model. {way_to_base(job)}"
    if not _settings_of(job):  # It may be another library's.
        return checkpoint.note(said.removesuffix("."))
    if is_adapter_file(checkpoint):  # peft loads the copy of its own folder.
        return checkpoint.warn(said)
    return checkpoint.warn(f"{said} With --lora adapter, it is written for peft.")


def way_to_base(job: Job) -> str:
    """Name the base of an adapter, if its settings are at hand, and the command that takes it."""
    target = job.goal.target
    # Any other job would leave its own result there, or is to run on the folded model.
    destination = target.destination if target and job.goal.lora else "OUT"
    return how_to_fold(_settings_of(job), job.source.path, destination)


def _settings_of(job: Job) -> Mapping[str, Any]:
    lora = job.goal.lora
    return lora.settings.values if lora else recorded_settings(job.source, job.reader)


def recorded_settings(adapter: Checkpoint, reader: Reader) -> Mapping[str, Any]:
    config = adapter.config.path if adapter.config else None
    with suppress(Error):
        return read_adapter_settings(adapter, config, reader).values
    return {}


def read_adapter_settings(source: Checkpoint, config: str | None, reader: Reader) -> Settings:
    """Find peft's settings beside the given config, or wherever the source's config may lie."""
    folders = [*source.source.config_folders, files.join(source.folder, "lora_adapter")]
    if config:
        folders.insert(0, config if files.is_folder(config) else files.parent(config))
    for path in (files.join(folder, ADAPTER_CONFIG) for folder in folders):
        if files.file_size(path) is not None:
            return Settings(read_object(path, reader), path)
    for path, record in adapter_records(source).items():
        return record.read(source, path, reader)
    raise CheckpointError(
        f"An adapter needs peft's {ADAPTER_CONFIG}, since the weights do not record alpha. Put it "
        f"in {source.folder}, or beside the --config."
    )
