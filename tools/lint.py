"""Check the rules of the design that ruff, mypy and import-linter cannot express.

`python -m tools.lint` prints each rule's count, and the places that break a rule which is over
its limit. `-v` prints the places of every rule.
"""

import ast
import graphlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import reshard
from reshard._core import toml
from reshard._formats.registry import FORMAT_NAMES

PACKAGE = Path(__file__).parent.parent / "reshard"
MANY_BRANCHES = 15


@dataclass(frozen=True)
class Module:
    """A parsed source file. Its path starts with the package's folder."""

    path: Path
    tree: ast.Module

    @property
    def name(self) -> str:
        return ".".join(self.path.with_suffix("").parts).removesuffix(".__init__")

    def place(self, node: ast.AST, what: str) -> str:
        return f"{self.path}:{getattr(node, 'lineno', 1)}: {what}"


def parse_package(package: Path) -> list[Module]:
    return [
        Module(path.relative_to(package.parent), ast.parse(path.read_bytes()))
        for path in sorted(package.rglob("*.py"))
    ]


def _strings(tree: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node, node.value


def format_names(modules: Sequence[Module]) -> Iterator[str]:
    """Find strings that equal a format's name, outside the files named after that format.

    The names of pickled classes are exempt, and the registry may spell each name twice.
    """
    for module in modules:
        owners = {part.lstrip("_").split("_")[0] for part in module.path.with_suffix("").parts}
        pickled = {
            id(node.args[0])
            for node in ast.walk(module.tree)
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Global", "stand_in")
        }
        allowed = Counter(FORMAT_NAMES * 2 if module.path.name == "registry.py" else ())
        for node, text in _strings(module.tree):
            # `megatron/` owns `megatron-legacy`, and `torch_files.py` owns `torch`.
            if (
                text in FORMAT_NAMES
                and text.split("-")[0] not in owners
                and id(node) not in pickled
            ):
                allowed[text] -= 1
                if allowed[text] < 0:
                    yield module.place(node, repr(text))


def family_names(modules: Sequence[Module]) -> Iterator[str]:
    """Find a shipped family's name in any string or identifier."""
    names = {
        re.split(r"[\d_]", model_type)[0]
        for path in PACKAGE.rglob("*.toml")
        for model_type in toml.loads(path.read_text("utf-8")).get("model_types", [])
    }
    names |= {"llama", "mistral", "mixtral", "qwen", "deepseek", "gemma", "gpt_oss"}
    names -= {"gpt"}  # Megatron calls every decoder so.
    pattern = re.compile("|".join(f"(?<![a-z]){name}(?![a-z])" for name in sorted(names)))
    for module in modules:
        for node in ast.walk(module.tree):
            for _, value in ast.iter_fields(node):
                if not isinstance(value, str):
                    continue
                words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", value)
                if found := pattern.search(value.lower()) or pattern.search(words.lower()):
                    yield module.place(node, found[0])


_MESSAGE = re.compile(
    r"(^|[._])(error|exception|failure|problem|message|warning|note|reason|why|hint)(\.text)?$"
)
_OWN_ERRORS = {name for name in reshard.__all__ if name.endswith("Error")}
_SEARCHES = frozenset(
    {"startswith", "endswith", "find", "rfind", "index", "count", "replace", "split", "rsplit"}
    | {"partition", "rpartition", "removeprefix", "removesuffix", "strip", "rstrip", "lstrip"}
    | {"match", "fullmatch", "search", "findall", "finditer", "sub"}
)


def _is_message(node: ast.AST, caught: Collection[str]) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="str" | "repr"), args=[inner]):
            return _is_message(inner, caught)
        case ast.Call(func=ast.Attribute(value=inner, attr="lower" | "casefold")):
            return _is_message(inner, caught)
        case ast.Name() | ast.Attribute():
            return ast.unparse(node) in caught or bool(_MESSAGE.search(ast.unparse(node)))
    return False


