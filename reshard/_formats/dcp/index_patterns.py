"""The opcodes of the records that a `.metadata` has for each chunk.

A pattern only says where a record and its pieces end, and that it pushes whole objects and changes
no other. Classes and field names are memo references, so the first record of a kind never matches.
"""

from collections.abc import Sequence

from reshard._containers.pickles.abridging import GET

_PARTS = {b"get": GET, b"new": rb"%b\)\x81\x94?\}\x94?\(" % GET}
_PARTS[b"int"] = rb"(?:K.|M..|J....|\x8a(?:\x05.{5}|\x06.{6}|\x07.{7}|\x08.{8}))"
_PARTS[b"tuple"] = (
    rb"(?:%(int)b(?:\x85|%(int)b(?:\x86|%(int)b\x87))\x94?|\)|\(%(int)b{0,32}t\x94?)" % _PARTS
)
_PARTS[b"size"] = rb"(?:%(get)b%(tuple)b\x85\x94?R\x94?|%(tuple)b)" % _PARTS
_PARTS[b"corner"] = rb"(?:%(get)b(?:%(size)b|N))?" % _PARTS
# A string is taken to end at the next MEMOIZE or, since that byte is also within some characters,
# at the first after whole ones. Its length is checked once for each distinct one.
_CHARACTER = rb"(?:[\0-\x7f]|[\xc2-\xdf].|[\xe0-\xef]..|[\xf0-\xf4]...)"
_PARTS[b"name"] = rb"(?:\x8c.[^\x94]{0,255}\x94|%b|\x8c.%b{1,255}\x94)" % (GET, _CHARACTER)
_PARTS[b"properties"] = (
    rb"(?:%(get)b\)\x81\x94?(?:\(%(flags)bt\x94?|\}\x94?\(%(flags)bu)b|%(get)b)"
    % {**_PARTS, b"flags": rb"(?:%b|[\x88\x89]){0,16}" % GET}
)

HEAD = rb"%(new)b%(get)b%(properties)b%(get)b%(size)b%(get)b\]\x94?" % _PARTS
"""A `TensorStorageMetadata`, up to its empty list of chunks."""
BOX = rb"%(new)b%(get)b%(size)b%(get)b%(size)bub" % _PARTS
"""A `ChunkStorageMetadata`."""
PLAN_ITEM = (
    rb"(%(new)b%(get)b%(new)b%(get)b)(%(name)b)(%(get)b)(?:%(int)b|N)(%(corner)b)"
    rb"(ub%(get)b{3}N%(get)b)"
    rb"(?:N|(%(new)b%(get)b)(%(get)b)(%(get)b)(%(properties)b)(%(get)b)(%(size)b|%(get)b)ub)ub"
) % _PARTS
"""A `WriteItem`. Megatron leaves the plan of each rank in the index."""

PLACE_FRAME = (
    rb"%(new)b%(get)b" % _PARTS,
    GET,
    rb"ub%(new)b%(get)b" % _PARTS,
    GET,
    GET,
    rb"(?:%bN)?ubs?" % GET,
)
_PLACE_FIELDS = (
    rb"(%(name)b)" % _PARTS,
    rb"(?:%(int)b|N)(%(corner)b)" % _PARTS,
    rb"(%(name)b)" % _PARTS,
    rb"(%(int)b)" % _PARTS,
    rb"(%(int)b)" % _PARTS,
    b"",
)


def place(frame: Sequence[bytes]) -> bytes:
    """Match a `MetadataIndex` and a `_StorageInfo`: a key, corner, file, offset and length."""
    return b"".join(map(bytes.__add__, frame, _PLACE_FIELDS))
