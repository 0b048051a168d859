"""The layer within a multi-token layer, which releases from 0.17 on call `mtp_model_layer`.

torch_dist keeps its old name in the keys. A hybrid's stack of layers only ever had the new one.
"""

from collections.abc import Iterable

from reshard._core.checkpoint import Checkpoint
from reshard._core.deferring import Regex
from reshard._core.facts import ModelConfig
from reshard._edits.renaming import parameter_names, rename_weights
from reshard._formats.contract import Target
from reshard._formats.megatron.mixers import has_delta_net
from reshard._models.model import settings_of

TRAIT = "multi_token_module"
OLD_NAME, _NEW_NAME = "transformer_layer", "mtp_model_layer"
_COUNTS = "num_nextn_predict_layers", "mtp_num_hidden_layers"
_MODULE = Regex(
    r"((?:.*\.)?mtp\.layers\.\d+\.)(transformer_layer|mtp_model_layer)(\.(?!layers\.).+)"
)


def count_in(names: Iterable[str]) -> int | None:
    return sum(name.endswith(".eh_proj.weight") for name in names) or None


def are_missing(names: Iterable[str], config: ModelConfig | None) -> bool:
    """Whether the config counts some and there is none, as after a save by transformers."""
    return count_in(names) is None and any(map(settings_of(config).get, _COUNTS))


def module_in(names: Iterable[str]) -> str | None:
    return next((found[2] for found in map(_MODULE.fullmatch, names) if found), None)


def with_module(checkpoint: Checkpoint, module: str) -> Checkpoint:
    matches = filter(None, map(_MODULE.fullmatch, parameter_names(checkpoint)))
    renamed = {found[0]: found[1] + module + found[3] for found in matches if found[2] != module}
    return rename_weights(checkpoint, renamed) if renamed else checkpoint


def named_for_rank_files(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Take the name that --like has, or else one that the releases of --for load."""
    if (own := module_in(checkpoint.entries)) is None:
        return checkpoint
    is_as_saved = target.has_format_of(checkpoint) and not checkpoint.model.given_naming
    if not is_as_saved and has_delta_net(checkpoint.entries):
        own = _NEW_NAME  # Only one release has both the gated delta net and the old name.
    like = module_in(target.like.entries) if target.like else None
    return with_module(checkpoint, like or target.consumers.choose(TRAIT, own))
