"""Bringing a trainer's files of settings up to date with what a job writes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard._core.checkpoint import Kind
from reshard._core.dtypes import BFLOAT16, FLOAT16
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.common_state import missing_states, stage_args
from reshard._formats.megatron.hybrids import OLD_PATTERN, PATTERN, Pattern
from reshard._formats.megatron.key_styles import FLATTENED
from reshard._formats.megatron.plan import Plan, vocabulary_multiple
from reshard._formats.megatron.settings_files import Changes, SettingsFile, is_same
from reshard._formats.megatron.trainer_read import (
    TENSOR_SIZE,
    Trainer,
    is_unpadded,
    usual_dtype,
)
from reshard._formats.megatron.trainers import Sections, trainers_table
from reshard._formats.megatron.training import RESHARDABLE
from reshard._models.expressions import Scope

_STAGE_SETTINGS = (
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
_GROUP = "microbatch_group_size_per_vp_stage"
_MULTIPLE = "make_vocab_size_divisible_by"
_WEIGHT_SHARDS = {
    "tensor_parallel_num_weight_shards": None,
    "expert_tensor_parallel_num_weight_shards": None,
    "tensor_parallel_num_sequence_shards": None,
    "gtp_weight_remat_size": 1,
    "expert_gtp_weight_remat_size": 1,
}


class NewSettings(NamedTuple):
    layout: Mapping[str, Any]
    """Those that a section of the layout must have, unless the value is Megatron's default."""
    others: Mapping[str, Any]
    """Those that change only where a section has them."""
    optional: Mapping[str, Any]
    """Those that change only where a section has them, and not as null."""


def new_settings(plan: Plan, trainer: Trainer, rows: int | None) -> NewSettings:
    """Work out what changes. `rows` are those of the embedding that the trainer saved."""
    model = trainer.model
    layout, others = _layout_settings(plan, model)
    others |= _vocabulary_settings(plan, model, rows) | _saving_settings(plan)
    optional: dict[str, Any] = {}
    dtype = usual_dtype(plan.checkpoint.entries.values())
    if dtype and dtype != trainer.dtype:
        others |= {"bf16": dtype == BFLOAT16, "fp16": dtype == FLOAT16}
        optional = dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), dtype)
    if dtype and layout and plan.mesh.pp > 1 and model.get("pipeline_dtype", ...) is None:
        layout["pipeline_dtype"] = dtype
    return NewSettings(layout, others, optional)


def changes_in(file: SettingsFile, sections: Sections, new: NewSettings) -> Changes:
    """Choose for each section of a file the settings that it has, or must get."""
    paths = (*sections.model, *sections.layout, *sections.others)
    found = {path: own for path in paths if (own := file.section(path))}
    sized = [path for path in sections.model if TENSOR_SIZE in found.get(path, ())]
    nested = [path for path in sections.model if path and path in found]
    complete = {*(sized or nested)[:1], *sections.layout}
    changes = {path: _section_changes(old, new, path in complete) for path, old in found.items()}
    return {path: own for path, own in changes.items() if own}


def _section_changes(old: Mapping[str, Any], new: NewSettings, adds: bool) -> dict[str, Any]:
    own = {key: value for key, value in {**new.layout, **new.others}.items() if key in old}
    own |= {key: value for key, value in new.optional.items() if old.get(key) is not None}
    if adds:
        own |= {k: v for k, v in new.layout.items() if v and not _is_default(k, v, new.layout)}
    return {key: value for key, value in own.items() if not is_same(old.get(key), value)}


def _is_default(name: str, value: Any, layout: Mapping[str, Any]) -> bool:
    if name == "expert_tensor_parallel_size":
        return bool(value == layout[TENSOR_SIZE])
    return name.endswith("_parallel_size") and value == 1


def _layout_settings(plan: Plan, model: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    old, mesh = Args(model), plan.mesh
    if (old.mesh, old.expert_tp) == (mesh, plan.expert_tp):
        return {}, {}
    follows_tp = not old.size("expert_tensor_parallel_size") and plan.expert_tp == mesh.tp
    layout: dict[str, Any] = {
        TENSOR_SIZE: mesh.tp,
        "pipeline_model_parallel_size": mesh.pp,
        "virtual_pipeline_model_parallel_size": mesh.vpp if mesh.vpp > 1 else None,
        "expert_model_parallel_size": mesh.ep,
        "expert_tensor_parallel_size": None if follows_tp else plan.expert_tp,
    }
    others: dict[str, Any] = {}
    if (old.mesh.tp, old.expert_tp) != (mesh.tp, plan.expert_tp):
        others |= _WEIGHT_SHARDS
    if (old.mesh.pp, old.mesh.vpp) != (mesh.pp, mesh.vpp):
        stages, names = stage_args(plan), trainers_table().arg_names
        layout |= {name: stages[names.get(name, name)] for name in _STAGE_SETTINGS}
        for name in filter(old.text, (PATTERN, OLD_PATTERN)):
            pattern = Pattern.spelled(model[name])
            others[name] = str(
                pattern.divided(plan.stages if PATTERN in stages else [sum(plan.stages)])
            )
        if group := old.size(_GROUP):
            is_usual = group == old.mesh.pp
            others[_GROUP] = mesh.pp if is_usual else max(group, mesh.pp)
    return layout, others | _consequences(plan, model)


def _consequences(plan: Plan, model: Mapping[str, Any]) -> dict[str, Any]:
    scope = Scope({**plan.mesh._asdict(), "experts": plan.experts}.get, {})
    return {
        name: value
        for rule in trainers_table().consequences
        if rule.when.evaluate(scope)
        for name, value in rule.set.items()
        if name not in rule.was or model.get(name) == rule.was[name]
    }


def _vocabulary_settings(plan: Plan, model: Mapping[str, Any], old: int | None) -> dict[str, Any]:
    """Have the trainer build an embedding of the rows that are written."""
    if (rows := plan.vocabulary_rows) is None:
        return {}
    multiple = vocabulary_multiple(plan)
    if is_unpadded(model, old):
        if rows == old:
            return {}
        if "should_pad_vocab" not in model:
            return {"vocab_size": rows}
        return {"should_pad_vocab": True, _MULTIPLE: multiple}
    unit, vocab = (Args(model).size(name) for name in (_MULTIPLE, "vocab_size"))
    pads_alike = unit and rows == (vocab or rows) + -(vocab or rows) % (unit * plan.mesh.tp)
    is_asked = multiple != plan.args.size(_MULTIPLE)
    return {} if pads_alike and not is_asked else {_MULTIPLE: multiple}


def _saving_settings(plan: Plan) -> dict[str, Any]:
    """Say what the files hold. A job asks for the state that its saver says it saved."""
    missing = missing_states(plan.checkpoint)
    settings: dict[str, Any] = {f"save_{state}": False for state in missing}
    settings["verify_integrity"] = False  # Its checksums were of the old files.
    layouts = plan.checkpoint.log.traits.get("optimizer_layout", ())
    if plan.checkpoint.of_kind(Kind.OPTIMIZER):
        settings["save_optim"] = True
    if RESHARDABLE in layouts or FLATTENED in layouts:
        settings["dist_ckpt_optim_fully_reshardable"] = RESHARDABLE in layouts
    if FLATTENED in layouts:
        settings["fully_parallel_save"] = True
    return settings
