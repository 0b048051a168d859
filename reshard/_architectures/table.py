"""The table's files. A job reads only the lines that it needs.

The first line says what made a file. Each other is `[key, entry]` in JSON, and they are sorted.
"""

import json
import mmap
from bisect import bisect_left
from functools import lru_cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("data")
Json = Any
_AFTER_ALL = b"\xff"


@lru_cache(maxsize=256)
def entry(file: str, key: str) -> Json:
    """Give the entry of a key, or None. Callers share it, and must not change it."""
    start = f"[{json.dumps(key)},".encode()
    with (
        (FOLDER / f"{file}.jsonl").open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as lines,
    ):

        def line_after(offset: int) -> int:
            return lines.find(b"\n", offset) + 1 or len(lines)

        def head_after(offset: int) -> bytes:
            at = line_after(offset)
            return lines[at : at + len(start)] or _AFTER_ALL

        lines.seek(line_after(bisect_left(range(len(lines)), start, key=head_after)))
        line = lines.readline()
    return json.loads(line)[1] if line.startswith(start) else None


def common(key: str) -> Json:
    """Give a fact that holds for all models."""
    return entry("common", key)
