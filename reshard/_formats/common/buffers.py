"""Telling a model's buffers from its parameters, for formats that store them differently."""

from reshard._architectures.live_models import as_live_model, listed_buffers
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE, needs_scale

_USUAL = Regex(
    r"(.*\.)?(running_(mean|var)|inv_freq|freqs_cis|final_logits_bias|expert_bias(_E)?"
    r"|(?<!statics\.)e_score_correction_bias)"
)


def buffer_names(checkpoint: Checkpoint) -> set[str]:
    weights, origins = checkpoint.of_kind(Kind.WEIGHT), checkpoint.log.origins
    if (recorded := checkpoint.model.buffers) is not None:
        return {w.name for w in weights if origins.get(w.name, (w.name,))[0] in recorded}
    trained, cut = checkpoint.attached(), [w for w in weights if len(w.shards) > 1]
    is_most_cut = 2 * len(cut) > len(weights) and any(len(w.tensor.shape) == 1 for w in cut)
    is_fsdp = is_most_cut and checkpoint.model.may_leave_buffers_whole
    live = as_live_model(checkpoint)
    listed = listed_buffers(live) if live else {}
    untrained = (weight for weight in weights if weight.name not in trained)
    return {w.name for w in untrained if listed.get(w.name, _is_like_buffer(w, is_fsdp))}


def _is_like_buffer(weight: Entry, is_fsdp: bool) -> bool:
    shape, dtype = weight.tensor.shape, weight.tensor.dtype
    if not shape or not (dtype in CASTABLE or needs_scale(dtype)) or _USUAL.fullmatch(weight.name):
        return True
    return is_fsdp and len(weight.shards) == 1 and shape[0] > 1
