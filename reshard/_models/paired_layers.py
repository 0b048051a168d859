"""Megatron's hybrid stack with two layers for each of a model's: its attention, then its MLP."""

from collections.abc import Iterable

from reshard._core.box import Shape
from reshard._core.deferring import Regex
from reshard._models.name_maps import Match, NameMap

_PLAIN_NORM, _PAIRED_NORM = "decoder.final_layernorm.", "decoder.final_norm."
_LAYER = Regex(r"((?:language_model\.)?decoder\.layers\.)(0|[1-9][0-9]{0,8})\.(.+)")
_MULTI_TOKEN = Regex(
    r"((?:language_model\.)?mtp\.layers\.[0-9]+\.)"
    r"(?:mtp_model_layer|transformer_layer)\.(?:layers\.[01]\.)?(.+)"
)


class PairedNameMap(NameMap):
    """Reads and writes Megatron's usual names as such a stack has them."""

    def match(self, name: str, shape: Shape | None = None) -> Match | None:
        if found := _LAYER.fullmatch(name):
            name = f"{found[1]}{int(found[2]) // 2}.{found[3]}"
        elif found := _MULTI_TOKEN.fullmatch(name):
            name = f"{found[1]}mtp_model_layer.{found[2]}"
        return super().match(name.replace(_PAIRED_NORM, _PLAIN_NORM), shape)

    def name(self, match: Match) -> str:
        name = super().name(match)
        if found := _LAYER.fullmatch(name):
            return f"{found[1]}{2 * int(found[2]) + _place_in_pair(found[3])}.{found[3]}"
        if found := _MULTI_TOKEN.fullmatch(name):
            return f"{found[1]}mtp_model_layer.layers.{_place_in_pair(found[2])}.{found[2]}"
        return name.replace(_PLAIN_NORM, _PAIRED_NORM)


def are_paired(names: Iterable[str]) -> bool:
    """Whether attention is only in even layers and MLPs only in odd ones, and not by chance."""
    places, has_own_norm = set[int](), False
    for name in names:
        has_own_norm |= _PAIRED_NORM in name
        if found := _LAYER.fullmatch(name):
            if int(found[2]) % 2 != (place := _place_in_pair(found[3])):
                return False
            places.add(place)
    return has_own_norm or len(places) == 2


def _place_in_pair(name_in_layer: str) -> int:
    return int(name_in_layer.startswith(("mlp.", "pre_mlp_layernorm.")))
