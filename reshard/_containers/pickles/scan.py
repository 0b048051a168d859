"""A filter that makes a pickle's opcodes safe for CPython's own unpickler.

That unpickler is ten times faster than one in Python, but a closed `find_class` does not tame it:
a huge length or memo index allocates gigabytes, and hashing a deeply nested tuple overflows the
stack. So lengths and indexes are checked here, and every tuple that could hold another one is
passed to a callback, by way of the persistent-id opcode, before anything can hash it. Long runs
of bytes can be replaced in the same way by their position.
"""

import pickle
import re
import struct
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cache

from reshard._core.backports import possessive
from reshard._core.sizes import KIB, MIB
from reshard._core.spans import Window


class Callback(IntEnum):
    """The last element of each tuple that reaches `persistent_load`."""

    TUPLE = 0
    PERSISTENT_ID = 1
    RUN = 2


_FIRST_READ, _LONGEST_READ = 4 * KIB, MIB
_LOOKAHEAD = 300  # More than any opcode with a one-byte length.
LONG_RUN = 4 * KIB
_LONGEST_NAME = 1000
_TUPLES = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
BYTES = (pickle.BINBYTES, pickle.BINBYTES8)
RUNS = (*BYTES, pickle.BYTEARRAY8, pickle.BINUNICODE, pickle.BINUNICODE8)
LENGTH_WIDTHS = {
    pickle.BINBYTES: 4,
    pickle.BINBYTES8: 8,
    pickle.BINUNICODE: 4,
    pickle.BINUNICODE8: 8,
    pickle.BYTEARRAY8: 8,
    pickle.BINSTRING: 4,
    pickle.LONG4: 4,
    pickle.SHORT_BINBYTES: 1,
    pickle.SHORT_BINUNICODE: 1,
    pickle.SHORT_BINSTRING: 1,
    pickle.LONG1: 1,
}
_SHORT_BY_PATTERN = 128


@cache
def _harmless_run(has_wide_lengths: bool) -> re.Pattern[bytes]:
    """Compile a pattern for a run of opcodes that need no attention, which is nearly all.

    Short texts with lengths of four bytes double the time to compile, and protocol 4 needs none.
    """
    number = rb"(?:K.|M..|J....)"
    memo = rb"(?:\x94|q.|r..[\x00-\x0f]\x00)"
    wrapped = memo + rb"?\x85?"
    lengths = range(_SHORT_BY_PATTERN)
    choices = [
        rb"[\x94Rbu)}\]\x81N\x88\x89sae012\x8f\x90\x91\x92\x93]",
        rb"[hq\x80].|j....|G.{8}|r..[\x00-\x0f]\x00",
        # Tuples of integers, alone or as the only argument of a call.
        rb"%b(?:\x85%b|%b(?:\x86%b|%b(?:\x87%b)?)?)?" % ((number, wrapped) * 3),
        rb"\((?:%bt%b)?" % (possessive(number, b"numbers"), wrapped),
        rb"[\x8cC\x8a](?:%b)" % b"|".join(rb"\x%02x.{%d}" % (n, n) for n in lengths),
    ]
    if has_wide_lengths:
        texts = b"|".join(rb"\x%02x.{%d}" % (n, n + 3) for n in lengths)
        choices.append(rb"X(?=.\0\0\0)(?:%b)" % texts)
    return re.compile(possessive(b"|".join(choices), b"opcodes"), re.DOTALL)


def _call_back(kind: Callback, tuple_opcode: bytes = pickle.TUPLE2) -> bytes:
    return pickle.BININT1 + bytes([kind]) + tuple_opcode + pickle.BINPERSID


_CHECK_TUPLE = _call_back(Callback.TUPLE)


class Scanner:
    """Filters one pickle. Raises ValueError for what is not one of protocol 2 or later."""

    def __init__(self, window: Window, start: int, left_from: Mapping[bytes, int]) -> None:
        self._window, self._left_from = window, left_from
        self._start = self.position = start
        """After `blocks` has ended, the first byte past the pickle."""
        self._ended = False
        self._read_size = _FIRST_READ

    def blocks(self) -> Iterator[bytes]:
        while not self._ended:
            size = min(self._read_size, self._window.span.length - self.position)
            if size <= 0:
                raise EOFError
            self._read_size = min(4 * self._read_size, _LONGEST_READ)
            yield b"".join(self._filtered(self._window.read(self.position, size)))

    def _filtered(self, data: bytes) -> Iterator[bytes]:
        has_wide_lengths = re.search(rb"X[\x00-\x7f]\0\0\0", data) is not None
        base, match = self.position, _harmless_run(has_wide_lengths).match
        is_last = base + len(data) == self._window.span.length
        limit = len(data) if is_last else len(data) - _LOOKAHEAD
        at = 0
        while at < limit and not self._ended:
            end = match(data, at).end()  # type: ignore[union-attr]
            opcode = data[end : end + 1]
            if opcode in _TUPLES:
                yield data[at : end + 1] + _CHECK_TUPLE
                at = end + 1
                continue
            yield data[at:end]
            at = end
            if at < limit:
                replacement, size = self._special(opcode, data, at, base)
                yield replacement
                at += size
        self.position = base + at

    def _special(self, opcode: bytes, data: bytes, at: int, base: int) -> tuple[bytes, int]:
        """Return what to pass on for the opcode at `at`, and the bytes it takes in the file."""

        def read(offset: int, length: int) -> bytes:
            piece = data[at + offset : at + offset + length]
            if len(piece) == length:
                return piece
            if base + at + offset + length > self._window.span.length:
                raise EOFError
            return self._window.read(base + at + offset, length)

        if opcode == pickle.STOP:
            self._ended = True
            return opcode, 1
        if opcode == pickle.FRAME:
            return b"", 9
        if opcode == pickle.BINPERSID:
            return _call_back(Callback.PERSISTENT_ID), 1
        if opcode == pickle.GLOBAL:
            text = read(0, min(_LONGEST_NAME, self._window.span.length - base - at))
            if (names := re.match(rb"c[^\n]+\n[^\n]+\n", text)) is None:
                raise ValueError(f"the name at byte {base + at:,} does not end")
            return names[0], names.end()
        if opcode == pickle.LONG_BINPUT:
            if int.from_bytes(read(1, 4), "little") > base + at - self._start:
                raise ValueError(f"the memo index at byte {base + at:,} is too large")
            return read(0, 5), 5
        if opcode not in LENGTH_WIDTHS:
            if at + _LOOKAHEAD > len(data) and opcode in b"KMJhjqG\x80":
                raise EOFError
            raise ValueError(f"byte {base + at:,} is {opcode.hex()}, which is no binary opcode")
        head = 1 + LENGTH_WIDTHS[opcode]
        length = int.from_bytes(read(1, head - 1), "little")
        if base + at + head + length > self._window.span.length:
            raise EOFError
        if length < self._left_from.get(opcode, length + 1):
            return read(0, head + length), head + length
        if length > _FIRST_READ:
            self._read_size = _FIRST_READ
        numbers = (base + at + head, length, opcode[0])
        pushed = b"".join(struct.pack("<cBq", pickle.LONG1, 8, number) for number in numbers)
        return pickle.MARK + pushed + _call_back(Callback.RUN, pickle.TUPLE), head + length
