"""Reading a TOML file into named tuples, whose annotations say what each key must hold."""

from collections.abc import Mapping
from enum import EnumMeta
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from reshard._core import toml
from reshard._core.errors import UsageError, suggestion
from reshard._core.text import decode
from reshard._models.expressions import Expression

T = TypeVar("T")

SHIPPED = Path(__file__).with_name("data")
_TESTED = (f"{SHIPPED / 'blocks.toml'}: ", f"{SHIPPED / 'families'}/")
"""The files whose expressions a test parses. A job needs few of them."""
_VERSION = 1
TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number with a point",
    str: "text",
    list: "a list",
    dict: "a table",
}


@cache
def read_shipped(name: str, kind: Any) -> Any:
    return parse_file(SHIPPED / name, decode((SHIPPED / name).read_bytes()), kind)


def parse_file(path: Path, text: str, kind: type[T]) -> T:
    """Parse and check a file. Every error names the file, and the key if there is one."""
    return from_table(path, parse_table(path, text), kind)


def parse_table(path: Path | str, text: str) -> dict[str, Any]:
    try:
        table = toml.loads(text)
    except (toml.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: this is not valid TOML: {error}.") from None
    if type(version := table.pop("version", None)) is not int or version != _VERSION:
        found = "missing" if version is None else f"{version!r:.20}"
        raise UsageError(
            f"{path}: version must be {_VERSION}, the one that this reshard reads, and is {found}."
        )
    return table


def from_table(path: Path | str, table: Mapping[str, Any], kind: type[T]) -> T:
    result: T = _convert(dict(table), kind, f"{path}: ")
    return result


def look_up(known: Mapping[str, T], name: str, what: str, where: str) -> T:
    """Return what a file refers to by name, or refuse."""
    if name not in known:
        raise UsageError(f"{where}: there is no {what} {name}.{suggestion(name, known)}")
    return known[name]


def _convert(value: Any, kind: Any, where: str) -> Any:
    if type(value) is kind:
        return value
    if kind is Expression:
        return Expression(value, where, is_tested=where.startswith(_TESTED))
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:  # `X | None`, or `X | Mapping`. TOML has no None.
        is_table = isinstance(value, dict) and inner[1] is not type(None)
        return _convert(value, inner[1] if is_table else inner[0], where)
    if isinstance(kind, EnumMeta):
        members: Mapping[str, Any] = kind.__members__
        choices = {name.lower(): member for name, member in members.items()}
        return look_up(choices, value if isinstance(value, str) else repr(value), "choice", where)
    if origin is tuple:
        items = enumerate(_require(value, list, where))
        return tuple(_convert(item, inner[0], f"{where}[{at}]") for at, item in items)
    if origin is Mapping:
        pairs = _require(value, dict, where).items()
        return {key: _convert(item, inner[1], _inside(where, key)) for key, item in pairs}
    if hasattr(kind, "_fields"):
        return _convert_record(_require(value, dict, where), kind, where)
    return value if kind is Any else _require(value, kind, where)


def _convert_record(table: dict[str, Any], kind: Any, where: str) -> Any:
    """Fill a named tuple. Its field `roles`, if it has one, takes the keys that no other takes."""
    types, fields = dict(kind.__annotations__), {}
    if roles_type := types.pop("roles", None):
        roles = [key for key in table if key not in types and type(table[key]) is not bool]
        rest = {key: table.pop(key) for key in roles}  # A role is never true or false.
        fields["roles"] = _convert(rest, roles_type, where)
    for key, value in table.items():
        place = _inside(where, key)
        if key not in types:
            unused = [other for other in types if other not in table]
            advice = suggestion(key, unused) or suggestion(key.partition("_")[0], unused)
            raise UsageError(f"{place}: there is no key {key}.{advice}")
        fields[key] = _convert(value, types[key], place)
    for key in types:
        if key not in fields and key not in kind._field_defaults:
            raise UsageError(f"{_inside(where, key)} is missing.")
    return kind(**fields)


def _require(value: Any, kind: type, where: str) -> Any:
    if type(value) is not kind:
        is_table = kind is list and type(value) is dict
        advice = " A list of tables has [[double brackets]]." if is_table else ""
        raise UsageError(f"{where} must be {TYPE_NAMES[kind]}, not {value!r:.60}.{advice}")
    return value


def _inside(where: str, key: str) -> str:
    return where + key if where.endswith(": ") else f"{where}.{key}"
