"""`average`: each source is edited as `merge` would edit it, and their mean is written."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from reshard._core.arguments import PathLike
from reshard._core.checkpoint import Checkpoint
from reshard._core.collector import collector_paused
from reshard._core.errors import DestinationError, UsageError, some_of
from reshard._core.facts import SourceInfo
from reshard._core.reports import Report
from reshard._edits.averaging import (
    average,
    parse_shares,
    require_alike,
    require_plain,
)
from reshard._edits.selection import require_tensors
from reshard._models.foreign_names import without_wrappers
from reshard._pipeline.average_advice import doubts_of, notes_on, way_to_same_names
from reshard._pipeline.destinations import refuse_foreign_suffix
from reshard._pipeline.goal import Job
from reshard._pipeline.request import Request
from reshard._pipeline.steps import cast_to_goal, finish_edits, name_weights
from reshard._pipeline.writing import plan_job, write_result
from reshard._storage import files
from reshard._storage.reader import Reader

_IF_DST_WAS_FORGOTTEN = (
    "The last path is DST, so if it is a source, add one. Otherwise pass --overwrite."
)


def write_average(
    paths: Sequence[PathLike],
    dst: PathLike,
    weights: str | Sequence[float] | None,
    request: Request,
) -> Report:
    started, destination = time.perf_counter(), files.normalized(dst)
    if isinstance(paths, str) or not isinstance(paths, Iterable) or not (paths := list(paths)):
        raise UsageError("average takes a list of one or more sources.")
    if request.takes_state("model"):
        raise UsageError("A mean of weights has no optimizer state. Leave out --state.")
    shares = parse_shares(weights, len(paths))
    refuse_foreign_suffix(destination)
    if not request.settings.overwrite:
        _refuse_forgotten_destination(paths, destination)
    with Reader() as reader:
        sources, chosen = _open_all(paths, request, reader)
        jobs = [
            plan_job(source, destination, own, reader, merging=True)
            for source, own in zip(sources, request.for_each(sources, reader), strict=True)
        ]
        folded = (n for n, own in enumerate(jobs) if own.source.model.tuned_files is not None)
        chosen = max([chosen, *folded])  # An adapter has gained the config of --base.
        job = _with_all_sources(jobs, chosen)
        result = finish_edits(_average(sources, jobs, shares, chosen), job)
        request = request.known_by(sources=[source.path for source in sources], shares=shares)
        try:
            return write_result(result, job, destination, request, started)
        except DestinationError as error:
            if not error.problem.hint:  # Only what --overwrite would lift has one.
                raise
            raise DestinationError(error.problem.text, hint=_IF_DST_WAS_FORGOTTEN) from None


def _refuse_forgotten_destination(paths: Sequence[PathLike], destination: str) -> None:
    """Catch a step whose checkpoint is in a subfolder: the result would fit in beside that."""
    if not (names := set(files.names_in(destination))):
        return
    for path in map(files.normalized, paths):
        is_same = files.resolved(path) == files.resolved(destination)
        if not is_same and set(files.names_in(path)) == names:
            raise DestinationError(
                f"{destination} already holds the same names as {path} ({some_of(sorted(names))}).",
                hint=_IF_DST_WAS_FORGOTTEN,
            )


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
    return job._replace(source=job.source.with_source(others=tuple(others)), is_mean=len(jobs) > 1)


@collector_paused()
def _average(
    sources: Sequence[Checkpoint], jobs: Sequence[Job], shares: Sequence[int], chosen: int
) -> Checkpoint:
    named, job = _equally_wrapped(list(map(name_weights, jobs))), jobs[chosen]
    # A folded adapter has the files of its base, but messages must tell the adapters apart.
    models = [replace(model, source=own.source) for model, own in zip(named, sources, strict=True)]
    for model in models:
        require_tensors(model, "model")
        require_plain(model)
    for model in models:
        require_alike(models[chosen], model, way_to_same_names(models[chosen], model))
    result = average(models, shares, named[chosen], job.are_equal, partial(cast_to_goal, job=job))
    result = _with_logs(result, models).note(*notes_on(models, shares, job))
    return result.warn(*doubts_of(models, result))


def _equally_wrapped(models: list[Checkpoint]) -> list[Checkpoint]:
    """Take off a prefix such as DDP's if only some have it. With a config, it is gone already."""
    if all(model.weight_shapes().keys() == models[0].weight_shapes().keys() for model in models):
        return models
    bare = list(map(without_wrappers, models))
    return [
        own if own is model else own.note(f"Removed a wrapper's prefix from {model.path}")
        for own, model in zip(bare, models, strict=True)
    ]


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
