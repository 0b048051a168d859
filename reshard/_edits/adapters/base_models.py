"""What folding must know of the model that peft wrapped."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from reshard._core.deferring import Regex
from reshard._core.dtypes import DType
from reshard._core.facts import ModelConfig
from reshard._core.ties import HEAD

_EMBEDDING = Regex(r"(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings)\.weight$")


class BaseModel:
    """A model of which only the names and the config are known. A subclass knows its class."""

    is_of_known_class = False

    def __init__(
        self, config: ModelConfig | None, names: Collection[str], is_in_order: bool = False
    ) -> None:
        self.config, self.names, self._is_in_order = config, names, is_in_order
        self.model_types = set(_model_types(config.values)) if config else set()

    def ties(self) -> list[Sequence[str]]:
        """List the names of each tied weight, of which a checkpoint may have only one."""
        embedding = next(filter(_EMBEDDING.search, self.names), None)
        if not self.config or not self.config.values.get("tie_word_embeddings") or not embedding:
            return []
        heads = (name for name in self.names if HEAD.search(name) and name.count(".") == 1)
        return [(embedding, next(heads, "lm_head.weight"))]

    def config_unties(self) -> bool:
        """Whether `tie_word_embeddings` decides on the ties. If not, the stored values do."""
        return True

    def vocabulary_axes(self) -> dict[str, int]:
        """Give the axis of each weight that is as long as the vocabulary."""
        return {name: 0 for name in self.names if _EMBEDDING.search(name) or HEAD.search(name)}

    def stated_length(self, name: str, axis: int) -> int | None:
        """Give the length that the config gives to such an axis."""
        size = self.config.values.get("vocab_size") if self.config else None
        return size if type(size) is int else None

    def order(self) -> Collection[str]:
        """List the weights in the order in which the model makes them, if that is known."""
        return self.names if self._is_in_order else ()

    def keeps_fp32(self, name: str, dtype: DType) -> bool:
        """Whether a weight is float32 in a model of this dtype."""
        return False

    def ignores(self, name: str) -> bool:
        """Whether the model passes over a tensor of this name, such as a buffer it once had."""
        return False


def _model_types(values: Mapping[str, Any]) -> Iterator[str]:
    """Go through a config and the configs of its parts."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _model_types(value)
        elif key == "model_type":
            yield str(value)
