"""Telling a model's buffers from its parameters, for formats that store them differently."""

import re

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import CASTABLE, needs_scale

_USUAL = re.compile(
    r"(.*\.)?(running_(mean|var)|inv_freq|freqs_cis|final_logits_bias|expert_bias"
    r"|(?<!statics\.)e_score_correction_bias)"
)


def buffer_names(checkpoint: Checkpoint) -> set[str]:
    trained, weights = checkpoint.attached(), checkpoint.of_kind(Kind.WEIGHT)
    if (recorded := checkpoint.model.buffers) is not None:
        return {
            w.name for w in weights if checkpoint.log.origins.get(w.name, (w.name,))[0] in recorded
        }
    is_fsdp = checkpoint.model.may_leave_buffers_whole and 2 * sum(
        len(w.shards) > 1 for w in weights
    ) > len(weights)
    is_fsdp = is_fsdp and any(len(w.shards) > 1 and len(w.tensor.shape) == 1 for w in weights)
    return {
        name
        for name, _, _, shards, *_ in weights
        if name not in trained
        if not (tensor := checkpoint.entries[name].tensor).shape
        or not (tensor.dtype in CASTABLE or needs_scale(tensor.dtype))
        or _USUAL.fullmatch(name)
        or (is_fsdp and len(shards) == 1 and tensor.shape[0] > 1)
    }
