"""Printing results."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

import click

from reshard._core.printing import escaped

_BAD_NEWS = re.compile(r"[\d,]+ (problem|difference)s?:")


def print_lines(lines: Iterable[str]) -> None:
    safe = map(escaped, lines)
    click.echo("\n".join(red(line) if _BAD_NEWS.fullmatch(line) else line for line in safe))


def print_json(value: Any) -> None:
    click.echo(json.dumps(value))


def red(text: str) -> str:
    """Colour the text. click takes that out again where the output is no terminal."""
    is_wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, fg="red", bold=True) if is_wanted else text
