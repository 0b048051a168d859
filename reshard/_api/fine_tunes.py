"""--lora and --dequantize."""

from functools import partial

from reshard._api.comparing import are_equal
from reshard._api.options import Options
from reshard._containers.json_files import read_object
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import BFLOAT16, DType
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.globs import GlobSet
from reshard._edits.adapters import ADAPTER_CONFIG, Settings, adapter_alone, folded
from reshard._edits.dequantizing import dequantized
from reshard._storage import files
from reshard._storage.reader import Reader


def apply_fine_tune_options(
    checkpoint: Checkpoint, opened: Checkpoint, options: Options, reader: Reader
) -> Checkpoint:
    if options.dequantize:
        checkpoint = dequantized(checkpoint, opened, options.dtype or BFLOAT16, options.keep_dtype)
    if options.lora is None:
        return checkpoint
    if checkpoint.of_kind(Kind.OPTIMIZER):
        raise ConversionError(
            "--lora writes weights, which the optimizer state does not fit. Pass --state model."
        )
    settings = _adapter_settings(checkpoint, options, reader)
    if options.lora == "adapter":
        return adapter_alone(checkpoint, settings)

    spared = GlobSet(options.keep_dtype)

    def dtype_for(weight: Entry) -> DType:
        is_spared = spared.match(weight.name)
        return weight.tensor.dtype if options.dtype is None or is_spared else options.dtype

    return folded(checkpoint, settings, dtype_for, partial(are_equal, options, reader))


def _adapter_settings(checkpoint: Checkpoint, options: Options, reader: Reader) -> Settings:
    folders = [*checkpoint.surroundings, files.join(checkpoint.folder, "lora_adapter")]
    if given := options.config:
        folders.insert(0, given if files.is_folder(given) else files.parent(given))
    for path in (files.join(folder, ADAPTER_CONFIG) for folder in folders):
        if files.file_size(path) is not None:
            return Settings(read_object(path, reader), path)
    raise CheckpointError(
        f"--lora needs peft's {ADAPTER_CONFIG}, since the weights do not record alpha. Put it in "
        f"{checkpoint.folder}, or beside the --config."
    )
