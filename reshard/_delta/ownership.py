"""Which files in LOCAL belong to the copy that `delta apply` keeps. No others may change."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain

from reshard._core.errors import CheckpointError, DestinationError, some_of
from reshard._core.spans import Span
from reshard._delta.checksums import USUAL
from reshard._delta.replica import Replica, Stamps, holds_weights, seem_alike, stamps_in
from reshard._delta.rewriting import Folder, Rewriter, open_folder, tensors_in
from reshard._delta.stream import Stream, Version
from reshard._formats.common.single_files import WHOLE_TORCH_FILE
from reshard._formats.contract import Source
from reshard._formats.folders.discovery import detect_format, is_stream, markers
from reshard._formats.folders.saves import Preview
from reshard._formats.folders.steps import model_files
from reshard._storage import files


class Ownership:
    """Whose files are whose, as LOCAL is when this is made."""

    def __init__(self, replica: Replica, base: Source, stream: Stream, rewriter: Rewriter) -> None:
        self._replica, self._base, self._stream, self._rewriter = replica, base, stream, rewriter
        self._state, self._marker = replica.state(), replica.marker()
        self._recorded = recorded = self._state.files if self._state else {}
        self._stamps = stamps_in(replica.folder, recorded)
        touched = (n for n, now in self._stamps.items() if not seem_alike(now, recorded[n]))
        self._changed = {name for name in touched if not self._has_recorded_digest(name)}
        self.weights = self._own_weights()

    def require_no_other_checkpoint(self) -> None:
        """Refuse a checkpoint beside the copy: it would be hidden, or loaded in its place."""
        own = {*self.weights, *self._stamps}
        if self.weights:  # The base may have its model in a second form too.
            own |= self._base.listing.keys() - _weights_of(self._base)
        rest = Preview(self._replica.folder, self._base.reader, gone=own)
        has_marker = any(marker in rest.listing for marker in markers())
        has_one_file = not self.weights and WHOLE_TORCH_FILE in model_files(rest)
        if detect_format(rest) or has_marker or has_one_file or is_stream(rest):
            raise self._other_checkpoint()

    def edited(self, new: Mapping[str, Span]) -> Stamps:
        """Find the side files among `new` that the user has changed, with their stamps as made."""
        if not self.weights:  # With the copy gone, they may be those of another model.
            return {}
        names = [name for name in new if name in self._changed and name not in self.weights]
        made = self._state.side_digests if self._state else {}
        # An edit of another model's config must not stay beside these weights.
        names = [n for n in names if made.get(n) in (None, self._rewriter.digest_of(new[n]))]
        return {n: self._recorded[n] for n in names if not self._is_copy(n, new[n])}

    def replaced_by(self, new: Mapping[str, Span], is_whole: bool) -> list[str]:
        """List the files that make way for `new`: with `is_whole`, all of the copy's own."""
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
        source = Source(self._replica.folder, self._base.reader)
        try:
            local = open_folder(source)
        except CheckpointError:
            return self._own_parts(source)
        if not self._is_a_version(local):
            raise self._other_checkpoint()
        return local.weight_files

    def _own_parts(self, local: Source) -> set[str]:
        """Find the weight files of a copy that is damaged, or that was never finished."""
        present = _weights_of(local)
        if not present or (self._marker is not None and self._state is None):
            return present & _weights_of(self._base)  # SGLang had begun to make it.
        own = set(filter(self._may_be_as_made, present))
        known = {*self._recorded, *(n for origin in self._origins() for n in origin.weight_files)}
        tensors: dict[str, tuple[str, Span]] = {}
        for name in present & known - own:
            if self._is_start_of_copy(name):
                own.add(name)
            elif name.endswith(".safetensors"):
                with suppress(CheckpointError):
                    tensors |= tensors_in(local, name)
        unknown = self._unknown_tensors(Folder({}, tensors, set()), allowed=0)
        return own | {file for file, _ in tensors.values()} - {tensors[n][0] for n in unknown}

    def _has_recorded_digest(self, name: str) -> bool:
        path = files.join(self._replica.folder, name)
        digest = self._state.side_digests.get(name) if self._state else None
        span = Span(path, 0, files.file_size(path) or 0)
        return digest is not None and self._rewriter.digest_of(span) == digest

    def _may_be_as_made(self, name: str) -> bool:
        """Whether nothing says that another file has taken the name. Version 1 has no inodes."""
        now, made = self._stamps.get(name), self._recorded.get(name, ())
        return now is not None and (seem_alike(now, made) or made[3:] in ([], now[3:]))

    def _is_a_version(self, local: Folder) -> bool:
        """Whether LOCAL holds the base or a version of it, if perhaps a damaged one."""
        sizes = _sizes(local)
        has_known_tensors = self._state is not None and sizes.keys() == self._state.digests.keys()
        if not has_known_tensors and sizes not in map(_sizes, self._origins()):
            return False
        if self._marker is not None and (self._state is None or self._marker != self._state.at):
            return True  # SGLang has patched it since, and may have followed another run.
        # Damage hits a few tensors in place. A fine-tune may differ in no more than a fifth.
        few = min(len(sizes) // 2, max(len(sizes) // 8, 3))
        # A model that is copied in may get the same inodes, but its other files are new too.
        others = [name for name in self._stamps if not name.endswith(".safetensors")]
        is_copied_in = any(not seem_alike(self._stamps[n], self._recorded[n]) for n in others)
        is_in_place = all(map(self._may_be_as_made, local.weight_files)) and not is_copied_in
        allowed = few if is_in_place else 0
        return len(self._unknown_tensors(local, allowed)) <= allowed

    def _unknown_tensors(self, local: Folder, allowed: int) -> set[str]:
        """Find the tensors that no version has, until no more than `allowed` are left."""
        unknown = set(local.tensors)
        for found, known in self._comparisons(local) if unknown else ():
            unknown -= {name for name, checksum in known.items() if found.get(name) == checksum}
            if len(unknown) <= allowed:
                break
        return unknown

    def _comparisons(self, local: Folder) -> Iterator[tuple[Mapping[str, str], Mapping[str, str]]]:
        """Pair LOCAL's checksums with those of each thing that it may hold, the cheapest first."""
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
        """Yield the base, and each version that is a whole checkpoint."""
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

    def _is_copy(self, name: str, *new: Span) -> bool:
        """Whether LOCAL's file has just the bytes of the new one, or of an origin's."""
        path = files.join(self._replica.folder, name)
        size, digest_of = files.file_size(path), cache(self._rewriter.digest_of)
        same_size = (span for span in chain(new, self._originals(name)) if span.length == size)
        return any(digest_of(Span(path, 0, span.length)) == digest_of(span) for span in same_size)

    def _is_start_of_copy(self, name: str) -> bool:
        size = files.file_size(files.join(self._replica.folder, name)) or 0
        starts = (span.part(0, size) for span in self._originals(name) if size < span.length)
        return self._is_copy(name, *starts)

    def _originals(self, name: str) -> Iterator[Span]:
        for source in (self._base, *(v.source for v in self._versions if v.encoding is None)):
            if (length := source.reader.size_of(source.path(name))) is not None:
                yield Span(source.path(name), 0, length)

    def _other_checkpoint(self) -> DestinationError:
        return DestinationError(
            f"{self._replica.folder} holds another checkpoint, which this would replace or hide. "
            "Choose an empty folder."
        )


def _weights_of(source: Source) -> set[str]:
    return {name for name in source.listing if holds_weights(name)}


def _sizes(folder: Folder) -> dict[str, int]:
    return {name: span.length for name, (_, span) in folder.tensors.items()}
