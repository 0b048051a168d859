"""What the path of a file says of the rank that saved it."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from reshard._core.deferring import Regex
from reshard._formats.common.model_files import WEIGHT_SUFFIXES

SUFFIXES = rf"\.({WEIGHT_SUFFIXES}|pdopt)"
FILES = rf"(?!\.).*{SUFFIXES}"
COMMON_FILES = rf"{FILES}\.(master|common|shared)"
"""Beside `ckpt.pth.rank0`, the common file is `ckpt.pth.master`."""
ADAPTER = Regex(r"lora|lokr|hada|dora|adapter", re.IGNORECASE)
STEP = Regex(r"(.*\.)?(epoch|(global_)?step|iteration|num_updates)")
WITHIN_RANK = ("shard", "part")
"""The axes that may also count the files of one rank."""

_MODEL_AXES = (
    "tp|pp|dp|mp|sharding|model_part|tensor_parallel|model_parallel|pipeline_parallel|pipe_stage"
)
_SURE = frozenset((*_MODEL_AXES.split("|"), "rank", "consolidated"))
_MACHINES = ("node", "host", "gpu", "tpu", "device")
_DEVICES = frozenset((*_MACHINES, "shard", "ddp", "worker", "proc", "process", "process_index"))
# Without a model axis beside them, these may be an epoch, an experiment or a checkpoint's number.
_AMBIGUOUS = frozenset(("ep", "exp", "moe", "expert", "stage", "cp", "vpp", "etp", "wp", "zo"))
_PAIRED = frozenset(("tensor", "pipeline"))
"""They are axes where a name has both."""
_WORDS = "|".join(sorted(_SURE | _DEVICES | _AMBIGUOUS | _PAIRED | {"part"}, key=len, reverse=True))
_NUMBER = Regex(
    rf"(?:(?:(?<![a-z])|(?=(?-i:R)))(?:local|global)?(?P<word>{_WORDS})(?P<rank>[-_.]?rank)?[-_.=]?"
    r"|-(?=\d+-of-\d+\.))(?P<number>\d{1,9})(?:[-_]of[-_](?P<of>\d{1,9}))?(?!\d|\.\d)",
    re.IGNORECASE | re.ASCII,
)
_BEFORE_SIZE = Regex(r"model([0-9]{1,9})-mp([0-9]{1,9})\.")
"""A rank with no word before it, and then the number of ranks."""
_ALIASES = {
    **dict.fromkeys(("mp", "model_part", "model_parallel", "consolidated"), "tp"),
    **dict.fromkeys(("tensor", "tensor_parallel"), "tp"),
    **dict.fromkeys(("stage", "pipe_stage", "pipeline", "pipeline_parallel"), "pp"),
    **dict.fromkeys(("exp", "moe", "expert"), "ep"),
    "sharding": "fsdp",
}
_STATE = Regex(
    r"optim(izer)?s?(?![a-z])|\.pdopt$|master_weight|(?<![a-z])opt(?=[_.]?(rank|state)|\.\w+$)",
    re.IGNORECASE,
)
_COMMON = Regex(
    r"(?<![a-z])(common|shared|replicated|non[-_]?(sharded|experts?|moe))(?![a-z])|\.\w+\.master$",
    re.IGNORECASE,
)
_STAGE = Regex(r"(stage|pipe(line)?)[-_.]?$", re.IGNORECASE)
_PROGRESS = Regex(r"(step|epoch|iter\w*|ep|ba|fold|seed|v)[-_.=]?$", re.IGNORECASE)


class Number(NamedTuple):
    """A rank's place on one axis, where its name gives it."""

    axis: str
    value: int
    start: int
    stop: int
    of: int | None = None
    """The length of the axis, if the name has that too."""
    is_sure: bool = False
    """Whether its word means a rank even in a file that stands alone."""

    @property
    def is_padded(self) -> bool:
        return self.stop - self.start > len(str(self.value))

    @property
    def may_be_size(self) -> bool:
        """Whether it may be a LoRA's rank or a parallel size, as in `rank16` or `tp2`."""
        is_round = self.value in (1, 2) or (self.value > 0 and self.value % 4 == 0)
        return is_round and self.of is None and not self.is_padded


