"""Following Python's statements and expressions."""

import ast
import builtins
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from tools.architectures import operators
from tools.architectures.operators import apply, truth
from tools.architectures.state import Refused, State
from tools.architectures.values import (
    OPAQUE,
    UNKNOWN,
    UNSET,
    Closure,
    Dict,
    Frame,
    List,
    Term,
    Value,
    choice,
    is_data,
    is_plain,
    is_term,
    items_of,
    known_items,
    leaves,
    negation,
)

_ARITHMETIC = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitOr: "|",
}
_COMPARISONS: dict[type, Callable[[Value, Value], Value]] = {
    ast.Eq: operators.equal,
    ast.NotEq: lambda left, right: negation(truth(operators.equal(left, right))),
    ast.Lt: partial(apply, "<"),
    ast.LtE: partial(apply, "<="),
    ast.Gt: lambda left, right: apply("<", right, left),
    ast.GtE: lambda left, right: apply("<=", right, left),
    ast.Is: operators.is_same,
    ast.IsNot: lambda left, right: negation(operators.is_same(left, right)),
    ast.In: lambda left, right: operators.contains(right, left),
    ast.NotIn: lambda left, right: negation(truth(operators.contains(right, left))),
}
_RETURN, _BREAK, _CONTINUE, _RESULT = "<return>", "<break>", "<continue>", "<result>"
_CHANGING = (
    "append",
    "extend",
    "insert",
    "pop",
    "remove",
    "setdefault",
    "update",
    "difference_update",
)
_TESTS = ("not", "==", "<", "<=", "in", "is", "has", "kind in")
_LONGEST_UNROLLED = 64


class Objects(Protocol):
    """What attributes and calls do."""

    state: State

    def attribute(self, owner: Value, name: str) -> Value: ...
    def set_attribute(self, owner: Value, name: Value, value: Value) -> None: ...
    def item(self, owner: Value, key: Value) -> Value: ...
    def set_item(self, owner: Value, key: Value, value: Value) -> None: ...
    def call(self, function: Value, args: Sequence[Value], keywords: dict[str, Value]) -> Value: ...


