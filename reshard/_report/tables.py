"""Plain text in columns."""

from collections.abc import Sequence

_WIDEST_PADDING = 72


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def count_of(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def problem_lines(problems: Sequence[object]) -> list[str]:
    title = bad_news(len(problems), "problem")
    return [title, *(f"  {problem}" for problem in problems)] if problems else []


def shorten(lines: list[str], most: int, hint: str) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"  ... and {len(lines) - most + 1:,} more{hint}"]


class BadNews(str):
    """A line that a terminal shows in red."""


def bad_news(count: int, noun: str) -> BadNews:
    return BadNews(f"{count_of(count, noun)}:")
