"""The formats, in the order of detection."""

from collections.abc import Iterator
from importlib import import_module

from reshard._core.errors import UsageError, suggestion
from reshard._formats.contract import Format

# A format comes before those whose files it also has. Its module is imported when first needed.
_MODULES = {
    "deepspeed-universal": "deepspeed.universal",
    "deepspeed": "deepspeed.zero",
    "megatron": "megatron.dist",
    "megatron-legacy": "megatron.legacy",
    "paddle": "paddle.format",
    "dcp": "dcp",
    "verl": "verl.format",
    "vllm": "vllm",
    "dcp-hf": "dcp_hf",
    "hf": "hf",
    "meta": "meta",
    "torch": "torch_files",
}

FORMAT_NAMES = tuple(sorted(_MODULES))


def format_named(name: str) -> Format:
    if name not in _MODULES:
        raise UsageError(
            f"There is no format {name!r}. Choose from {', '.join(FORMAT_NAMES)}."
            f"{suggestion(name, FORMAT_NAMES)}"
        )
    found: Format = import_module(f"reshard._formats.{_MODULES[name]}").FORMAT
    return found


def all_formats() -> Iterator[Format]:
    return map(format_named, _MODULES)
