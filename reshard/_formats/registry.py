"""The formats, in the order of detection."""

from collections.abc import Iterator

from reshard._core.checkpoint import Checkpoint
from reshard._core.deferring import resolve
from reshard._core.errors import UsageError, suggestion
from reshard._formats.contract import Format

# A format comes before those whose files it also has. Its module is imported when first needed.
_MODULES = {
    "deepspeed-universal": "deepspeed.universal:FORMAT",
    "deepspeed": "deepspeed.zero:FORMAT",
    "megatron": "megatron.formats:DIST",
    "megatron-legacy": "megatron.formats:LEGACY",
    "paddle": "paddle:FORMAT",
    "dcp": "dcp:FORMAT",
    "nanotron": "nanotron:FORMAT",
    "verl": "verl:FORMAT",
    "vllm": "vllm:FORMAT",
    "dcp-hf": "dcp_hf:FORMAT",
    "hf": "hf:FORMAT",
    "meta": "meta:FORMAT",
    "torch": "torch_files:FORMAT",
}

_formats: dict[str, Format | str] = dict(_MODULES)

FORMAT_NAMES = tuple(sorted(_MODULES))
"""The names of the shipped formats."""


def register(added: Format, before: str | None = None) -> None:
    """Add a format, to be detected before the named one, or else last."""
    entries = list(_formats.items())
    entries.insert(list(_formats).index(before) if before else len(entries), (added.name, added))
    _formats.clear()
    _formats.update(entries)


def format_named(name: str) -> Format:
    if name not in _formats:
        raise UsageError(
            f"There is no format {name!r}. Choose from {', '.join(sorted(_formats))}."
            f"{suggestion(name, _formats)}"
        )
    found = _formats[name]
    return resolve(f"reshard._formats.{found}") if isinstance(found, str) else found


def all_formats() -> Iterator[Format]:
    return map(format_named, _formats)


def format_of(checkpoint: Checkpoint) -> Format:
    return format_named(checkpoint.source.format)


def merged_format() -> Format:
    """Give the format that `merge` writes."""
    return format_named("hf")
