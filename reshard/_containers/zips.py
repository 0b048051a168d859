"""Zip archives as torch uses them, at any place within a file.

`zipfile` does not serve: it cannot say where an entry's data or CRC lies, nor lay an archive out
before the data is known.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from reshard._core.errors import CheckpointError
from reshard._core.graph import Node
from reshard._core.output import Payload
from reshard._core.spans import Encoded, Span, Window

MAGIC = b"PK\x03\x04"
_CENTRAL_MAGIC, _DESCRIPTOR_MAGIC = b"PK\x01\x02", b"PK\x07\x08"
_END_MAGIC, _END64_MAGIC, _LOCATOR_MAGIC = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")
_CRC_IN_CENTRAL, _CRC_IN_DESCRIPTOR = 16, 4

_STORED, _DEFLATED = 0, 8
_HAS_DESCRIPTOR, _UTF8_NAMES = 1 << 3, 1 << 11
_ZIP64_FIELD, _PADDING_FIELD = 1, 0x4246
_IN_ZIP64 = 0xFFFF_FFFF
_VERSION, _VERSION64 = 20, 45
_FIRST_OF_JANUARY_1980 = 33
_ALIGNMENT = 64
_LONGEST_COMMENT = 0xFFFF
_MOST_INFLATED = 1 << 26
_BLOCK = 1 << 20

Content = bytes | tuple[str, Node]
"""Literal bytes, or a tensor with its name for messages."""


class Member(NamedTuple):
    header_offset: int
    stored_size: int
    size: int
    method: int
    crc: int
    crc_offset: int
    """Where in the archive the directory has `crc`."""

    @property
    def is_stored(self) -> bool:
        return self.method == _STORED


class Archive:
    def __init__(self, window: Window) -> None:
        self.window = window
        try:
            self.members = self._directory()
        except (struct.error, ValueError) as cause:
            raise self.damaged(f"its directory cannot be read ({cause})") from cause
        # torch can be told to write no CRCs, and then leaves zero for all of them.
        self.has_crcs = any(member.crc for member in self.members.values())

    def expect_headers(self) -> None:
        starts = (member.header_offset for member in self.members.values())
        length = self.window.span.length
        self.window.expect([(at, at + _LOCAL.size) for at in starts if at + _LOCAL.size <= length])

    def span(self, name: str) -> Span:
        """Locate an entry's content, with its CRC."""
        if name not in self.members:
            raise self.damaged(f"it has no entry {name}")
        member = self.members[name]
        magic, *_, name_size, extra_size = self._unpack(_LOCAL, member.header_offset)
        start = member.header_offset + _LOCAL.size + name_size + extra_size
        if magic != MAGIC or start + member.stored_size > self.window.span.length:
            raise self.damaged(f"the header of {name} is wrong")
        stored = self.window.span.part(start, member.stored_size)
        if member.method == _DEFLATED:
            stored = Span.decoding(Encoded(stored, "deflate", member.size))
        elif not member.is_stored or member.size != member.stored_size:
            raise self.damaged(f"{name} has an unknown compression ({member.method})")
        return stored._replace(crc=member.crc if self.has_crcs else None)

    def read(self, name: str) -> bytes:
        """Read and check an entry that is not bulk data."""
        span, member = self.span(name), self.members[name]
        stored = span if member.is_stored else cast(Encoded, span.source).span
        content = self.window.read(stored.offset - self.window.span.offset, stored.length)
        if not member.is_stored:
            if member.size > _MOST_INFLATED:
                raise self.damaged(f"{name} would inflate to more than {_MOST_INFLATED:,} bytes")
            try:
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, member.size + 1)
            except zlib.error as cause:
                raise self.damaged(f"{name} cannot be inflated") from cause
        if span.crc not in (None, zlib.crc32(content)):
            raise self.damaged(f"{name} does not match its checksum (CRC-32)")
        return content

    def checked_range(self, name: str) -> tuple[int, int]:
        """Check a stored entry block by block, and return its start and stop in the window."""
        span, crc = self.span(name), 0
        start = span.offset - self.window.span.offset
        stop = start + span.length
        if span.crc is None:
            return start, stop
        for at in range(start, stop, _BLOCK):
            crc = zlib.crc32(self.window.read(at, min(_BLOCK, stop - at)), crc)
        if crc != span.crc:
            raise self.damaged(f"{name} does not match its checksum (CRC-32)")
        return start, stop

    def damaged(self, why: str, is_missing: bool = False) -> CheckpointError:
        span = self.window.span
        at = f" at byte {span.offset:,}" if span.offset else ""
        text = f"{span.file}: the zip{at} is damaged: {why}. Copy the file again."
        return CheckpointError(text, file=span.file, is_missing=is_missing)

    def _unpack(self, record: struct.Struct, offset: int) -> tuple[Any, ...]:
        return record.unpack(self.window.read(offset, record.size))

    def _directory(self) -> dict[str, Member]:
        count, size, offset = self._directory_extent()
        directory = self.window.read(offset, size)
        members, at = {}, 0
        for _ in range(count):
            fields = _CENTRAL.unpack_from(directory, at)
            method, _, _, crc, stored_size, full_size, name_size, extra_size = fields[4:12]
            if fields[0] != _CENTRAL_MAGIC:
                raise ValueError("an entry has no signature")
            name_end = at + _CENTRAL.size + name_size
            name = directory[at + _CENTRAL.size : name_end].decode("utf-8", "replace")
            full_size, stored_size, header_offset = _widen(
                [full_size, stored_size, fields[-1]], directory[name_end : name_end + extra_size]
            )
            crc_offset = offset + at + _CRC_IN_CENTRAL
            members[name] = Member(header_offset, stored_size, full_size, method, crc, crc_offset)
            at = name_end + extra_size + fields[12]
        return members

    def _directory_extent(self) -> tuple[int, int, int]:
        length = self.window.span.length
        records = _END64.size + _LOCATOR.size + _END.size
        for reach in (records, records + _LONGEST_COMMENT):
            end = self.window.read(max(length - reach, 0), min(reach, length))
            at = end.rfind(_END_MAGIC, 0, len(end) - _END.size + len(_END_MAGIC))
            if at >= 0 and (at >= records - _END.size or reach >= length):
                break
        else:
            raise self.damaged("its end is missing, so it was probably cut short", is_missing=True)
        locator = end[max(at - _LOCATOR.size, 0) : at]
        if locator.startswith(_LOCATOR_MAGIC):
            magic, *_, count, size, offset = self._unpack(_END64, _LOCATOR.unpack(locator)[2])
            if magic != _END64_MAGIC:
                raise ValueError("the zip64 record has no signature")
            return count, size, offset
        return _END.unpack_from(end, at)[4:7]


