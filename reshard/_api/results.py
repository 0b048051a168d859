"""What the public functions return."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """What `merge` or `convert` did or, in a dry run, would do."""

    format: str
    destination: str
    tensors: int
    bytes_read: int
    bytes_written: int
    seconds: float
    files: Mapping[str, int]
    """The size of each file of the result, by its path within the destination."""
    dropped: Mapping[str, str]
    """What the result lacks, each with the reason."""
    renamed: Mapping[str, tuple[str, ...]]
    """Each tensor with a new name or new contents, and the source's tensors that make it."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    dry_run: bool
    replaced: tuple[str, ...] = ()
    """The files in the destination that went or were written anew."""


@dataclass(frozen=True)
class LoadReport:
    """What `load` did in this process."""

    tensors: int
    bytes_read: int
    seconds: float
    unused: tuple[str, ...]
    """The checkpoint's weights that nothing asked for."""
    not_filled: tuple[str, ...] = ()
    """The target's values that are no tensors, such as a learning rate. They stay as they were."""


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found."""

    ok: bool
    problems: tuple[str, ...]
    """Damage, on either side."""
    differences: Mapping[str, str]
    digests: Mapping[str, str]
    """The xxh3-128 of each of the source's compared tensors that could be read."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    bytes_read: int
    seconds: float
    not_compared: Mapping[str, str] = field(default_factory=dict)
    """What either side has, but that was not compared, each with the reason."""

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class DeltaReport:
    """What `create_delta` or `apply_delta` did."""

    version: int
    """The version that was added, or that the local checkpoint is now at."""
    folder: str
    tensors: int
    """How many differ from the version before, or were patched by this call."""
    bytes_read: int
    bytes_written: int
    seconds: float
    warnings: tuple[str, ...]
