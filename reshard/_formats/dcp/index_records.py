"""Taking the records that each chunk has out of a large `.metadata`, before it is unpickled.

They are a chunk's box, in its tensor's list, and its place, in `storage_data`. The patterns here
only find where records and their pieces end. The unpickler evaluates each distinct piece, so a
record means what it would in place. One that no pattern matches stays in place.
"""

import pickle
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard._containers.pickles.abridging import (
    GET,
    Abridged,
    StandIn,
    Unframed,
    Unusual,
    count_slots,
    slot_of,
)
from reshard._core.spans import Window

Column = NDArray[Any]

_PARTS = {b"get": GET, b"new": rb"%b\)\x81\x94?\}\x94?\(" % GET}
_PARTS[b"int"] = rb"(?:K.|M..|J....|\x8a(?:\x05.{5}|\x06.{6}|\x07.{7}|\x08.{8}))"
_PARTS[b"tuple"] = (
    rb"(?:%(int)b(?:\x85|%(int)b(?:\x86|%(int)b\x87))\x94?|\)|\(%(int)b{0,32}t\x94?)" % _PARTS
)
_PARTS[b"size"] = rb"(?:%(get)b%(tuple)b\x85\x94?R\x94?|%(tuple)b)" % _PARTS
# A string is taken to end at the next MEMOIZE, and `_name_slots` checks that against its length.
_PARTS[b"name"] = rb"(?:\x8c.[^\x94]{0,255}\x94|%b)" % GET
_PARTS[b"properties"] = (
    rb"(?:%(get)b\)\x81\x94?(?:\(%(flags)bt\x94?|\}\x94?\(%(flags)bu)b|%(get)b)"
    % {**_PARTS, b"flags": rb"(?:%b|[\x88\x89]){0,16}" % GET}
)
_HEAD = rb"%(new)b%(get)b%(properties)b%(get)b%(size)b%(get)b\]\x94?" % _PARTS
_BOX = rb"%(new)b%(get)b%(size)b%(get)b%(size)bub" % _PARTS
_PLACE_FIELDS = (
    rb"(%(name)b)" % _PARTS,
    rb"(?:%(int)b|N)((?:%(get)b(?:%(size)b|N))?)" % _PARTS,
    rb"(%(name)b)" % _PARTS,
    rb"(%(int)b)" % _PARTS,
    rb"(%(int)b)" % _PARTS,
)
_PLACE_FRAME = (
    rb"%(new)b%(get)b" % _PARTS,
    GET,
    rb"ub%(new)b%(get)b" % _PARTS,
    GET,
    GET,
    rb"(?:%bN)?ubs?" % GET,
)
_MOST_PLACES_AT_ONCE, _MOST_FRAMES, _MOST_LISTS_OF_A_HEAD = 4096, 8, 16


def _place_pattern(frame: Sequence[bytes]) -> bytes:
    return b"".join(map(bytes.__add__, frame, (*_PLACE_FIELDS, b"")))


_ANY_PLACE = _place_pattern([b"(%b)" % part for part in _PLACE_FRAME])
_match_head, _match_any_place = (re.compile(own, re.DOTALL).match for own in (_HEAD, _ANY_PLACE))
_BOXES = re.compile(_BOX, re.DOTALL)


class Tensor(StandIn):
    """A tensor's record: the piece with its empty list of chunks, and the piece of each chunk."""

    __slots__ = ("boxes", "head")

    def __init__(self, head: int, boxes: list[int]) -> None:
        self.head, self.boxes = head, boxes


class Places(StandIn):
    """A run of `storage_data`. A key and a file are pieces, and a corner is a dict that is one."""

    __slots__ = ("corners", "files", "keys", "lengths", "offsets")
    keys: Column
    corners: Column
    files: Column
    offsets: Column
    lengths: Column


