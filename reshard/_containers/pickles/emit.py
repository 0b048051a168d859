"""Writing plain data and inert records as a pickle."""

import pickle
import struct
from collections.abc import Iterable
from typing import Any

from reshard._containers.pickles.inert import (
    Global,
    Ordered,
    Record,
    Size,
    Tensor,
    Unread,
    global_of,
    stand_in,
)
from reshard._containers.pickles.scan import LENGTH_WIDTHS
from reshard._core import ops
from reshard._core.errors import ConversionError
from reshard._core.output import Payload

_DEEPEST = 150
_SHORT_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


class Emitter:
    """Writes a pickle. Subclasses say how a tensor is written.

    Under protocol 2, plain data uses only opcodes that `torch.load(weights_only=True)` knows.
    """

    def __init__(self, protocol: int) -> None:
        self.protocol = protocol
        self.out = bytearray(pickle.PROTO + bytes([protocol]))
        """The opcodes since the last payload."""
        self.payloads: list[Payload] = []
        self._memo: dict[Any, bytes] = {}
        self._alive: list[Any] = []
        self._depth = 0

    def finish(self) -> bytes:
        return bytes(self.out + pickle.STOP)

    def tensor(self, tensor: Tensor) -> None:
        raise ConversionError("A tensor cannot be stored in this kind of pickle.")

    def value(self, value: Any) -> None:
        kind = type(value)
        if value is None or kind is bool:
            self.out += _CONSTANTS[value]
        elif kind is int:
            self.out += integer(value)
        elif kind is float:
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif kind is str:
            self.out += text(value)
        elif (origin := global_of(value)) is not None:
            self.name(origin)
        elif id(value) in self._memo:
            self.out += self._memo[id(value)]
        else:
            self._depth += 1
            if self._depth > _DEEPEST:
                raise ConversionError(f"A value is nested more than {_DEEPEST} deep.")
            self._compound(value)
            self._depth -= 1

    def name(self, origin: Global) -> None:
        if origin in self._memo:
            self.out += self._memo[origin]
            return
        if "." in origin.name and self.protocol < 4:
            owner, _, inner = origin.name.rpartition(".")
            self._call(Global("__builtin__", "getattr"), stand_in(origin.module, owner), inner)
        elif "." in origin.name or not f"{origin}".isprintable():
            self.out += text(origin.module) + text(origin.name) + pickle.STACK_GLOBAL
        else:
            self.out += pickle.GLOBAL + f"{origin.module}\n{origin.name}\n".encode()
        self._memoize(origin)

    def shared(self, value: str | Global) -> bytes:
        """Put `value` in the memo, and return the opcode that recalls it."""
        if value not in self._memo:
            if isinstance(value, Global):
                self.name(value)
            else:
                self.out += text(value)
                self._memoize(value)
            self.out += pickle.POP
        return self._memo[value]

    def splice(self, payload: Payload) -> None:
        """Let the engine write a tensor's bytes at this point of the pickle."""
        self.payloads.append(payload._replace(head=bytes(self.out) + payload.head))
        self.out.clear()

    def _compound(self, value: Any) -> None:
        if isinstance(value, Record):
            self._record(value)
        elif isinstance(value, Ordered):
            self._call(Global("collections", "OrderedDict"))
            self._fill(value, pairs=value.items(), state=value.attributes)
        elif isinstance(value, dict):
            self.out += pickle.EMPTY_DICT
            self._fill(value, pairs=value.items())
        elif isinstance(value, list):
            self.out += pickle.EMPTY_LIST
            self._fill(value, items=value)
        else:
            self._immutable(value)
            if not isinstance(value, tuple) or any(isinstance(item, tuple) for item in value):
                self._fill(value)

    def _immutable(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensor(value)
        elif isinstance(value, Size):
            self._call(Global("torch", "Size"), tuple(value))
        elif isinstance(value, tuple):
            self._tuple(value)
        elif isinstance(value, bytes) and self.protocol > 2:
            self.out += bytes_head(len(value)) + value
        elif isinstance(value, bytes):
            self._call(Global("_codecs", "encode"), value.decode("latin-1"), "latin1")
        elif isinstance(value, Unread):
            width = LENGTH_WIDTHS.get(value.opcode)
            head = value.opcode + value.span.length.to_bytes(width, "little") if width else b""
            self.splice(Payload(value.span.file, ops.raw_bytes(value.span), head))
        elif isinstance(value, set | frozenset | bytearray):
            content = bytes(value) if isinstance(value, bytearray) else sorted(value, key=repr)
            self._record(stand_in("builtins", type(value).__name__)(content))
        else:
            raise ConversionError(f"A value of type {type(value).__name__} cannot be written.")

    def _tuple(self, values: tuple[Any, ...]) -> None:
        is_long = len(values) >= len(_SHORT_TUPLES)
        if is_long:
            self.out += pickle.MARK
        for value in values:
            self.value(value)
        self.out += pickle.TUPLE if is_long else _SHORT_TUPLES[len(values)]

    def _call(self, origin: Global, *args: Any) -> None:
        self.name(origin)
        self._tuple(args)
        self.out += pickle.REDUCE

    def _record(self, record: Record) -> None:
        self.name(record.origin)
        self._tuple(record.args)
        if record.keywords:
            self.value(record.keywords)
            self.out += pickle.NEWOBJ_EX
        else:
            self.out += pickle.REDUCE if record.called else pickle.NEWOBJ
        self._fill(record, record.items, record.pairs, record.state)

    def _fill(
        self,
        value: Any,
        items: Iterable[Any] = (),
        pairs: Iterable[tuple[Any, Any]] = (),
        state: Any = None,
    ) -> None:
        """Memoize the object on the stack before its contents, which may refer back to it."""
        self._alive.append(value)
        self._memoize(id(value))
        flat_pairs = [part for pair in pairs for part in pair]
        for contents, opcode in ((list(items), pickle.APPENDS), (flat_pairs, pickle.SETITEMS)):
            if contents:
                self.out += pickle.MARK
                for content in contents:
                    self.value(content)
                self.out += opcode
        if state is not None:
            self.value(state)
            self.out += pickle.BUILD

    def _memoize(self, key: Any) -> None:
        index = len(self._memo)
        if index < 256:
            put, get, code = pickle.BINPUT, pickle.BINGET, bytes([index])
        else:
            put, get, code = pickle.LONG_BINPUT, pickle.LONG_BINGET, struct.pack("<I", index)
        self.out += put + code
        self._memo[key] = get + code


def new(origin: Global, state: Any) -> Record:
    """Make the record of an object of a plain class: made empty, then given its state."""
    kind = stand_in(*origin)
    record = kind.__new__(kind)
    record.state = state
    return record


def integer(value: int) -> bytes:
    if 0 <= value < 1 << 8:
        return pickle.BININT1 + bytes([value])
    if 0 <= value < 1 << 16:
        return pickle.BININT2 + struct.pack("<H", value)
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    digits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if len(digits) < 256:
        return pickle.LONG1 + bytes([len(digits)]) + digits
    return pickle.LONG4 + struct.pack("<i", len(digits)) + digits


def integers(values: tuple[int, ...]) -> bytes:
    """Pickle a tuple of integers."""
    body = b"".join(map(integer, values))
    if len(values) < len(_SHORT_TUPLES):
        return body + _SHORT_TUPLES[len(values)]
    return pickle.MARK + body + pickle.TUPLE


def text(value: str) -> bytes:
    encoded = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def bytes_head(size: int) -> bytes:
    if size < 1 << 32:
        return pickle.BINBYTES + struct.pack("<I", size)
    return pickle.BINBYTES8 + struct.pack("<Q", size)
