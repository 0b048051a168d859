"""The types and the choices of the public functions' arguments."""

import os
from collections.abc import Sequence

from reshard._core.errors import UsageError, suggestion

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Globs = str | Sequence[str]
Size = int | str
Rules = PathLike | Sequence[str]

STATES = ("model", "optimizer", "all")
ENGINES = ("local", "ray", "ranks")
LORA_MODES = ("fold", "adapter")
QUANTIZATIONS = ("fp8",)
ENCODINGS = ("xor", "overwrite")


def choice(value: str, flag: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise UsageError(
            f"{flag} must be one of {', '.join(choices)}, not {value!r}."
            f"{suggestion(str(value), choices)}"
        )
    return value
