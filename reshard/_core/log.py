"""Warnings, which a program gets through `logging` and the command prints.

`logging` takes 4 ms to import, which the command is spared.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from reshard._core.text import escaped

_COMMANDS: list[object] = []
"""An item for each command that is running in this process."""


def log_warning(text: str) -> None:
    if not _COMMANDS:
        import logging

        logging.getLogger("reshard").warning("%s", escaped(text))
    elif sys.stderr is not None:
        with suppress(OSError):  # A full disk or a closed pipe there must not end the job.
            sys.stderr.write(f"warning: {escaped(text)}\n")
            sys.stderr.flush()


@contextmanager
def warnings_printed() -> Iterator[None]:
    _COMMANDS.append(None)
    try:
        yield
    finally:
        _COMMANDS.pop()
