"""What a job is to make of its source, with nothing left to work out from the options."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._edits.adapters.settings import Settings
from reshard._edits.casting import Casting
from reshard._edits.selection import Selection
from reshard._engine.settings import RunSettings
from reshard._formats.contract import Target
from reshard._models.namings import Naming
from reshard._pipeline.witness import Witness
from reshard._storage.reader import Reader

if TYPE_CHECKING:
    from reshard._rules.programs import Program


class Lora(NamedTuple):
    """What is to become of a LoRA adapter."""

    folds: bool
    """Whether it goes into the base weights. If not, it is written alone."""
    settings: Settings


class Names(NamedTuple):
    """The naming of the result."""

    naming: Naming | None
    """None keeps the source's names."""
    is_asked: bool
    """Whether the user chose, and reshard did not."""

    @property
    def is_required(self) -> bool:
        """Whether the user named a naming, which then never falls back."""
        return self.is_asked and self.naming is not None


class Route(Enum):
    """What becomes of optimizer state."""

    AS_STORED = auto()
    """Plain files take any tensors, and a format takes its own."""
    REGROUPED = auto()
    """It stays in its framework, whose writer needs the step and the groups."""
    TRANSLATED = auto()


class Goal(NamedTuple):
    """The result that is wanted. Its fields are in the order of the steps that use them."""

    selection: Selection
    dequantize: bool
    lora: Lora | None
    rules: "Program | None"
    has_rules: bool
    """False also for an empty list, which keeps the names as rules do and changes nothing."""
    names: Names
    witness: Witness | None
    """The weights that lie beside the config of --config."""
    reference: Checkpoint | None
    """A checkpoint whose names, padding and order of ranks the result is to have."""
    trainer: Target | None
    """Whose form optimizer state is to take: the target's, or that of a compared checkpoint."""
    route: Route
    casting: Casting
    quantize: bool
    target: Target | None
    """None if nothing is written."""

    @property
    def dequantizing(self) -> Casting:
        """What --dequantize goes by. With --quantize, --keep-dtype spares weights from that."""
        return self.casting._replace(keep=()) if self.quantize else self.casting


class Job(NamedTuple):
    """A source as it was opened, its goal, and the means to read the few values that decide."""

    source: Checkpoint
    goal: Goal
    reader: Reader
    settings: RunSettings
    opened: Checkpoint | None = None
    """For a job that writes: the source with all its weights, before a group was chosen."""
    is_mean: bool = False
    """Whether what it writes is the mean of its source and others."""

    def selecting(self, **changes: Any) -> "Job":
        """Give the same job with other fields in its `Selection`."""
        selection = replace(self.goal.selection, **changes)
        return self._replace(goal=self.goal._replace(selection=selection))

    def contents(self, tensors: Sequence[tuple[str, Node]]) -> list[bytes]:
        """Read small named tensors whole, all in one pass."""
        if not tensors:
            return []
        from reshard._engine.scan import contents  # Brings in numpy.

        return contents(self.settings.local_engine(self.reader), tensors)

    def are_equal(self, one: Node, other: Node) -> bool:
        """Compare the bytes of two tensors, by their first rows before the rest."""
        if one is other:
            return True
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        engine, pairs = self.settings.local_engine(self.reader), [[one, other]]
        if one.shape and one.shape[0] > 1:
            pairs.insert(0, [ops.narrow(tensor, 0, 0, 1) for tensor in (one, other)])
        try:
            return all(
                len(set(engine.digests([("a tied weight", tensor) for tensor in pair]))) == 1
                for pair in pairs
            )
        except ConversionError:  # A cast overflowed.
            return False
