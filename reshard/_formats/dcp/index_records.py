"""Taking the records that each chunk has out of a large `.metadata`, before it is unpickled.

They are a chunk's box, in its tensor's list, its place, in `storage_data`, and perhaps its item in
a rank's plan. The unpickler evaluates each distinct piece of them, so a record means what it would
in place. One that no pattern matches stays in place.
"""

import pickle
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard._containers.pickles.abridging import (
    LOST,
    Abridged,
    Pieces,
    StandIn,
    Unframed,
    Unusual,
    count_slots,
    is_get,
    slot_of,
)
from reshard._core.spans import Window
from reshard._formats.dcp import index_patterns as patterns

Column = NDArray[Any]

_MOST_AT_ONCE, _MOST_FRAMES, _MOST_LISTS_OF_A_HEAD = 4096, 8, 16
_ANY_PLACE = patterns.place([b"(%b)" % part for part in patterns.PLACE_FRAME])
_HEAD, _BOX, _PLACE, _PLAN_ITEM = (
    re.compile(own, re.DOTALL)
    for own in (patterns.HEAD, patterns.BOX, _ANY_PLACE, patterns.PLAN_ITEM)
)
_slots_before_name = lru_cache(maxsize=16)(count_slots)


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
        self.abridged = abridged = Abridged(
            b"|".join((patterns.HEAD, _ANY_PLACE, patterns.PLAN_ITEM))
        )
        self.heads, self.boxes = Pieces(abridged, b"%bub"), Pieces(abridged)
        self.keys, self.files = Pieces(abridged), Pieces(abridged)
        self.corners, self._unread = Pieces(abridged, b"}(%bu"), Pieces(abridged)
        self.samples: list[int] = []
        """For each frame, the piece that is a pair made of it. See `_frame`."""
        self._frames: dict[tuple[bytes, ...], _Frame] = {}
        self._lists: dict[bytes, list[tuple[bytes, Tensor, int]]] = {}
        at: int | None = 0
        while at is not None:
            at = self._step(self._view.view_from(at))
        del self._view, self._lists

    def _step(self, at: int) -> int | None:
        data, end, is_taken = self._view.data, at, False
        if head := _HEAD.match(data, at):
            end, is_taken = self._take_tensor(head[0], at)
            if is_taken:
                return self.abridged.pass_on_key(self._view, end)
        elif place := _PLACE.match(data, at):
            end, is_taken = self._take_places(self._frame(place), at)
        elif _PLAN_ITEM.match(data, at):
            end, is_taken = self._take_plan_items(at)
        if is_taken:
            return end
        if end > at and self._view.widen_if_at_end(end):
            return at
        return self.abridged.pass_on(self._view, at, end)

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
            self.heads.evaluate()
            self.boxes.evaluate()
            slots = self.heads.slots[tensor.head]
            slots += sum(map(self.boxes.slots.__getitem__, tensor.boxes))
            known[:] = (view.data[at:end], tensor, slots), *known[: _MOST_LISTS_OF_A_HEAD - 1]
        if seams := view.seams(at, end):
            view.require_between_opcodes(at, seams)
        self.abridged.leave_out(slots)
        self.abridged.push(tensor)
        return end, True

    def _chunk_list(self, at: int) -> tuple[int, list[bytes] | None]:
        """Read batches of boxes up to the tensor's end. Without that, say how far they go."""
        data, boxes = self._view.data, list[bytes]()
        while not data.startswith(pickle.SETITEMS + pickle.BUILD, at):
            is_marked = data.startswith(pickle.MARK, at)
            batch = list(map(re.Match.group, _in_a_row(_BOX, data, at + is_marked)))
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
            self.samples += self.abridged.add_pieces([sample])
            pattern = re.compile(patterns.place(list(map(re.escape, frame))), re.DOTALL)
            slots = count_slots(frame[0]), count_slots(frame[2])
            self._frames[frame] = _Frame(pattern, slots, frame[5].endswith(pickle.SETITEM))
        return self._frames[frame]

    def _run(
        self, pattern: re.Pattern[bytes], at: int, closing: bytes
    ) -> tuple[list[re.Match[bytes]], bool]:
        """Find records in a row. One can stand for all only if `closing` takes them at once."""
        view = self._view
        found = list(islice(_in_a_row(pattern, view.data, at), _MOST_AT_ONCE))
        for seam in view.seams(at, found[-1].end()):
            record = found[bisect_right(found, seam, key=re.Match.start) - 1]
            view.require_between_opcodes(record.start(), [seam])
        return found, view.data.startswith(closing, found[-1].end())

    def _take_plan_items(self, at: int) -> tuple[int, bool]:
        """Nothing reads these. It is enough that each piece would load."""
        found, is_whole = self._run(_PLAN_ITEM, at, pickle.APPENDS)
        if not is_whole:
            return found[-1].end(), False
        unread, corners, first = self._unread, self.corners, self.abridged.slots
        slots, names = 0, dict[int, bytes]()
        for item in found:
            start, name, hint, corner, middle, *data = item.groups()
            ending = b"%bN%bN%bNub" % (data[0], data[2], data[4]) if data[0] else b"N"
            frame = b"%bN%bN%b%bub" % (start, hint, middle, ending)
            count = corners.slots[corners[corner]] + unread.slots[unread[frame]]
            for value in (name, *data[1::2]) if data[0] else (name,):
                if not is_get(value):
                    count += unread.slots[unread[value]]
                elif slot_of(value) >= first + slots:
                    raise Unusual  # It is recalled before it is stored.
            if not is_get(name):
                names[slots + _slots_before_name(start)] = name.removesuffix(pickle.MEMOIZE)
            slots += count
        unread.evaluate()
        corners.evaluate()
        self.abridged.leave_out(slots, names.get)
        self.abridged.push(LOST)
        return found[-1].end(), True

    def _take_places(self, frame: _Frame, at: int) -> tuple[int, bool]:
        found, is_whole = self._run(
            frame.pattern, at, b"" if frame.sets_itself else pickle.SETITEMS
        )
        if not is_whole:
            return found[-1].end(), False
        keys, corners, files, offsets, lengths = zip(*map(re.Match.groups, found), strict=True)
        places = Places()
        places.offsets, places.lengths = _integers(offsets), _integers(lengths)
        places.keys, key_slots = _numbered(keys, self.keys)
        places.corners, corner_slots = _numbered(corners, self.corners)
        places.files, file_slots = _numbered(files, self.files)
        self._leave_out(places, frame, key_slots, corner_slots, file_slots)
        self.abridged.push(places, pickle.NONE + (pickle.SETITEM if frame.sets_itself else b""))
        return found[-1].end(), True

    def _leave_out(self, places: Places, frame: _Frame, *slots: Column) -> None:
        """Skip the memo entries of places, but let later opcodes recall their strings."""
        keys, corners, files = slots
        ends = np.cumsum(keys + corners + files + sum(frame.slots), dtype=np.int32)
        key_at = ends - files - frame.slots[1] - corners - keys
        strings = (
            (self.keys, places.keys, _narrowed(key_at)),
            (self.files, places.files, _narrowed(ends - files)),
        )
        self.corners.evaluate()
        first = self.abridged.slots
        self.abridged.leave_out(int(ends[-1]), partial(_string_at, strings))
        for pieces, numbers, positions in strings:
            for number in range(len(pieces.evaluated), len(pieces.opcodes)):
                recalled = -1 if pieces.slots[number] else slot_of(pieces.opcodes[number]) - first
                if recalled >= 0 and recalled >= positions.item(np.argmax(numbers == number)):
                    raise Unusual  # It is recalled before it is stored.
            pieces.evaluate()


