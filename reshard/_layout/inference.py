"""The parallel sizes that a checkpoint's cuts suggest, where it records none."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import filterfalse, groupby
from math import ceil

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.shards import ranks_of
from reshard._layout.mesh import Mesh

_LAYER = Regex(r"(.*?(?:layers?|blocks?|\bh)\.)(\d{1,9})\.")
_EXPERT = Regex(r"experts\.(?:(\d{1,9})\.|\w+\.(?:weight|bias)(\d{1,9})$)")
_NO_DIGITS = str.maketrans("", "", "0123456789")
_ROUTED = Regex(r"(?<!shared_)experts\.")


def infer_mesh(checkpoint: Checkpoint, is_transposed: bool) -> Mesh:
    """Infer the sizes: only tensor parallelism cuts columns, and only FSDP cuts a norm."""
    weights = [weight for weight in checkpoint.of_kind(Kind.WEIGHT) if weight.shards]
    # The first weight of each shape and role: a square q_proj is cut otherwise than o_proj.
    samples = {(w.tensor.shape, w.name.translate(_NO_DIGITS)): w for w in weights[::-1]}.values()
    plain = list(filterfalse(_is_stack, samples)) or samples
    tp = _most_cuts((weight for weight in plain if len(weight.tensor.shape) == 2), 1)
    norms = [w for w in weights[:200] if _is_plain_norm(w, checkpoint)]
    is_fsdp = _most_cuts(norms, 0) > 1 if norms else not is_transposed or tp == 1
    fsdp = max(_most_cuts(plain, 0) // tp, 1) if is_fsdp else 1
    ep = max(
        ceil(_most_cuts(filter(_is_stack, samples), 0) / fsdp),
        _count_groups(_holders_of_experts(weights), is_cut=tp * fsdp > 1),
    )
    pp = _count_groups(_holders_of_layers(weights), is_cut=tp * fsdp * ep > 1)
    if any(shard.flat is not None for weight in samples for shard in weight.shards):
        fsdp = max(checkpoint.source.ranks // (tp * pp), 1)
    return Mesh(tp=tp, pp=pp, ep=ep, fsdp=fsdp)


def _is_stack(weight: Entry) -> bool:
    """Whether its first axis counts a layer's experts."""
    if len(weight.tensor.shape) == 3 and "moe" in weight.name:
        return True
    return bool(_ROUTED.search(weight.name)) and not _EXPERT.search(weight.name)


def _is_plain_norm(weight: Entry, checkpoint: Checkpoint) -> bool:
    """Tensor ranks do share Mamba's gated norm, which has A_log beside it."""
    is_gated = weight.name.removesuffix("norm.weight") + "A_log" in checkpoint.entries
    return len(weight.tensor.shape) == 1 and "norm" in weight.name and not is_gated


def _most_cuts(entries: Iterable[Entry], axis: int) -> int:
    starts = ({s.box.offset[axis : axis + 1] for s in e.shards if s.box.volume} for e in entries)
    return max([1, *map(len, starts)])


def _holders_of_layers(weights: Iterable[Entry]) -> list[list[int]]:
    """List the ranks of each layer's shards, in the list of layers that spans the most ranks."""
    lists: defaultdict[str, dict[int, list[int]]] = defaultdict(dict)
    for weight in weights:
        if found := _LAYER.match(weight.name):
            ranks = lists[found[1]].setdefault(int(found[2]), [])
            ranks += ranks_of(weight.shards)
    # A vision tower numbers its layers too, and lies on one stage.
    layers = max(lists.values(), key=lambda own: len(set().union(*own.values())), default={})
    return [layers[number] for number in sorted(layers)]


def _holders_of_experts(weights: Iterable[Entry]) -> list[list[int]]:
    """List the ranks of each expert's shards, in the first layer that has experts."""
    experts: dict[int, list[int]] = {}
    first = None
    for weight in weights:
        if found := _EXPERT.search(weight.name):
            first = first or weight.name[: found.start()]
            if weight.name.startswith(first):
                ranks = experts.setdefault(int(found[1] or found[2]), [])
                ranks += ranks_of(weight.shards)
    return [experts[number] for number in sorted(experts)]


def _count_groups(holders: Sequence[Sequence[int]], is_cut: bool) -> int:
    """Count the groups, sharing no rank with each other, into which layers or experts fall.

    A save deals whole tensors out among their replicas. So where nothing is cut, groups count
    only if dealing would not make them: each layer or expert has several weights, all on one rank,
    or each group is a run of several neighbours.
    """
    groups: list[set[int]] = []
    for ranks in map(set, holders):
        met = [group for group in groups if not group.isdisjoint(ranks)]
        groups = [group for group in groups if group.isdisjoint(ranks)] + [ranks.union(*met)]
    if is_cut or all(len(ranks) > len(set(ranks)) == 1 for ranks in holders):
        return max(len(groups), 1)
    group_of = {rank: number for number, group in enumerate(groups) for rank in group}
    runs = [len(list(run)) for _, run in groupby(group_of[ranks[0]] for ranks in holders)]
    return len(groups) if len(runs) == len(groups) and min(runs) > 1 else 1
