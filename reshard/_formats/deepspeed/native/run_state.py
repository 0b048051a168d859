"""What DeepSpeed saves beside tensors: counters, the scheduler, the loss scaler, client state."""

from collections.abc import Mapping, Sequence
from typing import Any

from reshard._containers.pickles.emit import new
from reshard._containers.pickles.inert import Global, Record, stand_in
from reshard._core.checkpoint import Checkpoint, Kind, Tree
from reshard._core.dtypes import FLOAT16
from reshard._core.errors import some_of
from reshard._core.optimizer import STEP, Group, OptimizerInfo
from reshard._formats.common.trees import value_entry
from reshard._formats.deepspeed.model_states import rank_states
from reshard._formats.deepspeed.native.jobs import Job
from reshard._formats.deepspeed.native.runs import Run
from reshard._formats.deepspeed.values import as_dict, as_list
from reshard._optimizer.slots import slots_of, swap_entries

SCHEDULER = "lr_scheduler"
_FORMAT_OF_VERSION = "0.20.3"
_LARGEST_POWER = 127
_SCALERS = "deepspeed.runtime.fp16.loss_scaler"
_POSITIONS = ("last_batch_iteration", "last_epoch", "_step_count")
_PROGRESS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs")
_UNSET = (SCHEDULER, "data_sampler", "random_ltd")
_ENGINES_KEYS = {
    *(*_UNSET, "skipped_steps", "global_steps", "global_samples", "dp_world_size", "mp_world_size"),
    *("ds_config", "ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
    "sparse_tensor_module_names",
}
_DESCRIPTIONS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "num_experts"),
    *("frozen_param_shapes", "frozen_param_fragments"),
}


def with_scheduler_for(
    checkpoint: Checkpoint, old: OptimizerInfo, info: OptimizerInfo, job: Job
) -> Checkpoint:
    """Fit the source's scheduler to the new groups.

    If the source has none that the script of --like could load, that script's own is wound on.
    """
    entry = checkpoint.entries.get(SCHEDULER)
    state = as_dict(entry and _root(entry.content))
    like = job.template if job.template is not job.source else None
    theirs = as_dict(like.root.get(SCHEDULER)) if like else {}
    if like and theirs and _clock(theirs) != _clock(state) and slots_of(checkpoint):
        if state:
            checkpoint = checkpoint.without({SCHEDULER: "--like has another kind of scheduler"})
        if state := _wound_on(theirs, like, info):
            note = f"The scheduler is that of {like.folder}, set to step {info.step:,}"
            checkpoint = checkpoint.note(note)
    else:
        state = _regrouped(state, old.groups, info.groups)
    return swap_entries(checkpoint, new=[value_entry((SCHEDULER,), state)] if state else ())


def _regrouped(
    state: Mapping[str, Any], old: Sequence[Group], groups: Sequence[Group]
) -> dict[str, Any]:
    """Rebuild the lists that have a value for each group, such as `base_lrs`."""
    owners = {name: number for number, group in enumerate(old) for name in group.parameters or ()}
    numbers = [owners.get(next(iter(group.parameters or ()), ""), 0) for group in groups]
    result = dict(state)
    for key, value in state.items():
        if key in _BY_GROUP and type(value) is list and 0 < len(value) == len(old):
            result[key] = [value[number] for number in numbers]
        elif key == "_schedulers":
            result[key] = [_regrouped(as_dict(inner), old, groups) for inner in as_list(value)]
    return result


def _clock(scheduler: Mapping[str, Any]) -> str | None:
    """Name the key that counts the steps. DeepSpeed's schedulers have another than torch's."""
    return next((key for key in _POSITIONS if key in scheduler), None)


def _wound_on(scheduler: Mapping[str, Any], run: Run, info: OptimizerInfo) -> dict[str, Any]:
    """Move a scheduler to the source's step, if its position is nothing but a count of steps."""
    clock, taken = _clock(scheduler), run.origin.optimizer.step
    if clock is None or taken is None or info.step is None or "_schedulers" in scheduler:
        return {}
    if scheduler[clock] not in (taken, taken - 1):
        return {}
    counts = (key for key in _POSITIONS if type(scheduler.get(key)) is int)
    moved: dict[str, Any] = {key: scheduler[key] + info.step - taken for key in counts}
    if "_last_lr" in scheduler:
        moved["_last_lr"] = [group.settings.get("lr") for group in info.groups]
    return {**scheduler, **moved}


def may_lack_scheduler(values: Mapping[str, Any], job: Job) -> bool:
    """Whether the script may have a scheduler, for which these values have no state."""
    may_have_one = job.template is None or bool(job.template.root.get(SCHEDULER))
    return may_have_one and not values[SCHEDULER]


