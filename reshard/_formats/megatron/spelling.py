"""The local layer spec's norms, which torch_dist saves under other keys than the model's own."""

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._edits.renaming import rename_weights
from reshard._formats.megatron.keys import local_norm_keys, parse
from reshard._formats.megatron.origin import origin_of


def respell_for_dist(checkpoint: Checkpoint) -> Checkpoint:
    names = _parameter_names(checkpoint)
    if any(parse(name).rest.endswith("input_layernorm.weight") for name in names):
        return rename_weights(checkpoint, local_norm_keys(names, in_torch_dist=True))
    return checkpoint


def respell_for_legacy(checkpoint: Checkpoint) -> Checkpoint:
    """Give the norms their own names back, if the local layer spec saved them as torch_dist."""
    origin = origin_of(checkpoint)
    if checkpoint.model.given_naming or origin is None or origin.dist is None:
        return checkpoint
    names = _parameter_names(checkpoint)
    # Transformer Engine has no such norm in a layer with experts.
    is_local = origin.args.text("transformer_impl") == "local" or any(
        name.replace("router.weight", "linear_fc1.layer_norm_weight") in names
        for name in names
        if name.endswith("mlp.router.weight")
    )
    if is_local:
        return rename_weights(checkpoint, local_norm_keys(names, in_torch_dist=False))
    return checkpoint


def _parameter_names(checkpoint: Checkpoint) -> set[str]:
    return {e.parameter or e.name for e in checkpoint.entries.values() if e.kind is not Kind.OTHER}
