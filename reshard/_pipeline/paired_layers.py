"""Choosing between Megatron's two forms of a family with `paired_layers`."""

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError
from reshard._formats.registry import format_of
from reshard._models.matching import MatchedWeights
from reshard._models.name_maps import NameMap
from reshard._models.namings import NAMINGS
from reshard._models.paired_layers import PairedNameMap
from reshard._pipeline.goal import Goal

_PLAIN, _PAIRED = "plain", "paired"


def with_pairing(
    name_map: NameMap, source: MatchedWeights, like: MatchedWeights | None, goal: Goal
) -> NameMap:
    """Take the form of --like, or else that of a source in Megatron's names, or that of --for."""
    if not name_map.naming.has_paired_layers:
        return name_map
    is_paired = isinstance(source.name_map, PairedNameMap)
    if like is not None:
        is_other = isinstance(like.name_map, PairedNameMap) != is_paired
        has_settings = NAMINGS[format_of(source.checkpoint).naming].has_paired_layers
        if is_other and has_settings and goal.target:
            raise ConversionError(
                f"Of {source.checkpoint.folder} and {like.checkpoint.folder}, one has two layers "
                "for each of the other's, so the job's settings would not fit the result. Convert "
                "it with --to dcp --names keep first, and then that with --like."
            )
        return name_map
    if goal.target and not source.name_map.naming.has_paired_layers:
        is_paired = goal.target.consumers.choose("new_layer_form", _PLAIN) == _PAIRED
    return PairedNameMap(name_map.model, name_map.naming) if is_paired else name_map


def record_pairing(result: Checkpoint, name_map: NameMap) -> Checkpoint:
    """Let the summary say which trainers build this form."""
    if not (name_map.naming.has_paired_layers and name_map.model.family.file.paired_layers):
        return result
    return result.with_traits(layer_form=_PAIRED if isinstance(name_map, PairedNameMap) else _PLAIN)
