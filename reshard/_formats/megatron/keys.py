"""Megatron's parameter names, in which layers and experts are numbered in several ways."""

import re
from collections.abc import Collection
from typing import NamedTuple

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

_LAYER = re.compile(r"((?:.*?\.)??(?:decoder|encoder|mtp))\.layers\.(?:([0-9]{1,9})\.)?(.+)")
_EXPERT = re.compile(r"((?:.*\.)?mlp\.experts)\.(?:local_)?experts\.(?:([0-9]{1,9})\.)?(.+)")
_GROUPED_EXPERT = re.compile(
    r"((?:.*\.)?mlp\.experts)\.(linear_fc[12]\.(?:weight|bias))([0-9]{1,9})"
)
_LOCAL_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
"""The local layer spec's modules, and the keys that it gives them in torch_dist."""


class Key(NamedTuple):
    """`<block>.layers.<layer>.<experts>.local_experts.<expert>.<rest>`.

    A number is None where the tensor has an axis in its place.
    """

    block: str
    """Such as `decoder`. Empty outside the layers."""
    layer: int | None
    experts: str
    """Such as `mlp.experts`. Empty outside the routed experts."""
    expert: int | None
    rest: str

    def spelled(self, expert_word: str = "local_experts") -> str:
        parts = (
            *((self.block, "layers", self.layer) if self.block else ()),
            *((self.experts, expert_word, self.expert) if self.experts else ()),
            self.rest,
        )
        return ".".join(str(part) for part in parts if part is not None)

    def grouped(self) -> str:
        """As Transformer Engine's grouped GEMM spells an expert's parameter."""
        rest = f"{self.experts}.{self.rest}{'' if self.expert is None else self.expert}"
        return Key(self.block, self.layer, "", None, rest).spelled()

    @property
    def module(self) -> str:
        """The last module on the way to the parameter."""
        return self.rest.rpartition(".")[0].rpartition(".")[2]

    @property
    def parameter(self) -> str:
        return self.rest.rpartition(".")[2]

    @property
    def is_mtp(self) -> bool:
        return self.block.endswith("mtp")


def parse(name: str) -> Key:
    block, layer, rest = found.groups() if (found := _LAYER.fullmatch(name)) else ("", None, name)
    experts, expert = "", None
    if ".experts." in rest:
        if found := _EXPERT.fullmatch(rest):
            experts, expert, rest = found.groups()
        elif found := _GROUPED_EXPERT.fullmatch(rest):
            experts, rest, expert = found.groups()
    return Key(block, _number(layer), experts, _number(expert), rest)


def is_megatron_name(name: str) -> bool:
    return name.endswith((EMBEDDING, OUTPUT, "final_layernorm.weight")) or bool(parse(name).block)


def local_norm_keys(names: Collection[str], in_torch_dist: bool) -> dict[str, str]:
    """The norms that the local layer spec names otherwise in the wanted format.

    With latent attention it uses the modules' own names in both.
    """
    keys = {name: parse(name) for name in names}
    if any(key.module == "linear_kv_down_proj" for key in keys.values()):
        return {}
    renamed = {}
    for name, key in keys.items():
        for pair in _LOCAL_NORMS.items():
            old, new = pair if in_torch_dist else reversed(pair)
            if key.block and f".{old}" in name:
                renamed[name] = name.replace(f".{old}", f".{new}")
    return renamed


def _number(digits: str | None) -> int | None:
    return None if digits is None else int(digits)
