"""Bringing a local checkpoint to a version of a stream."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from hashlib import sha256

from reshard._core.errors import CheckpointError, DestinationError, Error
from reshard._delta.checksums import USUAL, Checksum
from reshard._delta.replica import FOLDER, Replica, State, stamps_in
from reshard._delta.rewriting import Changed, Folder, Rewriter, open_folder
from reshard._delta.stream import Patch, Stream, VersionError
from reshard._engine.beacons import exclusive
from reshard._engine.destination import Destination
from reshard._formats.contract import Source
from reshard._storage import files, writing


class Puller:
    def __init__(self, base: Source, stream: Stream, local: str, rewriter: Rewriter) -> None:
        self._base, self._stream, self._rewriter = base, stream, rewriter
        self._replica = Replica(local)
        self.patched: set[str] = set()
        self.warnings: list[str] = []

    def pull(self, target: int, was_asked_for: bool) -> None:
        """Any number of processes may do this at once. One works, and the others wait for it."""
        replica = self._replica
        self._refuse_foreign_files()
        for created in writing.make_folder(replica.records):
            writing.sync_folder(files.parent(created))
        with exclusive(replica.records, replica.folder, waits=True):
            replica.recover()
            at = replica.marker()
            goes_back = at is not None and was_asked_for and target < at
            state = None if goes_back else self._trusted(target)
            if state is not None and state.at > target:
                return  # Another process has seen a newer version meanwhile.
            try:
                self._go(state, target)
            except VersionError as error:
                self._stop_before(error, state)
                raise

    def _stop_before(self, error: VersionError, state: State | None) -> None:
        """Go as far as the stream is sound."""
        reached = self._replica.marker() or 0
        while error.version - 1 > reached:
            try:
                self._go(state, error.version - 1)
                return
            except VersionError as earlier:
                error = earlier

    def _go(self, state: State | None, target: int) -> None:
        if state is not None and state.at == target:
            return
        known = state.at if state else 0
        start = next(
            (
                n
                for n in reversed(self._stream.numbers)
                if known < n <= target and self._stream.is_full(n)
            ),
            known,
        )
        if state is not None and start == state.at:
            try:
                self._advance(state, target)
                return
            except Changed as change:
                self.warnings.append(
                    f"{self._replica.folder} is damaged ({change}), so it is made anew."
                )
                self._go(None, target)
                return
        self._rebuild(start, target)

    def _advance(self, state: State, target: int) -> None:
        folder = self._open(self._replica.folder)
        patches = self._patches(folder, state.at, target)
        names = sorted({folder.tensors[name][0] for name in patches})
        self._rewrite(folder, names, patches, state, target)

    def _rebuild(self, start: int, target: int) -> None:
        folder = open_folder(self._stream.version(start).source if start else self._base)
        patches = self._patches(folder, start, target)
        state = State(start, {}, {}, {}, {}, None)
        if not start:
            base = self._rewriter.digests(folder, {}) if patches else {}
            state = state._replace(base_files=self._base_stamps(), base_digest=_digest(base))
        self._rewrite(folder, list(folder.files), patches, state, target)

    def _rewrite(
        self,
        folder: Folder,
        names: list[str],
        patches: Mapping[str, list[Patch]],
        state: State,
        target: int,
    ) -> None:
        replica = self._replica
        Destination(replica.folder).check_space(sum(folder.files[name].length for name in names))
        try:
            self._base.reader.forget(replica.staging)
            writing.make_folder(replica.staging)
            digests = {
                **state.digests,
                **self._rewriter.rewrite(folder, names, replica.staging, patches, state.digests),
            }
            self._compare_with_manifest(digests, state, target)
            reader = self._base.reader
            reader.require_unchanged(span.file for span in folder.files.values())
        except Error:
            replica.discard()
            raise
        if not state.at and not patches and not state.digests:
            state = state._replace(base_digest=_digest(digests))
        stamps = {**state.files, **stamps_in(replica.staging, names)}
        replica.commit(
            state._replace(
                at=target, history=self._history(state, target), digests=digests, files=stamps
            )
        )
        self.patched |= patches.keys()

    def _patches(self, folder: Folder, start: int, target: int) -> dict[str, list[Patch]]:
        patches: dict[str, list[Patch]] = {}
        for number in range(start + 1, target + 1):
            for name, patch in self._stream.version(number).patches.items():
                if name not in folder.tensors:
                    raise VersionError(
                        number,
                        f"{patch.frame.file} changes {name}, which the base lacks. It is another "
                        "model's stream.",
                    )
                patches.setdefault(name, []).append(patch)
        return patches

    def _compare_with_manifest(self, digests: Mapping[str, str], state: State, target: int) -> None:
        manifest = self._stream.version(target).manifest if target else None
        if wrong := [
            name for name in manifest or () if manifest and digests.get(name) != manifest[name]
        ]:
            raise VersionError(
                state.at + 1,
                f"Version {target} would not have the {wrong[0]} that it was published with. The "
                "base or the stream is another run's.",
            )

    def _history(self, state: State, target: int) -> Mapping[str, str]:
        known = self._stream.last_change(target)
        return state.history if known is None else known

    def _trusted(self, target: int) -> State | None:
        """None if the checkpoint must be made anew."""
        replica, at, state = self._replica, self._replica.marker(), self._replica.state()
        if at is None:
            return None
        stream = self._stream
        if at > target:  # It may have grown since it was listed.
            stream = Stream(Source(stream.source.folder, self._base.reader))
            if stream.newest() < at:
                raise self._other_run(at)
        if state is not None and state.at <= at:
            if at == 0 and self._base_stamps() != state.base_files:
                return None
            if not self._has_same_base(state):
                raise CheckpointError(
                    f"{self._base.folder} is not the base that {replica.folder} was made from. "
                    "Pass that one, or --version 0 to start afresh."
                )
            if (last := stream.last_change(state.at)) not in (None, state.history):
                if last and stream.is_full(int(next(iter(last)))):
                    return None  # Known only by its files' stamps, so it may just have been copied.
                raise self._other_run(state.at)
            if replica.is_as_left(state):
                return state
        try:
            return self._audited(at, state)
        except CheckpointError as change:
            self.warnings.append(
                f"{replica.folder} is not version {at}, as its marker says "
                f"({str(change).rstrip('.')}), so it is made anew."
            )
            return None

    def _other_run(self, at: int) -> CheckpointError:
        return CheckpointError(
            f"{self._replica.folder} is at version {at} of another run than that in "
            f"{self._stream.source.folder}. Pass --version 0 to start afresh."
        )

    def _has_same_base(self, state: State) -> bool:
        if state.base_digest is None or self._base_stamps() == state.base_files:
            return True
        return _digest(self._rewriter.digests(open_folder(self._base), {})) == state.base_digest

    def _audited(self, at: int, old: State | None) -> State:
        """Another receiver has patched it, or something has written to it."""
        expected, origin = self._stream.checksums_at(at)
        state = old._replace(at=at) if old else State(at, {}, {}, {}, {}, None)
        known = old.digests if old and old.at == at else {}
        if origin is not None and not known:
            known = self._rewriter.digests(
                open_folder(self._stream.version(origin).source if origin else self._base), {}
            )
            state = state._replace(
                base_files=self._base_stamps(), base_digest=None if origin else _digest(known)
            )
        folder = self._open(self._replica.folder)
        stamps = stamps_in(self._replica.folder, list(folder.files if old is None else old.files))
        if old is not None and old.at == at and stamps.keys() != old.files.keys():
            raise Changed(f"it lacks {min(old.files.keys() - stamps.keys())}")
        digests = self._rewriter.digests(
            folder, {n: Checksum(USUAL, d) for n, d in known.items()} | expected
        )
        for name in stamps:  # SGLang does not sync what it patches.
            with closing(writing.FileWriter(files.join(self._replica.folder, name), 0)) as writer:
                writer.sync()
        state = state._replace(digests=digests, files=stamps, history=self._history(state, at))
        self._replica.remember(state)
        return state

    def _refuse_foreign_files(self) -> None:
        local = self._replica.folder
        for other in (self._base.folder, self._stream.source.folder):
            if files.resolved(local) == files.resolved(other):
                raise DestinationError(f"LOCAL must be a folder of its own, not {other}.")
        names = files.names_in(local)
        if FOLDER in names or not any(name.endswith(".safetensors") for name in names):
            return
        base = self._rewriter.digests(open_folder(self._base), {})
        with suppress(CheckpointError):
            if self._rewriter.digests(self._open(local), {}) == base:
                return
        if FOLDER not in files.names_in(local):
            raise DestinationError(
                f"{local} holds another checkpoint, which this would replace. Choose an empty "
                "folder."
            )

    def _base_stamps(self) -> dict[str, Sequence[object]]:
        names = [name for name, at in files.listing(self._base.folder).items() if not at.is_folder]
        return stamps_in(self._base.folder, names)

    def _open(self, folder: str) -> Folder:
        reader = self._base.reader
        reader.forget(folder)
        return open_folder(Source(folder, reader))


def _digest(digests: Mapping[str, str]) -> str:
    return sha256(json.dumps(sorted(digests.items())).encode()).hexdigest()[:32]
