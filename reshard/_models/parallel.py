"""Tensor, pipeline and expert parallelism of a known model, as boxes of its stored tensors."""

from collections.abc import Iterator, Sequence

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.errors import ConversionError, some_of
from reshard._edits.quantization import packed_tensors
from reshard._layout.blocks import Block, Layout, is_cut_by_fsdp
from reshard._layout.grids import Grid, Placement, Split, blocks_on
from reshard._layout.limits import Shared, require_shareable
from reshard._layout.mesh import Mesh
from reshard._layout.stages import chunk_of_each_layer, chunk_sizes
from reshard._models.matching import MatchedWeights, match_weights
from reshard._models.model import Model, model_of, why_unknown
from reshard._models.name_maps import Match
from reshard._models.name_rules import Order
from reshard._models.packing import part_lengths
from reshard._models.roles import MODULES, SCALES

_KEYS = "keys"
_NOUNS = {
    _KEYS: "key/value heads",
    "width": "rows of intermediate_size",
    "expert_width": "rows of each expert",
    "shared_width": "rows of the shared experts",
}


def match_for_layout(
    checkpoint: Checkpoint, asked: str, naming: str, takes_any_naming: bool
) -> MatchedWeights:
    """Match the weights that are to be cut, or refuse. `asked` names what needs the cuts."""
    other_way = ", or describe the cuts with --layout" if takes_any_naming else ""
    model = model_of(checkpoint.config)
    if model is None:
        raise ConversionError(
            f"{asked} needs a known architecture, but {why_unknown(checkpoint.config)}. "
            f"Pass --config{other_way}."
        )
    weights = match_weights(checkpoint, model)
    if weights is None or not (takes_any_naming or weights.name_map.naming.name == naming):
        raise ConversionError(
            f"{asked} needs {'known' if takes_any_naming else 'its own'} names for the weights of "
            f"the {model}, not {some_of(checkpoint.weight_shapes())}. Pass --names {naming}"
            f"{other_way}."
        )
    weights.require_fitting_config()
    return weights


def model_layout(reading: MatchedWeights, mesh: Mesh, is_local: bool) -> Layout:
    """`is_local`: whether a rank's file is loaded as it is, so that every cut must be right."""
    model = reading.name_map.model
    _require_possible(reading, mesh, is_local)
    chunks = chunk_of_each_layer(chunk_sizes(model.layers, mesh))
    grid = Grid(tuple((axis, getattr(mesh, axis)) for axis in ("pp", "ep", "fsdp", "tp")))

    def blocks(entry: Entry) -> Sequence[Block]:
        name, shape = entry.parameter or entry.name, entry.tensor.shape
        splits, at = [], []
        if match := reading.matches.get(name):
            layer = match.layer
            if layer is not None and layer < model.layers:
                at.append(("pp", chunks[layer] % mesh.pp))
            else:
                at.append(("pp", 0 if match.module == "embedding" else mesh.pp - 1))
            if match.expert is not None:
                at.append(("ep", match.expert * mesh.ep // model.experts))
            if shape == reading.shapes[name]:
                splits += [Split("ep", 0)] * match.spelling.stacked
                if mesh.tp > 1 and (split := tensor_split(match, shape, model)):
                    splits.append(split)
        splits += [Split("fsdp", 0)] * is_cut_by_fsdp(entry)
        return blocks_on(grid, Placement(tuple(splits), tuple(at)), shape)

    return Layout(grid.ranks, blocks)


def tensor_split(match: Match, shape: Shape, model: Model) -> Split | None:
    """None for a tensor that each tensor-parallel rank has whole."""
    spelling, cut = match.spelling, MODULES[match.module].cut
    own = shape[spelling.stacked :]
    if cut is None or cut >= len(own):
        return None
    axis = len(own) - 1 - cut if spelling.transposed else cut
    if match.parameter in SCALES and own[axis] == 1:
        return None
    if spelling.order is not Order.WHOLE:
        return Split("tp", axis + spelling.stacked)
    lengths = part_lengths(match, own[axis], model) if len(spelling.modules) > 1 else []
    most = (model.kv_heads if MODULES[m][cut] == _KEYS else None for m in spelling.modules)
    return Split("tp", axis + spelling.stacked, tuple(lengths), tuple(most))


def require_fusable(match: Match, model: Model, ranks: int) -> None:
    """For a tensor that is about to be fused rank by rank."""
    things = [Shared(model.heads, "attention heads"), Shared(model.kv_heads, _NOUNS[_KEYS])]
    dimension, length = MODULES[match.module].rows, model.size(match.module, 0).length
    if dimension in _NOUNS and length:
        things.append(Shared(length, _NOUNS[dimension]))
    require_shareable("--tp", ranks, things)


def _require_possible(reading: MatchedWeights, mesh: Mesh, is_local: bool) -> None:
    model = reading.name_map.model
    if mesh.ep > 1:
        if not any("router" in modules for modules in reading.modules.values()):
            raise ConversionError(f"--ep {mesh.ep} needs experts, and the {model} has none.")
        require_shareable("--ep", mesh.ep, [Shared(model.experts, "experts")])
    if mesh.tp == 1:
        return
    if is_local and reading.unknown:
        raise ConversionError(
            f"The {model} has no {some_of(reading.unknown)}, so it is not known how {mesh.tp} "
            "ranks share that. Leave it out with --exclude, or describe the cuts with --layout."
        )
    for name, method in packed_tensors(reading.checkpoint).items():
        raise ConversionError(f"{name} is packed by {method}, so --tp cannot cut it.")
    is_even = is_local or reading.name_map.naming.framework != "hf"
    kinds = {
        (match._replace(layer=None, expert=None), reading.shapes[name]): name
        for name, match in reading.matches.items()
    }
    things = [
        t
        for (match, shape), name in kinds.items()
        for t in _shared(name, match, shape, reading, is_even)
    ]
    require_shareable("--tp", mesh.tp, [Shared(model.heads, "attention heads"), *things])


def _shared(
    name: str, match: Match, shape: Shape | None, reading: MatchedWeights, is_even: bool
) -> Iterator[Shared]:
    model, cut = reading.name_map.model, MODULES[match.module].cut
    split = None if shape is None else tensor_split(match, shape, model)
    if cut is None or shape is None:
        return
    naming = reading.name_map.naming
    for module in match.spelling.modules:
        dimension, (length, heads) = MODULES[module][cut], model.size(module, cut)
        is_keys = dimension == _KEYS
        if match.parameter in SCALES and len(shape) - match.spelling.stacked == 2 and length:
            count = shape[match.spelling.stacked + cut]
            if split and split.parts:
                count = split.parts[match.spelling.modules.index(module)]
            block = model.scale_block[cut] if model.scale_block else -(-length // count)
            if count not in (1, length):
                whole = count if length % block == 0 else 1
                what = f"whole FP8 scale blocks of {block} in {name}"
                yield Shared(whole, what, is_keys and count % model.kv_heads == 0)
        elif split is None:
            continue
        elif is_keys:
            may_repeat = match.spelling.order is Order.WHOLE or naming.framework == "megatron"
            yield Shared(heads or 1, _NOUNS[_KEYS], may_repeat)
        elif dimension == "vocab" and naming.vocab_multiple > 1:
            yield Shared(shape[split.axis], "rows of the padded vocabulary")
        elif dimension in _NOUNS and length and is_even:
            yield Shared(length, _NOUNS[str(dimension)])
