"""Byte counts as people write and read them."""

import re

from reshard._core.deferring import Regex
from reshard._core.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = Regex(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str, option: str) -> int:
    """Count the bytes in `size`: 5GB is decimal, as on the Hugging Face Hub, and 5GiB is binary."""
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise UsageError(f"{option} {size!r} is not a size. Write it like 512MiB or 5GB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    whole, _, decimals = number.partition(".")
    count: int = int(whole + decimals) * (1024 if binary else 1000) ** power // 10 ** len(decimals)
    if count <= 0:
        raise UsageError(f"{option} must be more than 0 bytes.")
    return count


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.95 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
