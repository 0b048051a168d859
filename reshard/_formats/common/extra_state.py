"""What modules add to their state dict with `get_extra_state`, which need not be a tensor."""

from reshard._core.checkpoint import Checkpoint, KeyPath, Kind, Place, dotted
from reshard._formats.common.keys import strip_wrappers


def paths_in_model(checkpoint: Checkpoint) -> dict[str, KeyPath]:
    """Give each extra state's path in the model's state dict. Another group's has none."""
    values = [entry for entry in checkpoint.entries.values() if entry.is_extra_state]
    weights = checkpoint.of_kind(Kind.WEIGHT) if values else []
    keys = ((strip_wrappers(checkpoint.nesting.place_of(e).key), e.name) for e in weights)
    prefixes = {key.removesuffix(name) for key, name in keys if key.endswith(name)}
    paths: dict[str, KeyPath] = {}
    for entry in values:
        path = checkpoint.nesting.place_of(entry).path or (entry.name,)
        depth = next((at for at, step in enumerate(path, 1) if "_extra_state" in str(step)), None)
        key = strip_wrappers(dotted(path[:depth]))
        if fitting := [prefix for prefix in prefixes if key.startswith(prefix)]:
            own = key.removeprefix(max(fitting, key=len))
            paths[entry.name] = (own, *path[len(path[:depth]) :])
    return paths


def as_state_dict(checkpoint: Checkpoint) -> Checkpoint | None:
    """Lay it out as one module's state dict, if it holds nothing else."""
    paths, entries = paths_in_model(checkpoint), checkpoint.entries.values()
    if any(entry.kind is not Kind.WEIGHT and entry.name not in paths for entry in entries):
        return None
    places = {name: Place(dotted(path), path) for name, path in paths.items()}
    return checkpoint.unnested().with_entries(e._replace(place=places.get(e.name)) for e in entries)
