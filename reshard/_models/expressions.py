"""The expressions in data files: a small part of Python's syntax, parsed and never executed."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from reshard._core.errors import UsageError

_LONGEST = 10_000
"""Python 3.10 sets no limit on the depth of a tree, and crashes on a deep one."""
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_ON_NUMBERS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_TERMS = (ast.Constant, ast.Name, ast.Load, ast.List, ast.Call, ast.IfExp, ast.BinOp, ast.Compare)
_LOGIC = (ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub)
_SYNTAX = frozenset((*_TERMS, *_LOGIC, *_COMPARISONS, *_ON_NUMBERS))
EVERYWHERE = {
    "float": float,
    "int": int,
    "len": len,
    "max": max,
    "min": min,
    "occurrences": operator.countOf,
}
"""The functions that any expression may call."""


class Scope(NamedTuple):
    """What the names and the functions in an expression mean."""

    value_of: Callable[[str], Any]
    functions: Mapping[str, Any]


class Expression:
    """A parsed expression. `where` is its file and key, for errors."""

    def __init__(self, source: object, where: str = "", is_tested: bool = False) -> None:
        """One that `is_tested` to be valid is parsed only when it is used."""
        self.text, self.where = str(source), where
        try:
            if not is_tested:
                _parse(self.text)
        except ValueError as fault:
            raise UsageError(f"{where} {fault}: {self.text!r:.200}.") from None

    @cached_property
    def _tree(self) -> ast.expr:
        return _parse(self.text)[0]

    @cached_property
    def names(self) -> frozenset[str]:
        return _parse(self.text)[1]

    @property
    def calls(self) -> list[tuple[str, list[str]]]:
        """The functions that it calls, each with those of its arguments that are plain text."""
        calls = (node for node in ast.walk(self._tree) if isinstance(node, ast.Call))
        return [(ast.unparse(call.func), _texts(call.args)) for call in calls]

    @property
    def words(self) -> frozenset[str]:
        """Its names, and the keys that it passes to functions."""
        return self.names.union(*(texts for _, texts in self.calls))

    def evaluate(self, scope: Scope) -> Any:
        try:
            return _evaluate(self._tree, scope)
        except (ArithmeticError, NameError, RecursionError, TypeError, ValueError) as error:
            raise UsageError(f"{self.where} cannot be worked out: {error}.") from None


@lru_cache(maxsize=1024)  # Most shapes are the same few words.
def _parse(text: str) -> tuple[ast.expr, frozenset[str]]:
    """Return the tree and the names in it."""
    if len(text) > _LONGEST:
        raise ValueError(f"is no expression of at most {_LONGEST:,} characters")
    try:
        tree = ast.parse(f"({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # The last is for nesting.
        raise ValueError("is no expression") from None
    nodes = list(ast.walk(tree))
    chains = (node for node in nodes if isinstance(node, ast.Compare) and len(node.ops) > 1)
    if not _SYNTAX.issuperset(map(type, nodes)) or any(chains):
        raise ValueError("uses syntax that data files do not have")
    return tree, frozenset(node.id for node in nodes if isinstance(node, ast.Name))


ALWAYS, NEVER = Expression(True), Expression(False)


def _texts(nodes: list[ast.expr]) -> list[str]:
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def _evaluate(node: ast.expr, scope: Scope) -> Any:
    match node:
        case ast.Name(id=name):
            return name == "true" if name in ("true", "false") else scope.value_of(name)
        case ast.List(elts=items):
            return [_evaluate(item, scope) for item in items]
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return _call(name, arguments, scope)
        case ast.IfExp(test=test, body=then, orelse=otherwise):
            return _evaluate(then if _evaluate(test, scope) else otherwise, scope)
        case ast.UnaryOp(ast.USub(), operand):
            return _combine(ast.Sub, 0, _evaluate(operand, scope))
        case ast.UnaryOp(operand=operand):
            return not _evaluate(operand, scope)
        case ast.BoolOp(op=kind, values=operands):
            for operand in operands:
                if bool(value := _evaluate(operand, scope)) == isinstance(kind, ast.Or):
                    break
            return value
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return _combine(type(sign), _evaluate(left, scope), _evaluate(right, scope))
    return ast.literal_eval(node)


def _call(name: str, arguments: list[ast.expr], scope: Scope) -> Any:
    if (function := scope.functions.get(name, EVERYWHERE.get(name))) is None:
        raise NameError(f"there is no function {name} here")
    return function(*(_evaluate(argument, scope) for argument in arguments))


def _combine(sign: type, left: Any, right: Any) -> Any:
    """Apply an operator. What is computed from an unknown number is unknown too."""
    if sign in _COMPARISONS:
        return _COMPARISONS[sign](left, right)
    return None if left is None or right is None else _ON_NUMBERS[sign](left, right)
