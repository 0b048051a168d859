"""Experts that a quantizer has made into linear layers, as the stacks that the model has."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from reshard._architectures.modules import Lengths
from reshard._architectures.reading import Reading
from reshard._core import ops
from reshard._core.arithmetic.joining import in_one_dtype
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.graph import Node
from reshard._edits.quantization import known
from reshard._edits.renaming import rename_weights

_LINEAR = Regex(
    r"(?P<module>.*?\.experts)(\.experts)?\."
    r"((?P<expert>\d+)\.(?P<part>gate|up|down)_proj|(?P<list>gate_up|down)_projs\.(?P<at>\d+))"
    r"\.(?P<kind>weight|bias)"
)
"""llm-compressor's names, or unsloth's."""
_ROUTER = Regex(r"(?<=\.router)\.linear(?=\.(weight|bias)$)")
_JOINED = {"gate": "gate_up", "up": "gate_up"}

_Layers = dict[str, dict[int, str]]
"""The names of a stack's parts: by projection, and then by expert."""


def linear_experts(names: Collection[str]) -> dict[str, dict[str, _Layers]]:
    """Sort such names by their module of experts, and by their stack's name."""
    found: dict[str, dict[str, _Layers]] = {}
    for own in filter(None, map(_LINEAR.fullmatch, names)):
        module, part = own["module"], own["part"] or own["list"]
        stack = f"{module}.{_JOINED.get(part, part)}_proj{'_bias' if own['kind'] == 'bias' else ''}"
        layers = found.setdefault(module, {}).setdefault(stack, {})
        layers.setdefault(part, {})[int(own["expert"] or own["at"])] = own[0]
    return found


def with_stacked_experts(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    """Stack the experts that transformers would pass over, where they fill the model's stacks."""
    modules = linear_experts(reading.foreign)
    wanted = _wanted_shapes(reading, [stack for own in modules.values() for stack in own])
    is_woven = reading.architecture.settings.model_type in known()["woven_experts"]
    stacks, made_of = dict[str, Node](), dict[str, list[str]]()
    for module in modules.values():
        tensors = {name: _stacked(checkpoint, own, is_woven) for name, own in module.items()}
        for name, tensor in _turned_to_fit(tensors, wanted):
            stacks[name] = tensor
            made_of[name] = [own for layer in module[name].values() for own in layer.values()]
    if not stacks:
        return checkpoint
    stack_of = {part: name for name, parts in made_of.items() for part in parts}
    entries = {}
    for entry in checkpoint.entries.values():
        name = stack_of.get(entry.name, entry.name)
        entries[name] = Entry(name, Kind.WEIGHT, stacks[name]) if name in stacks else entry
    routers = {name: _ROUTER.sub("", name) for name in reading.foreign}
    return rename_weights(checkpoint.derived(entries.values(), made_of), routers).note(
        f"Stacked the experts that the quantizer had made into linear layers, as {min(stacks)}"
    )


def _wanted_shapes(reading: Reading, stacks: Sequence[str]) -> dict[str, Lengths | None]:
    """Give the live shape of each of these that the model has, and the checkpoint lacks."""
    if not stacks:
        return {}
    others = {name: own for name, own in reading.shapes.items() if name not in reading.foreign}
    packings = reading.of_names(dict.fromkeys(stacks) | others).packings
    lacking = (own for own in packings if own.live[0] not in reading.live)
    return {own.names[0]: reading.architecture.shape(own.live[0]) for own in lacking}


def _stacked(checkpoint: Checkpoint, layers: _Layers, is_woven: bool) -> Node | None:
    """Give [expert, out, ...], if each expert has all its parts, and these are alike."""
    parts = [layers.get(own, {}) for own in _JOINED] if layers.keys() & _JOINED else layers.values()
    count = max(map(len, parts))
    if any(own.keys() != set(range(count)) for own in parts):
        return None
    names = (own[expert] for expert in range(count) for own in parts)
    tensors, step = in_one_dtype([checkpoint.entries[name].tensor for name in names]), len(parts)
    if len({(own.shape, own.dtype) for own in tensors}) > 1 or not tensors[0].shape:
        return None
    rounds = tensors[0].shape[0] if is_woven else 1
    return ops.stack(
        [ops.weave(tensors[at : at + step], 0, rounds) for at in range(0, len(tensors), step)]
    )


def _turned_to_fit(
    tensors: Mapping[str, Node | None], wanted: Mapping[str, Lengths | None]
) -> Iterator[tuple[str, Node]]:
    """A model has all its stacks as [in, out] or as [out, in], and not all of them are square."""
    whole = {name: own for name, own in tensors.items() if own is not None}
    turned = {
        name: ops.permute(own, (0, 2, 1)) if len(own.shape) == 3 else own
        for name, own in whole.items()
    }
    fitting = [
        stacks
        for stacks in (whole, turned)
        if all(name in stacks and stacks[name].shape == wanted.get(name) for name in tensors)
    ]
    if len(fitting) == 1:
        yield from fitting[0].items()
