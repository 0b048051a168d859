"""Tensor, pipeline and expert parallelism of a known model, as boxes of its stored tensors."""

from collections.abc import Iterator, Sequence

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.errors import ConversionError, some_of
from reshard._edits.companions import uncuttable
from reshard._edits.quantization import SCALES, scale_tensors
from reshard._layout.blocks import Layout, grid_layout, is_cut_by_fsdp
from reshard._layout.grids import Grid, Placement, Split
from reshard._layout.limits import Shared, require_shareable
from reshard._layout.mesh import Mesh
from reshard._layout.stages import chunk_sizes
from reshard._models.foreign_names import without_wrappers
from reshard._models.matching import MatchedWeights, match_weights
from reshard._models.model import DESCRIBE_IT, Model, model_of, why_unknown
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_rules import Order
from reshard._models.packing import part_lengths, section_lengths


def match_for_layout(
    checkpoint: Checkpoint, asked: str, naming: str, takes_any_naming: bool
) -> MatchedWeights:
    """Match the weights that are to be cut, or refuse. `asked` names what needs the cuts."""
    other_way = ", or describe the cuts with --layout" if takes_any_naming else ""
    model = model_of(checkpoint.config)
    if model is None:
        advice = f"Pass --config{other_way}."
        if checkpoint.config is not None:
            way = "`reshard merge` takes any model"
            if takes_any_naming:
                way = f"Use --fsdp{other_way}, to do without one"
            advice = f"{DESCRIBE_IT}. {way}."
        raise ConversionError(
            f"{asked} needs a known architecture, but {why_unknown(checkpoint.config)}. {advice}"
        )
    weights = match_weights(checkpoint, model)
    if weights is None or not (takes_any_naming or weights.name_map.naming.name == naming):
        can_be_named = weights or match_weights(without_wrappers(checkpoint), model)
        advice = f"Pass --names {naming}" if can_be_named else "Rename them with --rules"
        raise ConversionError(
            f"{asked} needs {'known' if takes_any_naming else 'its own'} names for the weights of "
            f"the {model}, not {some_of(checkpoint.weight_shapes())}. {advice}{other_way}."
        )
    weights.require_fitting_config()
    return weights


