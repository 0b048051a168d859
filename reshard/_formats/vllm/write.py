"""Cutting the weights as the server does, and listing each rank's files."""

from collections.abc import Sequence

from reshard._containers.safetensors import safetensors_file
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import ConversionError
from reshard._core.grouping import groups_within
from reshard._formats.common.side_tensors import drop_other_values
from reshard._formats.contract import Target, Written
from reshard._formats.vllm.files import file_name
from reshard._layout.blocks import Block, Layout, local_entries
from reshard._layout.mesh import Mesh
from reshard._models.matching import MatchedWeights
from reshard._models.name_tables import layer_of, table_type
from reshard._models.parallel import match_for_layout, model_layout
from reshard._models.server_keys import ServedWeights


def place(checkpoint: Checkpoint, target: Target) -> Layout:
    """Cut by the model's own plan even for one rank, since the names must be the engine's."""
    mesh = _mesh(checkpoint, target)
    layout = model_layout(_weights(checkpoint, target), mesh._replace(pp=1), is_local=True)
    return _on_recorded_stages(layout, checkpoint, mesh) if mesh.pp > 1 else layout


def write(checkpoint: Checkpoint, target: Target) -> Written:
    if checkpoint.of_kind(Kind.OPTIMIZER):
        raise ConversionError("The format vllm holds only weights. Pass --state model.")
    checkpoint = drop_other_values(checkpoint, target.format, "vLLM's files")
    mesh, files = _mesh(checkpoint, target), []
    for number, local in enumerate(local_entries(checkpoint.tensors(), target.layout)):
        stage, rank = divmod(number, mesh.tp)
        groups = groups_within(target.max_shard_size, local, lambda entry: entry.tensor.nbytes)
        for part, group in enumerate(groups):
            name, tensors = (
                file_name(rank, part, stage, mesh.pp > 1),
                {e.name: e.tensor for e in group},
            )
            files.append(safetensors_file(name, tensors, {}, commits=number == 0))
    served = ServedWeights(_weights(checkpoint, target), is_staged=mesh.pp > 1)
    checkpoint = checkpoint.with_traits(
        name_table=served.tables_followed(),
        rank_files="by_stage" if mesh.pp > 1 else "by_rank",
        model_type=table_type(served.model),
        tp=mesh.tp,
        pp=mesh.pp,
    )
    return Written(files[::-1], checkpoint)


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
