"""The record: a line of hashes for each job, and the details behind them in the cache."""

import difflib
import gzip
import hashlib
import json
import os
from typing import NamedTuple

from tests.recorded import CACHE

_DETAILS = CACHE / "details"
_MOST_LINES = 24


class Line(NamedTuple):
    status: str
    result: str
    wording: str

    @classmethod
    def of(cls, outcome):
        return cls(str(outcome.status), _hash(outcome.result), _hash(outcome.wording))


def _hash(details):
    return hashlib.sha256(json.dumps(details).encode()).hexdigest()[:8]


def read(path):
    """Read a record. A job's steps are the lines above it that are indented less."""
    lines, job = {}, ()
    for text in path.read_text().splitlines() if path.exists() else ():
        step, *hashes = text.split("\t")
        job = (*job[: len(step) - len(step.lstrip())], step.lstrip())
        if hashes:
            lines[job] = Line(*hashes[0].split())
    return lines


def write(path, lines):
    texts, source = [], None
    for job, line in sorted(lines.items()):
        if job[0] != source:
            source = job[0]
            texts.append(source)
        texts.append(" " * (len(job) - 1) + job[-1] + "\t" + " ".join(line))
    path.write_text("\n".join(texts) + "\n")


def keep_details(details):
    path = _DETAILS / f"{_hash(details)}.json.gz"
    if not path.exists():
        _DETAILS.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(gzip.compress(json.dumps(details).encode(), 1))
        draft.rename(path)


def explain(recorded_hash, details):
    """Return the lines that say how `details` differ from the recorded ones."""
    path = _DETAILS / f"{recorded_hash}.json.gz"
    if not path.exists():
        return ["The recorded details are not cached. Run this once on a commit that passes."]
    before = json.loads(gzip.decompress(path.read_bytes()))
    old, new = list(_flatten(before)), list(_flatten(details))
    changes = list(difflib.unified_diff(old, new, n=0, lineterm=""))[2:]
    changes = [line for line in changes if not line.startswith("@@")]
    if sorted(old) == sorted(new):
        changes.insert(0, "Only the order differs.")
    if len(changes) > _MOST_LINES:
        return [*changes[:_MOST_LINES], f"and {len(changes) - _MOST_LINES} more lines"]
    return changes


def _flatten(value, key=""):
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flatten(item, f"{key} {name}")
    elif isinstance(value, list) and any(isinstance(item, str | dict) for item in value):
        for item in value:
            yield from _flatten(item, key)
    else:
        yield f"{key}: {value}"
