"""Copying a checkpoint's files with their tensors patched, and checked, on the way."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from reshard._containers.safetensors import read_safetensors
from reshard._core import ops
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError
from reshard._core.sizes import MIB
from reshard._core.spans import Span
from reshard._delta.checksums import USUAL, Checksum, Hashers
from reshard._delta.decoding import MEMORY_OF_A_PATCH, Patcher
from reshard._delta.stream import Patch, VersionError
from reshard._engine.local import Engine
from reshard._engine.threads import Advance, run_all
from reshard._formats.contract import Source
from reshard._formats.folders.copying import NOT_PART_OF_IT, is_other_checkpoint
from reshard._formats.registry import merged_format
from reshard._storage import files, writing
from reshard._storage.publications import DELTA_RECORDS

_FILES_AT_ONCE = 32
_LOGS = Regex(r"runs|(lightning_|tb_)?logs?|wandb|tensorboard|mlruns|swanlog")


class Folder(NamedTuple):
    """A Hugging Face folder of safetensors, as plain bytes."""

    files: Mapping[str, Span]
    tensors: Mapping[str, tuple[str, Span]]
    """Each tensor's file name and bytes."""
    weight_files: set[str]
    """The safetensors files and their index."""


class Digests(NamedTuple):
    """The digests of rewritten tensors, by name."""

    before: dict[str, str]
    """Those as they were read, if that was asked for."""
    after: dict[str, str]


class Changed(CheckpointError):
    """A tensor does not hold what it did, or what the stream says that it should."""


def open_folder(source: Source) -> Folder:
    if not merged_format().detect(source):
        raise CheckpointError(
            f"{source.folder} is not a Hugging Face folder of safetensors, which a delta stream "
            "patches. `reshard merge` makes one."
        )
    checkpoint = merged_format().read(source)
    checkpoint.require_sound()
    weights = [name for name in checkpoint.source.files if not name.endswith(".json")]
    if not all(name.endswith(".safetensors") and "/" not in name for name in weights):
        raise CheckpointError(
            f"{source.folder} has weights that are not in safetensors files. `reshard merge` "
            "converts them."
        )
    tensors = {name: at for file in weights for name, at in tensors_in(source, file).items()}
    paths = {name: source.path(name) for name, at in source.listing.items() if not at.is_folder}
    spans = {name: Span(path, 0, source.reader.size_of(path) or 0) for name, path in paths.items()}
    return Folder(spans, tensors, set(checkpoint.source.files))


def tensors_in(source: Source, file: str) -> dict[str, tuple[str, Span]]:
    """List one file's part of `Folder.tensors`."""
    views = read_safetensors(source.reader.open(source.path(file))).tensors
    return {name: (file, view.span) for name, view in views.items()}


class Subfolders:
    """The files below a model's folder, but not those in the folders `skipped`."""

    def __init__(self, source: Source, skipped: Collection[str]) -> None:
        self.files: dict[str, Span] = {}
        self.left_out: list[str] = []
        """Folders with checkpoints of their own, or the logs of a trainer that may still run."""
        self._visited = {files.resolved(path) for path in (source.folder, *skipped)}
        self._visit(source, "")

    def _visit(self, folder: Source, prefix: str) -> None:
        for name, at in folder.listing.items():
            path = folder.path(name)
            if NOT_PART_OF_IT.fullmatch(name) or name == DELTA_RECORDS:
                continue
            if not at.is_folder:
                if prefix:
                    self.files[prefix + name] = Span(path, 0, folder.reader.size_of(path) or 0)
            elif files.resolved(path) not in self._visited and files.may_list(path):
                self._visited.add(files.resolved(path))
                if _LOGS.fullmatch(name) or is_other_checkpoint(folder.child(name)):
                    self.left_out.append(f"{prefix}{name}/")
                else:
                    self._visit(folder.child(name), f"{prefix}{name}/")


