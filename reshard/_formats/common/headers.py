"""The `__metadata__` of safetensors files, such as a licence or a LoRA's alpha."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from reshard._containers.safetensors import is_unicode
from reshard._core.checkpoint import Checkpoint

REMARKS_KEY = "reshard"
USUAL = {"format": "pt"}

_OWN_LAYOUTS = ("mlx", "flax", "tf")
"""Loaders transpose weights by these values of `format`. transformers 4 refuses all others."""
_DIFFERS = object()
_OF_THE_BYTES = re.compile(
    r"(.*[._-])?(hash|sha\d*|md5|checksum|(total|num)_(size|param\w*))([._-].*)?", re.IGNORECASE
)
_OF_THE_DTYPE = re.compile(r"(.*[._-])?dtype|precision", re.IGNORECASE)


class WithHeader(dict[str, Any]):
    """The tensors of one safetensors file, with its header."""

    header: Mapping[str, Any]


def join_headers(headers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the headers of a checkpoint's files, marking each value that differs among them."""
    joined: dict[str, Any] = {}
    for header in headers:
        for key, value in header.items():
            joined[key] = value if joined.get(key, value) == value else _DIFFERS
    return joined


def carry_header(
    source: Checkpoint, result: Checkpoint, has_header: bool, merging: bool = False
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the source's keys that still hold for `result`, and why each other one is dropped."""
    header = source.source.header or {}
    own = {key: value for key, value in header.items() if not _is_made_anew(key, value)}
    if not own:
        return {}, {}
    changes = _Changes(source, result)
    kept, dropped = {}, {}
    for key, value in own.items():
        if not has_header:
            reason = "header text, which only the format hf has a place for"
        elif key == REMARKS_KEY or (key in USUAL and not changes.keep_format(value, merging)):
            reason = "a header key that reshard sets itself"
        elif not (isinstance(value, str) and is_unicode(key) and is_unicode(value)):
            reason = "a header value that is no text, or not the same in all files"
        elif changes.falsify(key, value):
            reason = "header text about tensors that have changed"
        else:
            kept[key] = value
            continue
        dropped[f"__metadata__.{key}"] = reason
    return kept, dropped


def is_remarks(value: object) -> bool:
    """Whether a header value is reshard's, since another tool may use the same key."""
    return isinstance(value, str) and value.startswith('{"version":')


def _is_made_anew(key: str, value: object) -> bool:
    return (key, value) in USUAL.items() or (key == REMARKS_KEY and is_remarks(value))


class _Changes:
    def __init__(self, source: Checkpoint, result: Checkpoint) -> None:
        old, new = ({e.name: e.tensor for e in side.tensors()} for side in (source, result))
        self._is_any = old != new
        self._gone, self._added = old.keys() - new.keys(), new.keys() - old.keys()
        self._has_same_shapes = all(n in old and old[n].shape == t.shape for n, t in new.items())
        self._is_cast = {t.dtype for t in old.values()} != {t.dtype for t in new.values()}

    def keep_format(self, value: object, merging: bool) -> bool:
        """Whether the tensors are still as that framework lays them out."""
        return self._has_same_shapes and (not merging or value in _OWN_LAYOUTS)

    def falsify(self, key: str, value: str) -> bool:
        """Whether the changes make this header entry untrue."""
        # safetensors' `save_model` records a tied name as a key, with its partner as the value.
        if key in self._gone or value in self._gone or key in self._added:
            return True
        if self._is_cast and _OF_THE_DTYPE.fullmatch(key):
            return True
        is_of_training = key.startswith("ss_")  # kohya's scripts record the hashes of their inputs.
        return self._is_any and not is_of_training and bool(_OF_THE_BYTES.fullmatch(key))
