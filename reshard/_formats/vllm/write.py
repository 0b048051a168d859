"""Cutting the weights as the server does, and listing each rank's files."""

from collections.abc import Sequence

from reshard._containers.safetensors import safetensors_file
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import ConversionError
from reshard._core.grouping import groups_within
from reshard._formats.common.side_tensors import drop_other_values
from reshard._formats.contract import Target, Written
from reshard._formats.vllm.files import file_name
from reshard._formats.vllm.fused_cuts import cut_as_one, header_for, tables_cutting_so, with_cuts
from reshard._formats.vllm.shared_slot import with_shared_in_slot
from reshard._formats.vllm.summed_biases import with_zeros
from reshard._layout.blocks import Block, Layout, local_entries
from reshard._layout.limits import require_shareable
from reshard._layout.mesh import Mesh
from reshard._models.matching import MatchedWeights
from reshard._models.name_tables import layer_of, table_type
from reshard._models.parallel import match_for_layout, model_layout
from reshard._models.server_classes import class_fault, rare_classes
from reshard._models.server_keys import ServedWeights


def place(checkpoint: Checkpoint, target: Target) -> Layout:
    """Cut by the model's own plan even for one rank, since the names must be the engine's."""
    mesh, weights = _mesh(checkpoint, target), _weights(checkpoint, target)
    _require_heads_for_each_rank(weights, mesh.tp)
    layout = model_layout(weights, mesh._replace(pp=1), is_local=True)
    layout = with_cuts(layout, cut_as_one(weights, target, mesh.tp))
    return _on_recorded_stages(layout, checkpoint, mesh) if mesh.pp > 1 else layout


def write(checkpoint: Checkpoint, target: Target) -> Written:
    if checkpoint.of_kind(Kind.OPTIMIZER):
        raise ConversionError("The format vllm holds only weights. Pass --state model.")
    checkpoint = drop_other_values(checkpoint, target.format, "vLLM's files")
    mesh, files = _mesh(checkpoint, target), []
    served = ServedWeights(_weights(checkpoint, target), is_staged=mesh.pp > 1)
    if fault := class_fault(served.weights):
        if releases := target.consumers.releases:
            raise ConversionError(f"{releases[0]} would not load the result. {fault}")
        checkpoint = checkpoint.warn(f"A server would not load the result. {fault}")
    by_rank, shared_experts = _local_entries(checkpoint, target, served.weights)
    rank_files = "by_rank" if mesh.pp == 1 else "by_stage"
    if mesh.pp > 1 and _keeps(checkpoint, target, "rank_files", "numbered_on"):
        rank_files = "numbered_on"
    header = header_for(served.weights, target)
    for number, local in enumerate(with_zeros(by_rank, served.weights, mesh.tp)):
        stage, rank = divmod(number, mesh.tp) if rank_files == "by_stage" else (0, number)
        groups = groups_within(target.max_shard_size, local, lambda entry: entry.tensor.nbytes)
        for part, group in enumerate(groups):
            name = file_name(rank, part, stage, rank_files == "by_stage")
            tensors = {entry.name: entry.tensor for entry in group}
            files.append(safetensors_file(name, tensors, header, commits=number == 0))
    tables = [] if fault else served.tables_followed()
    apart = "apart" if mesh.tp == 1 else "apart_and_cut"
    checkpoint = checkpoint.with_traits(
        projections=apart if _has_projections_apart(served.weights) else "fused",
        shared_experts=shared_experts,
        name_table=tables_cutting_so(tables, served.weights, target, mesh.tp),
        rank_files=rank_files,
        attention="latent" if "kv_up" in served.all_features else "plain",
        rare_class=rare_classes(served.model),
        model_type=table_type(served.model),
        tp=mesh.tp,
        pp=mesh.pp,
    )
    return Written(files[::-1], checkpoint)


def _require_heads_for_each_rank(weights: MatchedWeights, ranks: int) -> None:
    """A server repeats key/value heads only within a fused projection."""
    if _has_projections_apart(weights):
        require_shareable("--tp", ranks, [weights.name_map.model.shared("kv_heads")])


def _has_projections_apart(weights: MatchedWeights) -> bool:
    return any(match.rule.modules == ("k",) for match in weights.matches.values())


def _local_entries(
    checkpoint: Checkpoint, target: Target, weights: MatchedWeights
) -> tuple[list[list[Entry]], str]:
    """List each rank's tensors, and say where the shared experts are among them."""
    by_rank = local_entries(checkpoint.tensors(), target.layout)
    if not any("shared_down" in modules for modules in weights.modules.values()):
        return by_rank, "none"
    if _keeps(checkpoint, target, "shared_experts", "in_slot"):
        joined = [own for local in by_rank if (own := with_shared_in_slot(local, weights.name_map))]
        if len(joined) == len(by_rank):
            return joined, "in_slot"
    return by_rank, "apart"


def _keeps(checkpoint: Checkpoint, target: Target, trait: str, value: str) -> bool:
    """Whether the template or else the source has a form, and each named release knows it."""
    accepted = (release.profile.accepts.get(trait, ()) for release in target.consumers.releases)
    recorded = (target.like or checkpoint).log.traits.get(trait, ())
    return all(value in values for values in (recorded, *accepted))


def _weights(checkpoint: Checkpoint, target: Target) -> MatchedWeights:
    asked = f"The format {target.format.name}"
    return match_for_layout(checkpoint, asked, target.format.naming, takes_any_naming=False)


def _mesh(checkpoint: Checkpoint, target: Target) -> Mesh:
    if target.mesh or not target.keeps_containers(checkpoint):
        return target.mesh or Mesh()
    recorded = target.like or checkpoint
    return recorded.native(Mesh) or Mesh(tp=recorded.source.ranks)


def _on_recorded_stages(layout: Layout, checkpoint: Checkpoint, mesh: Mesh) -> Layout:
    """Keep each tensor on the stages that had it. A new one goes with the rest of its layer."""
    by_layer: dict[int | None, set[int]] = {}
    for entry in checkpoint.tensors():
        by_layer.setdefault(layer_of(entry.name), set()).update(_stages(entry, mesh))

    def blocks(entry: Entry) -> Sequence[Block]:
        stages = sorted(_stages(entry, mesh) or by_layer[layer_of(entry.name)])
        return [
            block._replace(ranks=tuple(s * mesh.tp + rank for s in stages for rank in block.ranks))
            for block in layout.blocks(entry)
        ]

    return Layout(mesh.pp * mesh.tp, blocks)


def _stages(entry: Entry, mesh: Mesh) -> set[int]:
    return {shard.rank // mesh.tp for shard in entry.shards}