def without_foreign_values(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    if job.source is not None:
        return checkpoint
    others = checkpoint.of_kind(Kind.OTHER)
    lost = (e for e in others if e.name != SCHEDULER or not _clock(as_dict(_root(e.content))))
    return checkpoint.without({entry.name: "DeepSpeed has no place for it" for entry in lost})


def _root(content: object) -> Any:
    return content.root if isinstance(content, Tree) else None


def run_values(checkpoint: Checkpoint, job: Job, rank: int = 0) -> dict[Any, Any]:
    """Give the counters, the scheduler and the client state of one model_states file."""
    step = checkpoint.optimizer.step if checkpoint.optimizer else None
    values: dict[Any, Any] = {
        **dict.fromkeys(_UNSET),
        "skipped_steps": 0,
        "global_steps": step or 0,
        "ds_version": _FORMAT_OF_VERSION,
    }
    if run := job.source:
        # The entry `step` is the optimizer's. A script's client state often has one of its own.
        root = run.load(rank_states(rank)) if rank and _keeps_rank_values(job) else run.root
        left_out = _DESCRIPTIONS | checkpoint.log.dropped.keys()
        values |= {key: value for key, value in root.items() if key not in left_out}
    for entry in checkpoint.of_kind(Kind.OTHER):
        if entry.name == SCHEDULER or (entry.name not in values and entry.name != STEP):
            values[entry.name] = _root(entry.content)
    if run is None or run.is_model_parallel or run.is_universal:
        values["universal_checkpoint_info"] = {"universal_checkpoint_version": 0.4}
    return values | {
        "dp_world_size": job.ranks,
        "mp_world_size": 1,
        "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1},
        "ds_config": job.config,
    }


def note_rank_values(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Say so if client state, which each rank of stage 3 saves for itself, is taken from one."""
    run = job.source
    if run is None or run.stage != 3 or run.ranks == 1 or _keeps_rank_values(job):
        return checkpoint
    known = _DESCRIPTIONS | _ENGINES_KEYS | checkpoint.log.dropped.keys()
    own = [str(key) for key in run.root if key not in known]
    note = f"Every rank gets the client state of rank 0: {some_of(own)}"
    return checkpoint.note(note) if own else checkpoint


def _keeps_rank_values(job: Job) -> bool:
    """Whether each rank has a model_states file in the source as in the result."""
    run = job.source
    if run is None or run.is_universal or run.is_model_parallel:
        return False
    return run.stage == job.stage == 3 and run.ranks == job.ranks


def scaler_state(job: Job) -> dict[str, Any]:
    """Give the keys in which ZeRO saves its loss scaler. Loading replaces the script's own."""
    saved = _saved_scaler(job)
    if isinstance(saved.get("loss_scaler"), Record):
        scaler = saved["loss_scaler"]
    elif "cur_scale" in saved or job.stage == 3 or job.template:
        fields = scaler_fields(job)
        name = "DynamicLossScaler" if fields["dynamic"] else "LossScaler"
        scaler = new(Global(_SCALERS, name), fields)
    else:
        return {}  # Stages 1 and 2 then keep the one that the script made.
    return {
        "loss_scaler": scaler,
        "dynamic_loss_scale": saved.get("dynamic_loss_scale", scaler.fields.get("dynamic", False)),
        "overflow": saved.get("overflow", False),
    }


def _saved_scaler(job: Job) -> Mapping[str, Any]:
    """Find the source's, or else that of a --like which has no config to tell its settings."""
    like = job.template if job.template and not job.template.config else None
    return next((run.saved for run in (job.source, like) if run and run.dtype == job.dtype), {})


def scaler_fields(job: Job) -> dict[str, Any]:
    """Describe the scaler that the job's config makes, at the point that the source had reached."""
    if job.dtype != FLOAT16:
        return {"cur_scale": 1.0, "dynamic": False}
    config = {
        k: v for k, v in as_dict(job.config.get("fp16")).items() if isinstance(v, int | float)
    }
    fields: dict[str, Any] = {"cur_scale": config.get("loss_scale"), "dynamic": False}
    saved = _saved_scaler(job)
    if not fields["cur_scale"] and saved.get("dynamic_loss_scale", True):
        fields = {
            "cur_scale": 2 ** min(config.get("initial_scale_power", 16), _LARGEST_POWER),
            "dynamic": True,
            "cur_iter": 0,
            "last_overflow_iter": -1,
            "scale_factor": 2.0,
            "scale_window": config.get("loss_scale_window", 1000),
            "min_scale": config.get("min_loss_scale", 1),
            "delayed_shift": config.get("hysteresis", 2),
            "cur_hysteresis": config.get("hysteresis", 2),
            "consecutive_hysteresis": config.get("consecutive_hysteresis", False),
            "raise_error_at_min_scale": True,
            "dtype": stand_in("torch", "float16"),
        }
    reached = saved["loss_scaler"].fields if isinstance(saved.get("loss_scaler"), Record) else saved
    kept = (*_PROGRESS, "scale_factor", "scale_window")
    return fields | {key: reached[key] for key in kept if key in reached and key in fields}


def clipping(job: Job) -> dict[str, Any]:
    """Give the limit that the script's run had. Where a file has none, the config's stays."""
    saved = job.template.saved if job.template else {}
    return {"clip_grad": saved["clip_grad"]} if "clip_grad" in saved else {}
