"""How a framework stores one or several roles as a tensor."""

from enum import Enum, auto
from typing import NamedTuple


class Order(Enum):
    """The order of the rows in a fused tensor."""

    WHOLE = auto()
    """All of the first part, then all of the next."""
    BY_UNIT = auto()
    """Each key/value head's share of every part, or that of whichever units are fewest."""
    BY_RANK = auto()
    """Each tensor-parallel rank's share of every part."""
    BY_ROW = auto()
    """One row of every part in turn, of parts that are equally long."""
    ON_AXIS = auto()
    """As `WHOLE`, for equal parts, which an axis before the rows counts."""

    __hash__ = object.__hash__  # Enum's own runs in Python, for each rule that is hashed.


class NameRule(NamedTuple):
    pattern: str = ""
    """The name, with {layer}, {expert} and others for numbers. If it ends in `.` or `_`, the
    parameter's own name follows; if not, it is the name of the weight."""
    modules: tuple[str, ...] = ()
    order: Order = Order.WHOLE
    sections: tuple[tuple[str, ...], ...] = ()
    """The modules in groups, if some are interleaved unit by unit and then count as one part."""
    transposed: bool = False
    stacked: bool = False
    """Whether axis 0 counts the experts."""
    as_row: bool = False
    """Whether a vector is stored as [1, n]."""
    widened: bool = False
    """Whether it is float32 in a 16-bit model."""
    rotates_neighbours: bool = False
    """Whether its rotary pairs are neighbouring rows, whatever the naming's usual order is."""
    minus_one: bool = False
    """Whether the weight is stored minus one. That is no part of its packing."""
    minus_exp: bool = False
    """Whether it holds -exp(weight)."""
    uncut: bool = False
    """Whether each tensor-parallel rank has all of it, whatever its roles say."""
    inside: str | None = None
    """A module that is as_is, whose prefix is still to go before the pattern."""
    beside: str | None = None
    """A module that a layer must have for this name to be written."""
    written_for: str = ""
    """The releases whose name it is, such as `megatron-core<0.17`, if only older ones have it."""
    for_state: bool = False
    """Whether it is the model's parameter, which has the optimizer state. The state dict has the
    same roles under other names."""

    @property
    def packing(self) -> object:
        """What two rules share if they differ only in name."""
        return self._replace(
            pattern="", minus_one=False, uncut=False, beside=None, written_for="", for_state=False
        )

    @property
    def is_float32(self) -> bool:
        return self.widened or self.minus_exp

    @property
    def parts(self) -> tuple[tuple[str, ...], ...]:
        """The modules of each part of a fused tensor."""
        return self.sections or tuple((module,) for module in self.modules)

    @property
    def first_axis(self) -> int:
        """The axis at which one expert's own axes start."""
        return 1 if self.stacked else 0

    @property
    def row_axis(self) -> int:
        """The stored axis that has a matrix's rows, along which its parts are fused."""
        return 1 if self.transposed else 0

    @property
    def takes_suffix(self) -> bool:
        """Whether `weight` or `bias` follows the pattern."""
        return self.pattern.endswith((".", "_"))

    def name(self, parameter: str) -> str:
        if self.takes_suffix:
            return self.pattern + parameter
        if self.pattern.endswith(".weight"):
            return self.pattern.removesuffix("weight") + parameter
        return self.pattern + ("_bias" if parameter == "bias" else parameter.removeprefix("weight"))
