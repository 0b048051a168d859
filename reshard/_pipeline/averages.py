"""`average`: each source is edited as `merge` would edit it, and their mean is written."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from reshard._core.arguments import PathLike
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.collector import collector_paused
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import UsageError, some_of
from reshard._core.facts import SourceInfo
from reshard._core.reports import Report
from reshard._edits.averaging import (
    average,
    parse_shares,
    require_alike,
    require_plain,
    rounded_once,
)
from reshard._edits.selection import require_tensors
from reshard._models.foreign_names import peft_names
from reshard._pipeline.destinations import refuse_foreign_suffix
from reshard._pipeline.goal import Job
from reshard._pipeline.request import Request
from reshard._pipeline.steps import cast_to_goal, finish_edits, name_weights
from reshard._pipeline.writing import plan_job, write_result
from reshard._storage import files
from reshard._storage.reader import Reader

_NO_PART_OF_THE_MODEL = ("_", "transformers_version", "dtype", "torch_dtype", "use_cache")
"""The starts of a config's keys that differ between saves of one model."""


def write_average(
    paths: Sequence[PathLike],
    dst: PathLike,
    weights: str | Sequence[float] | None,
    request: Request,
) -> Report:
    started, destination = time.perf_counter(), files.normalized(dst)
    if isinstance(paths, str | os.PathLike) or not (paths := list(paths)):
        raise UsageError("average takes a list of one or more sources.")
    if request.takes_state("model"):
        raise UsageError("A mean of weights has no optimizer state. Leave out --state.")
    shares = parse_shares(weights, len(paths))
    refuse_foreign_suffix(destination)
    with Reader() as reader:
        sources, chosen = _open_all(paths, request, reader)
        requests = request.for_each(sources)
        jobs = [
            plan_job(source, destination, own, reader, merging=True)
            for source, own in zip(sources, requests, strict=True)
        ]
        job = _with_all_sources(jobs, chosen)
        result = finish_edits(_average(sources, jobs, shares, chosen), job)
        request = request.known_by(sources=[source.path for source in sources], shares=shares)
        return write_result(result, job, destination, request, started)


def _open_all(
    paths: Sequence[PathLike], request: Request, reader: Reader
) -> tuple[list[Checkpoint], int]:
    """Open the sources, and choose the last with a config. That serves those which have none."""
    sources = [request.open(path, reader) for path in paths]
    # A config that was derived from a trainer's settings has no path, and says less than a file.
    quality = [(bool(own.config and own.config.path), bool(own.config)) for own in sources]
    chosen = max(range(len(sources)), key=lambda number: (quality[number], number))
    config = sources[chosen].config
    for number, source in enumerate(sources):
        if config and config.path and quality[number] < quality[chosen]:
            sources[number] = request.open(paths[number], reader, config.path)
        elif source.config is None:
            sources[number] = source.with_model(config=config)
    return sources, chosen


def _with_all_sources(jobs: Sequence[Job], chosen: int) -> Job:
    """Give the chosen job, which now guards the files and the configs of the others too."""
    job, others = jobs[chosen], list[SourceInfo]()
    for source in (own.source for own in jobs):
        others += source.source, *source.source.others
        if source.config and (path := source.config.path):
            others.append(SourceInfo(files.parent(path), {files.basename(path): 0}))
    return replace(job, source=job.source.with_source(others=tuple(others)))


@collector_paused()
def _average(
    sources: Sequence[Checkpoint], jobs: Sequence[Job], shares: Sequence[int], chosen: int
) -> Checkpoint:
    named = list(map(name_weights, jobs))
    job, result = jobs[chosen], named[chosen]
    # A folded adapter has the files of its base, but messages must tell the adapters apart.
    models = [replace(model, source=own.source) for model, own in zip(named, sources, strict=True)]
    for model in models:
        require_tensors(model, "model")
        require_plain(model)
    for model in models:
        require_alike(models[chosen], model)
    result = _with_logs(average(models, shares, result, job.are_equal), models)
    result = result.note(*_notes(models, shares, job)).warn(*_doubts(models, result))
    return rounded_once(result, cast_to_goal(result, job))


def _with_logs(result: Checkpoint, models: Sequence[Checkpoint]) -> Checkpoint:
    """Say once what there is to say of any source."""
    logs = [model.log for model in models]
    dropped = {name: why for log in logs for name, why in log.dropped.items()}
    log = result.log._replace(
        notes=tuple(dict.fromkeys(note for log in logs for note in log.notes)),
        warnings=tuple(dict.fromkeys(warning for log in logs for warning in log.warnings)),
        dropped={name: why for name, why in dropped.items() if name not in result.entries},
    )
    return replace(result, log=log)


def _notes(models: Sequence[Checkpoint], shares: Sequence[int], job: Job) -> list[str]:
    parts = (Fraction(share, sum(shares)) for share in shares)
    listed = (f"{part} of {model.path}" for part, model in zip(parts, models, strict=True))
    notes, last = [f"Averaging {some_of(listed, 8)}"], models[-1]
    weights = last.of_kind(Kind.WEIGHT)
    if taken := [weight.name for weight in weights if weight.tensor.dtype not in CASTABLE]:
        notes.append(f"Not averaged, but taken from {last.path}: {some_of(taken)}")
    is_mixed = any(
        model.entries[weight.name].tensor.dtype != weight.tensor.dtype
        for model in models
        for weight in weights
    )
    if is_mixed and job.goal.casting.dtype is None:
        notes.append("The sources differ in dtypes, so each mean has the widest. --dtype sets one")
    return notes


def _doubts(models: Sequence[Checkpoint], result: Checkpoint) -> list[str]:
    """Warn of sources whose mean is unlikely to be what the user meant."""
    doubts, places = [], [files.resolved(model.path) for model in models]
    if repeated := [m.path for n, m in enumerate(models) if places[n] in places[:n]]:
        doubts.append(f"{some_of(dict.fromkeys(repeated))} is among the sources more than once.")
    if peft_names(result) or result.model.adapter_config:
        doubts.append(
            "The mean of adapters' matrices is not the mean of their models. For that, fold each "
            "with --base or --lora fold."
        )
    for model in models:
        if settings := _other_settings(model, result):
            doubts.append(
                f"The config of {model.path} has {some_of(settings)}, unlike the one that the "
                "result gets."
            )
    return doubts


def _other_settings(model: Checkpoint, result: Checkpoint) -> list[str]:
    """List the settings that both configs state, and in which they differ."""
    one, other = (side.model.adapter_config or side.config for side in (model, result))
    if one is None or other is None or one.path is None:
        return []
    return [
        f"{key}={value}"
        for key, value in one.values.items()
        if not key.startswith(_NO_PART_OF_THE_MODEL) and not isinstance(value, dict | list)
        if other.values.get(key, value) != value
    ]
