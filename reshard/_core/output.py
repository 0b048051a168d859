"""What a writer asks the engine to produce. Every offset is known before any data moves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from reshard._core import ops
from reshard._core.graph import Node
from reshard._core.spans import Span

STAGING = ".reshard-staging"
"""The folder within a destination that holds an unfinished job."""


class Payload(NamedTuple):
    """A tensor's row-major bytes, between literal ones."""

    name: str
    tensor: Node
    head: bytes = b""
    tail: bytes = b""
    crc_in_tail: tuple[int, ...] = ()
    """Positions in `tail` that receive the tensor's CRC-32, little-endian."""
    crc_in_footer: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return len(self.head) + self.tensor.nbytes + len(self.tail)


@dataclass(frozen=True)
class OutputFile:
    """A file made of `header`, then each payload, then `footer`."""

    name: str
    """The path from the destination folder, with forward slashes."""
    header: bytes = b""
    payloads: Sequence[Payload] = ()
    footer: bytes = b""
    commits: bool = False
    """Whether this file makes the folder look like a checkpoint, so that it must appear last."""
    copy_of: str | None = None
    """The path of the file that this one repeats unchanged."""
    mode: int | None = None
    """The permissions of that file."""
    deferred: "Deferred | None" = None

    def lay_out(self) -> "OutputFile":
        return self if self.deferred is None else self.deferred.make()

    def within(self, folder: str) -> "OutputFile":
        """Return the same file, moved into a folder."""
        later = self.deferred and self.deferred._replace(make=lambda: self.lay_out().within(folder))
        return replace(self, name=f"{folder}/{self.name}", deferred=later) if folder else self

    @cached_property
    def size(self) -> int:
        if self.deferred is not None:
            return self.deferred.size
        return len(self.header) + sum(p.size for p in self.payloads) + len(self.footer)


class Deferred(NamedTuple):
    """Contents that take long to lay out, and that a dry run does without."""

    size: int
    make: Callable[[], OutputFile]


def copied_file(name: str, path: str, size: int) -> OutputFile:
    content = ops.raw_bytes(Span(path, 0, size))
    return OutputFile(name, payloads=[Payload(name, content)], copy_of=path)
