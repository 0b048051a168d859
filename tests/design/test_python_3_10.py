"""The package has nothing that needs Python 3.11. `make test-oldest` runs it on the real 3.10.

mypy knows every name that 3.10 lacks. This looks for the usual ones, and for what mypy lets pass.
"""

import ast
import re

import pytest

from tools.lint import PACKAGE

BACKPORTS = {PACKAGE / "_core/backports.py", PACKAGE / "_core/toml.py"}
NEW_NAMES = {
    *("tomllib", "ExceptionGroup", "BaseExceptionGroup", "contextlib.chdir", "datetime.UTC"),
    *("hashlib.file_digest", "math.cbrt", "math.exp2", "operator.call", "asyncio.TaskGroup"),
    *(f"enum.{name}" for name in ("StrEnum", "EnumType", "ReprEnum", "member", "verify")),
    *(f"typing.{name}" for name in ("Self", "Never", "NotRequired", "Required", "Unpack")),
    *(f"typing.{name}" for name in ("LiteralString", "TypeVarTuple", "assert_never")),
    "asyncio.timeout",
}
LITERAL = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]", re.DOTALL)
POSSESSIVE_OR_ATOMIC = re.compile(r"(?:[\w).][*+?]|\d\}|,\})\+|\(\?>")


def newer_code(source):
    """Lists the lines. Newer syntax raises SyntaxError."""
    nodes = list(ast.walk(ast.parse(source, feature_version=(3, 10))))
    imported = {name for node in nodes if isinstance(node, ast.ImportFrom) for name in names(node)}
    return [node.lineno for node in nodes if names(node) & NEW_NAMES or is_newer(node, imported)]


def names(node):
    match node:
        case ast.Import():
            return {alias.name for alias in node.names}
        case ast.ImportFrom():
            return {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        case ast.Attribute(value=ast.Name(id=module)):
            return {f"{module}.{node.attr}"}
        case ast.Name():
            return {node.id}
    return set()


def is_newer(node, imported):
    match node:
        case ast.Constant(value=str(text) | bytes(text)):
            text = text if isinstance(text, str) else text.decode("latin-1")
            return POSSESSIVE_OR_ATOMIC.search(LITERAL.sub("x", text))
        case ast.ClassDef(bases=[ast.Name(id="NamedTuple"), _]):
            return "typing.NamedTuple" in imported
        case ast.Call(func=ast.Attribute(attr="from_bytes" | "to_bytes")):
            return len(node.args) + len(node.keywords) < 2
        case ast.Attribute():
            return node.attr == "add_note"
    return False


def test_the_package():
    paths = set(PACKAGE.rglob("*.py")) - BACKPORTS
    assert not {path: lines for path in paths if (lines := newer_code(path.read_bytes()))}


@pytest.mark.parametrize(
    "source",
    [
        "import tomllib",
        "from typing import Any, Self",
        "hashlib.file_digest(file, 'md5')",
        "int.from_bytes(content)",
        "error.add_note('x')",
        r"re.compile(r'\d{1,9}+')",
        r"re.compile(rb'(?:%b)*+' % choices)",
        r"re.compile('[a-z]++')",
        r"re.compile('(?>a|b)')",
        "from typing import NamedTuple\nclass Pair(NamedTuple, Generic[T]): ...",
    ],
)
def test_what_is_found(source):
    assert newer_code(source)
