"""What a job's args, and the files of its tokenizer, say of the tokens."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from reshard._containers.json_files import read_object
from reshard._core.errors import Error
from reshard._formats.common.untrusted import dict_or_empty
from reshard._formats.contract import Source
from reshard._formats.megatron.args import Args
from reshard._storage import files

ROLES = ("bos", "eos", "pad")
NULL_END = "null_tokenizer_eod_id"
"""This field came when NullTokenizer ceased to add a token to those that it is asked for."""

_SETTINGS = "tokenizer_config.json"
_TIKTOKEN = {"bos": "<s>", "eos": "</s>", "pad": "<pad>"}
_FIRST_TIKTOKENS = ["<unk>", "<s>", "</s>"]


class Tokens(NamedTuple):
    ids: Mapping[str, Any] = {}
    """The id of the token in each role, as far as it is known."""
    size: int | None = None
    folder: str | None = None
    """Where the tokenizer's files were found."""


NO_TOKENS = Tokens()


def find_tokens(args: Args, source: Source) -> Tokens:
    """Look for what a derived config needs. Nothing is read where none is to be derived."""
    if source.config is not None or args.saved is None:
        return NO_TOKENS
    kind = args.text("tokenizer_type")
    if kind == "NullTokenizer":
        return Tokens(_null_ids(args))
    if kind == "TikTokenizer":
        return Tokens(_tiktoken_ids(args))
    for folder in _folders(args, source):
        with suppress(Error):  # The args may name a folder that this user cannot read.
            if tokens := _read_tokens(folder, kind, source):
                return tokens
    return NO_TOKENS


def _null_ids(args: Args) -> dict[str, Any]:
    if (stated := args.size("vocab_size")) is None:
        return {}
    if NULL_END not in args.fields:
        return {"eos": stated}
    end = args.fields[NULL_END]
    return {
        "eos": stated - 1 if end is None else end,
        "pad": args.fields.get("null_tokenizer_pad_id"),
    }


def _tiktoken_ids(args: Args) -> dict[str, int]:
    """Its special tokens come first, in the order of their list."""
    names = ("tiktoken_special_tokens", "tokenizer_special_tokens", "special_tokens")
    lists = (own for name in names if isinstance(own := args.fields.get(name), list) and own)
    special = next(lists, _FIRST_TIKTOKENS)
    return {role: special.index(token) for role, token in _TIKTOKEN.items() if token in special}


def _folders(args: Args, source: Source) -> Iterator[str]:
    """Yield the folder that 0.20 and later save, those of the run, and the job's own."""
    yield from (source.path("tokenizer"), source.folder, files.parent(source.folder))
    for name in ("tokenizer_model", "vocab_file"):
        # A relative path, or a name on a hub, would mean something else on this machine.
        if (path := args.text(name) or "").startswith("/") and "\0" not in path:
            is_file = name == "vocab_file" or path.endswith((".model", ".json"))
            yield posixpath.dirname(path) if is_file else path


def _read_tokens(folder: str, kind: str | None, source: Source) -> Tokens | None:
    def read(name: str) -> dict[str, Any]:
        path = files.join(folder, name)
        return read_object(path, source.reader) if files.file_size(path) else {}

    if kind == "GPT2BPETokenizer":
        end = read("vocab.json").get("<|endoftext|>")
        return None if end is None else Tokens({"eos": end}, None, folder)
    if not (settings := read(_SETTINGS)):
        return None
    settings = read("special_tokens_map.json") | {k: v for k, v in settings.items() if v}
    added = dict_or_empty(settings.get("added_tokens_decoder")).items()
    ids = {_text(token): int(number) for number, token in added if number.isdecimal()}
    vocabulary = _vocabulary(read("tokenizer.json")) or read("vocab.json")
    ids = vocabulary | read("added_tokens.json") | ids
    texts = {role: _text(settings.get(f"{role}_token")) for role in ROLES}
    size = len(ids) if vocabulary and kind == "HuggingFaceTokenizer" else None
    return Tokens({role: ids.get(text) for role, text in texts.items() if text}, size, folder)


def _vocabulary(tokenizer: Mapping[str, Any]) -> dict[str, Any]:
    """Return the id of each token in a tokenizer.json."""
    pieces, added = (
        dict_or_empty(tokenizer.get("model")).get("vocab"),
        tokenizer.get("added_tokens"),
    )
    if isinstance(pieces, list):  # A unigram model lists each piece with its score.
        pieces = {str(p[0]): at for at, p in enumerate(pieces) if isinstance(p, list) and p}
    listed = map(dict_or_empty, added) if isinstance(added, list) else ()
    return dict_or_empty(pieces) | {_text(token): token.get("id") for token in listed}


def _text(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