def _in_a_row(pattern: re.Pattern[bytes], data: bytes, at: int) -> Iterator[re.Match[bytes]]:
    return iter(pattern.scanner(data, at).match, None)  # type: ignore[attr-defined]


def _integers(opcodes: Sequence[bytes]) -> Column:
    # The pattern has let only integers through.
    numbers = pickle.loads(b"(%bl." % b"".join(opcodes))
    return _narrowed(np.fromiter(numbers, np.int64, len(numbers)))


def _narrowed(column: Column) -> Column:
    if column.min() < 0:
        raise Unusual
    return column.astype(np.min_scalar_type(column.max()))


def _numbered(column: Sequence[bytes], pieces: Pieces) -> tuple[Column, Column]:
    """Return the number of each piece, and its memo entries."""
    numbers = np.fromiter(map(pieces.__getitem__, column), np.int32, len(column))
    return _narrowed(numbers), np.frombuffer(pieces.slots, np.uint8)[numbers]


def _string_at(strings: Sequence[tuple[Pieces, Column, Column]], slot: int) -> bytes | None:
    for pieces, numbers, positions in strings:
        row = int(np.searchsorted(positions, slot, "right")) - 1
        if row >= 0 and positions.item(row) == slot and pieces.slots[numbers[row]]:
            return pieces.opcodes[int(numbers[row])].removesuffix(pickle.MEMOIZE)
    return None
