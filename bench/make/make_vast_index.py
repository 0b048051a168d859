"""The index of make_huge_index.py with any number of layers: make_vast_index.py OUT LAYERS.

torch's objects for ten million chunks would take over 20 GB, so this spells out the opcodes that
pickle gives them. Each place has its own copy of its key, as after a real save's gather.
"""

import pickle
import sys
from collections import Counter
from functools import cache
from itertools import islice
from math import prod
from pathlib import Path

from make_huge_index import EXPERT_GROUPS, EXPERT_RANKS, FRAMING, parameters

DCP = "torch.distributed.checkpoint"
FILES = [f"__{rank}_0.distcp" for rank in range(EXPERT_RANKS * EXPERT_GROUPS)]
CLASSES = [
    *(("torch", name) for name in ("Size", "bfloat16")),
    *((f"{DCP}.metadata", name) for name in ("Metadata", "MetadataIndex", "TensorProperties")),
    *((f"{DCP}.metadata", f"{kind}StorageMetadata") for kind in ("Tensor", "Chunk")),
    (f"{DCP}.filesystem", "_StorageInfo"),
]
WORDS = "properties size chunks offsets sizes fqn index offset relative_path length"
TEXTS = [*WORDS.split(), *FILES]
GET = {name: b"h%c" % at for at, name in enumerate([name for _, name in CLASSES] + TEXTS)}
FRAME, BATCH = 1 << 16, 1000


def text(value):
    return b"\x8c%c%b" % (len(value), value.encode())


def number(value):
    return pickle.dumps(value, 2)[2:-1]


def size(sizes):
    ending = b"\x85" if len(sizes) == 1 else b"\x86"
    return GET["Size"] + b"".join(map(number, sizes)) + ending + b"\x94\x85\x94R\x94"


def record(kind, **fields):
    state = b"".join(GET[name] + value for name, value in fields.items())
    return GET[kind] + b")\x81\x94}\x94(" + state + b"ub"


def batches(items, closing):
    while batch := list(islice(items, BATCH)):
        yield from (b"(", *batch, closing)


@cache
def boxes(shape, ranks):
    (rows, *rest), step = shape, -(-shape[0] // ranks)
    starts = range(0, rows, step)
    return [((start, *[0] * len(rest)), (min(step, rows - start), *rest)) for start in starts]


@cache
def tensor(shape, ranks):
    chunks = (
        record("ChunkStorageMetadata", offsets=size(corner), sizes=size(sizes))
        for corner, sizes in boxes(shape, ranks)
    )
    listed = b"]\x94" + b"".join(batches(chunks, b"e"))
    return record("TensorStorageMetadata", properties=PROPERTIES, size=size(shape), chunks=listed)


@cache
def place_templates(shape, ranks):
    """For each chunk: its file, its length, and what follows its key and its offset."""
    templates = []
    for hint, (rank, (corner, sizes)) in enumerate(
        zip(ranks, boxes(shape, len(ranks)), strict=False)
    ):
        length, file = 2 * prod(sizes) + FRAMING, FILES[rank]
        middle = GET["index"] + number(hint) + GET["offset"] + size(corner) + b"ub"
        middle += record("_StorageInfo", relative_path=GET[file], offset=b"")[:-2]
        templates.append((file, length, middle, GET["length"] + number(length) + b"ub"))
    return templates


def places(tensors, ends):
    for name, shape, ranks in tensors:
        start = record("MetadataIndex", fqn=text(name) + b"\x94")[:-2]
        for file, length, middle, end in place_templates(shape, ranks):
            yield start + middle + number(ends[file]) + end
            ends[file] += length


def opcodes(tensors, ends):
    yield from (text(module) + text(name) + b"\x93\x940" for module, name in CLASSES)
    yield from (text(word) + b"\x940" for word in TEXTS)
    yield text("torch.serialization") + text("_get_layout") + b"\x93"
    yield text("torch.strided") + b"\x85R\x940"
    yield text(f"{DCP}.metadata") + text("_MEM_FORMAT_ENCODING") + b"\x93K\0\x85R\x940"
    yield GET["Metadata"] + b")\x81\x94}\x94(" + text("state_dict_metadata") + b"}\x94"
    entries = (text(name) + b"\x94" + tensor(shape, len(ranks)) for name, shape, ranks in tensors)
    yield from batches(entries, b"u")
    yield text("planner_data") + b"}\x94"
    yield from batches(((text(name) + b"\x94") * 2 + b"\x85\x94" for name, *_ in tensors), b"u")
    yield text("storage_data") + b"}\x94"
    yield from batches(places(tensors, ends), b"u")
    yield b"ub."


# The layout and the memory format follow the names in the memo.
STATE = GET["bfloat16"] + b"h%c\x89h%c\x89" % (len(GET), len(GET) + 1)
PROPERTIES = GET["TensorProperties"] + b")\x81\x94(" + STATE + b"t\x94b"


def main(out, layers):
    out.mkdir()
    ends, frame = Counter(), bytearray()
    with open(out / ".metadata", "wb") as index:
        index.write(pickle.PROTO + b"\4")
        for part in opcodes(list(parameters(layers, 256)), ends):
            frame += part
            if len(frame) >= FRAME or part == b"ub.":
                index.write(pickle.FRAME + len(frame).to_bytes(8, "little") + frame)
                frame.clear()
    for file, end in ends.items():
        with open(out / file, "wb") as data:
            data.truncate(end)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
