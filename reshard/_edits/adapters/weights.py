"""The model's weights while an adapter is folded into them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from reshard._core import ops
from reshard._core.checkpoint import Entry
from reshard._core.dtypes import CASTABLE, DType
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._edits.companions import or_dequantize
from reshard._edits.quantization import QuantizedWeight


@dataclass
class Weights(Mapping[str, Node]):
    """The present value of each weight, by its live name. None is rounded before the end."""

    stored: dict[str, Entry]
    """The entries that the result's are modelled on. They have the dtypes that it will have."""
    quantized: Mapping[str, QuantizedWeight]
    why_absent: Callable[[str], str]
    """Says what is wrong with an adapter for a weight that is not there."""
    changed: dict[str, Node] = field(default_factory=dict)
    parts: dict[str, list[str]] = field(default_factory=dict)
    """The names of the adapter's entries that have gone into each weight."""

    def __getitem__(self, name: str) -> Node:
        return self.changed[name] if name in self.changed else self.stored[name].tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def to_fold(self, name: str) -> Node:
        self.require_plain(name)
        if name not in self.stored:
            raise ConversionError(self.why_absent(name))
        if self[name].dtype not in CASTABLE:
            raise ConversionError(
                f"{name} is {self[name].dtype}, so nothing can be folded into it."
            )
        return self[name]

    def require_plain(self, name: str) -> None:
        if quantized := self.quantized.get(name):
            raise ConversionError(
                f"{quantized}, so nothing can be folded into it. Pass --lora adapter, and load "
                f"that onto the quantized model with peft{or_dequantize(quantized)}. "
                "--base folds it into the model that was quantized."
            )

    def change(self, name: str, value: Node, parts: Iterable[Entry]) -> None:
        self.changed[name] = value
        self.parts[name] = [*self.parts.get(name, ()), *(part.name for part in parts)]

    def share(self, name: str, other: str) -> None:
        """Give `name` the very value of `other`."""
        self.changed[name], self.parts[name] = self[other], self.parts.get(other, [])

    def sources(self, name: str) -> list[str]:
        """Name the entries that a weight is made of."""
        return [self.stored[name].name, *self.parts.get(name, ())]

    def rounded(self, dtype_for: Callable[[str, DType], DType]) -> Iterator[Entry]:
        """Give the result's entries. Names that share a value still share their node."""
        casts: dict[tuple[Node, DType], Node] = {}
        for name, entry in self.stored.items():
            value = self[name]
            if name in self.changed and {value.dtype, entry.tensor.dtype} <= CASTABLE:
                dtype = dtype_for(name, entry.tensor.dtype)
                value = casts.setdefault((value, dtype), ops.cast(value, dtype))
            shards = entry.shards if value.shape == entry.tensor.shape else ()
            yield entry._replace(name=name, content=value, shards=shards, place=None)
