"""Places in the text of rules, and errors that point at them."""

from typing import NamedTuple

from reshard._core.errors import RuleError

_WIDEST_EXCERPT = 160
_CONTEXT = 60


class Line(NamedTuple):
    file: str
    number: int
    text: str
    unit: str = "line"
    """What `number` counts."""

    def __str__(self) -> str:
        return f"{self.unit} {self.number} of {self.file}"


class Mark(NamedTuple):
    """A stretch of a line."""

    line: Line
    start: int
    stop: int

    def error(self, message: str) -> RuleError:
        file, number, text, unit = self.line
        first = 0 if len(text) <= _WIDEST_EXCERPT else max(self.start - _CONTEXT, 0)
        last = first + _WIDEST_EXCERPT
        before = "..." if first else ""
        after = "..." if last < len(text) else ""
        shown = "".join(c if c.isprintable() else " " for c in text[first:last])
        carets = "^" * max(min(self.stop, last) - self.start, 1)
        gutter = f"  {unit} {number}"
        where = f"{file}:{number}:{self.start + 1}" if unit == "line" else file
        return RuleError(
            f"{where}: {message}",
            f"{gutter} | {before}{shown.rstrip()}{after}",
            f"{' ' * len(gutter)} | {' ' * (len(before) + self.start - first)}{carets}",
        )
