"""--state, --include and --exclude."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.errors import ConversionError
from reshard._core.globs import GlobSet, match_globs

_NOUNS = {Kind.WEIGHT: "weights", Kind.OPTIMIZER: "optimizer state", Kind.OTHER: "other values"}


@dataclass(frozen=True)
class Selection:
    """The entries that a job takes."""

    state: str
    is_state_asked: bool = False
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    also: Collection[str] = ()
    """Names that are taken whatever `state` says."""

    @property
    def has_globs(self) -> bool:
        return bool(self.include or self.exclude)

    def includes(self, *names: str | None) -> bool:
        return not self.include or bool(self._globs[0].match(*names))

    def excludes(self, *names: str | None) -> bool:
        return bool(self._globs[1].match(*names))

    def passes_globs(self, entry: Entry) -> bool:
        """Whether they may take it. --include can also name a weight's container."""
        names = entry.name, entry.parameter
        key = entry.place.key if entry.place and entry.kind is Kind.WEIGHT else None
        return self.includes(*names, key) and not self.excludes(*names)

    @cached_property
    def _globs(self) -> tuple[GlobSet, GlobSet]:
        return GlobSet(self.include), GlobSet(self.exclude)


def select(checkpoint: Checkpoint, selection: Selection) -> Checkpoint:
    checkpoint = select_names(checkpoint, selection)
    return select_state(checkpoint, selection.state, selection.also)


def select_names(checkpoint: Checkpoint, selection: Selection) -> Checkpoint:
    """Apply the globs. A weight takes its state along, and --include spares settings."""
    if not selection.has_globs:
        return checkpoint
    entries = checkpoint.entries.values()
    names = {*checkpoint.entries, *(entry.parameter for entry in entries if entry.parameter)}
    included = match_globs(selection.include, names, "--include")
    excluded = match_globs(selection.exclude, names, "--exclude")
    reasons = {}
    for entry in entries:
        own = {entry.name, entry.parameter}
        if own & excluded:
            reasons[entry.name] = "matched by --exclude"
        elif included and (entry.is_tensor or entry.parameter) and not own & included:
            reasons[entry.name] = "not matched by --include"
    return checkpoint.without(reasons)


def select_state(checkpoint: Checkpoint, state: str, also: Collection[str] = ()) -> Checkpoint:
    """Keep the entries that --state asks for, and those named in `also` whatever their kind."""
    reasons = {
        entry.name: f"{_NOUNS[entry.kind]}, with --state {state}"
        for entry in checkpoint.entries.values()
        if not belongs_to(state, entry, checkpoint.nesting) and entry.name not in also
    }
    return checkpoint.without(reasons)


def belongs_to(state: str, entry: Entry, nesting: Nesting) -> bool:
    if state == "model":
        # A module's extra state is part of its state dict, so loading the model needs it.
        return entry.kind is Kind.WEIGHT or (entry.is_extra_state and nesting.may_be_models(entry))
    return state == "all" or entry.kind is Kind.OPTIMIZER or nesting.is_optimizer_setting(entry)


def require_tensors(checkpoint: Checkpoint, state: str, advice: Callable[[], str] = str) -> None:
    if any(entry.is_tensor for entry in checkpoint.entries.values()):
        return
    wanted = {"model": "weights", "optimizer": "optimizer state", "all": "tensors"}[state]
    reasons = sorted(set(checkpoint.log.dropped.values()))
    left_out = f" Left out: {'; '.join(reasons)}." if reasons else ""
    hint = advice() if state == "model" else ""
    raise ConversionError(f"Found no {wanted} to take from {checkpoint.path}.{left_out}", hint=hint)
