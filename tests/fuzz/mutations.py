"""Changing whole opcodes and whole words, which gets further into a parser than changing bytes."""

import pickle
import pickletools
import re
from contextlib import suppress
from itertools import pairwise

_NUMBERS = (0, 1, 2, 3, 7, -1, 1 << 31, 1 << 40, 1 << 62, 1 << 70, 0.5)
_VALUES = (
    *_NUMBERS,
    None,
    True,
    "",
    "a",
    "\ud800",
    "../a",
    b"a",
    (),
    (0,),
    (0, 0),
    (1, 2, 3),
    [],
    [1],
    {},
    {0: 0},
)
_OPCODES = [pickletools.optimize(pickle.dumps(value, 3))[2:-1] for value in _VALUES]
_WORDS = [
    *(str(number).encode() for number in _NUMBERS),
    *(b"null", b"true", b"[]", b"{}", b"[0]", b"[[1]]", b'""', b"'[]'", b"'[1,0]'", b"'[0]'"),
    *(b"_", b"*", b"^T", b"$LAYER_ID", b"$EXPERT_ID", b"$LAYER_ID_OFFSET", b"->", b","),
    *(b"a", b"b", b"l.*.w", b"l.$LAYER_ID.w", b"p[0:2]", b"reshape", b"permute"),
    *(b"fused_ffn", b"fused_qkv", b"fused_in_proj"),
]


def pieces(data):
    """The input in opcodes or in words, and other things that could stand for one."""
    if not data.startswith(b"\x80"):
        return re.findall(rb"[\w.$*^]+|\"[^\"]*\"|'[^']*'|\[[\d, ]*]|->|.", data, re.S), _WORDS
    starts = [0]
    with suppress(ValueError):
        while starts[-1] < len(data):  # A legacy file has several pickles.
            base = starts.pop()
            try:
                for _, _, position in pickletools.genops(data[base:]):
                    starts.append(base + position)
            finally:
                starts.append(max(starts[-1] + 1 if starts else 0, base + 1))
    return [data[a:b] for a, b in pairwise([0, *starts, len(data)]) if a < b], _OPCODES


def mutated(data, dice):
    parts, others = pieces(data)
    if parts:
        at, other = dice.randrange(len(parts)), dice.choice(dice.choice((parts, others, others)))
        # In a pickle, "0" pops the value that the opcode before it has made.
        replaced = [parts[at], b"0" * (others is _OPCODES), other]
        parts[at : at + 1] = dice.choice(([other], replaced, replaced, [other], []))
    return b"".join(parts)
