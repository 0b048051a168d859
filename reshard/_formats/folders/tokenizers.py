"""A tokenizer's files, which make sense only together."""

import json
import re
from contextlib import suppress
from typing import Any

from reshard._containers.json_files import read_object
from reshard._core.errors import Error
from reshard._core.sizes import MIB
from reshard._formats.contract import Source
from reshard._formats.folders.config_files import VOCABULARY_FILES
from reshard._formats.folders.diagnosis import is_lfs_pointer

SETTINGS = "tokenizer_config.json"
PROCESSORS_TEMPLATE = "chat_template.json"
TEMPLATES = r"(?!\._).*\.jinja", r"additional_chat_templates/.*\.jinja"
TOKENIZER_FILES = (*VOCABULARY_FILES, *TEMPLATES, r"(special_tokens_map|added_tokens)\.json")
_WHOLE, _ADDED = "tokenizer.json", "added_tokens.json"
SIGNS = SETTINGS, _WHOLE
"""A saved tokenizer has one of these, which can be asked for without listing a folder."""
_ADDED_IN_WHOLE = re.compile(r'"added_tokens"\s*:\s*(?=\[)')
_LONGEST_HEAD = 4 * MIB


def tokenizer_files(folder: Source) -> list[str]:
    return sorted({name for pattern in TOKENIZER_FILES for name in folder.matching(pattern)})


def has_vocabulary(folder: Source) -> bool:
    names = {name for pattern in VOCABULARY_FILES for name in folder.matching(pattern)} - {SETTINGS}
    return bool(names) and not any(is_lfs_pointer(folder.path(n), folder.reader) for n in names)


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
