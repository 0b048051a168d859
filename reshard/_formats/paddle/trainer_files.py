"""The small files of the PaddleFormers Trainer: its state, its schedule and its arguments."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from reshard._containers.json_files import json_bytes, read_object
from reshard._containers.pickles.emit import Emitter, new
from reshard._containers.pickles.inert import Global, Record
from reshard._containers.pickles.load import PickleOptions, load
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError
from reshard._core.output import OutputFile
from reshard._formats.common.scalars import is_step, plain
from reshard._formats.paddle.detection import ARGUMENTS, SCHEDULER
from reshard._layout.mesh import Mesh
from reshard._storage import files
from reshard._storage.reader import Reader

JSON_STATE, PICKLED_STATE = "trainer_state.json", "trainer_state.bin"
_META = "model_meta.json"

_STATE_CLASS = Global("paddleformers.trainer.trainer_callback", "TrainerState")
_PROGRESS = ("epoch", "best_metric", "best_model_checkpoint")
"""What a resumed run keeps of the state, beside the step and the log."""
_SIZE_NAMES = {
    "tp": ("tensor_model_parallel_size", "tensor_parallel_degree", "mp_degree"),
    "pp": ("pipeline_model_parallel_size", "pipeline_parallel_degree", "pp_degree"),
    "vpp": ("virtual_pipeline_model_parallel_size", "virtual_pp_degree"),
    "ep": ("expert_model_parallel_size", "expert_parallel_degree", "ep_degree"),
    "fsdp": ("sharding_parallel_size", "sharding_parallel_degree", "sharding_degree"),
}


def beside(checkpoint: Checkpoint, name: str) -> str | None:
    """Give the path of a file in the checkpoint's folder, if it is there."""
    path = files.join(checkpoint.folder, name)
    return path if checkpoint.source.owns_folder and files.file_size(path) else None


def read_state(checkpoint: Checkpoint, reader: Reader) -> dict[str, Any]:
    """Read the Trainer's state. It is empty unless it has a sound `global_step`."""
    path = beside(checkpoint, JSON_STATE)
    state = read_object(path, reader) if path else {}
    if not state and (saved := _object_in(checkpoint, PICKLED_STATE, reader)):
        state = saved.fields
    step = state.get("global_step")
    return state if type(step) is int and is_step(step) else {}


def read_step(checkpoint: Checkpoint, reader: Reader) -> int | None:
    return read_state(checkpoint, reader).get("global_step")


def read_arguments(checkpoint: Checkpoint, reader: Reader) -> dict[str, float]:
    """Read the numbers among the Trainer's arguments. They are only hints."""
    saved = _object_in(checkpoint, ARGUMENTS, reader)
    fields = saved.fields if saved else {}
    return {key: value for key, value in fields.items() if type(value) in (int, float)}


def read_rate(checkpoint: Checkpoint, reader: Reader) -> float | None:
    """Read the learning rate of the next step. None also if the schedule has run down to 0."""
    saved = _loaded(checkpoint, SCHEDULER, reader)
    rate = plain(saved.get("last_lr"), reader) if isinstance(saved, dict) else None
    return rate if type(rate) is float and rate > 0 else None


def recorded_mesh(checkpoint: Checkpoint, reader: Reader) -> Mesh | None:
    arguments = read_arguments(checkpoint, reader)
    sizes = {
        axis: max(int(arguments[name]), 1)  # -1 stands for none.
        for axis, names in _SIZE_NAMES.items()
        for name in names
        if name in arguments
    }
    return Mesh(**sizes) if sizes else None


def scheduler_file(step: int, rate: float) -> OutputFile:
    """The next step takes `rate`. From then on, the job's own schedule sets it."""
    return OutputFile(SCHEDULER, pickle.dumps({"last_epoch": step, "last_lr": rate}, protocol=2))


def state_files(step: int, saved: Mapping[str, Any], reader: Reader) -> list[OutputFile]:
    """Give the state in both forms, with the progress and the log of `saved`."""
    log = saved.get("log_history")
    lines = [line for line in log if isinstance(line, dict)] if isinstance(log, list) else []
    state = {
        **_plain_values({key: saved[key] for key in _PROGRESS if key in saved}, reader),
        "global_step": step,
        "log_history": [_plain_values(line, reader) for line in lines],
    }
    pickled = _pickled(new(_STATE_CLASS, state))
    return [OutputFile(JSON_STATE, json_bytes(state)), OutputFile(PICKLED_STATE, pickled)]


def files_with_sizes(source: Checkpoint, mesh: Mesh, reader: Reader) -> Iterator[OutputFile]:
    """Yield those of the source's files that record other parallel sizes, with these."""
    saved = _object_in(source, ARGUMENTS, reader)
    if saved and isinstance(saved.state, dict) and _set_sizes(saved.state, mesh):
        yield OutputFile(ARGUMENTS, _pickled(saved))
    if path := beside(source, _META):
        meta = read_object(path, reader)
        if isinstance(sizes := meta.get("parallel_config"), dict) and _set_sizes(sizes, mesh):
            yield OutputFile(_META, json_bytes(meta))


def _set_sizes(settings: dict[str, Any], mesh: Mesh) -> bool:
    """Return whether any of them changed."""
    changes = {
        name: size
        for axis, size in mesh._asdict().items()
        for name in _SIZE_NAMES[axis]
        if type(settings.get(name)) is int and max(settings[name], 1) != size
    }
    settings.update(changes)
    return bool(changes)


def _object_in(checkpoint: Checkpoint, name: str, reader: Reader) -> Record | None:
    saved = _loaded(checkpoint, name, reader)
    return saved if isinstance(saved, Record) else None


def _loaded(checkpoint: Checkpoint, name: str, reader: Reader) -> Any:
    if path := beside(checkpoint, name):
        with suppress(CheckpointError):
            return load(reader.open(path), PickleOptions())[0]
    return None


def _plain_values(values: Mapping[Any, Any], reader: Reader) -> dict[str, Any]:
    numbers = {str(key): plain(value, reader) for key, value in values.items()}
    return {k: v for k, v in numbers.items() if isinstance(v, int | float | str | None)}


def _pickled(value: Record) -> bytes:
    emitter = Emitter(protocol=2)  # With protocol 4, it would pass for a model that reshard wrote.
    emitter.value(value)
    return emitter.finish()