def _examined(node: ast.AST) -> list[ast.expr]:
    """List the values that an expression searches, cuts or compares."""
    match node:
        case ast.Call(func=ast.Attribute(value=receiver, attr=method)) if method in _SEARCHES:
            return [receiver, *node.args]
        case ast.Compare(ops=[ast.In() | ast.NotIn()]):
            return node.comparators
        case ast.Compare(ops=[ast.Eq() | ast.NotEq()]):
            return [node.left, *node.comparators]
        case ast.Subscript(slice=ast.Slice()):
            return [node.value]
    return []


def message_matches(modules: Sequence[Module]) -> Iterator[str]:
    """Find a search, cut or comparison of the text of one of our errors, problems or notes."""
    for module in modules:
        caught = {
            node.name
            for node in ast.walk(module.tree)
            if isinstance(node, ast.ExceptHandler) and node.name and node.type
            if _OWN_ERRORS.intersection(re.findall(r"[\w.]+", ast.unparse(node.type)))
        }
        for node in ast.walk(module.tree):
            if any(_is_message(value, caught) for value in _examined(node)):
                yield module.place(node, ast.unparse(node))


def _branches(node: ast.AST) -> int:
    match node:
        case ast.If() | ast.IfExp() | ast.For() | ast.While():
            return 1
        case ast.ExceptHandler() | ast.match_case():
            return 1
        case ast.BoolOp(values=values):
            return len(values) - 1
        case ast.comprehension(ifs=conditions):
            return 1 + len(conditions)
    return 0


def branchy_functions(modules: Sequence[Module]) -> Iterator[str]:
    """Find functions with many branches, counting those of the functions inside them."""
    for module in modules:
        for node in ast.walk(module.tree):
            if isinstance(node, ast.FunctionDef):
                count = sum(map(_branches, ast.walk(node)))
                if count >= MANY_BRANCHES:
                    yield module.place(node, f"{node.name} has {count}")


def _is_condition(node: ast.AST) -> bool:
    match node:
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
            return True
        case ast.Call(func=ast.Name(id="bool" | "any" | "all" | "isinstance")):
            return True
    return bool(re.search(r"(^|\.)(is|has|keeps|holds)_\w+(\(.*\))?$", ast.unparse(node)))


def repeated_by_condition(modules: Sequence[Module]) -> Iterator[str]:
    """Find `sequence * boolean`."""
    for module in modules:
        for node in ast.walk(module.tree):
            is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
            if is_product and (_is_condition(node.left) or _is_condition(node.right)):
                yield module.place(node, ast.unparse(node)[:80])


def _imported(module: Module, known: set[str]) -> Iterator[str]:
    for node in ast.walk(module.tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in known else str(node.module)


def import_cycles(modules: Sequence[Module]) -> Iterator[str]:
    """Find a cycle of imports, counting those inside functions and those for typing."""
    known = {module.name for module in modules}
    imports = {module.name: set(_imported(module, known)) & known for module in modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as cycle:
        yield " <- ".join(cycle.args[1])


Rule = Callable[[Sequence[Module]], Iterator[str]]
LIMITS: dict[str, tuple[Rule, int]] = {
    "format names outside their formats": (format_names, 12),
    "family names in Python": (family_names, 0),
    "matches on a message's text": (message_matches, 0),
    f"functions with {MANY_BRANCHES} or more branches": (branchy_functions, 20),
    "sequences multiplied by a condition": (repeated_by_condition, 0),
    "import cycles": (import_cycles, 0),
}


def main() -> int:
    modules = parse_package(PACKAGE)
    broken = False
    for title, (rule, limit) in LIMITS.items():
        places = list(rule(modules))
        print(f"{len(places)} {title} (at most {limit})")
        if len(places) > limit or "-v" in sys.argv:
            print("".join(f"    {place}\n" for place in places), end="")
        broken |= len(places) > limit
    lines = sum(path.read_bytes().count(b"\n") for path in PACKAGE.rglob("*.py"))
    print(f"{lines} lines of Python")
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
