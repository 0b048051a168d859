"""A stream folder, and the versions in it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

from reshard._containers.json_files import read_object, weight_map_in
from reshard._containers.safetensors import read_safetensors
from reshard._core.arguments import ENCODINGS
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError
from reshard._core.spans import Span
from reshard._delta.checksums import FORMATS, USUAL, Checksum
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source

INDEX, WHOLE = "model.safetensors.index.json", "model.safetensors"
MANIFEST, MANIFEST_VERSION = ".reshard.json", 1
"""reshard's own addition to a version: the digest of every tensor, changed or not."""

_FOLDER = Regex(r"weight_v([0-9]{6,9})")


class Patch(NamedTuple):
    """One version's change to one tensor."""

    version: int
    encoding: str
    frame: Span
    checksum: Checksum
    """The checksum of the whole tensor afterwards."""


class VersionError(CheckpointError):
    def __init__(self, version: int, message: str) -> None:
        super().__init__(message)
        self.version = version


@dataclass(frozen=True)
class Version:
    number: int
    source: Source
    encoding: str | None = None
    """The encoding of the patches. None for a full version, which is an ordinary checkpoint."""
    checksum_format: str = USUAL
    patches: Mapping[str, Patch] = field(default_factory=dict)

    @cached_property
    def manifest(self) -> dict[str, str] | None:
        if self.encoding is None or MANIFEST not in self.source.listing:
            return None
        path = self.source.path(MANIFEST)
        saved = read_object(path, self.source.reader)
        digests = saved.get("digests")
        if saved.get("version") != MANIFEST_VERSION or not isinstance(digests, dict):
            raise VersionError(self.number, f"{path} is damaged, or from a newer reshard.")
        return digests

    @property
    def size(self) -> int:
        return sum(found.size for found in self.source.listing.values())

    @property
    def identity(self) -> str:
        """A digest that differs between two runs, unless the version changes nothing in either."""
        facts: Any = sorted((name, *patch.checksum) for name, patch in self.patches.items())
        if self.encoding is None:
            facts = [(name, at.size, at.stamp) for name, at in self.source.listing.items()]
        return sha256(json.dumps(facts).encode()).hexdigest()[:32]


def folder_name(number: int) -> str:
    return f"weight_v{number:06d}"


class Stream:
    def __init__(self, source: Source) -> None:
        self.source = source
        folders = (_FOLDER.fullmatch(name) for name, at in source.listing.items() if at.is_folder)
        self.numbers = sorted(int(found[1]) for found in folders if found)
        self._versions: dict[int, Version] = {}

    def newest(self) -> int:
        """Find the newest version that has its index, which is published last."""
        return next((number for number in reversed(self.numbers) if self.is_published(number)), 0)

    def is_published(self, number: int) -> bool:
        source = self.source.child(folder_name(number))
        if INDEX in source.listing:
            return True
        if WHOLE not in source.listing:
            return False
        try:
            tensors, metadata = read_safetensors(source.reader.open(source.path(WHOLE)))
        except CheckpointError:
            return False
        return not tensors.keys() <= metadata.keys()  # A delta's shard has a checksum for each.

    def is_full(self, number: int) -> bool:
        try:
            return self.version(number).encoding is None
        except VersionError:
            return False

    def version(self, number: int) -> Version:
        if number not in self._versions:
            source = self.source.child(folder_name(number))
            try:
                if number not in self.numbers:
                    raise CheckpointError(f"{source.folder} is missing.")
                if not self.is_published(number):
                    raise CheckpointError(
                        f"{source.path(INDEX)} is missing, so that version is not complete yet."
                    )
                self._versions[number] = _read_version(number, source)
            except CheckpointError as error:
                raise VersionError(number, str(error)) from error
        return self._versions[number]

    def last_change(self, number: int) -> dict[str, str] | None:
        """Identify, under its number, the last version up to `number` that changed anything.

        None if that is not known, since old versions may have been deleted.
        """
        for earlier in range(number, 0, -1):
            try:
                version = self.version(earlier)
            except VersionError:
                return None
            if version.patches or version.encoding is None:
                return {str(earlier): version.identity}
        return {}

    def checksums_at(self, number: int) -> tuple[dict[str, Checksum], int | None]:
        """Return what the versions up to `number` say that each tensor holds by then.

        Also the version that the other tensors are from: a full one, 0, or None if that is not
        needed or no longer in the stream.
        """
        known: dict[str, Checksum] = {}
        for earlier in range(number, 0, -1):
            if earlier not in self.numbers:
                return known, None
            version = self.version(earlier)
            if version.encoding is None:
                return known, earlier
            if version.manifest is not None:
                listed = {name: Checksum(USUAL, d) for name, d in version.manifest.items()}
                return listed | known, None
            known = {name: patch.checksum for name, patch in version.patches.items()} | known
        return known, 0


def _read_version(number: int, source: Source) -> Version:
    path = source.path(INDEX)
    saved = read_object(path, source.reader) if INDEX in source.listing else {}
    about = saved.get("metadata")
    if not isinstance(about, dict) or not about.keys() & {"delta_encoding", "base_version"}:
        return Version(number, source)
    allowed: dict[str, tuple[str, ...]] = {
        "version": (f"{number:06d}", str(number)),
        "base_version": (f"{number - 1:06d}", str(number - 1)),
        "delta_encoding": ENCODINGS,
        "compression_format": ("zstd",),
        "checksum_format": FORMATS,
    }
    for key, values in allowed.items():
        if str(about.get(key)) not in values:
            wanted = values[0] if "version" in key else " or ".join(values)
            raise CheckpointError(f"{path} has the {key} {about.get(key)!r:.40}, not {wanted}.")
    weight_map = weight_map_in(saved, path)
    source_files, names = SourceFiles(source), sorted(set(weight_map.values()))
    shards = {file: read_safetensors(source_files.index(file)) for file in names}
    patches = {}
    for name, file in weight_map.items():
        tensors, checksums = shards[file]
        if name not in tensors or type(checksums.get(name)) is not str:
            raise CheckpointError(
                f"{source.path(file)} lacks {name} or its checksum, which {INDEX} puts there."
            )
        checksum = Checksum(about["checksum_format"], checksums[name])
        patches[name] = Patch(number, about["delta_encoding"], tensors[name].span, checksum)
    for file, (tensors, _) in shards.items():
        if unlisted := sorted(tensors.keys() - patches.keys()):
            raise CheckpointError(
                f"{source.path(file)} changes {unlisted[0]}, which {INDEX} does not list."
            )
    return Version(number, source, about["delta_encoding"], about["checksum_format"], patches)
