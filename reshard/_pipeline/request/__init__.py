"""What a command asks for: the source to open, the target to write and the goal to reach."""

import os
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from reshard._core.arguments import PathLike
from reshard._core.checkpoint import Checkpoint
from reshard._edits.selection import Selection
from reshard._formats.contract import StateUse, Target
from reshard._formats.folders.discovery import read_checkpoint
from reshard._formats.registry import format_named, format_of
from reshard._models.model import NEEDS_FILE
from reshard._models.namings import USUAL_NAMING
from reshard._pipeline import optimizer
from reshard._pipeline.goal import Job
from reshard._pipeline.options import Options, parse_options, with_absolute_paths
from reshard._pipeline.request.goals import decide_goal
from reshard._pipeline.request.targets import decide_target, file_format
from reshard._storage import files
from reshard._storage.reader import Reader


class Request:
    """A command's checked options, which no code outside this package reads."""

    def __init__(self, arguments: Mapping[str, Any], outlives_call: bool = False) -> None:
        options, self.settings = parse_options(arguments)
        self._options: Options = with_absolute_paths(options) if outlives_call else options
        self._further: list[tuple[str, object]] = []

    @property
    def identity(self) -> list[tuple[str, object]]:
        """The options by which an interrupted job is known again."""
        return [*self._options._asdict().items(), *self._further]

    def known_by(self, **facts: object) -> "Request":
        """Give the same request, with more that tells its job from another."""
        result = copy(self)
        result._further = list(facts.items())
        return result

    def for_each(self, sources: Sequence[Checkpoint], reader: Reader) -> list["Request"]:
        """Give each of several sources the options that apply to it."""
        from reshard._pipeline.request.sharing import share_options  # Few jobs need it.

        requests = [copy(self) for _ in sources]
        shared = share_options(self._options, sources, reader)
        for request, options in zip(requests, shared, strict=True):
            request._options = options
        return requests

    @property
    def files(self) -> list[str]:
        """The layout, family and rule files that the options name."""
        options = self._options
        named = [options.layout, options.from_layout, *(own.path for own in options.family)]
        if isinstance(options.rules, str | os.PathLike):
            named.append(files.normalized(options.rules))
        return list(filter(None, named))

    @property
    def is_state_asked(self) -> bool:
        return self._options.state is not None

    @property
    def selection(self) -> Selection:
        """What the options take, before a command has given --state its default."""
        options = self._options
        return Selection(options.state or "all", include=options.include, exclude=options.exclude)

    @property
    def gives_merged_names(self) -> bool:
        """Whether the options leave the names as `merge` would give them."""
        return self._options.names in ("auto", USUAL_NAMING) and self._options.rules is None

    def open(self, path: PathLike, reader: Reader, config: str | None = None) -> Checkpoint:
        """Read the index of the source, and find its config unless one is given."""
        options, source = self._options, files.normalized(path)
        config = config or options.config
        return read_checkpoint(
            source,
            reader,
            options.from_,
            config,
            options.from_layout,
            self.selection,
            options.family,
        )

    def open_other(self, path: PathLike, reader: Reader) -> Checkpoint:
        """Read the index of a checkpoint that the source is compared with."""
        source, families = files.normalized(path), self._options.family
        return read_checkpoint(source, reader, selection=self.selection, families=families)

    def with_training_state(self, opened: Checkpoint, reader: Reader) -> Checkpoint:
        """Open what the Hugging Face Trainer saved beside a model, unless --state spares that."""
        from reshard._formats.hf_trainer.opening import with_training_state

        options = self._options
        if options.state == "model":
            return opened
        return with_training_state(opened, reader, bool(options.from_), bool(options.state))

    def with_state_to_write(
        self, opened: Checkpoint, destination: str, reader: Reader, merging: bool
    ) -> Checkpoint:
        """Open the same for a job that writes it, and not a model with its side files."""
        options = self._options
        named = format_named(options.to) if options.to else file_format(options, destination)
        if merging:
            is_taken = self.is_state_asked
        elif named is None:
            is_taken = bool(options.like or options.mesh or options.layout)
        elif options.state or options.like:
            is_taken = self.takes_state(named.default_state)
        else:
            from reshard._formats.hf_trainer.opening import is_taken_unasked

            is_taken = is_taken_unasked(opened, Target(named, reader, consumers=options.for_))
        return self.with_training_state(opened, reader) if is_taken else opened

    def target(self, source: Checkpoint, destination: str, reader: Reader, merging: bool) -> Target:
        """Decide what is to be written at `destination`."""
        return decide_target(self._options, source, destination, reader, merging)

    def name_state(
        self, source: Checkpoint, reader: Reader, default_state: str, target: Target | None = None
    ) -> Checkpoint:
        """Find the weights that unnamed optimizer state belongs to, if the job takes that."""
        options, own_naming = self._options, format_of(source).naming
        if not self.takes_state(default_state) and not options.masters:
            return source
        is_renamed = options.rules is not None or options.names not in ("auto", "keep", own_naming)
        use = StateUse(
            reader,
            optimizer.rounding_check(self.settings, reader),
            target,
            self.selection,
            changes_weights=is_renamed or options.dequantize,
            wants_masters=options.masters,
        )
        return optimizer.name_state(source, use)

    def takes_state(self, default_state: str) -> bool:
        return (self._options.state or default_state) != "model"

    def decide(
        self,
        source: Checkpoint,
        reader: Reader,
        default_state: str,
        target: Target | None = None,
        reference: Checkpoint | None = None,
    ) -> Job:
        """Decide the goal of a job that writes `target`, or is compared with `reference`."""
        options, folded = self._options, None
        if options.base is not None:
            from reshard._pipeline.request.bases import folded_source  # Few jobs need it.

            folded, options = folded_source(options, source, reader, self.settings, target)
        source, goal = decide_goal(
            options, folded or source, reader, default_state, target, reference
        )
        if options.family or NEEDS_FILE in source.model.trained_with:
            from reshard._pipeline.own_families import with_own_families

            source = with_own_families(source, options.family, goal)
        return Job(source, goal, reader, self.settings, opened=folded)