class Rewriter:
    """Streams a folder's tensors through the engine, to hash them or to patch and copy them."""

    def __init__(self, engine: Engine, advance: Advance, max_memory: int) -> None:
        self._engine, self._advance = engine, advance
        self._patches_at_once = max(max_memory // (2 * engine.pool.workers * MEMORY_OF_A_PATCH), 1)
        self.bytes_written = 0

    def digests(self, folder: Folder, expected: Mapping[str, Checksum]) -> dict[str, str]:
        """Digest every tensor. Raise `Changed` for one that is not as expected."""
        if lacking := sorted(expected.keys() - folder.tensors.keys()):
            raise Changed(f"it lacks {lacking[0]}")
        return self._map(folder, lambda name, span: self._stream(name, span, expected.get(name)))

    def checksums(self, folder: Folder, kind: str) -> dict[str, str]:
        """Hash every tensor in one of the protocol's formats."""
        return self._map(folder, lambda name, span: self._checksum(name, span, kind))

    def _map(self, folder: Folder, read: Callable[[str, Span], str]) -> dict[str, str]:
        names = list(folder.tensors)
        found = self._engine.map(lambda name: read(name, folder.tensors[name][1]), names)
        return dict(zip(names, found, strict=True))

    def digest_of(self, span: Span) -> str:
        return self._checksum(span.file, span, USUAL)

    def _checksum(self, name: str, span: Span, kind: str) -> str:
        hashers = Hashers([kind])
        for _, band in self._engine.stream(name, ops.raw_bytes(span)):
            hashers.update(band)
        return hashers.value(kind)

    def rewrite(
        self,
        folder: Folder,
        names: Sequence[str],
        into: str,
        patches: Mapping[str, Sequence[Patch]],
        expected: Mapping[str, str],
        digests_before: bool,
    ) -> Digests:
        """Write these files into the folder `into`, and digest their tensors on the way."""
        found = Digests({}, {})
        writers: dict[str, writing.FileWriter] = {}

        def write(piece: tuple[str, str, Span]) -> None:
            name, file, original = piece
            chain = patches.get(name, ())
            as_read = Hashers([USUAL]) if digests_before and chain else None
            if chain:
                digest = self._patch(name, original, chain, writers[file], as_read)
            else:
                known = Checksum(USUAL, expected[name]) if name in expected else None
                place = writers[file], original.offset
                digest = self._stream(name or file, original, known, (), place)
            if name in folder.tensors:
                found.after[name] = digest
                if digests_before:
                    found.before[name] = as_read.value() if as_read else digest
            # The pages of a file that is about to be replaced serve the next tensors instead.
            records = files.join(files.parent(original.file), DELTA_RECORDS)
            if original.length >= MIB and into.startswith(records):
                writing.uncache(original.file, original.offset, original.length)

        for first in range(0, len(names), _FILES_AT_ONCE):
            with ExitStack() as stack:
                writers.clear()
                for name in names[first : first + _FILES_AT_ONCE]:
                    writers[name] = stack.enter_context(_new_file(folder, name, into))
                run_all(_pieces(folder, writers), write, self._engine.pool.workers)
                run_all(writers.values(), writing.FileWriter.sync, self._engine.pool.workers)
            self.bytes_written += sum(folder.files[name].length for name in writers)
        return found

    def _patch(
        self,
        name: str,
        span: Span,
        chain: Sequence[Patch],
        writer: writing.FileWriter,
        as_read: Hashers | None,
    ) -> str:
        """Apply as many patches in each pass as there is memory for. Later passes read the copy."""
        for first in range(0, len(chain), self._patches_at_once):
            some = chain[first : first + self._patches_at_once]
            digest = self._stream(name, span, None, some, (writer, span.offset), as_read)
            span, as_read = Span(writer.path, span.offset, span.length), None
        return digest

    def _stream(
        self,
        name: str,
        span: Span,
        expected: Checksum | None,
        chain: Sequence[Patch] = (),
        place: tuple[writing.FileWriter | None, int] = (None, 0),
        as_read: Hashers | None = None,
    ) -> str:
        """Read, patch, check and write one tensor. Return its digest after the last patch."""
        patchers = [Patcher(name, patch, span.length, self._engine.reader) for patch in chain]
        wanted = [patch.checksum for patch in chain] or [expected or Checksum(USUAL, "")]
        hashers = [Hashers([checksum.format]) for checksum in wanted[:-1]]
        hashers.append(Hashers({USUAL, wanted[-1].format}))
        writer, position = place
        for _, band in self._engine.stream(name, ops.raw_bytes(span)):
            if as_read is not None:
                as_read.update(band)
            for step, hasher in enumerate(hashers):
                if patchers:
                    patchers[step].apply(band)
                hasher.update(band)
            if writer is not None:
                writer.write(position, [band])
                position += len(band)
            self._advance(len(band))
        for patch, patcher, hasher in zip(chain, patchers, hashers, strict=False):
            patcher.finish()
            if not hasher.matches(patch.checksum):
                raise VersionError(
                    patch.version,
                    f"After version {patch.version}, {name} does not have the checksum in "
                    f"{patch.frame.file}. The base or the stream is another run's, or that file "
                    "is damaged.",
                )
        if expected and not hashers[-1].matches(expected):
            raise Changed(f"{name} in {span.file} has other bytes")
        return hashers[-1].value()


@contextmanager
def _new_file(folder: Folder, name: str, into: str) -> Iterator[writing.FileWriter]:
    path, original = files.join(into, name), folder.files[name]
    writing.make_folder(files.parent(path))
    with closing(writing.FileWriter(path, original.length)) as writer:
        # Weights stay writable, since SGLang patches them in place.
        if name not in folder.weight_files and (mode := files.permissions(original.file)):
            writing.set_permissions(path, mode)
        yield writer


def _pieces(folder: Folder, names: Collection[str]) -> list[tuple[str, str, Span]]:
    """List these files' tensors and, with no name, what precedes them, the largest first."""
    pieces = [(name, file, span) for name, (file, span) in folder.tensors.items() if file in names]
    ends = {file: folder.files[file].length for file in names}
    for _, file, span in pieces:
        ends[file] = min(ends[file], span.offset)
    pieces += [("", file, folder.files[file].part(0, end)) for file, end in ends.items()]
    return sorted(pieces, key=lambda piece: -piece[2].length)
