"""What a pickle turns into here, beside plain data."""

import pickle
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from reshard._core.backports import Self
from reshard._core.box import Shape, is_shape
from reshard._core.graph import Node
from reshard._core.spans import Span


class Global(NamedTuple):
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Record:
    """An object of a class that reshard does not know: only what the pickle said about it.

    Each such class has its own subclass, from `stand_in`, which also stands for the class itself.
    """

    __slots__ = ("args", "called", "items", "keywords", "pairs", "state")
    origin: ClassVar[Global]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]
    called: bool
    """Whether the pickle called the class or function, as opposed to its `__new__`."""

    def __new__(cls, /, *args: Any, **keywords: Any) -> Self:
        record = super().__new__(cls)
        record.args, record.keywords, record.called = args, keywords, False
        record.state, record.items, record.pairs = None, [], []
        return record

    def __init__(self, /, *args: Any, **keywords: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)

    @property
    def fields(self) -> dict[str, Any]:
        """The attributes, whether the class kept them in a dict or in slots."""
        parts = self.state if type(self.state) is tuple and len(self.state) == 2 else (self.state,)
        return {key: value for part in parts if type(part) is dict for key, value in part.items()}

    def __repr__(self) -> str:
        return f"<{self.origin}>"


@lru_cache(maxsize=4096)
def stand_in(module: str, name: str) -> type[Record]:
    return type("StandIn", (Record,), {"__slots__": (), "origin": Global(module, name)})


def global_of(value: object) -> Global | None:
    """Name the class, function or constant that a pickle refers to without calling it."""
    if isinstance(value, Builder) or (isinstance(value, type) and issubclass(value, Record)):
        return value.origin
    return None


class Sealed:
    """An object that a pickle can hold, but whose attributes it cannot set."""

    __slots__ = ()

    def __setstate__(self, state: object) -> None:
        raise TypeError(f"it sets attributes of a {type(self).__name__}")


class Builder(Sealed):
    """Our own function, in the place of one that a pickle names."""

    __slots__ = ("build", "origin")

    def __init__(self, origin: Global, build: Callable[..., Any]) -> None:
        self.origin, self.build = origin, build

    def __call__(self, *args: Any) -> Any:
        return self.build(*args)


class Tensor(Sealed):
    """A tensor in a pickle. `name` is for messages about one that is being written."""

    __slots__ = ("is_parameter", "name", "node", "requires_grad")

    def __init__(
        self, node: Node, is_parameter: bool = False, requires_grad: bool = False, name: str = ""
    ) -> None:
        self.node, self.name = node, name
        self.is_parameter, self.requires_grad = is_parameter, requires_grad


class RunAsKey(Exception):
    """A pickle uses an `Unread` as the key of a dict, or as the member of a set."""


class Unread(Sealed):
    """A long run of bytes or of UTF-8 text that was left in its file."""

    __slots__ = ("opcode", "span")

    def __init__(self, span: Span, opcode: bytes) -> None:
        self.span, self.opcode = span, opcode
        """The opcode that precedes the run's length. With none, the run is itself opcodes."""

    def __hash__(self) -> int:
        raise RunAsKey

    @property
    def is_text(self) -> bool:
        return self.opcode in (pickle.BINUNICODE, pickle.BINUNICODE8)


class Size(tuple[int, ...]):
    """A `torch.Size`."""

    __slots__ = ()


class Ordered(dict[Any, Any]):
    """An `OrderedDict`. A state dict keeps its modules' versions in an attribute."""

    __slots__ = ("attributes",)

    def __init__(self, pairs: Iterable[tuple[Any, Any]] = (), attributes: Any = None) -> None:
        super().__init__(pairs)
        self.attributes = attributes

    def __setstate__(self, state: Any) -> None:
        self.attributes = state


def checked_shape(value: Any) -> Shape:
    if not is_shape(value):
        raise ValueError("a shape or offset is not a list of non-negative integers")
    return tuple(value)
