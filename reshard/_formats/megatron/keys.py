"""Megatron's parameter names, in which layers and experts are numbered in several ways."""

import re
from typing import NamedTuple

from reshard._core.deferring import Regex
from reshard._models.namings import NAMINGS

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
HYBRID_NORM = "decoder.final_norm.weight"
"""What a hybrid stack has in the place of `final_layernorm`."""

_LISTS = NAMINGS["megatron"].cuts["stacked_lists"]
_LAYER = Regex(
    rf"((?:.*?\.)??(?:(?:decoder|encoder|mtp)(?=\.layers\.)|{'|'.join(map(re.escape, _LISTS))}))"
    r"(?:\.layers|(?!\.layers))\.(?:([0-9]{1,9})\.)?(.+)"
)
_EXPERT = Regex(r"((?:.*\.)?mlp\.experts)\.(?:local_)?experts\.(?:([0-9]{1,9})\.)?(.+)")
_GROUPED_EXPERT = Regex(r"((?:.*\.)?mlp\.experts)\.(linear_fc[12]\.(?:weight|bias))([0-9]{1,9})")


class Key(NamedTuple):
    """A parsed name: `<block>.layers.<layer>.<experts>.local_experts.<expert>.<rest>`."""

    block: str
    """Such as `decoder`. Empty outside the layers."""
    layer: int | None
    """None where the tensor has an axis in its place, as is `expert`."""
    experts: str
    """Such as `mlp.experts`. Empty outside the routed experts."""
    expert: int | None
    rest: str

    def to_name(self, expert_word: str = "local_experts") -> str:
        word = None if self.block.endswith(_LISTS) else "layers"
        layer = (self.block, word, self.layer) if self.block else ()
        expert = (self.experts, expert_word, self.expert) if self.experts else ()
        return ".".join(str(part) for part in (*layer, *expert, self.rest) if part is not None)

    def grouped(self) -> str:
        """Return an expert's parameter as Transformer Engine's grouped GEMM names it."""
        rest = f"{self.experts}.{self.rest}{'' if self.expert is None else self.expert}"
        return Key(self.block, self.layer, "", None, rest).to_name()

    @property
    def module(self) -> str:
        """The last module on the way to the parameter."""
        return self.rest.rpartition(".")[0].rpartition(".")[2]

    @property
    def parameter(self) -> str:
        return self.rest.rpartition(".")[2]


def parse(name: str) -> Key:
    block, layer, rest = found.groups() if (found := _LAYER.fullmatch(name)) else ("", None, name)
    experts, expert = "", None
    if ".experts." in rest:
        if found := _EXPERT.fullmatch(rest):
            experts, expert, rest = found.groups()
        elif found := _GROUPED_EXPERT.fullmatch(rest):
            experts, rest, expert = found.groups()
    return Key(block, _number(layer), experts, _number(expert), rest)


def is_at_an_end(name: str) -> bool:
    """Whether it is the embedding or the output layer, under any root."""
    return name.endswith((EMBEDDING, OUTPUT))


def is_megatron_name(name: str) -> bool:
    ends = EMBEDDING, OUTPUT, HYBRID_NORM, "final_layernorm.weight"
    return name.endswith(ends) or bool(parse(name).block)


def _number(digits: str | None) -> int | None:
    return None if digits is None else int(digits)
