"""Reading a Universal Checkpoint."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_load import load_torch
from reshard._core import ops
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.optimizer import STEP
from reshard._core.shards import sole_shard
from reshard._core.spans import Window
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.deepspeed.assembly import Whole, join_slices_of, make_checkpoint
from reshard._formats.deepspeed.files import GLOBAL_STATE, MASTER_SLOT, SLOT_FILES, WHOLE_STATES
from reshard._formats.deepspeed.model_ranks import ModelRanks, read_model_ranks
from reshard._formats.deepspeed.model_states import Gathered, Sharded, Slicing, rank_states
from reshard._formats.deepspeed.stages import WEIGHT, TensorRank, Tensors
from reshard._formats.deepspeed.universal_slicing import slicing_in
from reshard._formats.deepspeed.values import as_dict, load_dict, name_groups


class _Stored(NamedTuple):
    tensor: Sharded
    slicing: Slicing | None = None


def read_universal(source: Source) -> Checkpoint:
    source_files = SourceFiles(source)
    has_rank_states = rank_states(0) in source.listing
    ranks = read_model_ranks(source_files, has_rank_states and WHOLE_STATES not in source.listing)
    saved = load_dict(source_files.index(GLOBAL_STATE))
    inner = as_dict(saved.get("optimizer_state_dict"))
    held = _slots_by_parameter(source)
    trained, slicings = _read_trained(held, ranks)
    for name in held.keys() - trained.keys():  # Widened copies of what the model states hold.
        copy = source.child(f"zero/{name}").listing[f"{MASTER_SLOT}.pt"]
        source_files.sizes[f"zero/{name}/{MASTER_SLOT}.pt"] = copy.size
    members: dict[int, list[str]] = {}
    for states in ranks.stages(0):
        for number, shapes in enumerate(states.flat_groups):
            members.setdefault(number, []).extend(shapes)
    groups = name_groups(inner.get("param_groups", saved.get("param_groups")), members)
    step = _read_step(trained, held, inner.get("state"), source_files)
    if has_rank_states and not ranks.first.is_partitioned:
        source_files.parsed(rank_states(0), load_dict)
    rest = join_slices_of([_untrained(trained, ranks, rank) for rank in range(ranks.tp)], ranks)
    gathered = Gathered({}, {}, step, groups, saved)
    whole = Whole(trained | rest.tensors, [gathered], slicings, rest.warnings)
    return make_checkpoint(whole, ranks, is_universal=True)


def _read_trained(
    held: Mapping[str, set[str]], ranks: ModelRanks
) -> tuple[Tensors, dict[Node, Slicing]]:
    source_files = ranks.first.source_files
    listed = {name: shape for states in ranks.stages(0) for name, shape in states.trained.items()}
    names = [*listed, *(name for name, own in held.items() if own - {MASTER_SLOT})]
    slots = sorted({slot for name in names for slot in held.get(name, ())} - {MASTER_SLOT, STEP})
    tensors: Tensors = {}
    slicings = {}
    for name in dict.fromkeys(names):
        shape = listed.get(name) if ranks.tp == 1 else None  # The others are a slice's.
        master, slicing = _read_tensor(name, MASTER_SLOT, shape, source_files)
        if len(master[0].shape) < len(listed.get(name, ())):
            reason = f"{ranks.first.path} has the shapes of slices, and zero/ has flat tensors."
            source_files.damage("shapes", f"{reason} Start from DeepSpeed's own save.", name)
        state = {s: _read_tensor(name, s, master[0].shape, source_files).tensor for s in slots}
        tensors[name] = {WEIGHT: master, **state}
        if slicing:
            slicings[master[0]] = slicing
    return tensors, slicings


def _untrained(trained: Tensors, ranks: ModelRanks, tensor_rank: int) -> TensorRank:
    """List what only the model_states files hold: frozen weights and buffers."""
    masters = {name: slots[WEIGHT] for name, slots in trained.items()}
    tensors: Tensors = {}
    for states in ranks.stages(tensor_rank):
        states.aliases |= ranks.first.aliases
        tensors |= {
            n: {WEIGHT: own} for n, own in states.weights(masters).items() if n not in trained
        }
    return TensorRank(tensors, (), ())


def _slots_by_parameter(source: Source) -> dict[str, set[str]]:
    held: dict[str, set[str]] = {}
    for path in source.child("zero").matching(rf"(?!\.).*/{SLOT_FILES}"):
        name, _, file = path.partition("/")
        held.setdefault(name, set()).add(file.removesuffix(".pt"))
    return held


def _read_step(
    trained: Iterable[str], held: Mapping[str, set[str]], state: Any, source_files: SourceFiles
) -> Any:
    if any(STEP in own for own in held.values()):
        steps = [source_files.parsed(f"zero/{name}/{STEP}.pt", load_torch) for name in trained]
        return steps[0] if steps else None
    return as_dict(next(iter(state.values()), None) if isinstance(state, dict) else None).get(STEP)


def _read_tensor(name: str, slot: str, shape: Shape | None, source_files: SourceFiles) -> _Stored:
    file = f"zero/{name}/{slot}.pt"

    def parse(window: Window) -> _Stored:
        saved = load_torch(window)  # From stage 3, the tensor is bare and flat.
        value = saved.get("param") if isinstance(saved, dict) else saved
        if isinstance(value, Tensor) and (shape is None or value.node.box.volume == prod(shape)):
            tensor = value.node if shape is None else ops.reshape(value.node, shape)
            slicing = slicing_in(as_dict(saved), tensor.shape)
            return _Stored((tensor, sole_shard(file, tensor)), slicing)
        raise CheckpointError(
            f"{window.span.file} holds no tensor of the shape {list(shape or ())}."
        )

    if stored := source_files.parsed(file, parse, name):
        return stored
    lost = source_files.lost(file, FLOAT32, shape or ())
    return _Stored((lost, sole_shard(file, lost)))
