"""The step that gives a pipeline's weights transformers' names, before any other naming."""

from collections.abc import Iterator, Mapping

from reshard._architectures.architecture import classes_for
from reshard._architectures.checks import misfits
from reshard._architectures.true_configs import fit_config, read_as_stated
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError
from reshard._core.facts import ModelConfig
from reshard._core.graph import Damaged
from reshard._edits.renaming import rename_weights
from reshard._formats.deepspeed.model_states import Origin
from reshard._formats.deepspeed.pipeline_names import is_pipeline, model_names, unusual


def name_layers(checkpoint: Checkpoint, whole: Checkpoint) -> Checkpoint:
    """Rename what the selection has left of `whole`, which decides the names."""
    shapes, config = whole.weight_shapes(), checkpoint.config
    checkpoint = checkpoint.with_model(has_numbered_layers=False)
    if config is None or not is_pipeline(shapes):  # Rules may have named them.
        return checkpoint
    origin = whole.native(Origin)
    if not (classes_for(config) or "auto_map" in config.values or (origin and origin.is_pipeline)):
        return checkpoint  # The model may be an nn.Sequential, whose own names these are.
    for entry in checkpoint.tensors():
        if isinstance(entry.tensor, Damaged):  # Its shape is a slice's, and would be blamed.
            raise CheckpointError(entry.tensor.reason)
    taken = {entry.parameter or entry.name for entry in checkpoint.tensors()}
    needed = [name for name in shapes if name in taken]
    names = model_names(shapes, config, whole.folder, needed)
    _require_fitting_shapes({name: names[name] for name in needed}, whole, config)
    mapping = ", ".join(f"{old} -> {new}" for old, new in dict.fromkeys(_modules(names)))
    return rename_weights(checkpoint, names).note(f"Named the pipeline's layers: {mapping}")


def _require_fitting_shapes(
    names: Mapping[str, str], whole: Checkpoint, config: ModelConfig
) -> None:
    shapes = whole.weight_shapes()
    reading = read_as_stated(config, {new: shapes[old] for old, new in names.items()}, False)
    if reading and (wrong := misfits(fit_config(reading, config).reading)):
        stored = reading.live[wrong[0].name].names[0]
        name = next(name for name in names if names[name] == stored)
        how = f"{name} has the shape {list(shapes[name])}, which {wrong[0].name} has not"
        raise unusual(whole.folder, reading.architecture, how)


def _modules(names: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each pair of names without the end that they have in common."""
    for pair in names.items():
        old, new = (name.split(".") for name in pair)
        while min(len(old), len(new)) > 1 and old[-1] == new[-1] and not new[-1].isdigit():
            del old[-1], new[-1]
        yield ".".join(old), ".".join(new)
