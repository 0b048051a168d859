"""How a framework stores one or several roles as a tensor."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple


class Order(Enum):
    """Of the rows in a fused tensor."""

    WHOLE = auto()
    """All of the first part, then all of the next."""
    BY_KV_HEAD = auto()
    BY_RANK = auto()
    """Each tensor-parallel rank's share of every part."""


class NameRule(NamedTuple):
    pattern: str
    """With {layer}, {mtp} and {expert} for numbers. If it ends in `.` or `_`, the parameter's
    own name follows; if not, it is the name of the weight."""
    modules: tuple[str, ...]
    order: Order = Order.WHOLE
    transposed: bool = False
    stacked: bool = False
    """Whether axis 0 counts the experts."""
    as_row: bool = False
    """Whether a vector is stored as [1, n]."""
    widened: bool = False
    """Whether it is float32 in a 16-bit model."""
    beside: str | None = None
    """It is written only in layers that have this module."""

    @property
    def packing(self) -> object:
        """Equal for two spellings that differ only in name."""
        return self._replace(pattern="", beside=None)

    def name(self, parameter: str) -> str:
        if self.pattern.endswith((".", "_")):
            return self.pattern + parameter
        return self.pattern + parameter.removeprefix("weight")


def spelled(pattern: str, modules: str, order: Order = Order.WHOLE, **packing: object) -> NameRule:
    """`modules` are separated by spaces."""
    return NameRule(pattern, tuple(modules.split()), order)._replace(**packing)  # type: ignore[arg-type]


def each(**patterns: str) -> list[NameRule]:
    """Modules that are stored alone and as they are."""
    return [NameRule(pattern, (module,)) for module, pattern in patterns.items()]


def under(prefix: str, spellings: Iterable[NameRule]) -> list[NameRule]:
    return [spelling._replace(pattern=prefix + spelling.pattern) for spelling in spellings]


def transposed(spellings: Iterable[NameRule]) -> list[NameRule]:
    return [spelling._replace(transposed=True) for spelling in spellings]


def mlp(
    prefix: str, role: str, gate: str = "gate_proj.", up: str = "up_proj.", down: str = "down_proj."
) -> list[NameRule]:
    """`role` is empty, `expert_` or `shared_`."""
    return under(prefix, each(**{f"{role}gate": gate, f"{role}up": up, f"{role}down": down}))


def fused_mlp(
    prefix: str, role: str, fused: str, down: str = "down_proj.", **packing: object
) -> list[NameRule]:
    pair = spelled(fused, f"{role}gate {role}up")._replace(**packing)  # type: ignore[arg-type]
    return under(prefix, [pair, NameRule(down, (f"{role}down",), stacked=pair.stacked)])
