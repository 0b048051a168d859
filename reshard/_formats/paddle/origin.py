"""What the readers keep for the writers, and the forms that a checkpoint's folder can have."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from reshard._core.backports import StrEnum
from reshard._core.checkpoint import Checkpoint
from reshard._formats.contract import Target

MASTER_SLOT = "w_0"
TRAINER = "paddleformers"


class Form(StrEnum):
    """The values of the trait `paddle_form`."""

    FILE = "file"
    FLAT = "flat"
    FOLDERS = "folders"
    """The Trainer's three FlexCheckpoints."""
    UNIFIED = "unified"
    """The Trainer's safetensors files."""


class Unified(NamedTuple):
    """How a unified checkpoint stores its tensors."""

    is_for_torch: bool
    """Whether it was saved with `save_to_hf`."""
    turned: Collection[str]
    """The weights that this made [out, in]. Their optimizer state is stored [in, out] even so."""
    is_shown_turned: bool
    """Whether the entries of those weights and of their state are [out, in], and not [in, out]."""
    repeated: Mapping[str, str]
    """Each tied name whose state is stored again, with the name that has it."""


class Origin(NamedTuple):
    internal_names: Mapping[str, str] = {}
    """Paddle's own name for each key, where the files have one."""
    only_masters: Collection[str] = ()
    """The weights that are stored only as their masters."""
    form: Form = Form.FILE
    index_module: str | None = None
    """The value of that trait, if there is an index."""
    has_flat_copy: bool = False
    """Whether the Trainer's folder also has its weights as a FlexCheckpoint at the top."""
    unified: Unified | None = None


def origin_of(checkpoint: Checkpoint | None) -> Origin:
    return (checkpoint and checkpoint.native(Origin)) or Origin()


def form_for(checkpoint: Checkpoint, target: Target) -> Form:
    """Choose the form of the result."""
    if target.file is not None:
        return Form.FILE
    form = origin_of(target.like or checkpoint).form
    if form is Form.UNIFIED:
        if target.like is not None:
            return form
        if target.is_format_asked:
            form = Form.FLAT
        elif target.mesh or target.layout_file or target.consumers.releases:
            form = Form.FOLDERS
    return Form(target.consumers.choose("paddle_form", Form.FLAT if form is Form.FILE else form))


def is_for_trainer(target: Target) -> bool:
    """Whether --for names the Trainer."""
    return target.consumers.choose("trainer", "") == TRAINER
