"""The libraries that load a model's folder, and the names that each looks for."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from reshard._core.facts import ModelConfig
from reshard._formats.common.parts import bare_name, is_index
from reshard._models.data_files import parse_file


class Library(NamedTuple):
    name: str
    saved_as: str
    """The stem of its safetensors file."""
    stems: tuple[str, ...] = ()
    """The stems that it reads. A variant may follow, as in `model.fp16.safetensors`."""
    config_keys: tuple[str, ...] = ()
    """Any of these shows that a `config.json` is its own."""
    settings: tuple[str, ...] = ()
    """Further files without which it cannot load the weights."""
    takes_parts: bool = False
    prefers_index: bool = False
    """Whether it takes an index before a whole file of the same name."""
    takes_renamed: bool = False
    """Whether its models are transformers' too, so that `merge` gives them that naming."""
    is_adapter: bool = False
    """Whether its file adds to a model, and so is no copy of one that lies beside it."""


class _File(NamedTuple):
    libraries: tuple[Library, ...]


@cache
def libraries() -> tuple[Library, ...]:
    path = Path(__file__).with_suffix(".toml")
    return parse_file(path, path.read_text("utf-8"), _File).libraries


def library_of(file: str) -> Library | None:
    """Tell whose name a whole file, a part or an index has. `model.pt` may be anyone's."""
    stem = bare_name(file).partition(".")[0]
    is_common_name = file.endswith((".pt", ".pth")) and file.startswith(f"{stem}.")
    if is_common_name or not (file.endswith((".safetensors", ".bin", ".pt")) or is_index(file)):
        return None
    return next((library for library in libraries() if stem in library.stems), None)


def is_adapter_name(file: str) -> bool:
    """Whether a library takes a file of this name for an adapter with settings beside it."""
    library = library_of(file)
    return library is not None and library.is_adapter and bool(library.settings)


def variant_of(file: str) -> str:
    return bare_name(file).partition(".")[2] if library_of(file) else ""


def model_name(file: str) -> str:
    """Give the name that a model has in safetensors files, which all its copies then share."""
    library = library_of(file)
    if library is None:
        return bare_name(file)
    return ".".join(filter(None, (library.saved_as, variant_of(file))))


def library_for(config: ModelConfig | None) -> Library | None:
    """Find the library that wrote a config, if that is not transformers."""
    if config is None or config.is_of_transformers:
        return None
    return next((own for own in libraries() if config.values.keys() & own.config_keys), None)
