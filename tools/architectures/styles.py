"""How each of transformers' parallel styles cuts a module's parameters."""

from transformers.distributed import expert_parallel, tensor_parallel
from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES

from tools.architectures.encoding import Json


def parallel_styles() -> dict[str, Json]:
    return {name: _cut(style) for name, style in sorted(ALL_PARALLEL_STYLES.items())}


def _cut(style: tensor_parallel.TensorParallelLayer) -> Json:
    """Give the fields of `Style` in reshard/_architectures/plans.py. None cuts nothing."""
    match style:
        case tensor_parallel.UnitColwiseParallel():
            return {"axis": -2, "by_heads": True}
        case tensor_parallel.UnitRowwiseParallel():
            return {"axis": -1, "cuts_bias": False, "by_heads": True}
        case tensor_parallel.ColwiseParallel():
            return {"axis": -2}
        case tensor_parallel.RowwiseParallel():
            return {"axis": -1, "cuts_bias": False}
        case tensor_parallel.PackedColwiseParallel():
            return {"axis": -2, "parts": style.split_factor}
        case tensor_parallel.PackedRowwiseParallel():
            return {"axis": -1, "cuts_bias": False, "parts": style.split_factor}
        case tensor_parallel.EmbeddingParallel():
            return {"axis": style.shard_dim}
        case expert_parallel.MoEParamShard():
            return {"axis": style.placement.dim}
    bases = tensor_parallel.TensorParallelLayer, expert_parallel.ExpertParallelLayer
    if all(type(style).shard_param is not base.shard_param for base in bases):
        raise NotImplementedError(f"Say here how {type(style).__name__} cuts a parameter.")
    return None
