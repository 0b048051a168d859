"""Shortening a pickle that repeats a few records, so that the unpickler sees each piece once.

The caller finds the records, and leaves a stand-in of its own for them. All else is passed on, with
the memo renumbered, and loaded as any pickle is. Nothing here interprets an opcode's value.
"""

import gc
import pickle
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from reshard._containers.pickles.emit import integer
from reshard._containers.pickles.inert import Sealed
from reshard._containers.pickles.load import PickleOptions, load
from reshard._core.backports import possessive
from reshard._core.sizes import MIB
from reshard._core.spans import Span, Window
from reshard._storage.reader import MemoryWindow

GET = rb"(?:h.|j....)"
_AHEAD = 2 * MIB
"""How much is in view at first, and read at once from a bucket. A longer string is `Unusual`."""
_GET_LENGTHS = {pickle.BINGET: 2, pickle.LONG_BINGET: 5}
_FRAME_HEAD, _PIECES_AT_ONCE, _LONGEST_PIECE = 9, 1000, 2000
_COUNTED = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(256))
_PLAIN = (
    rb"[Rbu)}\]\x81N\x88\x89sae012\x8f\x90\x91\x92\x93(t\x85\x86\x87]"
    rb"|[K\x80].|M..|J....|G.{8}|[\x8cC\x8a](?:%b)" % _COUNTED
)
_NUMBERED = rb"\x94|[hq].|[jr]....|\x95.{8}"
_STEP = re.compile(rb"((?:%b)*)(%b|)" % (_PLAIN, _NUMBERED), re.DOTALL)
_OPCODES = re.compile(possessive(rb"%b|%b" % (_NUMBERED, _PLAIN), b"opcodes"), re.DOTALL)


class Unusual(Exception):
    """The pickle must be loaded whole, which is also the way to name its fault."""


class StandIn(Sealed):
    """Takes the place of what was left out. A pickle can do nothing with it but hold it."""

    __slots__ = ()