def model_layout(weights: MatchedWeights, mesh: Mesh, is_local: bool) -> Layout:
    """Place the weights. `is_local`: a rank's file is loaded as it is, so all cuts must fit."""
    model = weights.name_map.model
    require_possible(weights, mesh, is_local)
    sizes = chunk_sizes(model.layers, mesh)
    chunks = [chunk for chunk, size in enumerate(sizes) for _ in range(size)]
    grid = Grid(tuple((axis, getattr(mesh, axis)) for axis in ("pp", "ep", "fsdp", "tp")))

    whole_experts = weights.name_map.naming.keeps_experts_whole and any(
        match.expert is not None and len(match.rule.modules) > 1 and match.rule.order is Order.WHOLE
        for match in weights.matches.values()
    )

    owners = {part: name for name, own in weights.packed.items() for part in own.parts}

    def placement(entry: Entry) -> Placement:
        name, shape = entry.parameter or entry.name, entry.tensor.shape
        name = owners.get(name, name)
        splits, at, match = [], [], weights.matches.get(name)
        if match:
            at.append(("pp", _stage_of(match, model, chunks, mesh.pp)))
            if match.expert is not None:
                at.append(("ep", match.expert * mesh.ep // model.experts))
        if match and shape == weights.shapes[name]:
            if match.rule.stacked:
                splits.append(Split("ep", 0))
            is_whole = match.expert is not None and whole_experts
            if mesh.tp > 1 and not is_whole and (split := tensor_split(match, shape, model)):
                splits.append(split)
        if is_cut_by_fsdp(entry):
            splits.append(Split("fsdp", 0))
        return Placement(tuple(splits), tuple(at))

    return grid_layout(grid, placement)


def _stage_of(match: Match, model: Model, chunks: Sequence[int], stages: int) -> int:
    if match.layer is not None and match.layer < len(chunks):
        return chunks[match.layer] % stages
    return 0 if match.module in ("embedding", *model.family.tower_modules) else stages - 1


def cut_axis(match: Match, model: Model) -> int | None:
    """Return the axis of a tensor's roles that tensor parallelism cuts."""
    return None if match.rule.uncut else model.modules[match.module].tp


def tensor_split(match: Match, shape: Shape, model: Model) -> Split | None:
    """Return how tensor-parallel ranks share a tensor, or None if each has it whole."""
    rule, cut = match.rule, cut_axis(match, model)
    own = shape[rule.first_axis :]
    if cut is None or cut >= len(own):
        return None
    axis = len(own) - 1 - cut if rule.transposed else cut
    if match.parameter in SCALES and own[axis] == 1:
        return None
    if rule.order is Order.ON_AXIS:
        axis += 1
    if rule.order is not Order.WHOLE:
        return Split("tp", axis + rule.first_axis)
    lengths = section_lengths(match, own[axis], model) if len(rule.modules) > 1 else []
    most = (model.repeated_units(first) for first, *_ in rule.parts)
    return Split("tp", axis + rule.first_axis, tuple(lengths), tuple(most))


def require_fusable(match: Match, model: Model, ranks: int) -> None:
    """Refuse to fuse a tensor rank by rank for ranks that cannot share it."""
    sizes = ["heads", "kv_heads", *model.units_of(match.rule.modules)]
    rows = model.modules[match.module].shape[0].text
    if rows in model.family.nouns:
        sizes.append(rows)
    require_shareable("--tp", ranks, map(model.shared, filter(model.size, sizes)))


def require_possible(weights: MatchedWeights, mesh: Mesh, is_local: bool) -> None:
    model = weights.name_map.model
    if mesh.ep > 1:
        _require_experts(weights, mesh.ep)
    if mesh.tp == 1:
        return
    for packed in weights.packed.values():
        raise uncuttable(packed, "--tp")
    if is_local and (unknown := _of_unknown_cuts(weights)):
        raise ConversionError(
            f"The {model} has no {some_of(unknown)}, so it is not known how {mesh.tp} "
            "ranks share that. Leave it out with --exclude, or describe the cuts with --layout."
        )
    is_even = is_local or not weights.name_map.naming.cuts_unevenly
    kinds = {
        (match._replace(layer=None, expert=None), weights.shapes[name]): name
        for name, match in weights.matches.items()
    }
    things = [model.shared("heads")]
    for (match, shape), name in kinds.items():
        if shape is not None:
            things += _shared(name, match, shape, weights.name_map, is_even)
    require_shareable("--tp", mesh.tp, things)


def _require_experts(weights: MatchedWeights, ranks: int) -> None:
    model = weights.name_map.model
    if not any("router" in modules for modules in weights.modules.values()):
        raise ConversionError(f"--ep {ranks} needs experts, and the {model} has none.")
    require_shareable("--ep", ranks, [Shared(model.experts, "experts")])
    for name, packed in weights.packed.items():
        if (match := weights.matches.get(name)) and match.rule.stacked:
            raise uncuttable(packed, "--ep")


def _of_unknown_cuts(weights: MatchedWeights) -> list[str]:
    """List what the family does not have, but for single scales, which are every rank's."""
    scales = scale_tensors(weights.checkpoint) if weights.unknown else ()
    return [n for n in weights.unknown if n not in scales or weights.shapes[n] not in ((), (1,))]


def _shared(
    name: str, match: Match, shape: Shape, name_map: NameMap, is_even: bool
) -> Iterator[Shared]:
    """Yield what tensor-parallel ranks must share evenly in one tensor."""
    model, naming, rule = name_map.model, name_map.naming, match.rule
    split, cut = tensor_split(match, shape, model), cut_axis(match, model)
    if cut is None:
        return
    is_scale_matrix = match.parameter in SCALES and len(shape) - rule.first_axis == 2
    for at, role in enumerate(rule.modules):
        module, length = model.modules[role], model.shapes[role][cut]
        if is_scale_matrix and length:
            count = shape[rule.first_axis + cut]
            count = part_lengths(match, count, model)[at] if split and split.parts else count
            yield from _scale_blocks(name, count, length, role, model)
        elif split is None:
            continue
        elif module.units:
            may_repeat = rule.order is Order.WHOLE or naming.repeats_fused_units
            yield model.shared(module.units, may_repeat and bool(model.repeated_units(role)))
        elif module.is_vocabulary and naming.vocab_multiple > 1:
            yield Shared(shape[split.axis], "rows of the padded vocabulary")
        elif is_even and length and module.shape[cut].text in model.family.nouns:
            yield model.shared(module.shape[cut].text)


def _scale_blocks(name: str, count: int, length: int, role: str, model: Model) -> Iterator[Shared]:
    """Yield the blocks of a weight that has `count` FP8 scales along the `length` that is cut."""
    if count not in (1, length):
        axis = model.modules[role].tp or 0
        block = model.scale_block[axis] if model.scale_block else -(-length // count)
        units = model.repeated_units(role)
        may_repeat = units is not None and count % units == 0
        whole = count if length % block == 0 else 1
        yield Shared(whole, f"whole FP8 scale blocks of {block} in {name}", may_repeat)
