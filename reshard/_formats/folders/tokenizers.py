"""A tokenizer's files, which make sense only together."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from reshard._containers.json_files import nested_items, read_object
from reshard._core.deferring import Regex
from reshard._core.errors import Error
from reshard._core.sizes import MIB
from reshard._formats.contract import Source
from reshard._formats.folders.config_files import VOCABULARY_FILES
from reshard._formats.folders.diagnosis import is_lfs_pointer

SETTINGS = "tokenizer_config.json"
PROCESSORS_TEMPLATE = "chat_template.json"
TEMPLATES = r"(?!\._).*\.jinja", r"additional_chat_templates/.*\.jinja"
TOKENIZER_FILES = (*VOCABULARY_FILES, *TEMPLATES, r"(special_tokens_map|added_tokens)\.json")
_WHOLE, _ADDED, _SPECIAL = "tokenizer.json", "added_tokens.json", "special_tokens_map.json"
SIGNS = SETTINGS, _WHOLE
"""A saved tokenizer has one of these, which can be asked for without listing a folder."""
_ADDED_IN_WHOLE = Regex(r'"added_tokens"\s*:\s*(?=\[)')
_LONGEST_HEAD = 4 * MIB


def tokenizer_files(folder: Source) -> list[str]:
    return sorted(_matching(folder, TOKENIZER_FILES))


def has_vocabulary(folder: Source) -> bool:
    names = _matching(folder, VOCABULARY_FILES) - {SETTINGS}
    return bool(names) and not any(is_lfs_pointer(folder.path(n), folder.reader) for n in names)


def can_borrow(own: Source, other: Source) -> bool:
    """Whether another tokenizer has each token that one without a vocabulary names."""
    known = added_tokens(other)
    is_known = _special_tokens(own) <= known.keys() | _special_tokens(other)
    return _WHOLE in other.listing and is_known and added_tokens(own).items() <= known.items()


def completed(own: Source, other: Source) -> dict[str, str]:
    """Give the paths of one tokenizer's settings and templates, and of the rest in another's."""
    ours = set(tokenizer_files(own)) - (_matching(own, VOCABULARY_FILES) - {SETTINGS})
    theirs = set(tokenizer_files(other))
    # transformers would take these files before what the settings say.
    if SETTINGS in ours:
        theirs.discard(_SPECIAL)
    if _matching(own, TEMPLATES) or _settings(own, SETTINGS).get("chat_template"):
        theirs -= _matching(other, TEMPLATES)
    return {name: (own if name in ours else other).path(name) for name in sorted(ours | theirs)}


def _matching(folder: Source, patterns: Iterable[str]) -> set[str]:
    return {name for pattern in patterns for name in folder.matching(pattern)}


def _special_tokens(folder: Source) -> set[str]:
    stated = (*_settings(folder, SETTINGS).items(), *_settings(folder, _SPECIAL).items())
    tokens = [own for key, own in stated if key.endswith(("_token", "special_tokens"))]
    texts = (own for key, own in nested_items(tokens) if key != "__type")
    return {text for text in texts if isinstance(text, str)}


def added_tokens(folder: Source) -> dict[str, int]:
    """Give the tokens beyond the trained vocabulary, and the special ones, with their ids."""
    pairs: list[tuple[object, object]] = [*_settings(folder, _ADDED).items()]
    pairs += ((own.get("content"), own.get("id")) for own in _added_in_whole(folder))
    if isinstance(listed := _settings(folder, SETTINGS).get("added_tokens_decoder"), dict):
        numbered = (
            (n, own) for n, own in listed.items() if n.isdecimal() and isinstance(own, dict)
        )
        pairs += ((own.get("content"), int(number)) for number, own in numbered)
    return {text: number for text, number in pairs if type(text) is str and type(number) is int}


def end_token(folder: Source) -> str | None:
    token = _settings(folder, SETTINGS).get("eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _settings(folder: Source, name: str) -> dict[str, Any]:
    with suppress(Error):  # The file is only copied, and what it says serves warnings.
        if name in folder.listing:
            return read_object(folder.path(name), folder.reader)
    return {}


def _added_in_whole(folder: Source) -> list[Any]:
    """Parse only the start of the file: all of a large one takes hundreds of MB."""
    if _WHOLE not in folder.listing:
        return []
    size = min(folder.listing[_WHOLE].size, _LONGEST_HEAD)
    head = bytes(folder.reader.open(folder.path(_WHOLE)).read(0, size)).decode(errors="replace")
    with suppress(ValueError, RecursionError):
        if found := _ADDED_IN_WHOLE.search(head):
            listed = json.JSONDecoder().raw_decode(head, found.end())[0]
            return [own for own in listed if isinstance(own, dict)]
    return []
