"""What differs between two Megatron checkpoints of one model: norms' names, and padding."""

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._edits.renaming import renamed
from reshard._formats.megatron.keys import local_norm_keys, parse

_USUAL_MULTIPLE = 128


def vocab_multiple(checkpoint: Checkpoint, asked: int | None) -> int:
    multiple: int = asked or checkpoint.extras.get("vocab_multiple") or _USUAL_MULTIPLE
    return multiple


def as_saved_in(checkpoint: Checkpoint, format_name: str, keeps_names: bool) -> Checkpoint:
    """The local layer spec saves its norms under other keys in torch_dist than it calls them."""
    if format_name not in ("megatron", "megatron-legacy"):
        return checkpoint
    names = {e.parameter or e.name for e in checkpoint.entries.values() if e.kind is not Kind.OTHER}
    if format_name == "megatron":
        is_local = any(parse(name).rest.endswith("input_layernorm.weight") for name in names)
    else:
        origin = checkpoint.extras.get("megatron")
        is_local = keeps_names and checkpoint.format == "megatron"
        is_local = is_local and (
            (origin is not None and origin.args.text("transformer_impl") == "local")
            or any(
                name.replace("router.weight", "linear_fc1.layer_norm_weight") in names
                for name in names
                if name.endswith("mlp.router.weight")
            )
        )
    if not is_local:
        return checkpoint
    return renamed(checkpoint, local_norm_keys(names, in_torch_dist=format_name == "megatron"))
