"""The parts that models are made of, whatever a framework calls them."""

from collections.abc import Mapping
from typing import NamedTuple

from reshard._edits.quantization import PACKED_SUFFIXES, SCALES
from reshard._models.expressions import ALWAYS, NEVER, Expression

ENDS = ("embedding", "head")
"""The two modules that may be tied."""
MULTI_TOKEN = "multi_token"
"""The block that makes a layer after the last a multi-token one. Every family may have it."""
PARAMETERS = ("weight", "bias", *SCALES, *PACKED_SUFFIXES)


class RotaryRows(NamedTuple):
    """The rows that the rotary embedding turns, where those are not whole heads."""

    every: Expression
    """The rows of one head."""
    rows: Expression
    start: Expression = Expression(0)


class Module(NamedTuple):
    """A role as its block defines it: [out, in], unfused, unpadded, and one for each expert."""

    shape: tuple[Expression, ...] = ()
    tp: int | None = None
    """The axis that tensor parallelism cuts."""
    units: str | None = None
    """The size that counts the heads or groups along that axis. A unit is never cut."""
    repeats: Expression = NEVER
    """Whether more ranks than units may hold copies of them."""
    rotary: bool | RotaryRows = False
    """Whether its rows are in the order of the rotary embedding."""
    per_expert: bool = False
    trainers_own: bool = False
    """Whether it is a buffer that only some trainers add, and that does nothing while it is 0."""
    as_is: bool = False
    """Whether it stands for all tensors under a prefix, which only that prefix changes in."""
    needed: Expression = ALWAYS

    @property
    def is_optional(self) -> bool:
        return self.needed.text == str(False)

    @property
    def is_vocabulary(self) -> bool:
        return bool(self.shape) and self.shape[0].text == "vocab"


class Block(NamedTuple):
    """Roles that a layer has together, with the sizes that they use."""

    roles: Mapping[str, Module]
    sizes: Mapping[str, Expression] = {}
    needed: Expression = ALWAYS
    times: Expression | None = None
    """How often a tower has it, if it is numbered."""

    @property
    def names(self) -> list[str]:
        """The names of its roles, of which a key may have several."""
        return [name for key in self.roles for name in key.split()]


class Role(NamedTuple):
    module: str
    parameter: str = "weight"
    layer: int | None = None
    """The layer's number. Multi-token layers continue the numbers of the others."""
    expert: int | None = None
    number: int | None = None
    """Which of a tower's numbered blocks has it."""
