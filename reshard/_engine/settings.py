"""The settings of a run."""

from typing import TYPE_CHECKING, NamedTuple

from reshard._core.sizes import MIB
from reshard._storage.reader import Reader

if TYPE_CHECKING:
    from reshard._engine.local import Engine


class RunSettings(NamedTuple):
    """How a job is run. None of this changes a byte of its result."""

    max_memory: int = 256 * MIB
    workers: int | None = None
    engine: str = "local"
    verify: bool = False
    dry_run: bool = False
    overwrite: bool = False
    quiet: bool = False

    def local_engine(self, reader: Reader) -> "Engine":
        from reshard._engine.local import Engine  # Brings in numpy, which `inspect` does without.

        return Engine(reader, self.max_memory, self.workers)