class RankName(NamedTuple):
    path: str
    numbers: tuple[Number, ...]

    @property
    def position(self) -> tuple[int, ...]:
        return tuple(number.value for number in self.numbers)

    @property
    def pattern(self) -> str:
        """The path with a star for each number of the rank, which its siblings share."""
        return self.with_numbers("*" for _ in self.numbers)

    def at(self, position: Iterable[int]) -> str:
        """Give the path of another rank's file."""
        widths = (n.stop - n.start if n.is_padded else 1 for n in self.numbers)
        return self.with_numbers(map("{:0{}d}".format, position, widths))

    def with_numbers(self, texts: Iterable[str]) -> str:
        path = self.path
        for number, text in reversed(list(zip(self.numbers, texts, strict=True))):
            path = path[: number.start] + text + path[number.stop :]
        return path


@lru_cache(maxsize=4096)
def rank_name(path: str) -> RankName | None:
    """Parse a path that has a word for ranks, such as `tp01_pp00` or `rank-3-of-4`."""
    if leading := _BEFORE_SIZE.search(path):
        number = Number("tp", int(leading[1]), *leading.span(1), int(leading[2]), is_sure=True)
        return RankName(path, (number,))
    found = [(match, _word_of(match)) for match in _NUMBER.finditer(path)]
    words = {word for _, word in found}
    has_model_axis = bool(words & _SURE - {"rank"}) or words >= _PAIRED
    numbers = tuple(filter(None, (_number(match, word, has_model_axis) for match, word in found)))
    return RankName(path, numbers) if any(number.axis != "part" for number in numbers) else None


def _word_of(match: re.Match[str]) -> str:
    word = (match["word"] or "part").lower()
    # Meta's ranks are `consolidated.00`, but `consolidated-00001-of-00003` is an index's part.
    return "part" if word == "consolidated" and match[0][len(word)] == "-" and match["of"] else word


def _number(match: re.Match[str], word: str, has_model_axis: bool) -> Number | None:
    is_stage = word == "stage" and len(match["number"]) > 2  # ColossalAI's have five digits.
    is_paddles = word == "moe" and match.string.endswith((".pdparams", ".pdopt"))
    is_sure = word in _SURE or bool(match["rank"]) or is_stage or is_paddles
    if word in _AMBIGUOUS | _PAIRED and not is_sure and (not has_model_axis or _is_epoch(match)):
        return None
    size = int(match["of"]) if match["of"] else None
    start, stop = match.span("number")
    return Number(_ALIASES.get(word, word), int(match["number"]), start, stop, size, is_sure)


def _is_epoch(match: re.Match[str]) -> bool:
    return bool(re.match(r"[-_](ba|step|it)", match.string[match.end() :]))


def readings_as_rank(path: str) -> list[RankName]:
    """List the ways in which any bare number of a path could be its rank, the last one first."""
    return [
        RankName(path, (Number(_axis_before(match), int(match[0]), *match.span()),))
        for match in reversed(list(re.finditer(r"(?<![0-9])[0-9]{1,9}(?![0-9])", path)))
        if not _PROGRESS.search(path, 0, match.start())
    ]


def _axis_before(number: re.Match[str]) -> str:
    return "pp" if _STAGE.search(number.string, 0, number.start()) else "rank"


def without_numbers(path: str) -> str:
    """Give what the files of a series share: the path with a 0 for each number."""
    return re.sub(r"[0-9]+", "0", path)


def is_optimizers(path: str) -> bool:
    """Whether a path names an optimizer's file, and not one such as `model_optim_rng.pt`."""
    name = path.rpartition("/")[2].lower()
    has_model = "model" in name and not re.search(r"\.pdopt$|optim(izer)?\.\w+$", name)
    return bool(_STATE.search(path)) and not has_model


def is_common(path: str) -> bool:
    """Whether a name says that its file has what all ranks share."""
    return _COMMON.search(path) is not None


def axis_named(name: str) -> str:
    """Give the usual word for an axis of a layout file's mesh."""
    return _ALIASES.get(name.lower(), name.lower())