class _Lost(StandIn):
    """An object within a record that was left out."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]


LOST = _Lost()


class Unframed:
    """A view that moves along a pickle, without the headers of its frames."""

    def __init__(self, window: Window) -> None:
        self._window, self._position = window, 0
        window.expect([(0, window.span.length)])
        self.data = b""
        self._next_frame, self._ahead = 2, _AHEAD
        self._seams: list[int] = []

    def view_from(self, at: int) -> int:
        """Move on if little is left after `at`, and return where that place is now."""
        size = min(self._ahead, self._window.span.length - self._position)
        if len(self.data) - at >= self._ahead or not size:
            return at
        more = self._window.read(self._position, size)
        self._seams = [seam - at for seam in self._seams if seam >= at]
        parts, start, length = [memoryview(self.data)[at:]], 0, len(self.data) - at
        while 0 <= (head := self._next_frame - self._position) < size:
            if head + _FRAME_HEAD > size and size == self._ahead:
                size = head
            elif more[head : head + 1] != pickle.FRAME:
                self._next_frame = -1  # Any later frames stay in view.
            else:
                parts.append(memoryview(more)[start:head])
                length, start = length + head - start, head + _FRAME_HEAD
                self._seams.append(length)
                self._next_frame += _FRAME_HEAD + int.from_bytes(more[head + 1 : start], "little")
        self.data = b"".join([*parts, memoryview(more)[start:size]])
        self._position += size
        return 0

    def widen_if_at_end(self, end: int) -> bool:
        """Look further ahead from now on, if a record may have stopped only where the view does."""
        is_cut = len(self.data) - end < _LONGEST_PIECE and self._position < self._window.span.length
        if is_cut:
            self._ahead = 2 * max(self._ahead, len(self.data))
        return is_cut

    def seams(self, start: int, end: int) -> list[int]:
        """List the places strictly between these where a header was taken out."""
        seams = self._seams
        first = bisect_right(seams, start)
        if first == len(seams) or seams[first] >= end:
            return []
        return seams[first : bisect_left(seams, end)]

    def require_between_opcodes(self, start: int, places: Iterable[int]) -> None:
        """Refuse a place within an opcode. The unpickler would take a header there for data."""
        for place in places:
            if _OPCODES.match(self.data, start, place).end() != place:  # type: ignore[union-attr]
                raise Unusual
            start = place


Recall = Callable[[int], bytes | None]
"""Gives the opcode of the string in a memo slot that was left out, or None for another object."""


class Abridged:
    """The shorter pickle. `slots` counts the entries of the original's memo."""

    def __init__(self, records: bytes) -> None:
        """Prepare to pass opcodes on, up to one where the pattern `records` matches."""
        others = rb"(?:\x94|(?!%b)%b|%b|q.|r....|\x95.{8}){0,4096}" % (records, GET, _PLAIN)
        self._match_others = re.compile(others, re.DOTALL).match
        self._out = bytearray()
        self.slots = self._own_slots = 0
        self._starts: list[int] = [0]
        self._stretches: list[int | Recall | None] = [0]
        """From each start on: the first slot in the shorter pickle, or else it was left out."""
        self._gets: dict[bytes, bytes] = {}
        self._stand_ins: list[StandIn] = [LOST]
        self._recalled: dict[int, bytes] = {}
        self._piece_count = 0
        self.pieces: list[Any] = []
        """The value of each piece, after `load`."""

    def pass_on(self, view: Unframed, at: int, least: int) -> int | None:
        """Pass on the opcodes up to `least`, and on to a record. Return None after the last."""
        data = view.data
        end: int = self._match_others(data, least).end()  # type: ignore[union-attr]
        if end == at:
            return self._pass_on_rare(view, at)
        if least > at:
            view.require_between_opcodes(at, [least])
        if seams := view.seams(at, end):
            view.require_between_opcodes(at, seams)
        out, gets, first = self._out, self._gets, self.slots
        for plain, numbered in _STEP.findall(data, at, end):
            out += plain
            if numbered == pickle.MEMOIZE:
                out += numbered
                self.slots += 1
            elif numbered:
                out += gets.get(numbered) or self._renumbered(numbered)
        self._own_slots += self.slots - first
        return end

    def _renumbered(self, opcode: bytes) -> bytes:
        if opcode[:1] in _GET_LENGTHS:
            return self._get(opcode)
        if opcode.startswith(pickle.FRAME):
            return b""
        if slot_of(opcode) != self.slots:
            raise Unusual
        self.slots += 1
        return pickle.MEMOIZE

    def pass_on_key(self, view: Unframed, at: int) -> int:
        """Pass on a stored string, if one is next. It is all that lies between most tensors."""
        data = view.data
        if data.startswith(pickle.SHORT_BINUNICODE, at) and at + 1 < len(data):
            end = at + 3 + data[at + 1]
            if data.startswith(pickle.MEMOIZE, end - 1) and not view.seams(at, end):
                self._out += data[at:end]
                self.slots += 1
                self._own_slots += 1
                return end
        return at

    def _pass_on_rare(self, view: Unframed, at: int) -> int | None:
        opcode = view.data[at : at + 1]
        if opcode == pickle.STOP:
            self._out += opcode
            return None
        if opcode in (pickle.BINUNICODE, pickle.BINBYTES):
            end = at + 5 + int.from_bytes(view.data[at + 1 : at + 5], "little")
        elif name := re.compile(rb"c[^\n]+\n[^\n]+\n").match(view.data, at):
            end = name.end()
        else:
            raise Unusual
        if end > len(view.data) or view.seams(at, end):
            raise Unusual
        self._out += view.data[at:end]
        return end

    def add_pieces(self, pieces: Sequence[bytes]) -> range:
        """Have these evaluated here, each to one object. Return their places in `self.pieces`."""
        out, gets, first = self._out, self._gets, self._piece_count
        for start in range(0, len(pieces), _PIECES_AT_ONCE):
            out += pickle.EMPTY_LIST + pickle.MARK
            for plain, numbered in _STEP.findall(b"".join(pieces[start : start + _PIECES_AT_ONCE])):
                out += plain
                if len(numbered) > 1:
                    out += gets.get(numbered) or self._get(numbered)
            out += pickle.APPENDS + pickle.BINPERSID + pickle.POP
        self._piece_count += len(pieces)
        return range(first, self._piece_count)

    def leave_out(self, slots: int, recall: Recall | None = None) -> None:
        """Skip the memo entries of records. `recall` counts from the first of them."""
        if slots:
            self._starts += self.slots, self.slots + slots
            self._stretches += recall, self._own_slots
            self.slots += slots

    def push(self, stand_in: StandIn, then: bytes = b"") -> None:
        if (opcodes := self._recalled.get(id(stand_in))) is None:
            opcodes = integer(len(self._stand_ins)) + pickle.BINPERSID + pickle.MEMOIZE
            self._stand_ins.append(stand_in)
            self._recalled[id(stand_in)] = _get_opcode(self._own_slots)
            self._own_slots += 1
            self._starts.append(self.slots)
            self._stretches.append(self._own_slots)
        self._out += opcodes + then

    def load(self, file: str, options: PickleOptions) -> Any:
        def receive(value: Any) -> StandIn | None:
            if type(value) is int:
                return self._stand_ins[value]
            self.pieces += value
            return None

        window = MemoryWindow(Span(file, 0, len(self._out)), memoryview(self._out))
        # A `Recall` may lead back here, and a command never collects cycles.
        del self._out, self._starts, self._stretches, self._gets
        return load(window, options._replace(persistent_load=receive))[0]

    def _get(self, opcode: bytes) -> bytes:
        if (slot := slot_of(opcode)) >= self.slots:
            raise Unusual
        number = bisect_right(self._starts, slot) - 1
        stretch, inside = self._stretches[number], slot - self._starts[number]
        if isinstance(stretch, int):
            replacement = _get_opcode(stretch + inside)
        else:
            replacement = (stretch and stretch(inside)) or integer(0) + pickle.BINPERSID
        self._gets[opcode] = replacement
        return replacement


