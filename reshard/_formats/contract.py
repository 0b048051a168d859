"""What a format provides, and what it is given."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from reshard._consumers.releases import NO_CONSUMERS, Consumers, Release
from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import DType
from reshard._core.facts import FamilyFiles, ModelConfig
from reshard._core.graph import Node
from reshard._core.optimizer import MOMENTS, OptimizerInfo
from reshard._core.output import OutputFile
from reshard._edits.adapters.settings import Settings
from reshard._edits.casting import Casting
from reshard._edits.selection import Selection
from reshard._layout.blocks import ONE_RANK, Layout
from reshard._layout.mesh import Mesh
from reshard._models.namings import USUAL_NAMING
from reshard._storage import files
from reshard._storage.reader import Reader

if TYPE_CHECKING:
    from reshard._layout.files import LayoutFile

USUAL_SHARD_SIZE = 5_000_000_000


@dataclass(frozen=True, repr=False)
class Source:
    """A folder that may hold a checkpoint."""

    folder: str
    reader: Reader
    file: str | None = None
    """The file in `folder` that the user named, if SRC is a file."""
    config: ModelConfig | None = None
    """The model's config, which is known when a format reads but not yet when it detects."""
    families: FamilyFiles = ()
    """The files of --family, for its config to carry, whether that is found or derived."""
    layout_file: str | None = None
    """The path of --from-layout."""
    saved_by: Release | None = None
    """The release that --from names."""
    is_whole_model: bool = False
    """Whether `file` stands for the folder's model: with its further parts and its side files."""
    passed_over: tuple[str, ...] = ()
    """The paths of the training state that discovery found beside it."""

    @cached_property
    def listing(self) -> Mapping[str, files.Info]:
        return files.listing(self.folder)

    def path(self, *names: str) -> str:
        return files.join(self.folder, *names)

    def child(self, name: str) -> "Source":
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


