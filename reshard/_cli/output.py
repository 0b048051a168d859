"""Printing results."""

import json
import os
from collections.abc import Iterable
from typing import Any

import click

from reshard._core.text import escaped
from reshard._report.tables import BadNews


def print_lines(lines: Iterable[str]) -> None:
    shown = (red(line) if isinstance(line, BadNews) else escaped(line) for line in lines)
    click.echo("\n".join(shown))


def print_json(value: Any) -> None:
    click.echo(json.dumps(value))


def red(text: str) -> str:
    """Colour the text. click takes that out again where the output is no terminal."""
    is_wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, fg="red", bold=True) if is_wanted else text
