"""The scheduler's state, which lies in scheduler.pt or within DeepSpeed's files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from reshard._containers.torch_load import load_torch
from reshard._core.checkpoint import Checkpoint, Tree
from reshard._core.errors import CheckpointError
from reshard._core.optimizer import Group
from reshard._formats.hf_trainer.runs import SCHEDULER, holds, run_of
from reshard._storage.reader import Reader

IN_DEEPSPEED = "lr_scheduler"
"""The value of DeepSpeed's that holds it, if its config names the optimizer or the scheduler."""
POSITION, DEEPSPEEDS_POSITION = "last_epoch", "last_batch_iteration"
_OF_EACH_GROUP = {"base_lrs": "initial_lr", "_last_lr": "lr", "lr_lambdas": "", "min_lrs": ""}


class Schedule(NamedTuple):
    state: dict[str, Any]
    """The scheduler's state dict. It is empty if none was saved."""
    peak_rate: float | None = None
    damage: str = ""
    """Why its file cannot be read."""

    @property
    def is_deepspeeds(self) -> bool:
        """Whether it is one of DeepSpeed's own classes, which record little but their step."""
        return DEEPSPEEDS_POSITION in self.state and POSITION not in self.state


def value_in(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    content = checkpoint.entries[name].content if name in checkpoint.entries else None
    return content.root if isinstance(content, Tree) and isinstance(content.root, dict) else {}


def deepspeed_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return value_in(checkpoint, "ds_config")


def saved_schedule(source: Checkpoint, reader: Reader) -> Schedule:
    run = run_of(source, reader)
    if run is None:
        return Schedule({})
    state, damage = value_in(source, IN_DEEPSPEED), ""
    if holds(run, SCHEDULER):
        try:
            state = _load_state(run.path(SCHEDULER), reader)
        except CheckpointError as error:
            damage = str(error)
    config = deepspeed_config(source)
    rates = (_setting(config, "scheduler", "warmup_max_lr"), _setting(config, "optimizer", "lr"))
    return Schedule(state, next((r for r in rates if type(r) in (int, float)), None), damage)


def _load_state(path: str, reader: Reader) -> dict[str, Any]:
    state = load_torch(reader.open(path))
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} is not the state dict of a scheduler.")
    return state


def _setting(config: Any, section: str, name: str) -> Any:
    for key in (section, "params", name):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def state_for(schedule: Schedule, groups: Sequence[Group], step: int) -> dict[str, Any]:
    """Give the state of a torch scheduler over `groups`: the saved one, or a LambdaLR at `step`.

    The latter has no `base_lrs`, so that the script's own stay.
    """
    state = dict(schedule.state)
    if not state or schedule.is_deepspeeds:
        if type(last := state.get(DEEPSPEEDS_POSITION)) is int:
            step = last + 1
        state = {POSITION: step, "_step_count": step + 1, "lr_lambdas": [None]}
        state["_last_lr"] = [group.settings["lr"] for group in groups]
    for key, setting in _OF_EACH_GROUP.items():
        old = state.get(key)
        if isinstance(old, list) and old and len(old) != len(groups):
            state[key] = [group.settings.get(setting, old[0]) for group in groups]
    return state
