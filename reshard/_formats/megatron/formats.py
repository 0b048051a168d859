"""Megatron's two formats: torch_dist, and the legacy one of --ckpt-format torch."""

import re
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name

from reshard._core.checkpoint import Checkpoint
from reshard._formats.common.optimizer_export import export_with_one_step
from reshard._formats.contract import Format, Framework, Purpose, StateUse, Target, Written
from reshard._formats.megatron import (
    dist_read,
    fsdp,
    legacy_read,
    multi_token,
    trainers,
)
from reshard._formats.megatron.local_norms import name_norms_for_dist, name_norms_for_legacy
from reshard._formats.megatron.mixers import respelled, spelling_of
from reshard._formats.megatron.origin import TRACKER
from reshard._formats.megatron.ranks import FOLDERS, MODEL_FILE, OPTIMIZER_FILES
from reshard._formats.megatron.training import read_optimizer
from reshard._layout.blocks import ONE_RANK


def _name_state(checkpoint: Checkpoint, use: StateUse) -> Checkpoint:
    from reshard._formats.megatron.unnamed.choice import name_state  # Few jobs need all of that.

    return name_state(checkpoint, use)


def _writer(module: str) -> Callable[[Checkpoint, Target], Written]:
    """Import a writer when it is called. Most jobs only ask whether a folder is Megatron's."""
    return lambda *arguments: resolve_name(f"{__package__}.{module}:write")(*arguments)


def _prepare(checkpoint: Checkpoint, purpose: Purpose) -> Checkpoint:
    if purpose.reference and (spelling := spelling_of(purpose.reference.entries)):
        checkpoint = respelled(checkpoint, spelling)
    return fsdp.prepare(checkpoint, purpose)


def _name_for_dist(checkpoint: Checkpoint) -> Checkpoint:
    return multi_token.with_module(name_norms_for_dist(checkpoint), multi_token.OLD_NAME)


MEGATRON = Framework(
    "megatron",
    read_optimizer,
    export_with_one_step,
    prepare=_prepare,
    name_state=_name_state,
    keeps_masters=True,
    may_train_weights_as_masters=True,
    keeps_one_step=True,
    has_own_extra_state=True,
    rejoins_fused=True,
)

LEGACY = Format(
    "megatron-legacy",
    MEGATRON,
    legacy_read.detect,
    legacy_read.read,
    _writer("legacy_write"),
    data_files=[f"{FOLDERS}/({re.escape(MODEL_FILE)}|{OPTIMIZER_FILES})"],
    marker=TRACKER,
    consumers=["megatron-core"],
    naming="megatron",
    needs_own_names=True,
    adjust_names=name_norms_for_legacy,
    holds_optimizer=True,
    axes=["tp", "pp", "vpp", "ep"],
    place=lambda checkpoint, target: ONE_RANK,  # The writers cut by the names of the modules.
)

DIST = replace(
    LEGACY,
    name="megatron",
    detect=dist_read.detect,
    read=dist_read.read,
    write=_writer("dist_write"),
    data_files=(),
    companions=[re.escape(dist_read.BACKENDS), re.escape(dist_read.COMMON), r"integrity\.json"],
    has_index=True,
    whole=trainers.whole_folder,
    config_places=trainers.config_folders,
    adjust_names=_name_for_dist,
    fit_to_trainer=fsdp.refuse_as_template,
)
