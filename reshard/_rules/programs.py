"""Rules as people keep them: a text file, Paddle's JSON `aoa_config`, or a list."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._containers.json_files import parse_object
from reshard._core.errors import RuleError, UsageError, suggestion
from reshard._core.sizes import MIB
from reshard._core.text import decode
from reshard._rules.lines import Line
from reshard._rules.syntax import Statement, parse
from reshard._storage import files
from reshard._storage.reader import Reader

_STATEMENTS, _REVERSE = "aoa_statements", "aoa_config_reverse"
_SETTINGS = (_STATEMENTS, _REVERSE, "enable_traceback")
_MOST_RULE_BYTES = 256 * MIB
_LINE_BREAK = re.compile(r"\r\n|\r|\n")


class Program(NamedTuple):
    file: str
    statements: Sequence[Statement]
    reverse: bool = False


def parse_file(content: bytes, file: str) -> Program:
    text = decode(content)
    if text.lstrip().startswith("{"):
        return parse_config(parse_object(text, file, unique_keys=True), file, "statement")
    if text.lstrip().startswith("["):
        config = parse_object(f'{{"{_STATEMENTS}": {text}}}', file)
        return parse_config(config, file, "statement")
    return parse_lines([text], file)


def parse_config(config: Mapping[str, Any], file: str, unit: str = "line") -> Program:
    if isinstance(inner := config.get("aoa_config"), Mapping):
        config = inner
    statements, reverse = config.get(_STATEMENTS), config.get(_REVERSE, False)
    if not isinstance(statements, list | tuple):
        raise RuleError(f'{file} must have "{_STATEMENTS}": a list of statements.')
    if not isinstance(reverse, bool):
        raise RuleError(f'{file}: "{_REVERSE}" must be true or false, not {reverse!r}.')
    for key in config:
        if key not in _SETTINGS:
            raise RuleError(
                f"{file}: {key!r} is not a setting of an aoa_config."
                f"{suggestion(str(key), _SETTINGS)}"
            )
    return parse_lines(statements, file, unit)._replace(reverse=reverse)


def parse_lines(texts: Iterable[object], file: str, unit: str = "line") -> Program:
    statements: list[Statement] = []
    number = 0
    for text in texts:
        if not isinstance(text, str):
            raise RuleError(f"{file}: {unit} {number + 1} must be text, not {type(text).__name__}.")
        lines = _LINE_BREAK.split(text.rstrip("\r\n"))
        for position, line in enumerate(lines):
            if unit == "line" or position == 0:
                number += 1
            # Files that were joined with cat have a byte-order mark in the middle.
            statements += parse(Line(file, number, line.removeprefix("\ufeff"), unit))
    return Program(file, statements)


def read_program(rules: object, reader: Reader) -> Program:
    """Parse what a caller gives as rules: a file, statements, or Paddle's `aoa_config`."""
    if isinstance(rules, Mapping):
        return parse_config(rules, "rules")
    if not isinstance(rules, str | os.PathLike):
        if not isinstance(rules, Iterable) or isinstance(rules, bytes):
            raise UsageError(f"rules is a path or a list of statements, not {rules!r}.")
        return parse_lines(rules, "rules")
    path = files.normalized(rules)
    size = None if "\n" in path else files.file_size(path)
    if size is None:
        if "->" in path:
            raise UsageError("--rules takes a file. In Python, statements go in a list.")
        raise RuleError(
            f"--rules {path} is {'a folder' if files.is_folder(path) else 'not a file'}."
        )
    if size > _MOST_RULE_BYTES:
        raise RuleError(f"{path} has {size:,} bytes: too many for a file of rules.")
    return parse_file(reader.open(path).read(0, size) if size else b"", path)
