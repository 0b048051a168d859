"""Flags in the YAML that trainers save."""

from collections.abc import Iterator

import yaml


def true_keys(text: str) -> Iterator[str]:
    """Yield the keys that are true, at any depth. Raise ValueError where the text is no YAML."""
    try:
        # Composing constructs nothing, so any tag will do. The C loader crashes on deep nesting.
        pending = list(yaml.compose_all(text, yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError, OverflowError, ValueError) as cause:
        mark = getattr(cause, "problem_mark", None)
        raise ValueError(
            f"{f'line {mark.line + 1}' if mark else 'it'} is not valid YAML"
        ) from cause
    seen = set()  # Aliases share nodes.
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            pending += (value for _, value in node.value)
            yield from (key.value for key, value in node.value if _is_true(value))


def _is_true(node: yaml.Node) -> bool:
    is_boolean = isinstance(node, yaml.ScalarNode) and node.tag == "tag:yaml.org,2002:bool"
    return is_boolean and yaml.SafeLoader.bool_values.get(node.value.lower(), False)