class Target(NamedTuple):
    """What a job is to write."""

    format: "Format"
    reader: Reader
    """The reader for the small values that a writer must look into."""
    file: str | None = None
    """The name of the output, if it is a single file."""
    destination: str = ""
    merging: bool = False
    is_format_asked: bool = False
    """Whether --to names the format, and so its usual form in the place of the source's."""
    is_for_hf_trainer: bool = False
    """Whether the Hugging Face Trainer is to resume from it, since the source or --like is its."""
    mesh: Mesh | None = None
    """The sizes that were asked for, if any were."""
    given_axes: tuple[str, ...] = ()
    """The axes that the options name. `mesh` has 1 for the others."""
    like: Checkpoint | None = None
    layout_file: "LayoutFile | None" = None
    layout: Layout = ONE_RANK
    """The boxes of each rank. It is set once the entries have their final names and shapes."""
    max_shard_size: int = USUAL_SHARD_SIZE
    vocab_multiple: int | None = None
    zero_stage: int | None = None
    dtype: DType | None = None
    """That of --dtype, for a writer that stores weights beside their masters."""
    consumers: Consumers = NO_CONSUMERS
    """The releases of --for, which choose among the forms that the format can take."""
    remarks: str = ""
    """What the writer must store: see `remarks.py`. It and `header` are set with the layout."""
    header: Mapping[str, str] = {}
    """What is carried of the source's safetensors metadata."""

    @property
    def default_state(self) -> str:
        """What is written when --state is not given."""
        return "model" if self.merging else self.format.default_state

    @property
    def has_one_rank(self) -> bool:
        """Whether no option asks for more. It is known before `layout` is."""
        return self.mesh in (None, Mesh()) and self.layout_file is None and self.like is None

    def keeps_containers(self, checkpoint: Checkpoint) -> bool:
        """Whether entries go back to the places that they record."""
        return not self.merging and (self.like is not None or self.has_format_of(checkpoint))

    def has_format_of(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.source.format == self.format.name

    def keeps_cuts(self, checkpoint: Checkpoint) -> bool:
        """Whether tensors keep the shards that they record, since nothing asks for others."""
        asks_for_layout = self.mesh or self.file or self.layout_file
        may_keep = not asks_for_layout and not checkpoint.source.has_foreign_cuts
        return may_keep and self.keeps_containers(checkpoint)


class Written(NamedTuple):
    files: Sequence[OutputFile]
    checkpoint: Checkpoint
    """What the files hold: the writer's input, without what the format has no place for."""
    inner: str = ""
    """The folder within the destination that a marker file points to, if there is one."""
    config_folder: str = ""
    """Where in the destination the config and the tokenizer go, if not where the format says."""
    has_own_headers: bool = False
    """Whether the writer has carried the headers of several models, and named what it lost."""


class Export(NamedTuple):
    """What a framework needs to put optimizer state in its own form."""

    source: Checkpoint
    """The source as it was opened."""
    saved: OptimizerInfo
    """The source's step and groups, under the source's names."""
    is_own: bool
    """Whether the source is of the same framework."""
    target: Target
    casting: Casting


class Purpose(NamedTuple):
    """What a job wants of a source whose framework is also the target's or the reference's."""

    target: Target | None
    reference: Checkpoint | None
    state: str
    casting: Casting
    may_repack: bool
    """Whether the options leave it to reshard how the tensors are packed."""


AreRounded = Callable[[Sequence[tuple[Node, Node]]], Sequence[bool]]
"""Tells of each small float32 tensor whether it rounds to the weight that it is paired with."""


class StateUse(NamedTuple):
    """What a job wants of optimizer state that is stored without names."""

    reader: Reader
    are_rounded: AreRounded | None
    """None for a template, whose values are not read."""
    target: Target | None = None
    selection: Selection = Selection("all")
    changes_weights: bool = False
    """Whether the options give the weights other names, shapes or values, a cast apart."""
    wants_masters: bool = False


class AdapterRecord(NamedTuple):
    """A trainer's own record of a LoRA run, in the place of peft's. It follows the weights."""

    file: str
    read: Callable[[Checkpoint, str, Reader], Settings]


class Framework(NamedTuple):
    """The program behind one or several formats, which share their names and optimizer state."""

    name: str
    read_optimizer: Callable[[Checkpoint, Reader], OptimizerInfo] | None = None
    """Reads the step and the groups of a checkpoint as it was opened. None: as torch has them."""
    export_optimizer: Callable[[Checkpoint, Export], Checkpoint] | None = None
    """Puts state with torch's slots in the form that the framework loads."""
    regroup: Callable[[Checkpoint, Checkpoint, Reader], Checkpoint] | None = None
    """Brings the groups up to date with the edits of a source whose state stays as stored."""
    prepare: Callable[[Checkpoint, Purpose], Checkpoint] | None = None
    """Brings a source from one of its own forms to another, before any step."""
    name_layers: Callable[[Checkpoint, Checkpoint], Checkpoint] | None = None
    """Gives the usual names to numbered layers, in what a selection left of the second argument."""
    name_state: Callable[[Checkpoint, StateUse], Checkpoint] | None = None
    """Finds the weights that unnamed state belongs to, where that takes a look at its values."""
    read_step: Callable[[Checkpoint, Reader], int | None] | None = None
    """Reads the step that its trainer records in a file beside the tensors."""
    slot_sets: Sequence[Set[str]] = (frozenset(MOMENTS),)
    """What each optimizer that it can be given keeps for a weight."""
    takes_any_state: bool = False
    """Whether it also loads any other slots that have torch's names, ties and masters included."""
    keeps_masters: bool = False
    """Whether it stores float32 masters beside the weights, and not as the weights."""
    may_train_weights_as_masters: bool = False
    """Whether a float32 weight that has optimizer state but no master is itself the master."""
    widens_weights: bool = False
    """Whether a 16-bit weight that it is given comes back in float32, as its own master."""
    keeps_one_step: bool = False
    """Whether all weights share a step, which its writers take from `Checkpoint.optimizer`."""
    has_own_slot_names: bool = False
    has_own_extra_state: bool = False
    """Whether the `_extra_state` of its modules means nothing to other frameworks."""
    rejoins_fused: bool = False
    """Whether its readers put a fused tensor's parts together, which its ranks held in shares."""
    saves_beside_merged: bool = False
    """Whether a trainer saves rounded weights beside its folder, which has the whole state."""

    def __hash__(self) -> int:
        return hash(self.name)


class Format(NamedTuple):
    """A way to store a checkpoint. Other code asks these fields, and never compares the name."""

    name: str
    framework: Framework
    detect: Callable[[Source], bool]
    """Looks at file names alone, and also claims a checkpoint that has lost its index."""
    read: Callable[[Source], Checkpoint]
    """Records damage to data files in `SourceInfo.problems`. Raises if the index is unusable."""
    write: Callable[[Checkpoint, Target], Written] | None = None
    default_target: str | None = None
    """The format to convert to by default, for one that is only read or only written with --to."""

    index_files: Sequence[str] = ()
    """Patterns for `Source.matching`: the files that make a folder look like this format."""
    data_files: Sequence[str] = ()
    """Patterns for the rest. A name proves nothing: --overwrite goes by `saves`."""
    companions: Sequence[str] = ()
    """Data files with names so common that they count only where `detect` finds the format."""
    suffixes: tuple[str, ...] = ()
    """A destination that ends in one of these is a single file of this format."""
    suffixes_if_asked: tuple[str, ...] = ()
    """The same where --to names the format and there is one rank. Folders have these names too."""
    side_state: str | None = None
    """A torch file in its folder, in which a trainer may save the rest of the same tree."""
    has_trainers_tree: Callable[[Checkpoint], bool] | None = None
    """Whether the entries' places are those that the trainer loads from one torch file."""
    has_index: bool = False
    """Whether an index names each data file, so that a stray one beside it is never read."""
    saves: Callable[[Source], Iterable[Collection[str]]] | None = None
    """The files of each save in a folder, where those are not just the ones that `read` uses."""
    marker: str | None = None
    """The file that names the folder, beside it, which holds the checkpoint."""
    adapter_record: AdapterRecord | None = None
    config_folder: str = ""
    """Where in the checkpoint's folder the config and the tokenizer go."""
    whole: Callable[[Source], Source] | None = None
    """Gives the checkpoint's folder, for a folder that may be only one of its parts."""
    config_places: Callable[[Source], Sequence[str]] | None = None
    """Lists further folders within the checkpoint's own in which its config may lie."""
    is_merged: bool = False
    """Whether it holds a finished model in whole tensors, and so is what `merge` writes."""
    is_plain: bool = False
    """Whether its files take any tensors as they are, so that any one of them can be read alone."""
    has_header: bool = False
    """Whether its writer stores `Target.header`."""
    is_flat: bool = False
    """Whether it puts the tensors beside the model among the weights, where remarks name them."""
    consumers: Sequence[str] = ()
    """The programs that load it, each with a file in `_consumers/data`."""
    differs_by_release: bool = False
    """Whether releases save files that look alike and are not, so that --from may name one."""

    naming: str = USUAL_NAMING
    """The names and packing that the format's own framework loads."""
    needs_own_names: bool = False
    """Whether tensors under other names could not be written."""
    holds_live_model: bool = False
    """Whether a trainer loads it straight into its model, and so needs the naming in memory."""
    has_one_trainer: bool = False
    """Whether it takes only its `naming`, even from another trainer of its own framework."""
    suits_hf_trainer: Callable[[Target], bool] | None = None
    """Whether the options allow the form that the Hugging Face Trainer loads under FSDP."""
    adjust_names: Callable[[Checkpoint], Checkpoint] | None = None
    """Renames the weights that it stores under other names than its framework's other formats."""
    fit_to_trainer: Callable[[Checkpoint, Checkpoint, Target], Checkpoint] | None = None
    """Adds and places what the trainer of --for or --like resumes from. It gets the source too."""
    fits_itself_to_like: bool = False
    """Whether `fit_to_trainer` does all that --like asks, so that sizes may go with --like."""

    default_state: str = "all"
    """What `convert` writes to this format when --state is not given."""
    holds_optimizer: bool = False
    """Whether its optimizer state says which weights it belongs to, and so can be translated."""
    numbers_state: bool = False
    """Whether it keys optimizer state by position, so that the order in a group matters."""
    drops_foreign_values: bool = False
    """Whether another framework's arguments, loss scaler and RNG state must be kept out of it."""

    axes: Sequence[str] = ()
    """The layout options that its writer takes."""
    why_no_axis: Mapping[str, str] = {}
    """The refusal of a layout option, where there is more to say than that it is not taken."""
    has_zero_stages: bool = False
    """Whether its writer takes --zero."""
    place: Callable[[Checkpoint, Target], Layout] | None = None
    """Gives the boxes of each rank, where the format has a rule of its own for that."""
    needs_layout_file: bool = False
    """Whether its rank files record no cuts, so that a rank loads its own as it is."""
    reads_layout_file: bool = False
    """Whether --from-layout may give the cuts that some of its checkpoints do not record."""

    def claim(self, checkpoint: Checkpoint) -> Checkpoint:
        """Mark a checkpoint as being of this format."""
        naming = checkpoint.model.usual_naming or self.naming
        return checkpoint.with_source(format=self.name).with_model(usual_naming=naming)

    def __hash__(self) -> int:
        return hash(self.name)


ANY_LAYOUT = (*Mesh._fields, "layout")
