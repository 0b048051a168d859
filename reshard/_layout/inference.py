"""The parallel sizes that a checkpoint's cuts suggest, where it records none."""

import re

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._layout.mesh import Mesh

_LAYER = re.compile(r"(?:layers|blocks|\bh)\.(\d{1,9})\.(?:.*experts\.(\d{1,9})\.)?")


def infer_mesh(checkpoint: Checkpoint, is_transposed: bool) -> Mesh:
    """Only tensor parallelism cuts columns, and only FSDP cuts a norm."""
    weights = [weight for weight in checkpoint.of_kind(Kind.WEIGHT) if weight.shards]
    layers: dict[str, set[int]] = {}
    experts: dict[str, set[int]] = {}
    samples: dict[tuple[int, ...], Entry] = {}
    first_with_experts = None
    for weight in weights:
        samples.setdefault(weight.tensor.shape, weight)
        if (found := _LAYER.search(weight.name)) is None:
            continue
        layers.setdefault(found[1], set()).update([shard.rank for shard in weight.shards])
        if found[2] and found[1] == (first_with_experts := first_with_experts or found[1]):
            experts.setdefault(found[2], set()).update(shard.rank for shard in weight.shards)
    tp = max((_cuts(w, 1) for w in samples.values() if len(w.tensor.shape) == 2), default=1)
    norms = [w for w in weights[:200] if len(w.tensor.shape) == 1 and "norm" in w.name]
    rows = max((_cuts(w, 0) for w in samples.values() if w.tensor.shape), default=1)
    is_fsdp = any(_cuts(norm, 0) > 1 for norm in norms) if norms else not is_transposed or tp == 1
    fsdp = max(rows // tp, 1) if is_fsdp else 1
    is_flat = any(shard.flat is not None for weight in samples.values() for shard in weight.shards)
    are_cut = tp * fsdp > 1  # Whole tensors are dealt to ranks at will, which says nothing.
    pp, ep = (_apart(list(ranks.values())) if are_cut else 1 for ranks in (layers, experts))
    return Mesh(
        tp=tp, pp=pp, ep=ep, fsdp=max(checkpoint.source.ranks // (tp * pp), 1) if is_flat else fsdp
    )


def _cuts(entry: Entry, axis: int) -> int:
    return (
        len({shard.box.offset[axis : axis + 1] for shard in entry.shards if shard.box.volume}) or 1
    )


def _apart(holders: list[set[int]]) -> int:
    """Into how many groups that share no rank they fall."""
    groups: list[set[int]] = []
    for ranks in holders:
        met = [group for group in groups if not group.isdisjoint(ranks)]
        groups = [group for group in groups if group.isdisjoint(ranks)] + [ranks.union(*met)]
    return max(len(groups), 1)
