"""Flags in the YAML that trainers save.

The files are only scanned: nothing is constructed, so any tag will do and no alias is expanded.
"""

from collections.abc import Iterator
from typing import Any

import yaml

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_DEEPEST = 100  # The scanner's work on each token grows with the number of open brackets.


def true_keys(text: str) -> Iterator[str]:
    """Yield the keys that are true, at any depth. Raise ValueError where the text is no YAML."""
    key: Any = None
    colon = None
    try:
        for token in _tokens(text):
            is_value = isinstance(key, yaml.ScalarToken) and isinstance(colon, yaml.ValueToken)
            is_plain = isinstance(token, yaml.ScalarToken) and token.plain
            if is_value and is_plain and _LOADER.bool_values.get(token.value.lower()):
                yield key.value
            key, colon = colon, token
    except yaml.YAMLError as cause:
        raise ValueError("it is not valid YAML") from cause


def _tokens(text: str) -> Iterator[Any]:
    """Scan `text` without its tags and anchors. An alias becomes the first token that it names."""
    anchored: dict[str | None, Any] = {}
    anchor, depth = None, 0
    for token in yaml.scan(text, _LOADER):
        depth = max(depth + (token.id in ("[", "{")) - (token.id in ("]", "}")), 0)
        if depth > _DEEPEST:
            raise ValueError(f"it nests more than {_DEEPEST} brackets")
        if isinstance(token, yaml.AnchorToken):
            anchor = token.value
        elif isinstance(token, yaml.AliasToken):
            yield anchored.get(token.value, token)
        elif not isinstance(token, yaml.TagToken):
            anchored[anchor], anchor = token, None
            yield token
