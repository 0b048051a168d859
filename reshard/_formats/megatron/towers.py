"""Telling the language model from towers beside it, such as a vision encoder, by names alone."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from reshard._formats.megatron.keys import EMBEDDING, OUTPUT, Key
from reshard._models.model import Model
from reshard._models.namings import NAMINGS

_MODULES = NAMINGS["megatron"].cuts
USUAL_ROOT = "language_model."
USUAL_TOWERS = _MODULES["borrowed_towers"]
_OWN_ATTENTION = ".self_attention.linear_"


class LanguageModel(NamedTuple):
    """Where the language model is among a checkpoint's names."""

    root: str = ""
    """What its names start with, such as `language_model.`. Empty if it is the whole model."""
    towers: tuple[str, ...] = ()
    """What a family's towers start with. Only these tell them from a model that has no root."""

    @staticmethod
    def among(names: Collection[str]) -> "LanguageModel":
        for end in (EMBEDDING, OUTPUT):
            if found := [name for name in names if f".{name}".endswith(f".{end}")]:
                return LanguageModel(min(found, key=len).removesuffix(end))
        parts = (name.partition(USUAL_ROOT) for name in names)
        return LanguageModel(next((outer + root for outer, root, _ in parts if root), ""))

    def beside_towers_of(self, model: Model | None) -> "LanguageModel":
        if model is None or self.root:
            return self
        rules = (
            r for r in model.family.rules["megatron"] if r.modules[0] in model.family.tower_modules
        )
        return self._replace(towers=tuple(rule.pattern.partition("{")[0] for rule in rules))

    @property
    def embedding(self) -> str:
        return self.root + EMBEDDING

    @property
    def output(self) -> str:
        return self.root + OUTPUT

    @property
    def decoder(self) -> str:
        """The block whose layers the pipeline stages share."""
        return f"{self.root}decoder"

    def is_in_tower(self, key: Key) -> bool:
        name, own = key.to_name(), (self.root, *_MODULES["whole_heads"])
        return name.startswith(self.towers) or not name.startswith(own)

    def comes_first(self, key: Key) -> bool:
        """Whether a weight is on the first stage, before the layers."""
        return self.is_in_tower(key) or key.rest.startswith(f"{self.root}embedding.")


def borrowed_towers(names: Iterable[str]) -> tuple[str, ...]:
    """Find the towers that are transformers' own modules, which may be named like Megatron's."""
    own = {name.partition(".")[0] + "." for name in names if _OWN_ATTENTION in name}
    return tuple(tower for tower in USUAL_TOWERS if tower not in own)
