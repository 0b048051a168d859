"""From a line of text to statements."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard._core.errors import suggestion
from reshard._rules.lines import Line, Mark

NOTHING = ""  # The key of `_`.
OFFSET = "$LAYER_ID_OFFSET"
PLACEHOLDERS = (OFFSET, "$EXPERT_ID", "$LAYER_ID")
"""The placeholders from the outermost loop to the innermost. The first begins like the last."""
PLACEHOLDER = re.compile("|".join(map(re.escape, PLACEHOLDERS)))
TAGS = ("fused_qkv", "fused_qkv_old", "fused_ffn", "fused_in_proj")

_COUNTS = ("axis", "num_heads", "num_key_value_groups")
_TEXTS = ("permute", "dtype", "src_dtype", "dst_dtype")
_ATTRIBUTES = (*_COUNTS, *_TEXTS, "reshape", "tp_probe_key")
_RESERVED = frozenset((*TAGS, *_COUNTS, *_TEXTS))
_LONGEST_ARRAY = 1_000_000

_TOKEN = re.compile(
    r"""\s+ | (?:\#|//).*
    | (?P<name>[A-Za-z_$][A-Za-z0-9_.$*^]*)
    | (?P<number>-?[0-9]{1,18}(?![0-9]))
    | (?P<string>'[^']*'|"[^"]*")
    | (?P<sign>->|[,=\[\]:]|\^T)
    | (?P<other>.)""",
    re.VERBOSE,
)
_QUOTING = "A key that starts with a digit, or holds a character such as - or /, goes in quotes."


class Name(NamedTuple):
    key: str  # With its placeholders and star, without quotes and `^T`.
    mark: Mark
    transposed: bool = False
    array: range | None = None

    @property
    def placeholders(self) -> set[str]:
        return set(PLACEHOLDER.findall(self.key))


class Attribute(NamedTuple):
    mark: Mark
    text: str = ""
    number: int = 0


@dataclass(frozen=True, eq=False)
class Statement:
    left: tuple[Name, ...]
    right: tuple[Name, ...]
    attributes: Mapping[str, Attribute]  # In the order written. A tag is one without a value.
    mark: Mark


class _Token(NamedTuple):
    kind: str  # name, number, string, end, or the sign itself.
    text: str
    mark: Mark


def parse(line: Line) -> list[Statement]:
    """Parse a line, which may hold several statements, since they need no terminator."""
    parser, statements = _Parser(line), []
    while parser.ahead().kind != "end":
        statements.append(parser.statement())
    return statements


def _tokenize(line: Line) -> Iterator[_Token]:
    end = 0
    for found in _TOKEN.finditer(line.text):
        if found.lastgroup is None:
            continue
        text, mark, end = found[0], Mark(line, *found.span()), found.end()
        if found.lastgroup == "other":
            if text in "'\"":
                raise mark.error("This quote is never closed.")
            hint = _QUOTING if text.isascii() or text.isalnum() else "Arrows and quotes are ASCII."
            raise mark.error(f"Unexpected {text!r}. {hint}")
        kind = text if found.lastgroup == "sign" else found.lastgroup
        yield _Token(kind, text[1:-1] if kind == "string" else text, mark)
    yield _Token("end", "", Mark(line, end, end))


class _Parser:
    def __init__(self, line: Line) -> None:
        self._tokens, self._at = list(_tokenize(line)), 0

    def ahead(self, steps: int = 0) -> _Token:
        return self._tokens[min(self._at + steps, len(self._tokens) - 1)]

    def statement(self) -> Statement:
        left = [self._name()]
        while self._skip(","):
            left.append(self._name())
        self._take("->", "an arrow (->) or a comma")
        right, attributes = [self._name()], dict[str, Attribute]()
        while self._skip(","):
            if attributes or self._is_at_attribute():
                self._attribute(attributes)
            else:
                right.append(self._name())
        if self._is_at_attribute():
            raise self.ahead().mark.error(f"A comma must come before {self.ahead().text}.")
        statement = Statement(tuple(left), tuple(right), attributes, self._since(left[0].mark))
        _check_names(statement)
        return statement

    def _is_at_attribute(self) -> bool:
        token = self.ahead()
        return token.kind == "name" and (token.text in TAGS or self.ahead(1).kind == "=")

    def _name(self) -> Name:
        token = self.ahead()
        self._take("string" if token.kind == "string" else "name", "a tensor's name")
        key, array = token.text.removesuffix("^T"), None
        if not key:
            raise token.mark.error("A name cannot be empty.")
        if token.kind == "name":
            if key in _RESERVED:
                raise token.mark.error(
                    f"Expected a tensor's name, but {key} is a reserved word. Attributes follow "
                    "the names right of the arrow; a key of this name goes in quotes."
                )
            if unknown := re.search(r"\$[A-Za-z_]*", PLACEHOLDER.sub("", key)):
                raise token.mark.error(
                    f"{unknown[0]} is not a placeholder."
                    f"{suggestion(unknown[0].upper(), PLACEHOLDERS)} A key with $ goes in quotes."
                )
        if key.count("*") > 1:
            raise token.mark.error("A name takes only one *.")
        if self._skip("["):
            array = self._array(token.mark)
        transposed = self._skip("^T") or key != token.text
        is_nothing = key == "_" and token.kind == "name" and array is None
        return Name(NOTHING if is_nothing else key, self._since(token.mark), transposed, array)

    def _array(self, start: Mark) -> range:
        first = int(self._take("number", "a number, as in part[0:4]").text)
        self._take(":", "a colon, as in part[0:4]")
        stop = int(self._take("number", "a number, as in part[0:4]").text)
        self._take("]", "]")
        if not 0 <= first < stop <= first + _LONGEST_ARRAY:
            raise self._since(start).error(
                f"An array lists from 1 to {_LONGEST_ARRAY:,} names: part[2:4] is part_2, part_3."
            )
        return range(first, stop)

    def _attribute(self, attributes: dict[str, Attribute]) -> None:
        _, word, mark = self._take("name", "an attribute")
        if word in attributes:
            raise mark.error(f"{word} is given twice.")
        if word in TAGS:
            attributes[word] = Attribute(mark)
            return
        if word not in _ATTRIBUTES:
            known = (*_ATTRIBUTES, *TAGS)
            hint = suggestion(word, known) or f" There are {', '.join(known)}."
            raise mark.error(f"{word} is not an attribute.{hint}")
        self._take("=", f"= after {word}")
        if word in _COUNTS:
            number = int(self._take("number", f"a number for {word}").text)
            attributes[word] = Attribute(self._since(mark), number=number)
        else:
            is_key = word == "tp_probe_key"
            text = self._name().key if is_key else self._take("string", "a value in quotes").text
            attributes[word] = Attribute(self._since(mark), text)

    def _skip(self, kind: str) -> bool:
        found = self._tokens[self._at].kind == kind
        if found:
            self._at += 1
        return found

    def _take(self, kind: str, wanted: str) -> _Token:
        token = self.ahead()
        if not self._skip(kind):
            found = "the line ends" if token.kind == "end" else f"found {token.text!r}"
            hint = f" {_QUOTING}" if token.kind == "number" and kind in ("name", "->") else ""
            raise token.mark.error(f"Expected {wanted}, but {found}.{hint}")
        return token

    def _since(self, start: Mark) -> Mark:
        return Mark(start.line, start.start, self._tokens[self._at - 1].mark.stop)


def _check_names(statement: Statement) -> None:
    for name in statement.right:
        if name.transposed:
            raise name.mark.error("^T may stand only left of the arrow. Write a^T -> b.")
    names = [name for name in (*statement.left, *statement.right) if name.key]
    if not names:
        raise statement.mark.error("This statement names no tensor.")
    for name in statement.left:
        if not name.key and len(statement.left) > 1:
            raise name.mark.error("_ is not a tensor, so it cannot be joined with others.")
    if "$" in statement.mark.line.text:
        wanted = set().union(*(name.placeholders for name in names))
        for name in names:
            if lacking := sorted(wanted - name.placeholders):
                raise name.mark.error(
                    f"{name.key} lacks {' and '.join(lacking)}. Every name in a statement must "
                    "hold the same placeholders."
                )
