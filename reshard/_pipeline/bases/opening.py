"""Opening the base and the adapter, whose folder may hold other weights too."""

from collections.abc import Iterator
from contextlib import suppress

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError, ConversionError, Error, some_of
from reshard._core.facts import FamilyFiles
from reshard._edits.adapters.settings import Settings
from reshard._formats.common.libraries import is_adapter_name, library_of
from reshard._formats.common.model_files import library_models, lone_files, one_for_each_model
from reshard._formats.contract import Source
from reshard._formats.folders.discovery import read_checkpoint
from reshard._formats.folders.side_files import files_of_other_weights
from reshard._models.foreign_names import peft_names
from reshard._pipeline.bases.advice import adapted_modules, hub_url, is_adapter_file
from reshard._pipeline.fine_tunes import read_adapter_settings, recorded_settings
from reshard._storage import files
from reshard._storage.reader import Reader


def open_base(
    path: str, adapter: Checkpoint, config: str | None, families: FamilyFiles, reader: Reader
) -> Checkpoint:
    """Read the base's index. If it has no config, it gets the one beside the adapter."""
    if (url := hub_url(path)) and not files.exists(path):
        raise CheckpointError(
            f"--base {path} does not exist. For the model of that name on the Hugging Face Hub, "
            f"pass --base {url}."
        )
    base = read_checkpoint(path, reader, config=config, families=families)
    if base.config is None and adapter.config is not None and adapter.config.path:
        base = read_checkpoint(path, reader, config=adapter.config.path, families=families)
    base.require_sound()
    if found := peft_names(base):
        raise ConversionError(
            f"--base {path} has an adapter of its own ({found[0]}). The adapter goes first, as in "
            "`reshard merge ADAPTER OUT --base MODEL`. To stack two, fold one and pass the result "
            "as the base of the other."
        )
    return base


def open_adapter(
    source: Checkpoint, config: str | None, families: FamilyFiles, reader: Reader
) -> tuple[Checkpoint, Settings]:
    """Give the adapter that a source has, and its settings."""
    if path := adapter_beside(source, reader):
        source = read_checkpoint(path, reader, config=config, families=families).with_source(
            owns_folder=True
        )
    if not peft_names(source) and not recorded_settings(source, reader):
        raise ConversionError(
            f"{source.path} has no adapter of peft to fold into --base. The adapter goes first, as "
            "in `reshard merge ADAPTER OUT --base MODEL`."
        )
    settings = read_adapter_settings(source, config, reader)
    settings.require_foldable()
    if not adapted_modules(source):
        raise ConversionError(
            f"{source.path} has none of the LoRA matrices that {settings.path} describes. If a "
            "sharded run saved it without gathering them, pass that run's own checkpoint."
        )
    return _with_own_config(source, reader), settings


def adapter_beside(model: Checkpoint, reader: Reader) -> str | None:
    """Find the adapter's file in a folder that opens as a model without one."""
    if peft_names(model) or not model.source.owns_folder:
        return None
    folder = Source(model.folder, reader)
    found = filter(is_adapter_name, one_for_each_model(lone_files(folder)))
    return next(map(folder.path, found), None)


def _with_own_config(adapter: Checkpoint, reader: Reader) -> Checkpoint:
    """Forget the config that was found above an adapter, if it is another model's there."""
    path = adapter.config.path if adapter.config else None
    if path is None or files.is_within(path, adapter.folder):
        return adapter
    is_its = all(map(is_adapter_name, library_models(Source(files.parent(path), reader))))
    return adapter if is_its else adapter.with_model(config=None)


def weights_beside(adapter: Checkpoint, base: Checkpoint, reader: Reader) -> Iterator[str]:
    """Find what a run trained and saved apart from peft, such as a projector or a value head."""
    is_with_base = files.resolved(adapter.folder) == files.resolved(base.folder)
    if is_with_base or not is_adapter_file(adapter):
        return
    for name in files_of_other_weights(adapter, reader):
        if library_of(name):  # It is a whole model, or the adapter again.
            continue
        with suppress(Error):  # Trainers give these suffixes to all kinds of state.
            other = read_checkpoint(files.join(adapter.folder, name), reader)
            lacking = [own for own in other.weight_shapes() if own not in adapter.entries]
            if lacking and not adapted_modules(other):
                yield (
                    f"The result lacks the weights of {other.path}, which is beside the adapter: "
                    f"{some_of(lacking)}. If they are the model's, add them to "
                    f"{adapter.source.model_file}. If your program loads that file, copy it."
                )
