"""Megatron's hybrid stack, in which a pattern gives each layer one job, such as Mamba or an MLP."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError
from reshard._core.facts import ModelConfig
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.keys import HYBRID_NORM, parse
from reshard._models.model import model_of

PATTERN, OLD_PATTERN = "hybrid_layer_pattern", "hybrid_override_pattern"
"""The field of the args from 0.17 on, and the one before, which has no stages."""
INNER_LAYER = Regex(r"mtp_model_layer\.layers\.([0-9]{1,9})\.(.+)")
"""What follows the number of a multi-token layer that is a stack itself."""

_SYMBOLS = {
    "mixer.out_proj.weight": "M",
    "self_attention.out_proj.weight": "G",
    "self_attention.linear_qkv.weight": "*",
    "mlp.linear_fc2.weight": "-",
    "mlp.router.weight": "E",
}


class Pattern(NamedTuple):
    """A character for each layer."""

    stages: Sequence[str]
    """Those of each model chunk, or all as one if the pattern does not divide them."""
    multi_token: Sequence[str] = ()

    @staticmethod
    def spelled(text: str) -> Pattern:
        main, *multi_token = text.split("/")
        return Pattern(main.split("|"), list(filter(None, multi_token)))

    @property
    def layers(self) -> str:
        return "".join(self.stages)

    def divided(self, counts: Sequence[int]) -> Pattern:
        ends = pairwise(accumulate(counts, initial=0))
        return self._replace(stages=[self.layers[start:stop] for start, stop in ends])

    def __str__(self) -> str:
        return "/".join(["|".join(self.stages), *self.multi_token])


def pattern_in(args: Args) -> Pattern | None:
    if not (text := args.text(PATTERN) or args.text(OLD_PATTERN)):
        return None
    pattern, apart = Pattern.spelled(text), args.text("mtp_hybrid_override_pattern")
    if apart and not pattern.multi_token and args.size("mtp_num_layers"):
        return pattern._replace(multi_token=[apart] * min(args.size("mtp_num_layers") or 0, 1000))
    return pattern


def stages_in(args: Args) -> list[int] | None:
    """Return the layers in each model chunk, if the pattern divides them."""
    pattern, mesh = pattern_in(args), args.mesh
    is_divided = pattern is not None and 1 < len(pattern.stages) == mesh.pp * mesh.vpp
    return list(map(len, pattern.stages)) if pattern and is_divided else None


def mamba_sizes(config: ModelConfig | None) -> dict[str, int]:
    """Spell a config's sizes as args. Other heads or groups can give the same shapes."""
    with suppress(ConversionError):  # A job that needs the config says what is wrong with it.
        if (model := model_of(config)) and "mamba_B" in model.modules:
            heads, groups = map(model.known_size, ("mamba_heads", "mamba_groups"))
            return {
                "mamba_num_heads": heads,
                "mamba_head_dim": model.known_size("mamba_width") // heads,
                "mamba_num_groups": groups,
                "mamba_state_dim": model.known_size("mamba_states") // groups,
            }
    return {}


def is_hybrid(names: Iterable[str]) -> bool:
    """Whether these are a hybrid stack's, or those of a stack that was modelled on it."""
    return any(name.endswith(HYBRID_NORM) or "mixer.in_proj." in name for name in names)


def is_bridges_stack(names: Iterable[str]) -> bool:
    """Whether it is Megatron-Bridge's own stack, whose layers have Mamba beside attention."""
    return any(".mamba_mixer." in name for name in names)


def pattern_of(names: Iterable[str]) -> Pattern | None:
    """Read the pattern off the weights. None if any layer has no job of `_SYMBOLS`, or several."""
    names = list(names)
    if not is_hybrid(names):
        return None
    stacks: dict[int, dict[int, str]] = {}  # The main stack is -1.
    for key in map(parse, names):
        stack, layer, rest = -1, key.layer, key.rest
        if key.block.endswith("mtp") and (found := INNER_LAYER.fullmatch(rest)):
            stack, layer, rest = layer or 0, int(found[1]), found[2]
        elif layer is None or not key.block.endswith("decoder"):
            continue
        layers = stacks.setdefault(stack, {})
        layers[layer or 0] = layers.get(layer or 0, "") + _SYMBOLS.get(rest, "")
    main, *multi_token = [_text(stacks[stack]) for stack in sorted(stacks)] or [""]
    return Pattern([main], multi_token) if -1 in stacks and main and all(multi_token) else None


def _text(layers: Mapping[int, str]) -> str:
    symbols = [layers.get(layer, "") for layer in range(len(layers))]
    return "".join(symbols) if all(len(symbol) == 1 for symbol in symbols) else ""