class _Pieces(dict[bytes, int]):
    """Numbers the distinct pieces of one kind, and counts the memo entries of each."""

    def __init__(self, slots: Callable[[bytes], int]) -> None:
        self._count = slots
        self.opcodes: list[bytes] = []
        self.slots: list[int] = []
        self.evaluated: list[int] = []
        """The place of each in `Abridged.pieces`."""

    def __missing__(self, opcodes: bytes) -> int:
        self[opcodes] = number = len(self.opcodes)
        self.opcodes.append(opcodes)
        self.slots.append(self._count(opcodes))
        return number

    def evaluate(self, abridged: Abridged, around: bytes = b"%b") -> None:
        fresh = self.opcodes[len(self.evaluated) :]
        self.evaluated += [abridged.add_piece(around % opcodes) for opcodes in fresh]

    def values(self, abridged: Abridged) -> list[Any]:  # type: ignore[override]
        return [abridged.pieces[at] for at in self.evaluated]


class _Frame(NamedTuple):
    """The opcodes around the fields of a place, which a whole index usually shares."""

    pattern: re.Pattern[bytes]
    slots: tuple[int, int]
    """The memo entries of the place's two objects."""
    sets_itself: bool
    """Whether each place has its own SETITEM, as those that reshard writes do."""


class Records:
    """One pass over an index."""

    def __init__(self, window: Window) -> None:
        self._view = Unframed(window)
        self.abridged = Abridged(_HEAD + b"|" + _place_pattern(_PLACE_FRAME))
        self.heads, self.boxes, self.corners = (_Pieces(count_slots) for _ in range(3))
        self.keys, self.files = _Pieces(_name_slots), _Pieces(_name_slots)
        self.samples: list[int] = []
        """For each frame, the piece that is a pair made of it. See `_frame`."""
        self._frames: dict[tuple[bytes, ...], _Frame] = {}
        self._lists: dict[bytes, list[tuple[bytes, Tensor, int]]] = {}
        at: int | None = 0
        while at is not None:
            at = self._step(self._view.view_from(at))

    def _step(self, at: int) -> int | None:
        end, is_taken = at, False
        if head := _match_head(self._view.data, at):
            end, is_taken = self._take_tensor(head[0], at)
        elif place := _match_any_place(self._view.data, at):
            end, is_taken = self._take_places(self._frame(place), at)
        return end if is_taken else self.abridged.pass_on(self._view, at, end)

    def _take_tensor(self, head: bytes, at: int) -> tuple[int, bool]:
        """Return where the records at `at` end, and whether they were left out."""
        view, known = self._view, self._lists.setdefault(head, [])
        for record, tensor, slots in known:  # noqa: B007
            if view.data.startswith(record, at):  # Most tensors repeat another's very bytes.
                end = at + len(record)
                break
        else:
            end, boxes = self._chunk_list(at + len(head))
            if boxes is None:
                return end, False
            tensor = Tensor(self.heads[head], list(map(self.boxes.__getitem__, boxes)))
            self.heads.evaluate(self.abridged, b"%bub")
            self.boxes.evaluate(self.abridged)
            slots = self.heads.slots[tensor.head]
            slots += sum(map(self.boxes.slots.__getitem__, tensor.boxes))
            known[:] = (view.data[at:end], tensor, slots), *known[: _MOST_LISTS_OF_A_HEAD - 1]
        view.require_between_opcodes(at, view.seams(at, end))
        self.abridged.leave_out(slots)
        self.abridged.push(tensor)
        return end, True

    def _chunk_list(self, at: int) -> tuple[int, list[bytes] | None]:
        """Read batches of boxes up to the tensor's end. Without that, say how far they go."""
        data, boxes = self._view.data, list[bytes]()
        while not data.startswith(pickle.SETITEMS + pickle.BUILD, at):
            is_marked = data.startswith(pickle.MARK, at)
            batch = list(map(re.Match.group, _in_a_row(_BOXES, data, at + is_marked)))
            at += is_marked + sum(map(len, batch))
            closing = pickle.APPENDS if is_marked else pickle.APPEND
            if not data.startswith(closing, at) or not (is_marked or len(batch) == 1):
                return at, None
            boxes += batch
            at += 1
        return at + 2, boxes

    def _frame(self, place: re.Match[bytes]) -> _Frame:
        frame = place.groups()[::2]
        if frame not in self._frames:
            if len(self._frames) == _MOST_FRAMES:
                raise Unusual
            # Fields of 1 to 5 show which attribute each one becomes.
            sample = b"%bK\1%bK\2%bK\3%bK\4%bK\5%b\x86" % (*frame[:5], frame[5].removesuffix(b"s"))
            self.samples.append(self.abridged.add_piece(sample))
            pattern = re.compile(_place_pattern(list(map(re.escape, frame))), re.DOTALL)
            slots = count_slots(frame[0]), count_slots(frame[2])
            self._frames[frame] = _Frame(pattern, slots, frame[5].endswith(pickle.SETITEM))
        return self._frames[frame]

    def _take_places(self, frame: _Frame, at: int) -> tuple[int, bool]:
        view = self._view
        found = list(islice(_in_a_row(frame.pattern, view.data, at), _MOST_PLACES_AT_ONCE))
        end = found[-1].end()
        # One pair can stand for many only where nothing but their dict gets to see them.
        if not (frame.sets_itself or view.data.startswith(pickle.SETITEMS, end)):
            return end, False
        for seam in view.seams(at, end):
            place = found[bisect_right(found, seam, key=re.Match.start) - 1]
            view.require_between_opcodes(place.start(), [seam])
        keys, corners, files, offsets, lengths = zip(*map(re.Match.groups, found), strict=True)
        places = Places()
        places.offsets, places.lengths = _integers(offsets), _integers(lengths)
        places.keys, key_slots = _numbered(keys, self.keys)
        places.corners, corner_slots = _numbered(corners, self.corners)
        places.files, file_slots = _numbered(files, self.files)
        self._leave_out(places, frame, key_slots, corner_slots, file_slots)
        self.abridged.push(places, pickle.NONE + (pickle.SETITEM if frame.sets_itself else b""))
        return end, True

    def _leave_out(self, places: Places, frame: _Frame, *slots: Column) -> None:
        """Skip the memo entries of places, but let later opcodes recall their strings."""
        keys, corners, files = slots
        ends = np.cumsum(keys + corners + files + sum(frame.slots), dtype=np.int32)
        key_at = ends - files - frame.slots[1] - corners - keys
        strings = (self.keys, places.keys, key_at), (self.files, places.files, ends - files)
        self.corners.evaluate(self.abridged, b"}(%bu")
        first = self.abridged.slots
        self.abridged.leave_out(int(ends[-1]), partial(_string_at, strings))
        for pieces, numbers, positions in strings:
            for number in range(len(pieces.evaluated), len(pieces.opcodes)):
                recalled = -1 if pieces.slots[number] else slot_of(pieces.opcodes[number]) - first
                if recalled >= 0 and recalled >= positions[np.argmax(numbers == number)]:
                    raise Unusual  # It is recalled before it is stored.
            pieces.evaluate(self.abridged)


