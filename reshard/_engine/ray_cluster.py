"""--engine ray: groups of output files as Ray tasks. Ray retries those of a lost worker."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

from reshard._core.collector import collector_paused
from reshard._core.errors import DestinationError, Error, UsageError
from reshard._core.grouping import groups_reaching
from reshard._core.sizes import GIB
from reshard._engine.assignments import Assignment
from reshard._engine.journal import records_in
from reshard._engine.threads import Advance
from reshard._storage import files
from reshard._storage.reader import Reader

_TASKS_FOR_EACH_CORE = 4
_LARGEST_GROUP = 16 * GIB
_RETRIES = 5
_THREADS = 2


class Cluster:
    def __init__(self, ray: Any, reader: Reader) -> None:
        self._ray, self._reader = ray, reader
        self.bytes_read = 0

    def produce(self, assignment: Assignment, advance: Advance) -> None:
        ray = self._ray
        task = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(_run)
        cores = max(int(ray.cluster_resources().get("CPU", 1)), 1)
        known = ray.put((self._reader.sources.seen, self._reader.sources.sampled_content()))
        parts = map(assignment.part, _groups(assignment, cores))
        pending = [task.remote(part, os.getcwd(), known) for part in parts]
        try:
            while pending:
                [ready], pending = ray.wait(pending)
                if isinstance(outcome := ray.get(ready), Error):
                    raise outcome
                self.bytes_read += outcome[0]
                advance(outcome[1])
        except ray.exceptions.RayError as cause:
            reason = str(cause).strip().splitlines()[-1]
            raise DestinationError(
                f"A Ray task failed: {reason} Run this again to finish."
            ) from cause
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)
            if pending:
                ray.wait(pending, num_returns=len(pending), timeout=30)


@contextmanager
def ray_cluster(reader: Reader) -> Iterator[Cluster]:
    """Use the cluster that this process has joined, the one at RAY_ADDRESS, or a local one."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    defaults = {"RAY_USAGE_STATS_ENABLED": "0"}
    if address == "local":  # On any system, this keeps the cluster on the loopback address.
        defaults["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield from _joined(address, reader)
    finally:
        for name in added:
            os.environ.pop(name, None)


def _joined(address: str, reader: Reader) -> Iterator[Cluster]:
    try:
        import ray
    except ImportError as cause:
        raise UsageError("--engine ray needs Ray: pip install 'reshard[ray]'") from cause
    if ray.is_initialized():
        yield Cluster(ray, reader)
        return
    with redirect_stdout(sys.stderr):  # Ray prints news of lost nodes, which would spoil --json.
        _connect(ray, address)
        try:
            yield Cluster(ray, reader)
        finally:
            ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    from unittest.mock import patch

    settings = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address != "local":
            ray.init(address, **settings)
            return
        # Ray's API server asks the clouds' metadata services where it runs, whatever is turned off.
        with patch("ray._private.node.Node.start_api_server", create=True):
            ray.init(address, include_dashboard=False, object_store_memory=GIB // 4, **settings)
    except (OSError, RuntimeError, ValueError) as cause:
        raise DestinationError(f"Cannot join the Ray cluster at {address}: {cause}") from cause


def _groups(assignment: Assignment, cores: int) -> Iterator[list[int]]:
    """Group neighbouring files, which are often cut from the same tensors and so read together."""
    records = records_in(assignment.journal)
    is_settled = not assignment.settings.verify and not any(record.unchecked for record in records)
    done = assignment.done(records) if is_settled else set()
    sizes = {number: size for number, size in assignment.sizes.items() if number not in done}
    size = min(sum(sizes.values()) / (_TASKS_FOR_EACH_CORE * cores), _LARGEST_GROUP)
    return groups_reaching(size, sizes, sizes.__getitem__)


def _run(
    assignment: Assignment, folder: str, source: tuple[Mapping[str, files.Info], str]
) -> tuple[int, int] | Error:
    """Produce files in a Ray worker, and return the bytes read and written."""
    from reshard._engine.production import produce

    counts: list[int] = []
    seen, samples = source
    journal, settings = assignment.journal, assignment.settings
    try:
        if not all(os.path.isabs(path) or files.is_url(path) for path in (*seen, journal)):
            with files.explained("work in", folder, DestinationError):
                os.chdir(folder)
        if not files.is_url(journal) and not files.is_folder(journal):
            raise DestinationError(f"A Ray worker does not see {journal}. All must share DST.")
        with Reader() as reader, collector_paused():
            _require_same_source(reader, seen, samples)
            if not (settings.workers or reader.is_remote or assignment.is_sequential):
                assignment = assignment._replace(settings=settings._replace(workers=_THREADS))
            produce(assignment, reader, counts.append)
            return reader.bytes_read, sum(counts)
    except Error as error:
        return error


def _require_same_source(reader: Reader, seen: Mapping[str, files.Info], samples: str) -> None:
    """Compare by what is alike on all machines, since each may have its own mount or copy."""
    reader.sources.seen |= {path: found for path, found in seen.items() if files.is_url(path)}
    has_sizes = all(files.is_url(p) or reader.size_of(p) == found.size for p, found in seen.items())
    if not has_sizes or reader.sources.sampled_content() != samples:
        raise DestinationError(
            "A Ray worker sees other files under the source's names, or none. All must share SRC."
        )
