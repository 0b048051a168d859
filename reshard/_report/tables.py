"""Plain text in columns."""

from collections.abc import Sequence

_WIDEST_PADDING = 72


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    if not rows:
        return []
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*rows, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shortened(lines: list[str], most: int, hint: str) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"  ... and {len(lines) - most + 1:,} more{hint}"]


class BadNews(str):
    """A line that a terminal shows in red."""


def bad_news(count: int, noun: str) -> BadNews:
    return BadNews(f"{counted(count, noun)}:")
