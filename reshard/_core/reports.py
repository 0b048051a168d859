"""What the public functions return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Report:
    """What `merge`, `average` or `convert` did or, in a dry run, would do.

    Attributes:
        format: The format of the result.
        destination: The folder or file of the result.
        tensors: How many tensors the result holds.
        bytes_read: The bytes that this run read or, with the engine "ranks", this rank.
        bytes_written: The bytes that it wrote, without those of an interrupted run.
        seconds: How long the call took.
        files: The size of each file of the result, by its path within the destination.
        dropped: What the result lacks, each with the reason.
        renamed: Each tensor with a new name or new contents, and the source's that make it.
        notes: Choices that were made for the caller, and that need no action.
        warnings: What may need action. They are also logged, under the name "reshard".
        dry_run: Whether nothing was written.
        replaced: The files in the destination that went or were written anew.
        loading: Which releases load the result, and the flags or lines that they need.
        largest_error: The furthest that `quantize` has moved a value: the `tensor`, the `absolute`
            error, and that `relative` to the largest magnitude in its block. None if nothing was
            quantized, in a dry run, and on other ranks than 0.
    """

    format: str
    destination: str
    tensors: int
    bytes_read: int
    bytes_written: int
    seconds: float
    files: Mapping[str, int]
    dropped: Mapping[str, str]
    renamed: Mapping[str, tuple[str, ...]]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    dry_run: bool
    replaced: tuple[str, ...] = ()
    loading: tuple[str, ...] = ()
    largest_error: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class LoadReport:
    """What `load` did in this process.

    Attributes:
        tensors: How many of the target's tensors were filled.
        bytes_read: The bytes read from the checkpoint's files, with its index.
        seconds: How long the call took.
        unused: The checkpoint's weights that nothing asked for.
        not_filled: The target's values that are no tensors, such as a learning rate.
    """

    tensors: int
    bytes_read: int
    seconds: float
    unused: tuple[str, ...]
    not_filled: tuple[str, ...] = ()


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. As a condition, it is `ok`.

    Attributes:
        ok: Whether there is no problem and no difference.
        problems: Damage, on either side.
        differences: What differs, for each tensor that does.
        digests: The xxh3-128 of each of the source's compared tensors that could be read.
        notes: Choices that were made for the caller, and that need no action.
        warnings: What may need action, such as NaN in a weight.
        bytes_read: The bytes read from both sides.
        seconds: How long the call took.
        not_compared: What either side has, but that was not compared, each with the reason.
    """

    ok: bool
    problems: tuple[str, ...]
    differences: Mapping[str, str]
    digests: Mapping[str, str]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    bytes_read: int
    seconds: float
    not_compared: Mapping[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class DeltaReport:
    """What `create_delta` or `apply_delta` did.

    Attributes:
        version: The version that was added, or that the local checkpoint is now at.
        folder: The folder of the new version, or the local checkpoint.
        tensors: How many tensors differ from the version before, or were patched by this call.
        bytes_read: The bytes that this call read.
        bytes_written: The bytes that this call wrote.
        seconds: How long the call took.
        warnings: What may need action. They are also logged, under the name "reshard".
    """

    version: int
    folder: str
    tensors: int
    bytes_read: int
    bytes_written: int
    seconds: float
    warnings: tuple[str, ...]
