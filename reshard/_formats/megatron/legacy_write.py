"""Writing the legacy format: a folder for each rank, with local layer and expert numbers."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from reshard._containers.pickles.inert import Ordered, Tensor
from reshard._containers.torch_save import torch_file
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Saved, Tree
from reshard._core.errors import ConversionError, some_of
from reshard._core.output import OutputFile, copied_file
from reshard._formats.contract import Target, Written
from reshard._formats.megatron.args import Numbering
from reshard._formats.megatron.keys import EMBEDDING, OUTPUT, Key, parse
from reshard._formats.megatron.origin import origin_of
from reshard._formats.megatron.plan import Plan, common_state, planned
from reshard._formats.megatron.ranks import MODEL_FILE, Rank, saving_ranks
from reshard._layout.blocks import join_boxes


def write(checkpoint: Checkpoint, target: Target) -> Written:
    model = origin_of(target.like) or origin_of(checkpoint)
    splits_latent = model.splits_latent if model else None
    if splits_latent is None:  # Only the local layer spec cuts them, and has this norm apart.
        splits_latent = any(name.endswith(".kv_layernorm.weight") for name in checkpoint.entries)
    plan = planned(checkpoint, target, splits_latent, is_dist=False)
    if plan.model and plan.model.expert_style == "old-grouped":
        raise ConversionError(
            "reshard reads the old grouped GEMM's weight1 and weight2, but writes experts one by "
            "one. Convert --to megatron, which any expert layer loads."
        )
    weights = [(parse(w.name), w) for w in plan.checkpoint.of_kind(Kind.WEIGHT)]
    if plan.mesh.tp > 1 and (unknown := [w.name for key, w in weights if not plan.cuts.of(key)]):
        raise ConversionError(
            f"It is not known how Megatron's ranks share {some_of(unknown)}. Leave that out with "
            "--exclude, or write --to torch with a --layout."
        )
    chunks: list[list[tuple[Key, Entry]]] = [[] for _ in plan.stages]
    for key, weight in weights:
        chunks[plan.chunk_of(key)].append((key, weight))
    if plan.mesh.pp > 1:
        chunks[-1] += _copies_for_last_stage(plan)
    common = common_state(plan, is_dist=False)
    if _has_gaps([key for key, _ in weights], plan):
        common = Numbering(plan.stages, plan.experts // plan.mesh.ep).added_to(common)
    files = [
        file
        for rank in dict.fromkeys(saving_ranks(plan.mesh, plan.expert_tp))
        for file in _rank_files(rank, chunks, common, plan)
    ]
    return Written([*files, plan.tracker], plan.checkpoint, plan.folder)


def _has_gaps(keys: list[Key], plan: Plan) -> bool:
    """Whether any layer or expert before the last is missing."""
    layers: dict[str, set[int]] = {}
    experts: dict[tuple[str, int | None], set[int]] = {}
    for key in keys:
        if key.block.endswith("decoder") and key.layer is not None:
            layers.setdefault(key.block, set()).add(key.layer)
        if key.expert is not None:
            experts.setdefault((key.block, key.layer), set()).add(key.expert)
    return any(len(own) <= max(own) for own in layers.values()) or any(
        len(own) < plan.experts for own in experts.values()
    )


def _copies_for_last_stage(plan: Plan) -> Iterator[tuple[Key, Entry]]:
    """A tied output layer and multi-token layers each need the embedding there."""
    entries = plan.checkpoint.entries
    if EMBEDDING in entries:
        has_head = any(name.startswith((OUTPUT, "score.")) for name in entries)
        config = plan.checkpoint.config.values if plan.checkpoint.config else {}
        is_tied = config.get("tie_word_embeddings") or (plan.origin and plan.origin.args.is_tied)
        if not has_head and (is_tied or not (config or OUTPUT in plan.checkpoint.log.dropped)):
            yield parse(OUTPUT), entries[EMBEDDING]
        if any(parse(name).is_mtp for name in entries):
            yield parse(EMBEDDING), entries[EMBEDDING]


def _rank_files(
    rank: Rank, chunks: list[list[tuple[Key, Entry]]], common: dict[Any, Any], plan: Plan
) -> Iterator[OutputFile]:
    mesh, own = plan.mesh, rank.folder(plan.mesh)
    root, first_layers = dict(common), list(accumulate(plan.stages, initial=0))
    for local in range(mesh.vpp):
        chunk = local * mesh.pp + rank.stage
        state = Ordered(_local_tensors(rank, chunks[chunk], first_layers[chunk], plan))
        root["model" if mesh.vpp == 1 else f"model{local}"] = state
    for _, _, content, _, place, *_ in plan.checkpoint.entries.values():
        if place is None or place.folder != own:
            continue
        if isinstance(content, Saved):
            yield copied_file(
                f"{plan.folder}/{own}/{place.key}", content.span.file, content.span.length
            )
        elif isinstance(content, Tree) and place.path:
            (root[place.path[0]] if len(place.path) > 1 else root)[place.path[-1]] = content.root
    yield torch_file(f"{plan.folder}/{own}/{MODEL_FILE}", root)


def _local_tensors(
    rank: Rank, weights: list[tuple[Key, Entry]], first_layer: int, plan: Plan
) -> Iterator[tuple[str, Tensor]]:
    is_grouped = plan.model is not None and plan.model.expert_style == "grouped"
    for key, weight in weights:
        if plan.expert_rank(key) not in (None, rank.expert):
            continue
        cut, ranks = plan.cut_of(parse(weight.name))
        boxes = cut.boxes(weight.tensor.shape, ranks, rank.tensor % ranks)
        if key.block.endswith("decoder") and key.layer is not None:
            key = key._replace(layer=key.layer - first_layer)
        if key.expert is not None:
            key = key._replace(expert=key.expert % (plan.experts // plan.mesh.ep))
        tensor = join_boxes(weight.tensor, boxes) if ranks > 1 else weight.tensor
        yield (
            key.grouped() if key.experts and is_grouped else key.spelled(),
            Tensor(tensor, name=weight.name),
        )
