"""Opening the base, and an adapter whose folder holds a model too."""

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError, ConversionError
from reshard._formats.common.libraries import is_adapter_name
from reshard._formats.common.model_files import library_models, lone_files, one_for_each_model
from reshard._formats.contract import Source
from reshard._formats.folders.discovery import read_checkpoint
from reshard._models.foreign_names import peft_names
from reshard._pipeline.bases.advice import hub_url
from reshard._storage import files
from reshard._storage.reader import Reader


def open_base(path: str, adapter: Checkpoint, config: str | None, reader: Reader) -> Checkpoint:
    """Read the base's index. If it has no config, it gets the one beside the adapter."""
    if (url := hub_url(path)) and not files.exists(path):
        raise CheckpointError(
            f"--base {path} does not exist. For the model of that name on the Hugging Face Hub, "
            f"pass --base {url}."
        )
    base = read_checkpoint(path, reader, config=config)
    if base.config is None and adapter.config is not None and adapter.config.path:
        base = read_checkpoint(path, reader, config=adapter.config.path)
    base.require_sound()
    if found := peft_names(base):
        raise ConversionError(
            f"--base {path} has an adapter of its own ({found[0]}). The adapter goes first, as in "
            "`reshard merge ADAPTER OUT --base MODEL`. To stack two, fold one and pass the result "
            "as the base of the other."
        )
    return base


def adapter_beside(model: Checkpoint, reader: Reader) -> str | None:
    """Find the adapter's file in a folder that opens as a model without one."""
    if peft_names(model) or not model.source.owns_folder:
        return None
    folder = Source(model.folder, reader)
    found = filter(is_adapter_name, one_for_each_model(lone_files(folder)))
    return next(map(folder.path, found), None)


def with_own_config(adapter: Checkpoint, reader: Reader) -> Checkpoint:
    """Forget the config that was found above an adapter, if it is another model's there."""
    path = adapter.config.path if adapter.config else None
    if path is None or files.is_within(path, adapter.folder):
        return adapter
    is_its = all(map(is_adapter_name, library_models(Source(files.parent(path), reader))))
    return adapter if is_its else adapter.with_model(config=None)
