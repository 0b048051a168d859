"""The local layer spec's norms, which torch_dist saves under other keys than the model's own."""

from collections.abc import Collection

from reshard._core.checkpoint import Checkpoint
from reshard._edits.renaming import parameter_names, rename_weights
from reshard._formats.megatron.hybrids import is_hybrid
from reshard._formats.megatron.keys import parse
from reshard._formats.megatron.mixers import SPELLINGS, respelled
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.towers import LanguageModel

_DIST_KEYS = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
}
_HYBRID_KEYS = (
    (".norm.", ".mixer.in_proj."),
    (".input_layernorm.", ".self_attention.in_proj."),
    (".input_layernorm.", ".self_attention.linear_qkv."),
    (".pre_mlp_layernorm.", ".mlp.linear_fc1."),
)


def name_norms_for_dist(checkpoint: Checkpoint) -> Checkpoint:
    names = parameter_names(checkpoint)
    if is_hybrid(names):
        origin = checkpoint.native(Origin)
        if origin and origin.dist and not origin.is_fsdp and not checkpoint.model.given_naming:
            return checkpoint  # Its spec may or may not have mapped the keys.
        return respelled(rename_weights(checkpoint, _hybrid_keys(names)), SPELLINGS[0])
    if any(parse(name).rest.endswith("input_layernorm.weight") for name in names):
        return _rename_norms(checkpoint, names, _DIST_KEYS)
    return checkpoint


def name_norms_for_legacy(checkpoint: Checkpoint) -> Checkpoint:
    """Give the norms their own names back, if the local layer spec saved them as torch_dist."""
    origin = checkpoint.native(Origin)
    if checkpoint.model.given_naming or origin is None or origin.dist is None:
        return checkpoint
    names = parameter_names(checkpoint)
    if is_hybrid(names):  # Its --spec builds the layers, whatever --transformer-impl says.
        return checkpoint
    own_names = {key: module for module, key in _DIST_KEYS.items()}
    if origin.args.text("transformer_impl") == "local":
        return _rename_norms(checkpoint, names, own_names)
    # Transformer Engine has no such norm in a layer with experts. That says nothing of a tower.
    root = LanguageModel.among(names).root
    names = {name for name in names if name.startswith(root)}
    is_local = any(
        name.replace("router.weight", "linear_fc1.layer_norm_weight") in names
        for name in names
        if name.endswith("mlp.router.weight")
    )
    return _rename_norms(checkpoint, names, own_names) if is_local else checkpoint


def layer_spec_of(names: Collection[str], is_dist: bool) -> str | None:
    """Name the --transformer-impl whose norms have these keys, or None if both do."""
    if is_hybrid(names):
        return None if is_dist else _hybrid_spec(names)
    layers: dict[int | None, set[str]] = {}
    decoder = LanguageModel.among(names).decoder
    for key in map(parse, names):
        if key.block == decoder:
            layers.setdefault(key.layer, set()).add(key.rest)
    held = set[str]().union(*layers.values())
    if is_dist and "self_attention.linear_kv_down_proj.weight" not in held:
        sparse = [own for own in layers.values() if "mlp.router.weight" in own]
        if not sparse:
            return None
        return "transformer_engine" if "pre_mlp_layernorm.weight" in sparse[0] else "local"
    if any(rest.endswith(".layer_norm_weight") for rest in held):
        return "transformer_engine"
    if has_indexer(held) and "mlp.linear_fc1.weight" not in held:
        return "transformer_engine"  # Only a dense MLP's norm would tell the specs apart.
    return "local" if "input_layernorm.weight" in held else None


def _hybrid_spec(names: Collection[str]) -> str | None:
    """No --transformer-impl builds a hybrid's norms apart."""
    return "transformer_engine" if any(".layer_norm_weight" in name for name in names) else None


def has_indexer(names: Collection[str]) -> bool:
    """Sparse attention has only Transformer Engine's spec, but its latent norms stand apart."""
    return any(name.endswith(".indexer.linear_wk.weight") for name in names)


def _hybrid_keys(names: set[str]) -> dict[str, str]:
    """Give each norm the key of the linear layer that follows it, if there is just one."""
    keys = {}
    for name in names:
        for norm, linear in _HYBRID_KEYS:
            layer, found, parameter = name.rpartition(norm)
            if found and f"{layer}{linear}weight" in names:
                keys[name] = f"{layer}{linear}layer_norm_{parameter}"
    return keys


def _rename_norms(checkpoint: Checkpoint, names: set[str], parts: dict[str, str]) -> Checkpoint:
    keys = {name: parse(name) for name in names}
    if any(key.module == "linear_kv_down_proj" for key in keys.values()):
        parts = {}  # With latent attention, both formats use the modules' own names.
    renamed = {
        name: name.replace(old, new)
        for name, key in keys.items()
        for old, new in parts.items()
        if key.block and old in name
    }
    return rename_weights(checkpoint, renamed)
