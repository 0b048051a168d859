"""A Hugging Face config from Megatron's `args`, and the settings that none can express."""

from collections.abc import Mapping
from typing import Any

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.facts import FamilyFiles, ModelConfig
from reshard._formats.contract import Source
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.hybrids import Pattern, mamba_sizes, pattern_in
from reshard._formats.megatron.tokens import NO_TOKENS, NULL_END, ROLES, Tokens
from reshard._models.derived_configs import Undetermined, derive_config, known
from reshard._models.megatron_settings import foreign_setting
from reshard._models.model import model_of, settings_of

ARGS = "Megatron's args"
_MOST_LAYERS = 100_000
_DELTA_SIZES = ("linear_num_key_heads", "linear_num_value_heads")
"""The gated delta net's heads, which Megatron and transformers call alike."""


def contradiction(args: Args, given: ModelConfig) -> str | None:
    """Find a size on which they differ. Other head counts give the same shapes, in other order."""
    model, layers = model_of(given), args.size("num_layers")
    if model and model.family.file.paired_layers and layers == 2 * model.layers:
        layers = model.layers  # The weights' names show whether the layers are pairs.
    mamba = mamba_sizes(given)
    config = {**settings_of(given), **mamba}
    if model and "head_dim" in model.family.file.defaults:
        config["head_dim"] = model.size("head")  # It may be a default that another key overrules.
    sizes = {
        **{name: args.size(name) for name in mamba},
        "num_hidden_layers": layers,
        "hidden_size": args.size("hidden_size"),
        "num_attention_heads": args.size("num_attention_heads"),
    }
    # Args that another tool made may have only the sizes that every job compares.
    if not args.flag("multi_latent_attention") and "group_query_attention" in args.fields:
        sizes |= {"num_key_value_heads": args.kv_heads, "head_dim": args.head_dim}
    sizes |= {name: args.size(name) for name in _DELTA_SIZES}
    for name, size in sizes.items():
        if size and type(config.get(name)) is int and config[name] != size:
            return f"{name} is {config[name]} there, but {size} in Megatron's args"
    return None


def find_config(
    args: Args,
    source: Source,
    shapes: Mapping[str, Shape],
    tokens: Tokens = NO_TOKENS,
    called: str = ARGS,
) -> tuple[ModelConfig | None, str]:
    """Return the source's config or a derived one, or else the reason that there is none."""
    if source.config is not None:
        return source.config, ""
    try:
        vocab = args.vocab or _vocabulary_of(tokens, args)
        values = _derive_config(args, vocab, shapes, source.families) | _special_ids(tokens, vocab)
        return ModelConfig(values, families=source.families), ""
    except Undetermined as lack:
        return None, f"{called[0].upper()}{called[1:]} {lack}."


def remark_on_derived(
    checkpoint: Checkpoint, config: ModelConfig, args: Args, tokens: Tokens, called: str
) -> Checkpoint:
    """Say that the config is derived, and what is doubtful in it."""
    origin = f" and the tokenizer in {tokens.folder}" if tokens.folder else ""
    family = config.values["model_type"]
    checkpoint = checkpoint.note(f"Derived a {family} config from {called}{origin}")
    may_add_one = args.text("tokenizer_type") == "NullTokenizer" and NULL_END not in args.fields
    if may_add_one and args.vocab == args.size("vocab_size"):
        checkpoint = checkpoint.warn(
            f"The config has the vocab_size in Megatron's args, {args.vocab:,}. Some releases' "
            "NullTokenizer adds an end-of-document token: to keep its row, pass --config."
        )
    if config.values["eos_token_id"] is not None:
        return checkpoint
    unknown = [key for role in ROLES if config.values[key := f"{role}_token_id"] is None]
    return checkpoint.warn(
        f"The tokenizer's special ids are not known, so the derived config has no "
        f"{', '.join(unknown)}, and generation would not stop. Put the tokenizer's files in "
        f"{checkpoint.folder}/tokenizer, or pass --config."
    )


def _vocabulary_of(tokens: Tokens, args: Args) -> int | None:
    """Return the tokenizer's size, if the job padded that to the rows that it has."""
    size, multiple = tokens.size, args.size("make_vocab_size_divisible_by")
    if not size or not multiple:
        return None
    rows = size + -size % (multiple * args.mesh.tp)
    return size if rows == args.size("padded_vocab_size") else None


def _special_ids(tokens: Tokens, vocab: int | None) -> dict[str, int | None]:
    """Give None for an unknown id: for an absent one, transformers takes another model's."""
    ids = {f"{role}_token_id": tokens.ids.get(role) for role in ROLES}
    return {key: n if type(n) is int and 0 <= n < (vocab or 0) else None for key, n in ids.items()}


def _derive_config(
    args: Args, vocab: int | None, shapes: Mapping[str, Shape], families: FamilyFiles
) -> dict[str, Any]:
    if args.saved is None:
        raise Undetermined("are not in this checkpoint")
    window = args.fields.get("window_size")
    before = window[0] if isinstance(window, tuple | list) and window else None
    pattern = pattern_in(args) or Pattern([])
    settings = {
        **args.fields,
        **{name: getattr(args, name) for name in ("kv_heads", "head_dim", "is_tied")},
        "vocab": vocab,
        "layer_pattern": pattern.layers,
        "multi_token_pattern": next(iter(pattern.multi_token), ""),
        "expert_width": args.size("moe_ffn_hidden_size") or args.size("ffn_hidden_size"),
        "tokens_before": before if type(before) is int else None,
    }
    values = derive_config(
        "megatron",
        settings,
        families,
        size=args.size,
        number=args.number,
        text=args.text,
        count=lambda name: known(args.size(name), name),
        made_of=lambda text, characters: set(text) <= set(characters),
        rows=lambda end: next(
            (s[0] for name, s in shapes.items() if s and name.endswith(end)), None
        ),
        dense_layers=lambda: _dense_layers(args),
        layer_types=lambda name, other: _layer_types(args, name, other),
    )
    if setting := foreign_setting(args.fields, model_of(ModelConfig(values, families=families))):
        raise Undetermined(f"have {setting}, and determine no known family")
    return values


def _dense_layers(args: Args) -> list[int]:
    pattern, step = args.fields.get("moe_layer_freq"), args.size("moe_layer_freq") or 1
    if isinstance(pattern, list):
        return [layer for layer, is_sparse in enumerate(pattern) if not is_sparse]
    return [n for n in range(min(args.size("num_layers") or 0, _MOST_LAYERS)) if n % step]


def _layer_types(args: Args, name: str, other: str) -> list[str] | None:
    """Read a list with 0 for each layer of full attention, or the distance between such layers."""
    pattern, layers = args.fields.get(name), min(args.size("num_layers") or 0, _MOST_LAYERS)
    if step := args.size(name):
        pattern = [(layer + 1) % step for layer in range(layers)]
    if not isinstance(pattern, list):
        return None
    return [other if is_other else "full_attention" for is_other in pattern]
