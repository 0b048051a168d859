"""Bringing a local checkpoint to a version of a stream."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cached_property
from hashlib import sha256

from reshard._core.errors import CheckpointError, DestinationError, Error
from reshard._core.sizes import MIB
from reshard._core.spans import Span
from reshard._delta.checksums import USUAL, Checksum
from reshard._delta.ownership import Ownership
from reshard._delta.replica import Replica, Stamps, State, holds_weights, seem_alike, stamps_in
from reshard._delta.rewriting import Changed, Folder, Rewriter, Subfolders, open_folder
from reshard._delta.stream import Patch, Stream, VersionError
from reshard._engine.destination import Destination
from reshard._engine.locks import exclusive
from reshard._formats.contract import Source
from reshard._storage import files, links, writing
from reshard._storage.publications import DELTA_RECORDS

_LARGEST_SIDE_FILE = 256 * MIB


class Puller:
    """Brings LOCAL to a version: by patches if it can be trusted, and else from the base."""

    def __init__(self, base: Source, stream: Stream, local: str, rewriter: Rewriter) -> None:
        self._base, self._stream, self._rewriter = base, stream, rewriter
        self._replica = Replica(local)
        self.patched: set[str] = set()
        self.warnings: list[str] = []
        self._ownership: tuple[object, Ownership] | None = None

    def pull(self, target: int, was_asked_for: bool) -> None:
        """Bring LOCAL to `target`. Of several processes, one works, and the others wait for it."""
        replica = self._replica
        self._refuse_early()
        for created in writing.make_folder(replica.records):
            writing.sync_folder(files.parent(created))
        with exclusive(replica.records, replica.folder, waits=True) as self._lease:
            replica.recover()
            self._checked_ownership()
            at = replica.marker()
            goes_back = at is not None and was_asked_for and target < at
            state = None if goes_back else self._trusted_state(target)
            if state is not None and state.at > target:
                return  # Another process has seen a newer version meanwhile.
            try:
                self._reach(state, target)
            except VersionError as error:
                self._stop_before(error, state)
                raise

    def _stop_before(self, error: VersionError, state: State | None) -> None:
        """Go as far as the stream is sound."""
        reached = self._replica.marker() or 0
        while error.version - 1 > reached:
            try:
                self._reach(state, error.version - 1)
                return
            except VersionError as earlier:
                error = earlier

    def _reach(self, state: State | None, target: int) -> None:
        if state is not None and state.at == target and not self._lacking(state):
            return
        known = state.at if state else 0
        newer = (n for n in reversed(self._stream.numbers) if known < n <= target)
        start = next(filter(self._stream.is_full, newer), known)
        if state is None or start != state.at:
            self._rebuild(start, target)
            return
        try:
            self._patch(state, target)
        except Changed as change:
            local = self._replica.folder
            self.warnings.append(f"{local} is damaged ({change}), so it is made anew.")
            self._reach(None, target)

    def _patch(self, state: State, target: int) -> None:
        folder = self._open_local()
        patches = self._patches(folder, state.at, target)
        names = sorted({folder.tensors[name][0] for name in patches})
        lacking = self._lacking(state)
        folder = folder._replace(files={**folder.files, **lacking})
        self._rewrite(folder, [*names, *lacking], patches, state, target, is_whole=False)

    def _lacking(self, state: State) -> dict[str, Span]:
        """Find the files in the base's subfolders that the copy never had, and has room for."""
        if state.base_digest is None:
            return {}
        local = self._replica.folder
        return {
            name: span
            for name, span in self._subfolders.files.items()
            if name not in state.files
            and not files.exists(files.join(local, name))
            and not links.linked_folder(local, name)
        }

    def _rebuild(self, start: int, target: int) -> None:
        source = self._stream.version(start).source if start else self._base
        folder = open_folder(source)
        below = self._subfolders_of(source) if start else self._subfolders
        copied = {n: span for n, span in below.files.items() if not self._is_linked(n, span)}
        folder = folder._replace(files={**folder.files, **copied})
        patches = self._patches(folder, start, target)
        side_files = {n: span for n, span in folder.files.items() if n not in folder.weight_files}
        edited = self._checked_ownership().edited(side_files)
        earlier = self._replica.state()
        made = earlier.side_digests if earlier else {}
        state = State(start, {}, {}, edited, {}, None, {n: made[n] for n in edited if n in made})
        if not start:
            state = state._replace(base_files=self._base_stamps())
        names = [name for name in folder.files if name not in edited]
        self._rewrite(folder, names, patches, state, target, is_whole=True)
        self._warn_of_gaps(source, below.left_out, edited)

    def _warn_of_gaps(self, source: Source, left_out: list[str], edited: Stamps) -> None:
        local = self._replica.folder
        if left_out:
            self.warnings.append(
                f"{local} does not get {', '.join(left_out)}: each holds logs, or a "
                f"checkpoint of its own, in {source.folder}."
            )
        self.warnings += (
            f"{files.join(local, name)} was edited, so it stays as it is. Remove it to get "
            f"{source.path(name)}."
            for name in edited
        )

    def _is_linked(self, name: str, original: Span) -> bool:
        """Whether LOCAL already has the file, through a link to the folder that it is in."""
        local = self._replica.folder
        return links.linked_folder(local, name) is not None and (
            files.resolved(files.join(local, name)) == files.resolved(original.file)
        )

    def _rewrite(
        self,
        folder: Folder,
        names: list[str],
        patches: Mapping[str, list[Patch]],
        state: State,
        target: int,
        is_whole: bool,
    ) -> None:
        replica = self._replica
        place, new = Destination(replica.folder), {name: folder.files[name] for name in names}
        is_from_base = is_whole and not state.at
        place.check_names(names)
        self._replaced_by(new, is_whole)
        place.check_space(sum(span.length for span in new.values()))
        try:
            self._base.reader.forget(replica.staging)
            writing.make_folder(replica.staging)
            found = self._rewriter.rewrite(
                folder, names, replica.staging, patches, state.digests, is_from_base
            )
            digests = {**state.digests, **found.after}
            self._compare_with_manifest(digests, state, target)
            self._base.reader.sources.require_unchanged(span.file for span in folder.files.values())
            self._lease.require()
            # Something may have been put there meanwhile.
            replaced = self._replaced_by(new, is_whole)
        except Error:
            self._lease.require()
            replica.discard()
            raise
        if is_from_base:
            state = state._replace(base_digest=_digest(found.before))
        stamps = {**state.files, **stamps_in(replica.staging, names)}
        side_digests = {
            name: self._rewriter.digest_of(folder.files[name])
            for name in names
            if name not in folder.weight_files and folder.files[name].length <= _LARGEST_SIDE_FILE
        }
        state = state._replace(side_digests={**state.side_digests, **side_digests})
        history = self._history(state, target)
        state = state._replace(at=target, history=history, digests=digests, files=stamps)
        replica.commit(state, replaced)
        self.patched |= patches.keys()

    def _replaced_by(self, new: Mapping[str, Span], is_whole: bool) -> list[str]:
        """List LOCAL's files that make way for `new`."""
        names = self._checked_ownership().replaced_by(new, is_whole)
        reader, local = self._base.reader, self._replica.folder
        inputs = [self._base.path(name) for name in self._base_stamps()]
        inputs += (path for path in reader.sources.seen if not path.startswith(f"{local}/"))
        Destination(local).protect(inputs, names)
        return names

    def _checked_ownership(self) -> Ownership:
        """Tell the copy from another model. That may read it, so the answer is cached."""
        now = files.listing(self._replica.folder), self._replica.marker(), self._replica.state()
        if self._ownership is None or self._ownership[0] != now:
            ownership = Ownership(self._replica, self._base, self._stream, self._rewriter)
            ownership.require_no_other_checkpoint()
            self._ownership = now, ownership
        return self._ownership[1]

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
        manifest = (self._stream.version(target).manifest if target else None) or {}
        if wrong := [name for name, digest in manifest.items() if digests.get(name) != digest]:
            raise VersionError(
                state.at + 1,
                f"Version {target} would not have the {wrong[0]} that it was published with. The "
                "base or the stream is another run's.",
            )

    def _history(self, state: State, target: int) -> Mapping[str, str]:
        known = self._stream.last_change(target)
        return state.history if known is None else known

    def _trusted_state(self, target: int) -> State | None:
        """Return LOCAL's state, or None if it must be made anew."""
        replica, at, state = self._replica, self._replica.marker(), self._replica.state()
        if at is None:
            return None
        stream = self._stream
        if at > target:  # It may have grown since it was listed.
            stream = Stream(Source(stream.source.folder, self._base.reader))
            if stream.newest() < at:
                raise self._other_run(at)
        if state is not None and state.at <= at:
            if (stamps := self._base_stamps()) != state.base_files:
                if at == 0:
                    return None
                if any(stamps[n] != state.base_files.get(n) for n in filter(holds_weights, stamps)):
                    self._require_same_base(state)
                state = state._replace(base_files=stamps)
                replica.save_state(state)
            if (last := stream.last_change(state.at)) not in (None, state.history):
                if last and stream.is_full(int(next(iter(last)))):
                    return None  # Known only by its files' stamps, so it may just have been copied.
                raise self._other_run(state.at)
            if replica.is_as_left(state):
                return state
        try:
            return self._audit(at, state)
        except CheckpointError as change:
            self.warnings.append(
                f"{replica.folder} is not version {at}, as its marker says, so it is made anew. "
                f"{change}"
            )
            return None

    def _other_run(self, at: int) -> CheckpointError:
        return CheckpointError(
            f"{self._replica.folder} is at version {at} of another run than that in "
            f"{self._stream.source.folder}. Pass --version 0 to start afresh."
        )

    def _require_same_base(self, state: State) -> None:
        if state.base_digest is None:
            return
        if _digest(self._rewriter.digests(open_folder(self._base), {})) != state.base_digest:
            raise CheckpointError(
                f"{self._base.folder} is not the base that {self._replica.folder} was made from. "
                "Pass that one, or --version 0 to start afresh."
            )

    def _audit(self, at: int, old: State | None) -> State:
        """Hash LOCAL, which another receiver has patched or something has written to."""
        expected, origin = self._stream.checksums_at(at)
        state = old._replace(at=at) if old else State(at, {}, {}, {}, {}, None)
        known = old.digests if old and old.at == at else {}
        if origin is not None and not known:
            source = self._stream.version(origin).source if origin else self._base
            known = self._rewriter.digests(open_folder(source), {})
            base_digest = None if origin else _digest(known)
            state = state._replace(base_files=self._base_stamps(), base_digest=base_digest)
        folder = self._open_local()
        present = stamps_in(self._replica.folder, state.files)
        if old is not None and old.at == at and present.keys() != old.files.keys():
            raise Changed(f"it lacks {min(old.files.keys() - present.keys())}")
        stamps = stamps_in(self._replica.folder, folder.weight_files)
        expected = {name: Checksum(USUAL, digest) for name, digest in known.items()} | expected
        digests = self._rewriter.digests(folder, expected)
        for name in stamps:  # SGLang does not sync what it patches.
            with closing(writing.FileWriter(files.join(self._replica.folder, name), 0)) as writer:
                writer.sync()
        stamps = _stamps_to_keep(present, state.files) | stamps
        state = state._replace(digests=digests, files=stamps, history=self._history(state, at))
        self._replica.save_state(state)
        return state

    def _refuse_early(self) -> None:
        """Refuse a LOCAL that has never been a copy, before anything is made in it."""
        local = self._replica.folder
        for other in (self._base.folder, self._stream.source.folder):
            if files.resolved(local) == files.resolved(other):
                raise DestinationError(f"LOCAL must be a folder of its own, not {other}.")
        names = files.names_in(local)
        Destination(local).protect(
            [self._base.path(name) for name in self._base.listing],
            [name for name in names if not files.is_folder(files.join(local, name))],
        )
        if names and DELTA_RECORDS not in names:
            try:
                self._checked_ownership()
            except Error:
                # Another process may have begun meanwhile.
                if DELTA_RECORDS not in files.names_in(local):
                    raise

    def _base_stamps(self) -> Stamps:
        names = [name for name, at in self._base.listing.items() if not at.is_folder]
        return stamps_in(self._base.folder, [*names, *self._subfolders.files])

    @cached_property
    def _subfolders(self) -> Subfolders:
        return self._subfolders_of(self._base)

    def _subfolders_of(self, source: Source) -> Subfolders:
        return Subfolders(source, (self._replica.folder, self._stream.source.folder))

    def _open_local(self) -> Folder:
        self._base.reader.forget(self._replica.folder)
        return open_folder(Source(self._replica.folder, self._base.reader))


def _stamps_to_keep(present: Stamps, recorded: Stamps) -> dict[str, Sequence[object]]:
    """Renew the stamps of unchanged files. A side file's old stamp shows that it was edited."""
    same = {name: now for name, now in present.items() if seem_alike(now, recorded[name])}
    return {name: recorded[name] for name in present if not holds_weights(name)} | same


def _digest(digests: Mapping[str, str]) -> str:
    return sha256(json.dumps(sorted(digests.items())).encode()).hexdigest()[:32]
