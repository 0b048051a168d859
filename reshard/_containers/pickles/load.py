"""Unpickling into plain data and inert records."""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import (
    Builder,
    Global,
    Ordered,
    RunAsKey,
    Size,
    Unread,
    checked_shape,
    stand_in,
)
from reshard._containers.pickles.scan import LONG_RUN, RUNS, Callback, Scanner
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError, Error
from reshard._core.spans import Window

_DEEPEST_TUPLE = 64
_SPARE_TUPLE_ELEMENTS = 1_000_000
_MOST_GLOBALS = 10_000

# Nothing named here could run in any case. But no trainer saves these, so a file that names one
# was made to attack whoever loads it, and it must not be passed on as if it were sound.
_HOSTILE_MODULES = Regex(
    "os|posix|nt|sys|subprocess|commands|pty|shutil|runpy|importlib|ctypes|socket|webbrowser|code"
    "|pdb|bdb|timeit|urllib|http|requests|pickle|_pickle|marshal"
)
_HOSTILE_BUILTINS = frozenset(("eval", "exec", "execfile", "compile", "open", "__import__"))


class PickleOptions(NamedTuple):
    """How one kind of file's pickles are read. Other globals become stand-ins."""

    known: Mapping[tuple[str, str], Any] = {}
    """What to use for a global, by module and name. A pickle must not be able to alter it."""
    persistent_load: Callable[[Any], Any] | None = None
    left_from: Mapping[bytes, int] = {}
    """By opcode: the length from which a run of bytes or text becomes `Unread`."""


LONG_RUNS = dict.fromkeys(RUNS, LONG_RUN)


def load(window: Window, options: PickleOptions, start: int = 0) -> tuple[Any, int]:
    """Return the object pickled at `start`, and the position after it."""
    file = window.span.file
    scanner = Scanner(window, start, options.left_from)
    unpickler = _Unpickler(scanner, window, options)
    try:
        return unpickler.load(), scanner.position
    except RunAsKey:
        return load(window, options._replace(left_from={}), start)
    except Error:
        raise
    except EOFError:
        end = window.span.offset + window.span.length
        raise CheckpointError(
            f"{file} is cut short: a pickle in it runs past byte {end:,}. Copy the file again.",
            file=file,
        ) from None
    except Exception as cause:
        raise CheckpointError(f"{file} has a damaged pickle: {cause}.", file=file) from cause


def builders(functions: Mapping[str, Callable[..., Any]]) -> dict[tuple[str, str], Any]:
    """Make entries for `PickleOptions.known` of functions by the dotted name that they replace."""
    origins = {name: Global(*name.rsplit(".", 1)) for name in functions}
    return {origin: Builder(origin, functions[name]) for name, origin in origins.items()}


def _encode(text: str | Unread, encoding: str) -> Any:
    """Stand in for the call by which protocol 2, which has no bytes, spells them."""
    if isinstance(text, str) and encoding in ("latin1", "latin-1"):
        return text.encode("latin-1")
    return stand_in("_codecs", "encode")(text, encoding)


def _size(sizes: tuple[int, ...]) -> Size:
    return Size(checked_shape(sizes))


_ALWAYS_KNOWN = {
    **builders(
        {"collections.OrderedDict": Ordered, "_codecs.encode": _encode, "torch.Size": _size}
    ),
    **builders({f"{module}.bytes": lambda: b"" for module in ("builtins", "__builtin__")}),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, scanner: Scanner, window: Window, options: PickleOptions) -> None:
        super().__init__(io.BufferedReader(_Blocks(scanner.blocks())), encoding="utf-8")
        self._scanner, self._span, self._options = scanner, window.span, options
        self._tuple_elements = self._globals = 0

    def find_class(self, module: str, name: str, /) -> Any:
        known = self._options.known.get((module, name)) or _ALWAYS_KNOWN.get((module, name))
        if known is not None:
            return known
        is_hostile_builtin = module in ("builtins", "__builtin__") and name in _HOSTILE_BUILTINS
        if is_hostile_builtin or _HOSTILE_MODULES.fullmatch(module.partition(".")[0]):
            # pickle records os.system under the name of the platform's own module.
            called = f" (os.{name})" if module in ("posix", "nt") else ""
            raise CheckpointError(
                f"{self._span.file} has a pickle that names {module}.{name}{called}, which would "
                "run code when loaded. Nothing was run. Do not trust this file."
            )
        self._globals += 1
        if self._globals > _MOST_GLOBALS:
            raise ValueError(f"it names more than {_MOST_GLOBALS:,} classes")
        return stand_in(module, name)

    def persistent_load(self, call: Any) -> Any:
        kind = call[-1]
        if kind == Callback.TUPLE:
            self._check_tuple(call[0], 1)
            return call[0]
        if kind != Callback.PERSISTENT_ID:
            return Unread(self._span.part(call[0], call[1]), bytes([call[2]]))
        if self._options.persistent_load is None:
            raise ValueError("it refers to data outside itself")
        return self._options.persistent_load(call[0])

    def _check_tuple(self, value: tuple[Any, ...], depth: int) -> None:
        """Bound the depth and the work of hashing, which visits a shared tuple at each use."""
        self._tuple_elements += len(value)
        allowed = _SPARE_TUPLE_ELEMENTS + self._scanner.position
        if depth > _DEEPEST_TUPLE or self._tuple_elements > allowed:
            raise ValueError(f"its tuples nest more than {_DEEPEST_TUPLE} deep, or without end")
        for element in value:
            if type(element) is tuple:
                self._check_tuple(element, depth + 1)


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            if (block := next(self._blocks, None)) is None:
                return 0
            self._rest = memoryview(block)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
