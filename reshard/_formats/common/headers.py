"""The `__metadata__` of safetensors files, such as a licence or a LoRA's alpha."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from reshard._containers.safetensors import is_unicode
from reshard._core.checkpoint import Checkpoint
from reshard._core.deferring import Regex
from reshard._core.dtypes import needs_scale
from reshard._core.graph import Node

REMARKS_KEY = "reshard"
USUAL = {"format": "pt"}

_OWN_LAYOUTS = ("mlx", "flax", "tf")
"""Loaders transpose weights by these values of `format`. transformers 4 refuses all others."""
_DIFFERS = object()
_OF_THE_BYTES = Regex(r"(?i)(.*[._-])?(hash|sha\d*|md5|checksum)([._-].*)?")
_OF_THE_SIZE = Regex(r"(?i)(.*[._-])?total_size")
_OF_THE_COUNT = Regex(r"(?i)(.*[._-])?(total|num)_param\w*")
_OF_THE_DTYPE = Regex(r"(?i)(.*[._-])?dtype|precision")
_OF_FP8 = Regex("_quantization_metadata")
_OF_OTHER_THINGS = Regex(
    r"(?i)ss_.*|(.*[._-])?(base|source|parent|original|teacher|commit|git|code|config|data(set)?"
    r"|train(ing)?|tokenizer|compute)[._-].*"
)
"""Keys such as `base_model_sha256` and kohya's `ss_...` describe the training, not this file."""


class WithHeader(dict[str, Any]):
    """The tensors of one safetensors file, with its header."""

    header: Mapping[str, Any]


def join_headers(headers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the headers of a checkpoint's files, marking each value that differs among them."""
    joined: dict[str, Any] = {}
    for header in headers:
        for key, value in header.items():
            joined[key] = _joined(joined.get(key, value), value)
    return joined


def _joined(one: object, other: object) -> object:
    if one == other:
        return one
    # A part may list only its own tensors, as in torchao's `tensor_names`.
    first, second = _names_in(one), _names_in(other)
    are_shares = first and second and set(first).isdisjoint(second)
    return json.dumps(first + second) if are_shares else _DIFFERS


def _names_in(value: object) -> list[str]:
    """Read a value that is a list of texts in JSON."""
    if isinstance(value, str) and value.startswith('["'):
        with suppress(ValueError, RecursionError):
            names = json.loads(value)
            return names if all(isinstance(name, str) for name in names) else []
    return []


def has_own_layout(checkpoint: Checkpoint) -> bool:
    """Whether MLX wrote it, whose models have their own names and transposed kernels."""
    return (checkpoint.source.header or {}).get("format") == "mlx"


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
            kept[changes.renamed.get(key, key)] = changes.corrected(value)
            continue
        dropped[f"__metadata__.{key}"] = reason
    return kept, dropped


def is_remarks(value: object) -> bool:
    """Whether a header value is reshard's, since another tool may use the same key."""
    return isinstance(value, str) and value.startswith('{"version":')


def _is_made_anew(key: str, value: object) -> bool:
    return (key, value) in USUAL.items() or (key == REMARKS_KEY and is_remarks(value))


def _renamed(
    old: Mapping[str, Node], new: Mapping[str, Node], origins: Mapping[str, tuple[str, ...]]
) -> dict[str, str]:
    """Map the old name of each tensor that has changed in nothing else to its new one."""
    made_of = {name: origins.get(name, ()) for name in new.keys() - old.keys()}
    single = {own[0]: name for name, own in made_of.items() if len(own) == 1}
    return {was: now for was, now in single.items() if was not in new and old.get(was) == new[now]}


class _Changes:
    def __init__(self, source: Checkpoint, result: Checkpoint) -> None:
        old, new = ({e.name: e.tensor for e in side.tensors()} for side in (source, result))
        self._is_any = old != new
        self._added = new.keys() - old.keys()
        self.renamed = _renamed(old, new, result.log.origins)
        self._gone = old.keys() - new.keys() - self.renamed.keys()
        self._is_resized = len({sum(t.nbytes for t in side.values()) for side in (old, new)}) > 1
        self._is_recounted = len({sum(t.box.volume for t in s.values()) for s in (old, new)}) > 1
        self._has_same_shapes = all(n in old and old[n].shape == t.shape for n, t in new.items())
        self._is_cast = {t.dtype for t in old.values()} != {t.dtype for t in new.values()}
        had, has = (any(needs_scale(t.dtype) for t in side.values()) for side in (old, new))
        self._is_dequantized = had and not has

    def keep_format(self, value: object, merging: bool) -> bool:
        """Whether the tensors are still as that framework lays them out."""
        return self._has_same_shapes and (not merging or value in _OWN_LAYOUTS)

    def falsify(self, key: str, value: str) -> bool:
        """Whether the changes make this header entry untrue."""
        # safetensors' `save_model` records a tied name as a key, with its partner as the value.
        if key in self._gone or key in self._added or value in self._gone or value in self.renamed:
            return True
        facts = {
            _OF_THE_BYTES: self._is_any,
            _OF_THE_SIZE: self._is_resized,
            _OF_THE_COUNT: self._is_recounted,
            _OF_THE_DTYPE: self._is_cast,
            _OF_FP8: self._is_dequantized,
        }
        is_changed = any(has_changed and fact.fullmatch(key) for fact, has_changed in facts.items())
        return is_changed and not _OF_OTHER_THINGS.fullmatch(key)

    def corrected(self, value: str) -> str:
        """Bring a list of tensors' names up to date."""
        names = _names_in(value)
        now = [self.renamed.get(name, name) for name in names if name not in self._gone]
        return value if now == names else json.dumps(now)
