"""Tensors that a framework makes for itself, and that are no part of the model."""

from reshard._core.deferring import Regex
from reshard._models.name_maps import NameMap

_COMPUTED = Regex(r"(.*\.)?(inv_freq|rope\.freqs|freqs_cis|cos_cached|sin_cached|cos_sin_cache)")
_ATTENTION_SCALE = Regex(r".*\.(attn|mla_attn)\._(q|k|v|prob)_scale")


def is_buffer(name: str, name_map: NameMap | None) -> bool:
    if _COMPUTED.fullmatch(name) or is_attention_scale(name):
        return True
    return name_map is not None and is_extra(name, name_map)


def is_attention_scale(name: str) -> bool:
    return _ATTENTION_SCALE.fullmatch(name) is not None


def is_extra(name: str, name_map: NameMap) -> bool:
    """Whether a name ends as one of the tensors that some release of a server adds."""
    from reshard._models.name_tables import all_changes

    if not name_map.naming.has_name_tables:
        return False
    extras = (extra for change in all_changes(name_map.model) for extra in change.extras)
    return last_word(name) in map(last_word, extras) and name_map.match(name) is None


def last_word(name: str) -> str:
    return name.rpartition(".")[2]
