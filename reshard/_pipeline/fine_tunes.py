"""The step that computes weights: --dequantize and --lora."""

from reshard._containers.json_files import read_object
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import CheckpointError, ConversionError
from reshard._edits.adapters import ADAPTER_CONFIG, Settings
from reshard._edits.dequantizing import dequantize
from reshard._formats.folders.side_files import adapter_records
from reshard._pipeline.adapted_models import fold, set_apart
from reshard._pipeline.goal import Job
from reshard._storage import files
from reshard._storage.reader import Reader


def compute_weights(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    lora, casting = job.goal.lora, job.goal.casting
    if job.goal.dequantize:
        checkpoint = dequantize(checkpoint, job.source, job.goal.dequantizing, job.contents)
    if lora is None:
        return checkpoint
    if checkpoint.of_kind(Kind.OPTIMIZER):
        raise ConversionError(
            "--lora writes weights, which the optimizer state does not fit. Pass --state model."
        )
    if lora.settings.is_derived:
        checkpoint = checkpoint.note(
            f"Using r and lora_alpha of {lora.settings.path}. If the run began from an adapter "
            f"with rsLoRA or an alpha_pattern, put its {ADAPTER_CONFIG} beside that"
        )
    if not lora.folds:
        return set_apart(checkpoint, lora.settings, job)
    return fold(checkpoint, lora.settings, casting, job)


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
        f"--lora needs peft's {ADAPTER_CONFIG}, since the weights do not record alpha. Put it in "
        f"{source.folder}, or beside the --config."
    )
