"""Putting the stages of one tensor rank together. They share nothing but tied modules."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reshard._core.errors import some_of
from reshard._core.shards import sole_shard
from reshard._formats.deepspeed.experts import require_expert_files
from reshard._formats.deepspeed.layer_files import LayerFiles
from reshard._formats.deepspeed.model_ranks import ModelRanks
from reshard._formats.deepspeed.model_states import Gathered, ModelStates, Module, Sharded
from reshard._formats.deepspeed.partitions import gather_partitions, has_partitions
from reshard._formats.deepspeed.pipeline_names import TIED, in_layer_order
from reshard._formats.deepspeed.samples import distance, rounds_to
from reshard._formats.deepspeed.unpartitioned import gather_unpartitioned

WEIGHT = ""
Tensors = dict[str, dict[str, Sharded]]
"""The slots of each weight, with the weight itself under `WEIGHT`."""


class TensorRank(NamedTuple):
    """All that one tensor rank holds, on all stages. A tied weight has only its first name."""

    tensors: Tensors
    gathered: Sequence[Gathered]
    warnings: Sequence[str]
    keyless: Sequence[str] = ()


def join_stages(ranks: ModelRanks, tensor_rank: int) -> TensorRank:
    stages = ranks.stages(tensor_rank)
    for states in stages:  # Only the very first rank records them.
        states.aliases = ranks.first.aliases | states.aliases
    layers = LayerFiles(ranks, tensor_rank)
    if ranks.has_layer_files and not has_partitions(ranks.first):
        layers.share_out()
    gathered = list(map(_gather, stages))
    if layers.keyless:
        gathered[-1] = layers.without_second_use(gathered[0], gathered[-1])
    module = layers.state_dict(gathered) if ranks.has_layer_files else {}
    held = []
    for states, own in zip(stages, gathered, strict=True):
        shaped = layers.with_shapes(own, module or states.module) if own.is_flat else own
        held.append(_tensors_of(states, shaped, ranks.tp))
    tensors, warnings = _unite(held, module, ranks.first)
    if ranks.has_layer_files or ranks.pp > 1:
        tensors = {name: tensors[name] for name in in_layer_order(tensors, module)}
    return TensorRank(tensors, gathered, [*layers.warnings, *warnings], layers.keyless)


def _gather(states: ModelStates) -> Gathered:
    require_expert_files(states)
    return gather_partitions(states) if has_partitions(states) else gather_unpartitioned(states)


def _unite(
    held: Sequence[Tensors], module: Module, first: ModelStates
) -> tuple[Tensors, list[str]]:
    """Take each weight from a stage that has it, and else from its layer file."""
    tensors: Tensors = {n: {WEIGHT: (own, sole_shard(at, own))} for n, (own, at) in module.items()}
    apart = []
    for name in dict.fromkeys(name for stage in held for name in stage):
        copies = [stage[name] for stage in held if name in stage]
        tensors[name], are_alike = _choose_copy(name, copies, module, first)
        if not are_alike:
            apart.append(name)
    warning = (
        f"The stages hold different values of {some_of(apart)}, which DeepSpeed keeps equal only "
        "if tied_weight_attr lists them. The result has one stage's."
    )
    return tensors, [warning] if apart else []


def _tensors_of(states: ModelStates, gathered: Gathered, tp: int) -> Tensors:
    """List a model-parallel rank's tensors, with the ranks of their shards counted globally."""
    stage, tensor_rank = divmod(states.model_rank, tp)

    def placed(own: Sharded) -> Sharded:
        if tp == 1 and not stage:
            return own
        start = stage * states.ranks
        return own[0], [s._replace(rank=(start + s.rank) * tp + tensor_rank) for s in own[1]]

    tensors = {n: {WEIGHT: placed(own)} for n, own in states.weights(gathered.masters).items()}
    for (name, slot), own in gathered.slots.items():
        tensors[name][slot] = placed(own)
    return tensors


def _choose_copy(
    name: str, held: Sequence[dict[str, Sharded]], module: Module, first: ModelStates
) -> tuple[dict[str, Sharded], bool]:
    """Take one stage's copy of a weight, and say whether the others are like it."""
    if len(held) == 1:
        return held[0], True
    if not name.startswith(TIED):
        reason = f"Several stages in {first.source.folder} hold the same layer."
        first.source_files.damage("stages", f"{reason} They may come from different saves.", name)
    reader, weights = first.source.reader, [own[WEIGHT][0] for own in held]
    if not any(distance(weights[0], other, reader) for other in weights[1:]):
        return {slot: _with_replicas(own, slot, held[1:]) for slot, own in held[0].items()}, True
    # A stage that saved the module ran its own forward, and so trained all of its weights.
    saved = module[name][0] if name in module else weights[0]
    is_saved = [rounds_to(weight, saved, reader) for weight in weights]
    return held[is_saved.index(max(is_saved))], False


def _with_replicas(own: Sharded, slot: str, others: Iterable[dict[str, Sharded]]) -> Sharded:
    copies = (shard for other in others if slot in other for shard in other[slot][1])
    return own[0], [*own[1], *(shard._replace(replica=True) for shard in copies)]
