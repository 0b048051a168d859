"""verl's list of what a checkpoint's folder holds."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from reshard._containers.json_files import json_bytes
from reshard._core.output import OutputFile
from reshard._formats.common.untrusted import dict_or_empty
from reshard._formats.megatron.plan import Plan
from reshard._formats.megatron.trainer_read import Trainer

_ENTRIES = {"extra": "rng_state"}
"""The entry for each item of `save_contents`, where it has another name."""


def manifest_files(plan: Plan, trainer: Trainer, written: Collection[str]) -> Iterator[OutputFile]:
    """Yield the trainer's manifest, if it has one, for a result with only these folders."""
    layout, manifest = trainer.layout, trainer.manifest
    if not layout.manifest or not manifest:
        return
    changes = _without_folders(manifest, {*layout.parts, layout.exported or ""} - set(written))
    changes["saved_any_dist_ckpt"] = any(part in written for part in layout.parts)
    if not plan.keeps_layout:
        changes["world_size"] = plan.mesh.pp * max(plan.mesh.tp, plan.mesh.ep * plan.expert_tp)
    if plan.origin is None or plan.origin.trainer is not trainer:
        changes["global_step"] = plan.iteration or 0
    yield OutputFile(
        layout.manifest, json_bytes({k: changes.get(k, v) for k, v in manifest.items()})
    )


def _without_folders(manifest: Mapping[str, Any], gone: Collection[str]) -> dict[str, Any]:
    listed, folders = (dict_or_empty(manifest.get(key)) for key in ("contents", "directories"))
    contents = {
        key: one for key, one in listed.items() if str(dict_or_empty(one).get("path")) not in gone
    }
    changes: dict[str, Any] = {
        "contents": contents,
        "directories": {path: about for path, about in folders.items() if path not in gone},
    }
    if contents and isinstance(saved := manifest.get("save_contents"), list):
        changes["save_contents"] = [n for n in map(str, saved) if _ENTRIES.get(n, n) in contents]
    return changes
