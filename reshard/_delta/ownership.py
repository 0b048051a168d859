"""Which files in LOCAL belong to the copy that `delta apply` keeps. No others may change."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from reshard._core.errors import CheckpointError, DestinationError, some_of
from reshard._core.spans import Span
from reshard._delta.checksums import USUAL
from reshard._delta.replica import Replica, holds_weights, seem_alike, stamps_in
from reshard._delta.rewriting import Folder, Rewriter, open_folder
from reshard._delta.stream import Stream, Version
from reshard._formats.contract import Source
from reshard._formats.discovery import MARKERS, detected, is_stream
from reshard._formats.saves import Preview
from reshard._storage import files


class Ownership:
    """As LOCAL is at the time of the call."""

    def __init__(self, replica: Replica, base: Source, stream: Stream, rewriter: Rewriter) -> None:
        self._replica, self._base, self._stream, self._rewriter = replica, base, stream, rewriter
        self._state, self._marker = replica.state(), replica.marker()
        recorded = self._state.files if self._state else {}
        self._stamps = stamps_in(replica.folder, recorded)
        self._changed = {n for n, now in self._stamps.items() if not seem_alike(now, recorded[n])}
        self.weights = self._own_weights()

    def require_no_other_checkpoint(self) -> None:
        """One beside the copy would be hidden by it, or be loaded in its place."""
        own = {*self.weights, *self._stamps}
        if self.weights:  # The base may have its model in a second form too.
            own |= self._base.listing.keys() - _weights_of(self._base)
        rest = Preview(self._replica.folder, self._base.reader, gone=own)
        has_marker = any(marker in rest.listing for marker in MARKERS)
        if detected(rest) or has_marker or is_stream(rest):
            raise self._other_checkpoint()

    def replaced_by(self, new: Mapping[str, Span], is_whole: bool) -> list[str]:
        """The files that make way for `new`: with `is_whole`, all of the copy's own."""
        local = self._replica.folder
        own = {*self.weights, *(self._stamps.keys() - self._changed)}
        in_the_way = [name for name in new if files.exists(files.join(local, name))]
        if foreign := [n for n in in_the_way if n not in own and not self._is_copy(n, new[n])]:
            raise DestinationError(
                f"{local} has its own {some_of(foreign)}, which this would replace. Move that "
                "away, or choose an empty folder."
            )
        return sorted({*in_the_way, *(own if is_whole else ())})

    def _own_weights(self) -> set[str]:
        recorded = set(filter(holds_weights, self._stamps))
        state = self._state
        if state is not None and recorded and self._replica.is_as_left(state):
            return recorded
        self._base.reader.forget(self._replica.folder)
        try:
            local = open_folder(Source(self._replica.folder, self._base.reader))
        except CheckpointError:
            # A copy that is damaged, or one that SGLang had begun to make.
            is_sglangs = self._marker is not None and state is None
            present = set(files.names_in(self._replica.folder))
            return present & _weights_of(self._base) if is_sglangs else recorded
        if not self._is_a_version(local):
            raise self._other_checkpoint()
        return recorded | local.weight_files

    def _is_a_version(self, local: Folder) -> bool:
        """Whether LOCAL holds the base or a version of it, if perhaps a damaged one."""
        sizes = _sizes(local)
        has_known_tensors = self._state is not None and sizes.keys() == self._state.digests.keys()
        if not has_known_tensors and sizes not in map(_sizes, self._origins()):
            return False
        if self._marker is not None and (self._state is None or self._marker != self._state.at):
            return True  # SGLang has patched it since, and may have followed another run.
        # Damage hits a few tensors, while another model differs in most.
        allowed = 0 if self._state is None else len(sizes) // 2
        unknown = set(sizes)
        for found, known in self._comparisons(local):
            unknown -= {name for name, checksum in known.items() if found.get(name) == checksum}
            if len(unknown) <= allowed:
                return True
        return False

    def _comparisons(self, local: Folder) -> Iterator[tuple[Mapping[str, str], Mapping[str, str]]]:
        """LOCAL's checksums, each time with those of what it may hold, the cheapest first."""
        found = {USUAL: self._rewriter.digests(local, {})}
        if self._state is not None:
            yield found[USUAL], self._state.digests
        for origin in self._origins():
            yield found[USUAL], self._rewriter.digests(origin, {})
        for version in self._versions:
            if (kind := version.checksum_format) not in found:
                found[kind] = self._rewriter.checksums(local, kind)
            yield found[kind], {n: patch.checksum.value for n, patch in version.patches.items()}

    def _origins(self) -> Iterator[Folder]:
        """The base, and each version that is a whole checkpoint."""
        yield open_folder(self._base)
        for version in self._versions:
            if version.encoding is None:
                with suppress(CheckpointError):
                    yield open_folder(version.source)

    @cached_property
    def _versions(self) -> list[Version]:
        readable = []
        for number in self._stream.numbers:
            with suppress(CheckpointError):
                readable.append(self._stream.version(number))
        return readable

    def _is_copy(self, name: str, new: Span) -> bool:
        """Whether LOCAL's file has just the bytes of the new one, or of the base's."""
        path = files.join(self._replica.folder, name)
        size = files.file_size(path)
        originals = [new]
        if (length := self._base.reader.size_of(self._base.path(name))) is not None:
            originals.append(Span(self._base.path(name), 0, length))
        return size is not None and any(
            self._rewriter.are_equal(Span(path, 0, size), span) for span in originals
        )

    def _other_checkpoint(self) -> DestinationError:
        return DestinationError(
            f"{self._replica.folder} holds another checkpoint, which this would replace or hide. "
            "Choose an empty folder."
        )


def _weights_of(source: Source) -> set[str]:
    return {name for name in source.listing if holds_weights(name)}


def _sizes(folder: Folder) -> dict[str, int]:
    return {name: span.length for name, (_, span) in folder.tensors.items()}
