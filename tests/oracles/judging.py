"""What the judges of whole frameworks share: ranks that are forked once the slow imports are done, and stand-in modules."""

import importlib.abc
import importlib.machinery
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from unittest.mock import MagicMock

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",
    HF_HUB_OFFLINE="1",
    DO_NOT_TRACK="1",
    RAY_USAGE_STATS_ENABLED="0",
)
FORK = multiprocessing.get_context("fork")


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Empty modules for packages that a framework imports, but that never touch a checkpoint. An installed one wins."""

    def __init__(self, *names):
        self.names = names
        sys.meta_path.append(self)

    def find_spec(self, name, *_):
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True)
            if any(f"{name}.".startswith(f"{own}.") for own in self.names)
            else None
        )

    def create_module(self, spec):
        return MagicMock(__version__="0", __path__=[])

    def exec_module(self, module):
        pass


def holds(name, ranks, function, *arguments):
    """Runs function(rank, ranks, store, *arguments) on each rank, and prints `ok NAME` or `FAIL NAME: the first error`."""
    errors = FORK.SimpleQueue()

    def main(rank, store):
        os.setpgrp()  # So that what a failed rank has started ends with it.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        try:
            function(rank, ranks, store, *arguments)
        except BaseException as error:
            traceback.print_exc()
            lines = [line for line in str(error).splitlines() if line.strip()] or [""]
            errors.put(
                f"{type(error).__name__}: {lines[-1] if 'Traceback' in str(error) else ' '.join(lines)}"[
                    :240
                ]
            )
            sys.exit(1)

    with tempfile.TemporaryDirectory() as scratch:
        running = [
            FORK.Process(target=main, args=(rank, f"file://{scratch}/store"))
            for rank in range(ranks)
        ]
        for process in running:
            process.start()
        while any(p.is_alive() for p in running) and not any(p.exitcode for p in running):
            multiprocessing.connection.wait([p.sentinel for p in running if p.is_alive()], 1)
        codes = [process.exitcode for process in running]
        for process in running:
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    error = (
        errors.get() if not errors.empty() else None if set(codes) == {0} else f"exit codes {codes}"
    )
    print(f"FAIL {name}: {error}" if error else f"ok {name}", flush=True)
    return not error
