"""Megatron's two formats: torch_dist, and the legacy one of --ckpt-format torch."""

import re

from reshard._core.deferring import deferred
from reshard._formats.contract import Format, Framework
from reshard._formats.megatron.detection import (
    BACKENDS,
    COMMON,
    TRACKER,
    detect_dist,
    detect_legacy,
)
from reshard._formats.megatron.ranks import FOLDERS, MODEL_FILE, OPTIMIZER_FILES
from reshard._layout.blocks import ONE_RANK

MEGATRON = Framework(
    "megatron",
    deferred("reshard._formats.megatron.training:read_optimizer"),
    deferred("reshard._formats.common.optimizer_export:export_with_one_step"),
    prepare=deferred("reshard._formats.megatron.preparing:prepare"),
    name_state=deferred("reshard._formats.megatron.unnamed.choice:name_state"),
    keeps_masters=True,
    may_train_weights_as_masters=True,
    keeps_one_step=True,
    has_own_extra_state=True,
    rejoins_fused=True,
)

LEGACY = Format(
    "megatron-legacy",
    MEGATRON,
    detect_legacy,
    deferred("reshard._formats.megatron.legacy_read:read"),
    deferred("reshard._formats.megatron.legacy_write:write"),
    data_files=[f"{FOLDERS}/({re.escape(MODEL_FILE)}|{OPTIMIZER_FILES})"],
    marker=TRACKER,
    consumers=["megatron-core"],
    naming="megatron",
    needs_own_names=True,
    adjust_names=deferred("reshard._formats.megatron.local_norms:name_norms_for_legacy"),
    holds_optimizer=True,
    axes=["tp", "pp", "vpp", "ep"],
    place=lambda checkpoint, target: ONE_RANK,  # The writers cut by the names of the modules.
)

DIST = LEGACY._replace(
    name="megatron",
    detect=detect_dist,
    read=deferred("reshard._formats.megatron.dist_read:read"),
    write=deferred("reshard._formats.megatron.dist_write:write"),
    data_files=(),
    companions=[re.escape(BACKENDS), re.escape(COMMON), r"integrity\.json"],
    has_index=True,
    whole=deferred("reshard._formats.megatron.trainers:whole_folder"),
    config_places=deferred("reshard._formats.megatron.trainers:config_folders"),
    adjust_names=deferred("reshard._formats.megatron.preparing:name_for_dist"),
    fit_to_trainer=deferred("reshard._formats.megatron.fsdp:refuse_as_template"),
)
