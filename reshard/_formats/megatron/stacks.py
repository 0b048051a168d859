"""torch_dist's keys: layers and experts as axes of one tensor, each with its extra state."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from reshard._core import ops
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import Entry
from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError
from reshard._core.graph import Mosaic, Node
from reshard._formats.megatron.cuts import LINEAR_MODULES, ROWS_IN_BORROWED
from reshard._formats.megatron.hybrids import is_hybrid
from reshard._formats.megatron.keys import EMBEDDING, Key, parse
from reshard._formats.megatron.mixers import designs
from reshard._formats.megatron.origin import KeyStyle

_IN_MIXER = Regex(r"(.*\.(\w+)\.(in_proj|out_proj|norm))\.weight(?:\.\w+)?")


class Stack(NamedTuple):
    """The layers' or experts' tensors that are stored as one."""

    key: str
    members: Mapping[Shape, tuple[Key, Entry]]
    """Each one by its position on the leading axes."""

    @property
    def first_key(self) -> Key:
        return next(iter(self.members.values()))[0]

    @property
    def counts(self) -> Shape:
        return tuple(1 + max(positions) for positions in zip(*self.members, strict=True))

    def tensor(self) -> Node:
        first, counts = next(iter(self.members.values()))[1], self.counts
        dtype, shape = first.tensor.dtype, first.tensor.shape
        for _, entry in self.members.values():
            if (entry.tensor.dtype, entry.tensor.shape) != (dtype, shape):
                raise ConversionError(
                    f"Megatron stacks {first.name} and {entry.name} as {self.key}, but they differ "
                    "in shape or dtype."
                )
        if len(self.members) < prod(counts):
            raise ConversionError(
                f"Megatron stacks all {prod(counts):,} of {self.key}, but only "
                f"{len(self.members):,} are there. Take all layers and experts, or none."
            )
        if not counts:
            return first.tensor
        slab, corner = (1,) * len(counts) + shape, (0,) * len(shape)
        boxes = tuple(Box(at + corner, slab) for at in self.members)
        parts = [ops.reshape(entry.tensor, slab) for _, entry in self.members.values()]
        return Mosaic(dtype, counts + shape, boxes, parts)


def make_stacks(entries: Iterable[Entry], style: KeyStyle) -> list[Stack]:
    """Group the weights, or one slot of their state, by the key that they are stored under."""
    stacks: dict[str, dict[Shape, tuple[Key, Entry]]] = {}
    for entry in entries:
        key = parse(entry.parameter or entry.name)
        stored, at = key, list[int]()
        if key.layer is not None and key.block in style.stacked_blocks:
            stored, at = stored._replace(layer=None), [key.layer]
        if key.expert is not None and style.stacks_experts:
            stored, at = stored._replace(expert=None), [*at, key.expert]
        stacks.setdefault(style.prefix + stored.to_name("experts"), {})[tuple(at)] = key, entry
    return [Stack(key, members) for key, members in stacks.items()]


def extra_state_keys(stacks: Sequence[Stack], linears: Collection[str]) -> Iterator[str]:
    """Yield a key for each linear layer, and for the others that Transformer Engine asks for."""
    modules: dict[str, Shape] = {}
    for stack in stacks:
        modules |= dict.fromkeys(modules_with_state(stack.key, linears), stack.counts)
    if is_hybrid(stack.key for stack in stacks):  # Unlike the GPT model, it asks for this one too.
        roots = (s.key.removesuffix(EMBEDDING) for s in stacks if s.key.endswith(EMBEDDING))
        modules |= {f"{root}output_layer": () for root in roots}
    for module, counts in modules.items():
        sizes = ".".join(map(str, counts or (1,)))
        for at in itertools.product(*map(range, counts or (1,))):
            yield f"{module}._extra_state/shard_{'.'.join(map(str, at))}_{sizes}"


def modules_with_state(name: str, linears: Collection[str]) -> Iterator[str]:
    """Yield those among a weight's module and its neighbours that can have an extra state.

    `linears` are the linear layers beyond Megatron's own.
    """
    key, module = parse(name), name.rpartition(".")[0]
    is_linear = key.module in LINEAR_MODULES and key.module != "output_layer"
    is_linear |= key.module in linears or module.endswith(ROWS_IN_BORROWED)
    if (found := _IN_MIXER.fullmatch(name)) and found[2] in designs():
        if found[3] != "norm":  # Mamba's gated norm is mamba_ssm's own.
            yield found[1]
    elif (is_linear and "layer_norm_" not in key.parameter) or key.module.endswith("norm"):
        yield module
    if key.module == "linear_proj":
        yield module.removesuffix("linear_proj") + "core_attention"
