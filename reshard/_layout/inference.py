"""The parallel sizes that a checkpoint's cuts suggest, where it records none."""

import re
from collections.abc import Iterable

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._layout.mesh import Mesh

_LAYER = re.compile(r"(?:layers|blocks|\bh)\.(\d{1,9})\.(?:.*experts\.(\d{1,9})\.)?")


def infer_mesh(checkpoint: Checkpoint, is_transposed: bool) -> Mesh:
    """Infer the sizes: only tensor parallelism cuts columns, and only FSDP cuts a norm."""
    weights = [weight for weight in checkpoint.of_kind(Kind.WEIGHT) if weight.shards]
    # The first weight of each shape.
    samples = {weight.tensor.shape: weight for weight in reversed(weights)}.values()
    tp = _most_cuts((weight for weight in samples if len(weight.tensor.shape) == 2), 1)
    norms = [w for w in weights[:200] if _is_plain_norm(w, checkpoint)]
    is_fsdp = _most_cuts(norms, 0) > 1 if norms else not is_transposed or tp == 1
    fsdp = max(_most_cuts(samples, 0) // tp, 1) if is_fsdp else 1
    # Whole tensors are dealt to ranks at will, which says nothing.
    pp, ep = _stages_and_expert_groups(weights) if tp * fsdp > 1 else (1, 1)
    if any(shard.flat is not None for weight in samples for shard in weight.shards):
        fsdp = max(checkpoint.source.ranks // (tp * pp), 1)
    return Mesh(tp=tp, pp=pp, ep=ep, fsdp=fsdp)


def _is_plain_norm(weight: Entry, checkpoint: Checkpoint) -> bool:
    """Tensor ranks do share Mamba's gated norm, which has A_log beside it."""
    is_gated = weight.name.removesuffix("norm.weight") + "A_log" in checkpoint.entries
    return len(weight.tensor.shape) == 1 and "norm" in weight.name and not is_gated


def _most_cuts(entries: Iterable[Entry], axis: int) -> int:
    starts = ({s.box.offset[axis : axis + 1] for s in e.shards if s.box.volume} for e in entries)
    return max([1, *map(len, starts)])


def _stages_and_expert_groups(weights: Iterable[Entry]) -> tuple[int, int]:
    layers: dict[str, set[int]] = {}
    experts: dict[str, set[int]] = {}
    first_with_experts = None
    for weight in weights:
        if (found := _LAYER.search(weight.name)) is None:
            continue
        (layer, expert), ranks = found.groups(), [shard.rank for shard in weight.shards]
        layers.setdefault(layer, set()).update(ranks)
        if expert and first_with_experts in (None, layer):
            first_with_experts = layer
            experts.setdefault(expert, set()).update(ranks)
    return _count_apart(layers.values()), _count_apart(experts.values())


def _count_apart(holders: Iterable[set[int]]) -> int:
    """Count the groups, sharing no rank with each other, into which the sets of ranks fall."""
    groups: list[set[int]] = []
    for ranks in holders:
        met = [group for group in groups if not group.isdisjoint(ranks)]
        groups = [group for group in groups if group.isdisjoint(ranks)] + [ranks.union(*met)]
    return max(len(groups), 1)
