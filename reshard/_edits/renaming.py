"""New names for weights, which their optimizer state and copies follow."""

from collections.abc import Mapping

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError


def parameter_names(checkpoint: Checkpoint) -> set[str]:
    """Name the weights, with those that are there only as optimizer state."""
    return {e.parameter or e.name for e in checkpoint.entries.values() if e.kind is not Kind.OTHER}


def rename_weights(checkpoint: Checkpoint, names: Mapping[str, str]) -> Checkpoint:
    """Rename weights, and what is attached to them. `names` maps the old names to the new."""
    entries, made_of = {}, {}
    for old in checkpoint.entries.values():
        entry = old
        if old.parameter is not None and old.parameter in names:
            entry = old.following(names[old.parameter], old.content)
        elif old.kind is Kind.WEIGHT and names.get(old.name, old.name) != old.name:
            entry = old._replace(name=names[old.name], place=None)
        if entry.name in entries:
            raise ConversionError(
                f"Two tensors would be named {entry.name}. --exclude one of them."
            )
        if entry.name != old.name:
            made_of[entry.name] = [old.name]
        entries[entry.name] = entry
    return checkpoint.derived(entries.values(), made_of) if made_of else checkpoint
