"""What the attributes of a statement ask for."""

import re
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from reshard._core.errors import suggestion
from reshard._rules.syntax import TAGS, Attribute, Statement

_CAST_TARGETS = {dtype.name: dtype for dtype in (FLOAT16, BFLOAT16, FLOAT32)}
_NUMBERS = re.compile(r"\s*[\[(]\s*((-?[0-9]{1,18}\s*,\s*){0,31}(-?[0-9]{1,18})?)\s*[\])]\s*")
_HEADS = ("num_heads", "num_key_value_groups")
_TAG_ATTRIBUTES = {"fused_qkv": _HEADS, "fused_qkv_old": _HEADS, "fused_in_proj": ["tp_probe_key"]}
_FORMS = {
    "fused_qkv": "q, k, v -> f or f -> q, k, v",
    "fused_qkv_old": "q, k, v -> f or f -> q, k, v or f -> g",
    "fused_ffn": "gate, up -> f or f -> gate, up or f -> g",
    "fused_in_proj": "a, b, ... -> f",
}


class Verb(Enum):
    COPY = auto()
    PERMUTE = auto()
    RESHAPE = auto()
    CAST = auto()
    REGROUP = auto()
    """Split, concat and the fused tags, which the number of names on each side tells apart."""
    REMOVE = auto()
    ADD = auto()


class Operation(NamedTuple):
    verb: Verb
    numbers: Shape = ()
    """The axes of a permutation (none: all reversed), or the shape of a reshape."""
    dtype: DType | None = None
    stated_dtype: DType | None = None
    """What the statement says that a cast starts from."""
    axis: int = 0
    tag: str | None = None
    heads: int = 1
    groups: int = 1
    is_reversed: bool = False

    @property
    def is_by_rank(self) -> bool:
        """Whether the fused tensor holds each rank's share of all parts in turn."""
        return self.tag not in (None, "fused_qkv")

    def axes_for(self, shape: Shape) -> Sequence[int]:
        return self.numbers or range(len(shape))[::-1]


def parse_operation(statement: Statement, inputs: int, outputs: int) -> Operation:
    """Return what a statement asks for that, once expanded, has so many names on each side."""
    attributes = statement.attributes
    if not statement.left[0].key:
        return Operation(Verb.ADD)
    if not any(name.key for name in statement.right):
        return Operation(Verb.REMOVE)
    if inputs > 1 and outputs > 1:
        raise statement.mark.error(
            f"One side must have a single name, but these have {inputs} and {outputs}. "
            "Join the parts first, then split the result."
        )
    if tag := next((word for word in attributes if word in TAGS), None):
        return _parse_fused(statement, tag, inputs, outputs)
    if inputs > 1 or outputs > 1:
        what = "A concat" if inputs > 1 else "A split"
        _allow(statement, what, ["axis"])
        if "axis" not in attributes:
            raise statement.mark.error(f"{what} needs an axis, such as axis=0.")
        return Operation(Verb.REGROUP, axis=attributes["axis"].number)
    return _parse_one_to_one(statement)


def invert(operation: Operation, statement: Statement) -> Operation:
    """Return the operation for the statement with its sides swapped."""
    operation = operation._replace(is_reversed=True)
    match operation.verb:
        case Verb.ADD:
            return Operation(Verb.REMOVE)
        case Verb.REMOVE:
            return Operation(Verb.ADD)
        case Verb.PERMUTE:
            axes = operation.numbers
            return operation._replace(numbers=tuple(map(axes.index, range(len(axes)))))
        case Verb.CAST if operation.stated_dtype is None:
            raise statement.attributes["dtype"].mark.error(
                "dtype= cannot be reversed, since it does not say what the tensor was before. "
                f"Write src_dtype='...', dst_dtype='{operation.dtype}'."
            )
    return operation._replace(dtype=operation.stated_dtype, stated_dtype=operation.dtype)


def _parse_one_to_one(statement: Statement) -> Operation:
    attributes = statement.attributes
    if not attributes:
        return Operation(Verb.COPY)
    word, first = next(iter(attributes.items()))
    if word in ("src_dtype", "dst_dtype"):
        _allow(statement, "A cast", ["src_dtype", "dst_dtype"])
        if list(attributes) != ["src_dtype", "dst_dtype"]:
            raise first.mark.error("Write src_dtype='...', dst_dtype='...': both, in this order.")
        stated, dtype = map(_dtype, attributes.values())
        return Operation(Verb.CAST, dtype=dtype, stated_dtype=stated)
    if word in (*_HEADS, "tp_probe_key"):
        raise first.mark.error(f"{word} goes only with a fused tag: {', '.join(TAGS)}.")
    _allow(statement, f"A statement with {word}", [word])
    match word:
        case "dtype":
            return Operation(Verb.CAST, dtype=_dtype(first))
        case "permute":
            axes = _numbers(first)
            if sorted(axes) != list(range(len(axes))):
                raise first.mark.error(
                    f"{list(axes)} is not a permutation: it must hold each axis from 0 up once."
                )
            return Operation(Verb.PERMUTE, axes)
        case "reshape":
            shape = _numbers(first)
            if min(shape, default=0) < -1 or shape.count(-1) > 1:
                raise first.mark.error("A shape has no negative size, but for a single -1.")
            return Operation(Verb.RESHAPE, shape)
    return Operation(Verb.COPY)  # A split or concat of one.


def _parse_fused(statement: Statement, tag: str, inputs: int, outputs: int) -> Operation:
    attributes = statement.attributes
    parts = max(inputs, outputs)
    _allow(statement, tag, [tag, "axis", *_TAG_ATTRIBUTES.get(tag, ())])
    fits = {"fused_qkv": parts == 3, "fused_qkv_old": parts in (1, 3), "fused_ffn": parts <= 2}
    if not fits.get(tag, inputs > 1):
        raise attributes[tag].mark.error(
            f"{tag} is written {_FORMS[tag]}, not with {inputs} and {outputs} names."
        )
    axis = attributes["axis"].number if "axis" in attributes else 1
    if not tag.startswith("fused_qkv"):
        return Operation(Verb.REGROUP, axis=axis, tag=tag)
    for word in _HEADS:
        if word not in attributes or attributes[word].number < 1:
            mark = attributes.get(word, attributes[tag]).mark
            raise mark.error(f"{tag} needs {word}, a number from 1 up.")
    heads, groups = (attributes[word].number for word in _HEADS)
    if heads % groups:
        raise attributes["num_key_value_groups"].mark.error(
            f"num_key_value_groups is the number of key/value heads, and {groups} does not "
            f"divide the {heads} query heads."
        )
    return Operation(Verb.REGROUP, axis=axis, tag=tag, heads=heads, groups=groups)


def _allow(statement: Statement, what: str, words: Collection[str]) -> None:
    for word, attribute in statement.attributes.items():
        if word not in words:
            raise attribute.mark.error(
                f"{what} does not take {word}. A statement is one operation: write a second one."
            )


def _dtype(attribute: Attribute) -> DType:
    if attribute.text not in _CAST_TARGETS:
        raise attribute.mark.error(
            f"Rules cast to float16, bfloat16 or float32, not to {attribute.text!r}."
            f"{suggestion(attribute.text, _CAST_TARGETS)}"
        )
    return _CAST_TARGETS[attribute.text]


def _numbers(attribute: Attribute) -> Shape:
    if not _NUMBERS.fullmatch(attribute.text):
        raise attribute.mark.error("Expected a list of up to 32 numbers, such as '[2, 0, 1]'.")
    return tuple(map(int, re.findall(r"-?[0-9]+", attribute.text)))
