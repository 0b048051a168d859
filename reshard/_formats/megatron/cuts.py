"""How Megatron's modules divide their parameters among tensor-parallel ranks.

This goes by the module's name, so it needs no config and serves any model made of these modules.
"""

from collections.abc import Mapping
from typing import NamedTuple

from reshard._core.box import Box, Shape
from reshard._formats.megatron.keys import EMBEDDING, OUTPUT, Key

_COLUMN_PARALLEL = frozenset(
    (
        *("word_embeddings", "output_layer", "linear_qkv", "linear_fc1", "eh_proj"),
        *("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj", "linear_q", "linear_kv"),
    )
)
_ROW_PARALLEL = frozenset(("linear_proj", "linear_fc2"))
_LATENT = frozenset(("linear_q_down_proj", "linear_kv_down_proj"))
_REPLICATED = frozenset(("router", "position_embeddings", "tokentype_embeddings"))
_HEADS = ("score.", "v_head.", "value_head.", "classifier.")

LINEAR_MODULES = (_COLUMN_PARALLEL | _ROW_PARALLEL | _LATENT) - {"word_embeddings"}


class Cut(NamedTuple):
    axis: int | None
    """None if every rank has the whole tensor."""
    parts: int = 1
    """2 for gate and up, of each of which a rank has its share."""

    def boxes(self, shape: Shape, ranks: int, rank: int) -> list[Box]:
        """What one rank holds, in the order of its own tensor."""
        whole = Box.whole(shape)
        if self.axis is None:
            return [whole]
        size = shape[self.axis] // (self.parts * ranks)
        starts = ((part * ranks + rank) * size for part in range(self.parts))
        return [whole.narrowed(self.axis, start, size) for start in starts]


WHOLE = Cut(None)


class Cuts(NamedTuple):
    shapes: Mapping[str, Shape]
    """Of all the weights: either whole, or as one rank has them."""
    splits_latent: bool
    """Whether latent attention's down projections are cut. Transformer Engine replicates them."""
    is_gated: bool
    """For an MLP whose shapes do not tell."""

    def of(self, key: Key) -> Cut | None:
        """None for a module that is not Megatron's."""
        module, parameter, name = key.module, key.parameter, key.spelled()
        if (
            module.endswith("norm")
            or module in _REPLICATED
            or parameter.startswith("layer_norm_")
            or key.rest.endswith("shared_experts.gate_weight")
            or name.startswith(_HEADS)
            or (name == OUTPUT and not self.has_vocabulary_head)
            or not self.shapes[name]
        ):
            return WHOLE
        if parameter == "softmax_offset":
            return Cut(0)
        if parameter not in ("weight", "bias"):
            return None
        if module in _ROW_PARALLEL:
            return Cut(1) if len(self.shapes[name]) > 1 else WHOLE
        if module in _LATENT:
            return Cut(0) if self.splits_latent else WHOLE
        if module == "linear_fc1" and self._has_gate(name):
            return Cut(0, 2)
        return Cut(0) if module in _COLUMN_PARALLEL else None

    @property
    def has_vocabulary_head(self) -> bool:
        """Reward models and critics put a small replicated layer in the output layer's place."""
        output = self.shapes.get(OUTPUT, ())
        return output == self.shapes.get(EMBEDDING, output)

    def _has_gate(self, name: str) -> bool:
        down = self.shapes.get(name.rpartition("linear_fc1.")[0] + "linear_fc2.weight", ())
        return self.shapes[name][0] == 2 * down[1] if len(down) == 2 else self.is_gated