class Interpreter:
    """Follows the code of one call."""

    def __init__(self, objects: Objects, frame: Frame) -> None:
        self._objects, self._state, self._frame = objects, objects.state, frame

    def run(self, function: ast.FunctionDef | ast.Lambda) -> Value:
        if isinstance(function, ast.Lambda):
            return self.value(function.body)
        self._block(function.body)
        return operators.or_default(self._frame.fields.get(_RESULT, UNSET), None)

    # Statements

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        steps = [partial(self._statement, statement) for statement in statements]
        self._unless_left((_RETURN, _BREAK, _CONTINUE), steps)

    def _unless_left(self, exits: Sequence[str], steps: Sequence[Callable[[], None]]) -> None:
        """Take steps in turn. After a conditional exit, the rest have the opposite condition."""
        for at, step in enumerate(steps):
            for name in exits:
                if (has_left := self._flag(name)) is not False:

                    def rest(name: str = name, at: int = at) -> None:
                        self._set(name, UNSET)
                        self._unless_left(exits, steps[at:])

                    self._state.branch(has_left, partial(self._set, name, True), rest)
                    return
            step()

    def _flag(self, name: str) -> Value:
        if name not in self._frame.fields:
            return False
        return truth(operators.or_default(self._frame.fields[name], False))

    def _set(self, name: str, value: Value) -> None:
        self._state.write(self._frame, name, value)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self.value(value)
            case ast.Assign(targets, value):
                result = self.value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self.value(value))
            case ast.AugAssign(target, sign, value):
                self._update(target, _ARITHMETIC.get(type(sign), ""), self.value(value))
            case ast.If(test, then, otherwise):
                ways = partial(self._block, then), partial(self._block, otherwise)
                self._state.branch(truth(self.value(test)), *ways)
            case ast.For(target, sequence, body):
                self._loop(target, self.value(sequence), partial(self._block, body))
            case ast.While(_, body):
                self._loop(None, UNKNOWN, partial(self._block, body))
            case ast.With(body=body) | ast.Try(body=body):
                self._block(body)
            case ast.Return(value):
                self._set(_RESULT, value and self.value(value))
                self._set(_RETURN, True)
            case ast.Break() | ast.Continue():
                self._set(_BREAK if isinstance(node, ast.Break) else _CONTINUE, True)
            case ast.Raise():
                raise Refused
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, UNSET)
            case ast.FunctionDef(name):
                self._set(name, Closure(node, self._frame))
            case ast.Pass() | ast.Assert() | ast.AnnAssign() | ast.Global():
                pass
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case _:
                raise NotImplementedError(ast.unparse(node))

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        names = {key: self._frame.globals[key] for key in ("__name__", "__package__")}
        try:
            exec(ast.unparse(node), names)
        except ImportError:
            return  # Its names stay unknown.
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            self._set(name, names[name])

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self._set(name, value)
            case ast.Attribute(owner, name):
                module = self.value(owner)
                if module is OPAQUE and (value is None or value is UNSET or not is_data(value)):
                    module, name, value = self._variable("<self>"), operators.IN_DOUBT, True
                self._objects.set_attribute(module, name, value)
            case ast.Subscript(owner, key):
                collection, at = self.value(owner), self.value(key)
                if _is_setting(collection):
                    self._assign(owner, apply("put", collection, at, value))
                else:
                    self._objects.set_item(collection, at, value)
            case ast.Tuple(parts) | ast.List(parts):
                is_starred = any(isinstance(part, ast.Starred) for part in parts)
                for at, part in enumerate(parts):
                    self._assign(part, UNKNOWN if is_starred else operators.item(value, at))
            case ast.Starred(inner):
                self._assign(inner, value)

    def _update(self, target: ast.expr, sign: str, operand: Value) -> None:
        old = self.value(target)
        if isinstance(old, List) and sign == "+":
            self._state.append(old, items_of(operand))
        else:
            self._assign(target, operators.arithmetic(sign, old, operand))

    def _loop(self, target: ast.expr | None, sequence: Value, body: Callable[[], None]) -> None:
        def one_round(item: Value) -> None:
            if target is not None:
                self._assign(target, item)
            body()
            self._set(_CONTINUE, UNSET)

        def any_round(item: Value) -> bool:
            one_round(item)
            may_leave = self._flag(_BREAK) is not False or self._flag(_RETURN) is not False
            self._set(_BREAK, UNSET)
            return may_leave

        def over(own: Value) -> None:
            items = known_items(own)
            if items is None or len(items) > _LONGEST_UNROLLED:
                self._state.loop(own, any_round)
            else:
                self._unless_left((_RETURN, _BREAK), [partial(one_round, item) for item in items])
                self._set(_BREAK, UNSET)

        over(self._objects.call(iter, [sequence], {}))

    # Expressions

    def value(self, node: ast.expr) -> Value:
        return self._state.settled(self._value(node))

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._variable(name)
            case ast.Attribute(owner, name):
                return _present(self._objects.attribute(self.value(owner), name))
            case ast.Subscript(owner, key):
                return _present(self._objects.item(self.value(owner), self.value(key)))
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, sign, right):
                name = _ARITHMETIC.get(type(sign), "")
                return operators.arithmetic(name, self.value(left), self.value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return negation(truth(self.value(operand)))
            case ast.UnaryOp(ast.USub(), operand):
                return apply("-", 0, self.value(operand))
            case ast.BoolOp(kind, operands):
                return self._logic(isinstance(kind, ast.Or), operands)
            case ast.Compare(left, signs, others):
                return self._compare(self.value(left), signs, others)
            case ast.IfExp(test, then, otherwise):
                ways = partial(self.value, then), partial(self.value, otherwise)
                return self._state.branch(truth(self.value(test)), *ways)
            case ast.NamedExpr(target, value):
                self._assign(target, result := self.value(value))
                return result
            case ast.Lambda():
                return Closure(node, self._frame)
        return self._display(node)

    def _display(self, node: ast.expr) -> Value:
        """Make a collection or a text."""
        match node:
            case ast.Tuple(parts):
                items = self._items(parts)
                return List(items) if any(is_term(item, "spread") for item in items) else items
            case ast.List(parts) | ast.Set(parts):
                return List(self._items(parts))
            case ast.Dict(keys, values):
                return Dict(self._pairs([key and self.value(key) for key in keys], values))
            case ast.Slice(start, stop, step):
                return slice(*(bound and self.value(bound) for bound in (start, stop, step)))
            case ast.JoinedStr(parts):
                return apply("text", *map(self.value, parts))
            case ast.FormattedValue(value, -1, None):
                return self.value(value)
            case ast.ListComp(element, clauses) | ast.GeneratorExp(element, clauses):
                result, inner = List(), self._inner()
                inner._gather(clauses, lambda: self._state.append(result, (inner.value(element),)))
                return result
            case ast.SetComp(element, clauses):
                return self._objects.call(set, [self._display(ast.ListComp(element, clauses))], {})
            case ast.DictComp(key, value, clauses):
                pairs = self._display(ast.ListComp(ast.Tuple([key, value]), clauses))
                return self._objects.call(dict, [pairs], {})
        return UNKNOWN

    def _variable(self, name: str) -> Value:
        frame: Frame | None = self._frame
        while frame is not None and name not in frame.fields:
            frame = frame.outer
        if frame is not None:
            return _present(frame.fields[name])
        return self._frame.globals.get(name, getattr(builtins, name, OPAQUE))

    def _logic(self, is_or: bool, operands: Sequence[ast.expr]) -> Value:
        first = self.value(operands[0])
        if len(operands) == 1:
            return first
        kept = is_or if isinstance(first, Term) and first.op in _TESTS else first
        ways = [lambda: self._state.settled(kept), partial(self._logic, is_or, operands[1:])]
        return self._state.branch(truth(first), *(ways if is_or else ways[::-1]))

    def _compare(self, left: Value, signs: Sequence[ast.cmpop], rest: Sequence[ast.expr]) -> Value:
        right = self.value(rest[0])
        holds = _COMPARISONS[type(signs[0])](left, right)
        if len(signs) == 1:
            return holds
        return choice(truth(holds), self._compare(right, signs[1:], rest[1:]), False)

    def _items(self, parts: Sequence[ast.expr]) -> tuple[Value, ...]:
        items: tuple[Value, ...] = ()
        for part in parts:
            is_starred = isinstance(part, ast.Starred)
            items += items_of(self.value(part.value)) if is_starred else (self.value(part),)
        return items

    def _pairs(self, keys: Sequence[Value], values: Sequence[ast.expr]) -> dict[Value, Value]:
        """Pair keys with values. The key None spreads a dict."""
        fields = {}
        for key, value in zip(keys, map(self.value, values), strict=True):
            if key is None:
                fields |= operators.fields_of(value)
            else:
                fields[key if is_plain(key) else UNKNOWN] = value
        return fields

    def _call(self, node: ast.Call) -> Value:
        function, args = self.value(node.func), self._items(node.args)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _CHANGING:
            owner = node.func.value
            if _is_setting(self.value(owner)):
                self._assign(owner, UNKNOWN)
        if function is super and not args:
            args = self._variable("__class__"), self._variable("<self>")
        keywords = self._pairs([own.arg for own in node.keywords], [k.value for k in node.keywords])
        return self._objects.call(function, args, keywords)

    def _inner(self) -> "Interpreter":
        return Interpreter(self._objects, Frame(self._frame.globals, self._frame))

    def _gather(self, clauses: Sequence[ast.comprehension], add: Callable[[], None]) -> None:
        if not clauses:
            return add()
        clause, rest = clauses[0], partial(self._gather, clauses[1:], add)

        def body() -> None:
            test = truth(self._logic(False, clause.ifs)) if clause.ifs else True
            self._state.branch(test, rest, lambda: None)

        return self._loop(clause.target, self.value(clause.iter), body)


def _is_setting(value: Value) -> bool:
    """Whether it is a list or dict that is no object here, so that a change must be assigned."""
    return (
        isinstance(value, Term)
        and is_data(value)
        and all(isinstance(x, Term) for x in leaves(value))
    )


def _present(value: Value) -> Value:
    value = operators.when_set(value) if isinstance(value, Term) else value
    return UNKNOWN if value is UNSET else value
