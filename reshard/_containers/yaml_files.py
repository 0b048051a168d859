"""The YAML that trainers save. Nothing in it is constructed, so any tag will do."""

from collections.abc import Iterator, Mapping
from typing import Any

import yaml

Path = tuple[str, ...]
"""The keys that lead to a mapping."""

_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str")}
_LONGEST_LIST = 1000


def true_keys(text: str) -> Iterator[str]:
    """Yield the keys that are true, at any depth. Raise ValueError where the text is no YAML."""
    pending = _compose(text)
    seen = set()  # Aliases share nodes.
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            pending += (value for _, value in node.value)
            yield from (key.value for key, value in node.value if _plain(value) is True)


class Document:
    """The first document of a text. Raises ValueError where that is no YAML."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._root = next(iter(_compose(text)), None)

    def values_at(self, path: Path) -> dict[str, Any] | None:
        """Return a mapping's entries, if there is one. What lies deep within reads as `...`."""
        node = _mapping_at(self._root, path)
        if node is None:
            return None
        return {key: _plain(value, is_inner=False) for key, value in _entries(node).items()}

    def with_values(self, changes: Mapping[Path, Mapping[str, Any]]) -> str:
        """Return the text with some entries set or added, and all else as it is.

        Where anchors or the flow style forbid that, the document is written anew.
        """
        edits = [edit for path, own in changes.items() for edit in self._edits(path, own)]
        text = self._text
        for start, stop, new in sorted(edits, reverse=True):
            text = text[:start] + new + text[stop:]
        root = _compose(self._text)[0]
        for path, own in changes.items():
            _set_entries(_mapping_at(root, path), own)
        anew: str = yaml.serialize(root, allow_unicode=True)
        try:
            return text if _are_alike(_compose(text)[0], root, set()) else anew
        except (ValueError, RecursionError):
            return anew

    def _edits(self, path: Path, values: Mapping[str, Any]) -> Iterator[tuple[int, int, str]]:
        node = _mapping_at(self._root, path)
        keys = {key.value: key for key, _ in node.value if isinstance(key, yaml.ScalarNode)}
        first, entries = node.value[0][0].start_mark, _entries(node)
        newline = "\r\n" if "\r\n" in self._text else "\n"
        for name, value in values.items():
            if name not in keys:
                line = f"{name}: {_inline(value)}{newline}{' ' * first.column}"
                yield first.index, first.index, line
            elif isinstance(value, dict) and value.keys() == _entries(entries[name]).keys():
                yield from self._edits((*path, name), value)
            else:
                yield keys[name].end_mark.index, _end_of(entries[name]), f": {_inline(value)}"


def _compose(text: str) -> list[Any]:
    try:
        return list(
            yaml.compose_all(text, yaml.SafeLoader)
        )  # The C loader crashes on deep nesting.
    except (yaml.YAMLError, RecursionError, OverflowError, ValueError) as cause:
        mark = getattr(cause, "problem_mark", None)
        raise ValueError(
            f"{f'line {mark.line + 1}' if mark else 'it'} is not valid YAML"
        ) from cause


def _entries(node: Any) -> dict[str, Any]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}


def _mapping_at(node: Any, path: Path) -> Any:
    for key in path:
        node = _entries(node).get(key)
    return node if _entries(node) else None


def _plain(node: Any, is_inner: bool = True) -> Any:
    if isinstance(node, yaml.ScalarNode) and node.tag in _SCALAR_TAGS:
        try:
            return yaml.constructor.SafeConstructor().construct_object(node)
        except (ValueError, LookupError):
            return ...
    if is_inner or isinstance(node, yaml.ScalarNode) or len(node.value) > _LONGEST_LIST:
        return ...
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    return {key: _plain(value) for key, value in _entries(node).items()}


def _inline(value: Any) -> str:
    listed: str = yaml.safe_dump([value], default_flow_style=True, width=1 << 30)
    return listed.strip()[1:-1]


def _end_of(node: Any) -> int:
    """Find where a value's own text ends. A block's mark lies at whatever follows it."""
    seen = set()
    while isinstance(node, yaml.CollectionNode) and not node.flow_style and node not in seen:
        seen.add(node)
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    index: int = node.end_mark.index
    return index


def _set_entries(node: Any, values: Mapping[str, Any]) -> None:
    new = _compose(yaml.safe_dump(dict(values)))[0]
    known, nodes = _entries(node), _entries(new)
    kept = [(key, nodes.get(str(key.value), value)) for key, value in node.value]
    node.value = [pair for pair in new.value if pair[0].value not in known] + kept


def _are_alike(one: Any, other: Any, compared: set[tuple[Any, Any]]) -> bool:
    if (one, other) in compared:
        return True
    compared.add((one, other))
    if type(one) is not type(other) or one.tag != other.tag:
        return False
    if isinstance(one, yaml.ScalarNode):
        return bool(one.value == other.value)
    if isinstance(one, yaml.SequenceNode):
        pairs = list(zip(one.value, other.value, strict=False))
    else:
        ones, others = _entries(one), _entries(other)
        pairs = [(value, others.get(key)) for key, value in ones.items()]
    return len(one.value) == len(other.value) and all(_are_alike(*p, compared) for p in pairs)
