"""The cuts in `universal_checkpoint_info`: AutoTP's affine map, or lists of regular expressions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reshard._core.box import Box, Shape, is_shape, row_major_strides
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError
from reshard._formats.deepspeed.cuts import (
    Cut,
    Piece,
    UnknownCut,
    in_shares,
    in_widths,
    lengths_along,
    replicated,
    with_vocabulary,
)
from reshard._formats.deepspeed.model_states import ModelStates
from reshard._formats.deepspeed.values import as_dict, as_list

_MAP_VERSION = 1
_COPIED = ("tp_replicated_parameter_patterns", "parameter_to_average_patterns")
_COLUMNS = "parameter_with_row_parallelism_patterns"
_HALVES = "parameter_with_2_sub_params_cat_dim_0"
_VOCABULARY = "vocabulary_parameter_patterns"
_FUSED = "parameter_with_sub_params"
_ESCAPED_NAME = Regex(r"\^((?:\w|\\\W)*)\$")
_SLOW = Regex(r"\)[*+?]|\{|\\\d|\(\?[^:]")
_MOST_REPEATS, _MOST_BRANCHES, _LONGEST_NAME = 3, 16, 300


class _Patterns:
    """Regular expressions from an untrusted file. Only those that cannot take long are run."""

    def __init__(self, patterns: Iterable[Any], path: str) -> None:
        self._names: dict[str, str] = {}
        self._others: list[re.Pattern[str]] = []
        for pattern in map(str, patterns):
            if found := _ESCAPED_NAME.fullmatch(pattern):
                self._names[re.sub(r"\\(.)", r"\1", found[1])] = pattern
            else:
                self._others.append(_compile(pattern, path))

    def find(self, name: str) -> str | None:
        others = (own.pattern for own in self._others if own.match(name[:_LONGEST_NAME]))
        return self._names.get(name) or next(others, None)


def _compile(pattern: str, path: str) -> re.Pattern[str]:
    repeats = sum(map(pattern.replace("(?:", "(").count, "*+?"))
    is_quick = repeats <= _MOST_REPEATS and pattern.count("|") <= _MOST_BRANCHES
    try:
        if is_quick and not _SLOW.search(pattern):
            return re.compile(pattern)
    except (re.error, RecursionError):
        pass
    raise CheckpointError(
        f"{path} names its tensor-parallel weights with the pattern {pattern!r:.100}, which "
        "reshard does not run. Describe the cuts with --from-layout."
    )


class RecordedCuts:
    def __init__(self, states: ModelStates) -> None:
        info = self._info = as_dict(states.root.get("universal_checkpoint_info"))
        affine = as_dict(info.get("affine_map"))
        if (version := affine.get("version", _MAP_VERSION)) != _MAP_VERSION:
            raise CheckpointError(
                f"{states.path} records its cuts in an affine map of version {version!r:.20}, and "
                f"reshard reads version {_MAP_VERSION}. Upgrade reshard, or describe the cuts "
                "with --from-layout."
            )
        self._maps = as_dict(affine.get("params"))
        specs = map(as_dict, as_list(info.get(_FUSED)))
        self._fused = {str(one): spec for spec in specs for one in as_list(spec.get("patterns"))}
        self._refused = as_dict(info.get("autotp_unsupported_parameter_patterns"))
        lists = {key: as_list(info.get(key)) for key in (*_COPIED, _COLUMNS, _HALVES, _VOCABULARY)}
        lists |= {"map": [*self._maps], _FUSED: [*self._fused], "refused": [*self._refused]}
        self._patterns = {key: _Patterns(own, states.path) for key, own in lists.items()}
        self.are_present = any(lists.values())
        patterns = (str(pattern) for own in lists.values() for pattern in own)
        self.are_of_autotp = all(map(_ESCAPED_NAME.fullmatch, patterns))
        """AutoTP lists whole names. A trainer's own lists have patterns."""

    def cut(self, name: str, shapes: Sequence[Shape]) -> Cut | None:
        """Give a weight's cut, or None if no list has its name."""
        found = {key: own for key in self._patterns if (own := self._patterns[key].find(name))}
        if "refused" in found:
            why = str(self._refused[found["refused"]]).rstrip(".")
            raise UnknownCut(f"AutoTP could not record its cut ({why:.200})")
        if "map" in found:
            return _mapped(as_dict(self._maps[found["map"]]), shapes)
        if found.keys() & _COPIED:
            return replicated(shapes)
        if _HALVES in found:
            return in_shares(shapes, 0, [sum(lengths_along(shapes, 0)) // 2] * 2)
        if _FUSED in found:
            return self._fused_cut(found[_FUSED], shapes)
        if not found:
            return None
        cut = in_shares(shapes, 1 if _COLUMNS in found else 0)
        if _VOCABULARY not in found:
            return cut
        rows = self._info.get("original_vocab_size")
        if self.are_of_autotp or type(rows) is not int or rows < 1:
            rows = cut.shape[0]  # AutoTP pads nothing, and records only its first table's rows.
        return with_vocabulary(cut, rows)

    def _fused_cut(self, pattern: str, shapes: Sequence[Shape]) -> Cut:
        axis, spec = self._fused[pattern].get("partition_dim"), self._fused[pattern].get("shape")
        if type(axis) is not int or not isinstance(spec, list | tuple) or not 0 <= axis < len(spec):
            raise UnknownCut("its sub-parameters are recorded in no known form")
        widths = as_dict(self._info.get("sub_param_shard_widths")).get(pattern)
        if as_list(widths) and all(map(is_shape, as_list(widths))):
            return in_widths(shapes, axis, as_list(widths))
        parts, length = spec[axis], sum(lengths_along(shapes, axis))
        if type(parts) is int and 0 < parts <= min(
            length, _MOST_BRANCHES
        ):  # A count of equal ones.
            parts = [length // parts] * parts
        if not is_shape(parts) or not sum(parts):
            raise UnknownCut("its sub-parameters are recorded in no known form")
        return in_shares(shapes, axis, parts)


def _mapped(entry: Mapping[str, Any], shapes: Sequence[Shape]) -> Cut:
    shape, ranks = entry.get("logical_shape", 0), entry.get("ranks")
    if not is_shape(shape) or not isinstance(ranks, dict) or set(ranks) != {*range(len(shapes))}:
        raise UnknownCut(f"its affine map is not one for {len(shapes)} ranks")
    shape, pieces = tuple(shape), []
    for rank, local in enumerate(shapes):
        for piece in map(as_dict, as_list(as_dict(ranks[rank]).get("pieces"))):
            if piece.get("scale", 1) != 1:
                raise UnknownCut("the ranks hold it times a scale, which reshard does not undo")
            if not is_shape(piece.get("shape")) or 0 not in piece["shape"]:
                pieces.append(Piece(rank, _box(piece, "dest", local), _box(piece, "source", shape)))
        if sum(own.local.volume for own in pieces if own.rank == rank) != Box.whole(local).volume:
            raise UnknownCut(f"its affine map does not fit the slice {list(local)} of rank {rank}")
    return _with_slicing(Cut(shape, pieces), shapes)


def _box(piece: Mapping[str, Any], side: str, within: Shape) -> Box:
    """Turn an offset and strides, as `torch.as_strided` takes them, into a box."""
    match piece.get("shape"), piece.get(side):
        case [*sizes], [int(offset), [*strides]] if is_shape(sizes) and 0 not in within:
            usual, whole = row_major_strides(within), Box.whole(within)
            box = Box(tuple(offset // n % m for n, m in zip(usual, within, strict=True)), (*sizes,))
            steps = zip(sizes, strides, usual, strict=False)
            is_box = len(strides) == len(usual) and all(n == 1 or a == b for n, a, b in steps)
            if is_box and 0 <= offset < whole.volume and whole.contains(box):
                return box
    raise UnknownCut(f"its affine map has a piece that is no block of the shape {list(within)}")


def _with_slicing(cut: Cut, shapes: Sequence[Shape]) -> Cut:
    """Add the slicing that gives the same pieces, if there is one."""
    axes = [
        at for at, size in enumerate(cut.shape) if any(s[at : at + 1] != (size,) for s in shapes)
    ]
    if len(axes) != 1:
        return cut
    held = [[p.whole.shape[axes[0]] for p in cut.pieces if p.rank == r] for r in range(len(shapes))]
    if len(set(map(len, held))) > 1:
        return cut
    same = in_widths(shapes, axes[0], list(zip(*held, strict=True)))
    return same if (same.shape, set(same.pieces)) == (cut.shape, set(cut.pieces)) else cut
