"""Writing the legacy format: a folder for each rank, with local layer and expert numbers."""

from collections.abc import Collection, Iterator
from itertools import accumulate, filterfalse
from typing import Any

from reshard._containers.pickles.inert import Ordered, Tensor
from reshard._containers.torch_save import torch_file
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Saved, Tree
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, some_of
from reshard._core.output import OutputFile, copied_file
from reshard._formats.contract import Target, Written
from reshard._formats.megatron.args import Numbering
from reshard._formats.megatron.common_state import common_state
from reshard._formats.megatron.keys import Key, parse
from reshard._formats.megatron.local_norms import has_indexer, layer_spec_of
from reshard._formats.megatron.mixers import respelled, spelling_of
from reshard._formats.megatron.multi_token import named_for_rank_files
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.plan import Plan, is_named, make_plan
from reshard._formats.megatron.ranks import MODEL_FILE, Rank, saving_ranks
from reshard._formats.megatron.stacks import modules_with_state
from reshard._formats.megatron.tables import profile_table
from reshard._formats.megatron.trainer_write import with_step_files
from reshard._formats.megatron.traits import with_legacy_traits
from reshard._layout.blocks import join_boxes
from reshard._models.model import settings_of

_Weights = list[tuple[Key, Entry]]


def write(checkpoint: Checkpoint, target: Target) -> Written:
    if any(map(is_named, checkpoint.of_kind(Kind.OPTIMIZER))):
        raise ConversionError(
            "reshard writes optimizer state into rank files only as it found it there. Pass --to "
            f"megatron, which a job loads at any layout. {WEIGHTS_ALONE}"
        )
    checkpoint = named_for_rank_files(checkpoint, target)
    checkpoint = _with_convolutions_named(checkpoint, target)
    plan = make_plan(checkpoint, target, _splits_latent(checkpoint, target), is_dist=False)
    if plan.template and plan.template.expert_style == "old-grouped":
        raise ConversionError(
            "reshard reads the old grouped GEMM's weight1 and weight2, but writes experts one by "
            "one. Convert --to megatron, which any expert layer loads."
        )
    weights = [(parse(w.name), w) for w in plan.checkpoint.of_kind(Kind.WEIGHT)]
    _require_known_cuts(weights, plan)
    chunks: list[_Weights] = [[] for _ in plan.stages]
    for key, weight in weights:
        chunks[plan.chunk_of(key)].append((key, weight))
    if plan.mesh.pp > 1:
        chunks[-1] += _copies_for_last_stage(plan)
    # No release needs args here. A job checks its layout by them, but torch.load refuses them.
    makes_args, args = bool(target.consumers.releases), profile_table("legacy_args")
    common, plan = common_state(plan, args, _has_dense_layers(weights, plan), makes_args)
    if _has_gaps(weights, plan):
        common = Numbering(plan.stages, plan.experts // plan.mesh.ep).add_to(common)
    ranks = dict.fromkeys(saving_ranks(plan.mesh, plan.expert_tp))
    states = _extra_states(plan)
    files = [
        file for rank in ranks for file in _rank_files(rank, chunks, common, plan, states == "all")
    ]
    written = Written([*files, plan.tracker], with_legacy_traits(plan, common, states), plan.folder)
    return with_step_files(written, plan, target)


def _with_convolutions_named(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Take the names that --like has, or else those that the releases of --for load."""
    if (own := spelling_of(checkpoint.entries)) is None:
        return checkpoint
    like = spelling_of(target.like.entries) if target.like else None
    return respelled(checkpoint, like or target.consumers.choose("convolution", own))


def _require_known_cuts(weights: _Weights, plan: Plan) -> None:
    if plan.mesh.tp > 1 and (unknown := [w.name for key, w in weights if not plan.cuts.of(key)]):
        advice = "Describe" if plan.checkpoint.config else "Pass --config, describe"
        raise ConversionError(
            f"It is not known how Megatron's ranks share {some_of(unknown)}. {advice} that in a "
            "file for --family, leave it out with --exclude, or write --to torch with a --layout."
        )


def _has_dense_layers(weights: _Weights, plan: Plan) -> bool:
    own = (key for key, _ in weights if not plan.language.is_in_tower(key))
    return any(key.rest == "mlp.linear_fc2.weight" and not key.experts for key in own)


def _extra_states(plan: Plan) -> str | None:
    """Choose which extra states to write. The local layer spec's modules supply their own."""
    if layer_spec_of(plan.shapes, is_dist=False) != "transformer_engine":
        return None
    return plan.choose("extra_state", "filled")


def _splits_latent(checkpoint: Checkpoint, target: Target) -> bool:
    """Whether ranks share the down projections of latent attention."""
    template = (target.like or checkpoint).native(Origin)
    is_local = _has_local_latent_norm(checkpoint.entries)
    if template and template.splits_latent is not None:
        keeps_spec = is_local == _has_local_latent_norm(template.weight_shapes)
        return template.splits_latent if keeps_spec else is_local
    return is_local


def _has_local_latent_norm(names: Collection[str]) -> bool:
    """Only the local layer spec cuts the down projections, and has this norm apart."""
    return any(name.endswith(".kv_layernorm.weight") for name in names) and not has_indexer(names)


def _has_gaps(weights: _Weights, plan: Plan) -> bool:
    """Whether any layer or expert before the last is missing."""
    layers: dict[str, set[int]] = {}
    experts: dict[tuple[str, int | None], set[int]] = {}
    for key, _ in weights:
        if key.block == plan.language.decoder and key.layer is not None:
            layers.setdefault(key.block, set()).add(key.layer)
        if key.expert is not None:
            experts.setdefault((key.block, key.layer), set()).add(key.expert)
    lacks_layer = any(len(own) <= max(own) for own in layers.values())
    return lacks_layer or any(len(own) < plan.experts for own in experts.values())


def _copies_for_last_stage(plan: Plan) -> Iterator[tuple[Key, Entry]]:
    """Yield the embedding for a tied output layer, and again for multi-token layers."""
    entries, language = plan.checkpoint.entries, plan.language
    embedding, output = language.embedding, language.output
    if embedding in entries:
        heads = output, "score.", f"{language.root}score."
        has_head = any(name.startswith(heads) for name in entries)
        config = settings_of(plan.checkpoint.config)
        is_tied = config.get("tie_word_embeddings") or plan.args.is_tied
        if not has_head and (is_tied or not (config or output in plan.checkpoint.log.dropped)):
            yield parse(output), entries[embedding]
        if any(parse(name).block.endswith("mtp") for name in entries):
            yield parse(embedding), entries[embedding]


def _rank_files(
    rank: Rank, chunks: list[_Weights], common: dict[Any, Any], plan: Plan, has_all_states: bool
) -> Iterator[OutputFile]:
    mesh, own = plan.mesh, rank.folder(plan.mesh)
    folder = f"{plan.folder}/{own}"
    root, first_layers = dict(common), list(accumulate(plan.stages, initial=0))
    for local in range(mesh.vpp):
        chunk = local * mesh.pp + rank.stage
        state = Ordered(_local_tensors(rank, chunks[chunk], first_layers[chunk], plan))
        if has_all_states:
            names, linears = filterfalse(plan.cuts.is_borrowed, state), plan.cuts.users_linears
            modules = [module for name in names for module in modules_with_state(name, linears)]
            state.update({f"{module}._extra_state": None for module in modules})
        root["model" if mesh.vpp == 1 else f"model{local}"] = state
    for _, _, content, _, place, *_ in plan.checkpoint.entries.values():
        if place is None or place.folder != own:
            continue
        if isinstance(content, Saved):
            yield copied_file(f"{folder}/{place.key}", content.span.file, content.span.length)
        elif isinstance(content, Tree) and place.path:
            container = root[place.path[0]] if len(place.path) > 1 else root
            container[place.path[-1]] = content.root
    yield torch_file(f"{folder}/{MODEL_FILE}", root)


def _local_tensors(
    rank: Rank, weights: _Weights, first_layer: int, plan: Plan
) -> Iterator[tuple[str, Tensor]]:
    is_grouped = plan.template is not None and plan.template.expert_style == "grouped"
    for key, weight in weights:
        if plan.expert_rank(key) not in (None, rank.expert):
            continue
        cut, ranks = plan.cut_of(parse(weight.name))
        boxes = cut.boxes(weight.tensor.shape, ranks, rank.tensor % ranks)
        if key.block == plan.language.decoder and key.layer is not None:
            key = key._replace(layer=key.layer - first_layer)
        if key.expert is not None:
            key = key._replace(expert=key.expert % (plan.experts // plan.mesh.ep))
        tensor = join_boxes(weight.tensor, boxes) if ranks > 1 else weight.tensor
        name = key.grouped() if key.experts and is_grouped else key.to_name()
        yield name, Tensor(tensor, name=weight.name)
