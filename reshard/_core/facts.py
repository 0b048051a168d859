"""What is known of a checkpoint beside its entries: of its files, its model and its edits."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._core.errors import Problem
from reshard._core.graph import Node

Traits = Mapping[str, tuple[str, ...]]
"""The ways in which a result differs from others of its format, as its consumers see them.

A trait has several values if the result is as each of them would have it.
"""


class SourceInfo(NamedTuple):
    """The files that a checkpoint was read from."""

    folder: str
    files: Mapping[str, int]
    """The size of each index and data file, by its path from `folder`."""
    format: str = ""
    """The name under which the format is registered. Discovery sets it, and no reader does."""
    ranks: int = 1
    tp: int = 1
    """The tensor-parallel ranks for which a vocabulary was padded, if the files record them."""
    writer: str | None = None
    """What the files say of the software that wrote them."""
    layout: str | None = None
    """The parallel sizes, if the files record them."""
    is_in_model_order: bool = False
    """Whether the weights are known to be listed as in the model's own state dict."""
    has_unordered_groups: bool = False
    """Whether each weight has its own optimizer settings, so that no list gives their order."""
    owns_folder: bool = True
    """Whether the folder is its own. A single file's neighbours have nothing to do with it."""
    model_file: str = ""
    """The file, the index or the first part by which a library would know a plain model."""
    passed_over: Collection[str] = ()
    """The paths of what lay beside it and holds no model, such as an optimizer's folder."""
    below_src: str = ""
    """The path to its folder from the one that the user named."""
    config_folders: Sequence[str] = ()
    """The folders in which its config and the like may lie, the likeliest first."""
    header: Mapping[str, Any] | None = None
    """The `__metadata__` of its files, if they are safetensors."""
    problems: tuple[Problem, ...] = ()
    """Damage found on opening. Only `inspect` and `verify` go on when there is any."""
    why_unnamed: str | None = None
    """The refusal to give for optimizer state that does not say which weights it belongs to."""
    unread_state: str = ""
    """Where its ranks keep optimizer state that its reader does not join, such as "in optim/"."""
    has_foreign_cuts: bool = False
    """Whether it was cut in a way that the writer of its format cannot record."""
    trainer_files: Collection[str] = ()
    """What lies in its folder for a trainer's sake. A writer that keeps them empties this."""
    others: tuple["SourceInfo", ...] = ()
    """The job's other sources, such as an adapter's base. Their files are guarded as its own."""
    native: object = None
    """What a format's reader keeps for its writer. Its type is that format's own."""


class FamilyFile(NamedTuple):
    """The description of a family, as it was when the job read it."""

    path: str
    text: str


FamilyFiles = tuple[FamilyFile, ...]


class ModelConfig(NamedTuple):
    """A Hugging Face `config.json`."""

    values: Mapping[str, Any]
    path: str | None = None
    edited: bool = False
    """Whether `values` differ from the file at `path`."""
    families: FamilyFiles = ()
    """The files of --family, which say what it describes before the shipped ones do."""

    @property
    def is_of_transformers(self) -> bool:
        """Many other programs call their settings config.json."""
        return "model_type" in self.values or "architectures" in self.values


def options_for_naming(naming: str, config: ModelConfig | None) -> str:
    """Say what a job has yet to pass to get a naming."""
    return f"--names {naming}" if config else f"--config with --names {naming}"


class RankOrder(NamedTuple):
    """The layout that a tensor was fused for, where each rank's share of all parts is one block."""

    ranks: int
    axis: int = 1
    """The fused axis, if the tensor is a matrix."""


class ModelInfo(NamedTuple):
    """What the tensors mean. An edit that changes a fact updates it."""

    config: ModelConfig | None = None
    why_no_config: str = ""
    """Why none could be derived from the trainer's own settings."""
    tokenizer_folder: str | None = None
    """Where the trainer saved the tokenizer, which goes with a config that was derived."""
    tuned_files: Mapping[str, str] | None = None
    """If an adapter was folded into it: the paths of the side files that replace its own."""
    adapter_config: ModelConfig | None = None
    """peft's settings, if the tensors are an adapter alone."""
    is_of_other_library: bool = False
    """Whether it is a finished model that another library than transformers loads as it is."""
    usual_naming: str = ""
    """The naming of the source's format, unless its reader knows better."""
    recorded_naming: str | None = None
    """The naming that the job which wrote the source knew it to have."""
    given_naming: str | None = None
    """The naming that this job has given it."""
    naming_refusal: str | None = None
    """Why it cannot take another framework's naming."""
    has_numbered_layers: bool = False
    """Whether its modules are named by their places in a pipeline, and so are no known model's."""
    keeps_names: bool = False
    """Whether that refusal is for settings that are not known, and so passes on to a result."""
    trained_with: Mapping[str, Any] = {}
    """Megatron's settings, which forbid other names too, unless they are the family's."""
    rotary_interleaved: bool = False
    """Whether rotary pairs are neighbouring rows, in a naming where that is unusual."""
    vocab_multiple: int | None = None
    rank_orders: Mapping[Node, RankOrder] = {}
    """The order of each fused tensor, by node, so that it follows a rename, cast or transpose."""
    keep_fp32: Collection[str] = ()
    """Weights that the target's framework keeps in float32 in any model."""
    buffers: Collection[str] | None = None
    """The names of the source's buffers, if it records them."""
    may_leave_buffers_whole: bool = False
    """Whether FSDP may have saved it, which cuts every parameter and no buffer."""

    @property
    def likely_naming(self) -> str:
        """The naming to assume where names and shapes leave a doubt."""
        return self.given_naming or self.recorded_naming or self.usual_naming


class Log(NamedTuple):
    """What a job has to tell the user."""

    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Choices made for the user, which are printed but need no action."""
    dropped: Mapping[str, str] = {}
    """What was left out, each with the reason."""
    origins: Mapping[str, tuple[str, ...]] = {}
    """For each entry that an edit named, the entries of the source that it is made of."""
    traits: Mapping[str, tuple[str, ...]] = {}
    """What decides which releases load the result, and with which flags."""
