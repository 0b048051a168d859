"""The names of a model's files: one whole file, or numbered parts and their index."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reshard._core.deferring import Regex

NUMBERED_PART = Regex(
    r"(?<!rank)(?<![-_.][tpdm]p)[-_](?P<number>\d{1,9})[-_]of[-_](?!0*1\.)(?P<total>\d{1,9})(?=\.)"
)
"""The numbers within the name of one of several files, unless they count ranks."""

_TORCHTUNE_PART = Regex(r"(?<=^hf_model)_(?P<number>\d{4})_\d+(?=\.(pt|safetensors)$)")
"""A part's number and the epoch. Nothing gives the count of parts."""
_PART_OF_EPOCH = Regex(r"(?<=^model)-(?P<number>\d{5})-of-(?P<total>\d{5})_\d+(?=\.)")
"""torchtune's safetensors files have both."""
_CONTAINERS = ("safetensors", "bin", "pt", "pth")


class Parts(NamedTuple):
    """Files whose names differ only in the part's number."""

    files: Mapping[int, str]
    total: int | None

    @property
    def names(self) -> list[str]:
        return [self.files[number] for number in sorted(self.files)]

    @property
    def first_missing(self) -> int | None:
        """Most tools count from 1. Of those that count from 0, some end at `total` itself."""
        first = min(*self.files, 1)
        last = max(*self.files, first + (self.total or 0) - 1)
        return next((number for number in range(first, last + 1) if number not in self.files), None)

    def name_of(self, number: int) -> str:
        sample = self.names[0]
        found = _numbers_in(sample)
        assert found is not None
        digits = str(number).zfill(len(found["number"]))
        return sample[: found.start("number")] + digits + sample[found.end("number") :]


def is_part(file: str) -> bool:
    return _numbers_in(file) is not None


def is_part_of_epoch(file: str) -> bool:
    return is_part(file) and not NUMBERED_PART.search(file)


def is_index(file: str) -> bool:
    """Match `x.safetensors.index.json`, and a variant's `x.safetensors.index.fp16.json`."""
    return re.fullmatch(r".*\.index(\.[^.]+)*\.json", file) is not None


def parts_among(files: Iterable[str]) -> list[Parts]:
    """Find each set of parts, whether it is complete or not."""
    sets: dict[str, dict[int, str]] = {}
    totals: dict[str, int | None] = {}
    for file in files:
        found = _numbers_in(file)
        if found and not file.startswith("._") and file.rpartition(".")[2] in _CONTAINERS:
            shared = f"{file[: found.start('number')]}/{file[found.end('number') :]}"
            sets.setdefault(shared, {})[int(found["number"])] = file
            totals[shared] = int(total) if (total := found.groupdict().get("total")) else None
    return [Parts(numbered, totals[shared]) for shared, numbered in sets.items()]


def parts_with(file: str, files: Iterable[str]) -> Parts | None:
    return next((parts for parts in parts_among(files) if file in parts.files.values()), None)


def bare_name(file: str) -> str:
    """Give what the whole file, the parts and the index of a model share, such as `model.fp16`."""
    if found := _numbers_in(file):
        file = file[: found.start()] + file[found.end() :]
    stem, *words = file.split(".")
    return ".".join([stem, *(w for w in words if w not in (*_CONTAINERS, "index", "json"))])


def _numbers_in(file: str) -> re.Match[str] | None:
    if not any(map(str.isdigit, file)):  # This spares most jobs the compiling of all three.
        return None
    return NUMBERED_PART.search(file) or _TORCHTUNE_PART.search(file) or _PART_OF_EPOCH.search(file)