class Pieces(dict[bytes, int]):
    """Numbers distinct pieces of records. Each pushes one object, set `within` others."""

    def __init__(self, abridged: Abridged, within: bytes = b"%b") -> None:
        self._abridged, self._within = abridged, within
        self.opcodes: list[bytes] = []
        self.slots = bytearray()
        """The memo entries that each makes."""
        self.evaluated: list[int] = []

    def __missing__(self, opcodes: bytes) -> int:
        is_text = opcodes.startswith(pickle.SHORT_BINUNICODE)
        if is_text and opcodes[2 + opcodes[1] :] != pickle.MEMOIZE:
            raise Unusual
        self[opcodes] = number = len(self.opcodes)
        self.opcodes.append(opcodes)
        self.slots.append(1 if is_text else 0 if is_get(opcodes) else count_slots(opcodes))
        return number

    def evaluate(self) -> None:
        """Have the new ones evaluated at this point of the pickle."""
        fresh = self.opcodes[len(self.evaluated) :]
        self.evaluated += self._abridged.add_pieces([self._within % piece for piece in fresh])

    def objects(self) -> list[Any]:
        return [self._abridged.pieces[at] for at in self.evaluated]


def is_get(opcodes: bytes) -> bool:
    return len(opcodes) == _GET_LENGTHS.get(opcodes[:1])


def slot_of(opcode: bytes) -> int:
    return int.from_bytes(opcode[1:], "little")


def count_slots(opcodes: bytes) -> int:
    return [numbered for _, numbered in _STEP.findall(opcodes)].count(pickle.MEMOIZE)


def require_no_stand_in(values: list[Any]) -> None:
    """Refuse values that hold a stand-in at any depth, since they differ from the original's."""
    seen: set[int] = set()
    while values:
        fresh = {id(own): own for own in values if type(own) not in (str, int, type)}
        values = [fresh[number] for number in fresh.keys() - seen]
        seen.update(fresh)
        if any(issubclass(kind, StandIn) for kind in set(map(type, values))):
            raise Unusual
        values = gc.get_referents(*(own for own in values if not callable(own)))


def _get_opcode(slot: int) -> bytes:
    return pickle.LONG_BINGET + slot.to_bytes(4, "little")
