"""Finding a model's `config.json`."""

from collections.abc import Sequence

from reshard._containers.json_files import read_object
from reshard._core.errors import CheckpointError, Error
from reshard._core.facts import ModelConfig
from reshard._formats.contract import Source
from reshard._formats.folders.diagnosis import foreign_file
from reshard._storage import files
from reshard._storage.reader import absence

CONFIG = "config.json"


def find_config(
    source: Source, given_source: str, given: str | None, places: Sequence[str] = ()
) -> ModelConfig | None:
    if given is not None:
        path = files.join(given, CONFIG) if files.is_folder(given) else given
        if files.file_size(path) is None:
            raise CheckpointError(f"--config: {path} does not exist.")
        return ModelConfig(read_object(path, source.reader), path, families=source.families)
    for folder in folders_for_side_files(source.folder, given_source, places):
        path = files.join(folder, CONFIG)
        try:
            size = files.file_size(path)
        except Error:
            continue  # The user may have no right to a folder that they did not name.
        if size is None:
            if files.link_target(path) is not None:
                raise CheckpointError(absence(path, None))
            continue
        try:
            values = read_object(path, source.reader)
        except CheckpointError as error:
            raise CheckpointError(foreign_file(path, source.reader) or error.problem) from error
        config = ModelConfig(values, path, families=source.families)
        if folder == source.folder or config.is_of_transformers:
            return config
    return None


def folders_for_side_files(folder: str, given_source: str, places: Sequence[str] = ()) -> list[str]:
    """List the checkpoint's folder, its `huggingface/` and `places`, then the folders above."""
    folders = [folder, *(files.join(folder, name) for name in ("huggingface", *places))]
    if files.is_folder(given_source):
        while folder.startswith(given_source + "/"):
            folder = files.parent(folder)
            folders.append(folder)
    return list(dict.fromkeys([*folders, files.parent(folder)]))