def _in_a_row(pattern: re.Pattern[bytes], data: bytes, at: int) -> Iterator[re.Match[bytes]]:
    return iter(pattern.scanner(data, at).match, None)  # type: ignore[attr-defined]


def _name_slots(opcodes: bytes) -> int:
    if not opcodes.startswith(pickle.SHORT_BINUNICODE):
        return 0
    if opcodes[1] != len(opcodes) - 3:
        raise Unusual
    return 1


def _integers(opcodes: Sequence[bytes]) -> Column:
    # The pattern has let only integers through.
    numbers = pickle.loads(b"(%bl." % b"".join(opcodes))
    return np.fromiter(numbers, np.int64, len(numbers))


def _numbered(column: Sequence[bytes], pieces: _Pieces) -> tuple[Column, Column]:
    """Return the number of each piece, and its memo entries."""
    numbers = list(map(pieces.__getitem__, column))
    slots = bytes(map(pieces.slots.__getitem__, numbers))
    return np.fromiter(numbers, np.int32, len(numbers)), np.frombuffer(slots, np.uint8)


def _string_at(strings: Sequence[tuple[_Pieces, Column, Column]], slot: int) -> bytes | None:
    for pieces, numbers, positions in strings:
        row = int(np.searchsorted(positions, slot, "right")) - 1
        if row >= 0 and positions[row] == slot and pieces.slots[numbers[row]]:
            return pieces.opcodes[int(numbers[row])].removesuffix(pickle.MEMOIZE)
    return None
