"""What a format provides, and what it is given."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from reshard._core.checkpoint import Checkpoint, ModelConfig
from reshard._core.output import OutputFile
from reshard._core.training import Training
from reshard._layout.blocks import Layout
from reshard._layout.mesh import Mesh
from reshard._storage import files
from reshard._storage.reader import Reader


@dataclass(frozen=True)
class Source:
    """A folder that may hold a checkpoint."""

    folder: str
    reader: Reader
    file: str | None = None
    """The file in `folder` that the user named, if SRC is a file."""
    config: ModelConfig | None = None
    """Known when a format reads, not yet when it detects."""
    layout_file: str | None = None
    """From --from-layout."""

    @cached_property
    def listing(self) -> Mapping[str, files.Info]:
        return files.listing(self.folder)

    def path(self, *names: str) -> str:
        return files.join(self.folder, *names)

    def child(self, name: str) -> Source:
        return replace(self, folder=self.path(name), file=None) if name else self

    def matching(self, pattern: str) -> list[str]:
        """Relative paths of files. `pattern` has a regular expression for each level."""
        first, _, rest = pattern.partition("/")
        matches = re.compile(first).fullmatch
        names = [n for n, at in self.listing.items() if at.is_folder == bool(rest) and matches(n)]
        if not rest:
            return names
        return [f"{name}/{inner}" for name in names for inner in self.child(name).matching(rest)]

    def names(self, pattern: str) -> bool:
        """Whether SRC is a file that matches, or a folder with one."""
        if self.file is not None:
            return re.fullmatch(pattern, self.file) is not None
        return bool(self.matching(pattern))


@dataclass(frozen=True)
class Target:
    """What a job is to write."""

    format: Format
    reader: Reader
    """For the small values that a writer must look into."""
    file: str | None = None
    """The name of the output, if it is a single file."""
    merging: bool = False
    mesh: Mesh | None = None
    """The sizes that were asked for, if any were."""
    like: Checkpoint | None = None
    layout: Layout | None = None
    """The boxes of each rank. It is set once the entries have their final names and shapes."""
    max_shard_size: int = 5_000_000_000
    vocab_multiple: int | None = None
    remarks: str = ""
    """For the writer to store: see `remarks.py`. Like `header`, they are set with the layout."""
    header: Mapping[str, str] = field(default_factory=dict)
    """What is carried of the source's safetensors metadata."""

    def keeps_containers(self, checkpoint: Checkpoint) -> bool:
        """Whether entries go back to the places that they record."""
        return not self.merging and (self.like is not None or checkpoint.format == self.format.name)


class Written(NamedTuple):
    files: Sequence[OutputFile]
    checkpoint: Checkpoint
    """What the files hold: the writer's input, without what the format has no place for."""
    inner: str = ""
    """The folder within the destination that a marker file points to, if there is one."""


class Format(NamedTuple):
    name: str
    framework: str
    """Formats of one framework share their parameter names."""
    detect: Callable[[Source], bool]
    """Looks at file names alone, and also claims a checkpoint that has lost its index."""
    read: Callable[[Source], Checkpoint]
    """Records damage to data files in `Checkpoint.problems`. Raises if the index is unusable."""
    write: Callable[[Checkpoint, Target], Written] | None = None
    index_files: Sequence[str] = ()
    """Patterns for `Source.matching`: the files that make a folder look like this format."""
    data_files: Sequence[str] = ()
    """Patterns for the rest. A name proves nothing: --overwrite goes by `saves`."""
    companions: Sequence[str] = ()
    """Data files with names so common that they count only where `detect` finds the format."""
    has_index: bool = False
    """Whether an index names each data file, so that a stray one beside it is never read."""
    saves: Callable[[Source], Iterable[Collection[str]]] | None = None
    """The files of each save in a folder, where those are not just the ones that `read` uses."""
    marker: str | None = None
    """The file that names the folder, beside it, which holds the checkpoint."""
    default_target: str | None = None
    """For a format that is only read."""
    naming: str = "hf"
    """The names and packing that the format's own framework loads."""
    training: Callable[[Checkpoint, Reader], Training | None] | None = None
    """Reads the step and the groups from a checkpoint of this format, as it was opened."""
    default_state: str = "all"
    """What `convert` writes to this format when --state is not given."""
    config_folder: str = ""
    """Where in the checkpoint's folder the config and the tokenizer go."""
    axes: Sequence[str] = ()
    """The layout options that its writer takes."""
    needs_own_names: bool = False
    """Whether tensors under other names could not be written."""
    has_header: bool = False
    """Whether its writer stores `Target.header`."""
    is_flat: bool = False
    """Whether it puts the tensors beside the model among the weights, where remarks name them."""


ANY_LAYOUT = (*Mesh._fields, "layout")
