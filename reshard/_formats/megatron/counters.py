"""Megatron-Bridge's train state: the step, and the samples that a run has consumed."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_load import load_torch
from reshard._containers.torch_save import torch_file
from reshard._core.dtypes import DTYPES
from reshard._core.errors import CheckpointError
from reshard._core.graph import View
from reshard._core.output import OutputFile, copied_file
from reshard._core.spans import Span
from reshard._formats.common.scalars import plain
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.plan import Plan
from reshard._formats.megatron.trainer_read import Trainer
from reshard._storage import files
from reshard._storage.reader import Reader

_SAMPLES = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
_PHASES = ("do_train", "do_valid", "do_test")
"""Older releases fail without these, though a job sets them itself."""
_CODES = {"int64": "<q", "float64": "<d", "bool": "<?"}


def saved_counters(plan: Plan) -> Trainer | None:
    """Return the source's trainer, if its counters are also those of the result."""
    trainer = plan.origin.trainer if plan.origin else None
    is_kept = plan.iteration is not None and trainer and trainer.has(trainer.layout.counters)
    return trainer if is_kept else None


def counter_files(
    plan: Plan, name: str, latest: str, folder: str, reader: Reader
) -> Iterator[OutputFile]:
    """Yield the counters in the step's folder, and the copy that names the step."""
    if (trainer := saved_counters(plan)) is None:
        yield torch_file(files.join(folder, name), _new_counters(plan))
        yield torch_file(latest, _new_counters(plan), commits=True)
        return
    own, beside = files.join(trainer.folder, name), files.join(files.parent(trainer.folder), latest)
    yield _copy(files.join(folder, name), own)
    is_same_step = _step_in(beside, reader) == plan.iteration
    yield _copy(latest, beside if is_same_step else own, commits=True)


def consumed_samples(plan: Plan) -> int | None:
    return plan.args.size(_SAMPLES[0]) if plan.iteration else None


def _new_counters(plan: Plan) -> dict[str, Tensor]:
    """Take what Megatron-LM recorded, and 0 for what no one did."""
    common = Args(plan.origin.common if plan.origin and plan.iteration else {})
    args = plan.args if plan.iteration else Args()
    operations = common.number("num_floating_point_operations_so_far") or 0
    return {
        "step": _scalar(plan.iteration or 0, "int64"),
        **{name: _scalar(args.size(name) or 0, "int64") for name in _SAMPLES},
        "floating_point_operations_so_far": _scalar(operations, "float64"),
        **{name: _scalar(False, "bool") for name in _PHASES},
    }


def _scalar(value: float, dtype: str) -> Tensor:
    return Tensor(View(DTYPES[dtype], (), Span.of(struct.pack(_CODES[dtype], value)), 0, ()))


def _step_in(path: str, reader: Reader) -> object:
    with suppress(CheckpointError):
        if files.file_size(path) and isinstance(saved := load_torch(reader.open(path)), dict):
            return plain(saved.get("step"), reader)
    return None


def _copy(name: str, path: str, commits: bool = False) -> OutputFile:
    return replace(copied_file(name, path, files.file_size(path) or 0), commits=commits)
