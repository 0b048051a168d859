"""A Hugging Face config from Megatron's `args`, and the settings that none can express."""

from collections.abc import Mapping
from typing import Any

from reshard._core.facts import ModelConfig
from reshard._formats.megatron.args import Args
from reshard._models.derived_configs import Undetermined, derive_config, known
from reshard._models.namings import NAMINGS

FOREIGN_FLAGS, _FOREIGN_SIZES = NAMINGS["megatron"].foreign_flags, NAMINGS["megatron"].foreign_sizes
_MOST_LAYERS = 100_000


def foreign_setting(args: Args) -> str | None:
    """Say why the rows would mean something else to another framework, if they would."""
    found = [f"{name}, which {what}" for name, what in FOREIGN_FLAGS.items() if args.flag(name)]
    found += [f"{name}, which {what}" for name, what in _FOREIGN_SIZES.items() if args.size(name)]
    if args.fields.get("swiglu") is False:
        found.append("an activation other than swiglu")
    if args.text("normalization") not in (None, "RMSNorm"):
        found.append(f"normalization {args.text('normalization')}")
    if args.text("position_embedding_type") not in (None, "rope", "yarn", "mrope"):
        found.append(f"position_embedding_type {args.text('position_embedding_type')}")
    if args.flag("rotary_interleaved") and args.number("rotary_percent") not in (None, 1):
        found.append("rotary_interleaved on a part of each head")
    return found[0] if found else None


def contradiction(args: Args, config: Mapping[str, Any]) -> str | None:
    """Find a size on which they differ. Other head counts give the same shapes, in other order."""
    sizes = {
        "num_hidden_layers": args.size("num_layers"),
        "hidden_size": args.size("hidden_size"),
        "num_attention_heads": args.size("num_attention_heads"),
    }
    if not args.flag("multi_latent_attention"):
        sizes |= {"num_key_value_heads": args.kv_heads, "head_dim": args.head_dim}
    for name, size in sizes.items():
        if size and type(config.get(name)) is int and config[name] != size:
            return f"{name} is {config[name]} there, but {size} in Megatron's args"
    return None


def find_config(args: Args, given: ModelConfig | None) -> tuple[ModelConfig | None, str]:
    """Return the given config or a derived one, or else the reason that there is none."""
    try:
        return given or ModelConfig(_derive_config(args)), ""
    except Undetermined as lack:
        return None, f"Megatron's args {lack}."


def _derive_config(args: Args) -> dict[str, Any]:
    if args.saved is None:
        raise Undetermined("are not in this checkpoint")
    if setting := foreign_setting(args):
        raise Undetermined(f"have {setting}, and no known family does")
    window = args.fields.get("window_size")
    before = window[0] if isinstance(window, tuple | list) and window else None
    settings = {
        **args.fields,
        **{name: getattr(args, name) for name in ("kv_heads", "head_dim", "is_tied", "vocab")},
        "expert_width": args.size("moe_ffn_hidden_size") or args.size("ffn_hidden_size"),
        "tokens_before": before if type(before) is int else None,
    }
    return derive_config(
        "megatron",
        settings,
        size=args.size,
        number=args.number,
        text=args.text,
        count=lambda name: known(args.size(name), name),
        dense_layers=lambda: _dense_layers(args),
    )


def _dense_layers(args: Args) -> list[int]:
    pattern, step = args.fields.get("moe_layer_freq"), args.size("moe_layer_freq") or 1
    if isinstance(pattern, list):
        return [layer for layer, is_sparse in enumerate(pattern) if not is_sparse]
    return [n for n in range(min(args.size("num_layers") or 0, _MOST_LAYERS)) if n % step]