def _widen(numbers: list[int], extra: bytes) -> list[int]:
    """Replace each number that did not fit 32 bits by the next of the zip64 field."""
    at = 0
    while _IN_ZIP64 in numbers and at < len(extra):
        kind, size = struct.unpack_from("<2H", extra, at)
        if kind == _ZIP64_FIELD:
            wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, at + 4))
            return [next(wide) if number == _IN_ZIP64 else number for number in numbers]
        at += 4 + size
    return numbers


def lay_out(entries: Sequence[tuple[str, Content]]) -> tuple[list[Payload], bytes]:
    """Return the payloads and the footer of an archive, with every entry stored and aligned.

    Each CRC follows its data in a descriptor, so the archive can be written front to back.
    """
    tensors: list[tuple[Payload, int]] = []
    pending, directory, position = bytearray(), bytearray(), 0
    for name, content in entries:
        size = len(content) if isinstance(content, bytes) else content[1].nbytes
        crc = zlib.crc32(content) if isinstance(content, bytes) else 0
        header = _local_header(name.encode(), size, position)
        fields = "<I2Q" if size >= _IN_ZIP64 else "<3I"
        descriptor = _DESCRIPTOR_MAGIC + struct.pack(fields, crc, size, size)
        if isinstance(content, bytes):
            pending += header + content + descriptor
        else:
            payload = Payload(*content, bytes(pending + header), descriptor, (_CRC_IN_DESCRIPTOR,))
            tensors.append((payload, len(directory) + _CRC_IN_CENTRAL))
            pending.clear()
        directory += _central_header(name.encode(), size, crc, position)
        position += len(header) + size + len(descriptor)
    payloads = [payload._replace(crc_in_footer=(len(pending) + at,)) for payload, at in tensors]
    return payloads, bytes(pending + directory) + _end(len(entries), len(directory), position)


def append_comment(footer: bytes, comment: bytes) -> bytes:
    """Add bytes to a file's end: as the archive's comment, if `lay_out` made the footer."""
    if footer[-_END.size :].startswith(_END_MAGIC):
        footer = footer[:-2] + struct.pack("<H", len(comment))
    return footer + comment


def _local_header(name: bytes, size: int, position: int) -> bytes:
    is_wide = size >= _IN_ZIP64
    extra = struct.pack("<2H2Q", _ZIP64_FIELD, 16, 0, 0) if is_wide else b""
    padding = -(position + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2H", _PADDING_FIELD, padding) + bytes(padding)
    version, unknown = (_VERSION64, _IN_ZIP64) if is_wide else (_VERSION, 0)
    fields = _HAS_DESCRIPTOR | _UTF8_NAMES, _STORED, 0, _FIRST_OF_JANUARY_1980, 0, unknown, unknown
    return _LOCAL.pack(MAGIC, version, *fields, len(name), len(extra)) + name + extra


def _central_header(name: bytes, size: int, crc: int, position: int) -> bytes:
    wide = [number for number in (size, size, position) if number >= _IN_ZIP64]
    extra = struct.pack(f"<2H{len(wide)}Q", _ZIP64_FIELD, 8 * len(wide), *wide) if wide else b""
    version = _VERSION64 if wide else _VERSION
    size, position = min(size, _IN_ZIP64), min(position, _IN_ZIP64)
    fields = _HAS_DESCRIPTOR | _UTF8_NAMES, _STORED, 0, _FIRST_OF_JANUARY_1980, crc, size, size
    lengths = len(name), len(extra), 0, 0, 0, 0
    header = _CENTRAL.pack(_CENTRAL_MAGIC, version, version, *fields, *lengths, position)
    return header + name + extra


def _end(count: int, size: int, offset: int) -> bytes:
    versions = _VERSION64, _VERSION64
    end64 = _END64.pack(_END64_MAGIC, _END64.size - 12, *versions, 0, 0, count, count, size, offset)
    short = min(count, 0xFFFF), min(count, 0xFFFF), min(size, _IN_ZIP64), min(offset, _IN_ZIP64)
    locator = _LOCATOR.pack(_LOCATOR_MAGIC, 0, offset + size, 1)
    return end64 + locator + _END.pack(_END_MAGIC, 0, 0, *short, 0)
