"""The way into the `reshard` command, and out of its process."""

import atexit
import os
import sys
import threading
from contextlib import suppress

from reshard._core.collector import stop_collecting


def main() -> None:
    stop_collecting()  # Before the imports, in which collections would take 3 ms and free nothing.
    from reshard import _cli

    try:
        _cli.main()
    except SystemExit as end:
        is_debugged = os.environ.get("RESHARD_DEBUG") == "1"
        if end.code == 0 and threading.active_count() == 1 and not is_debugged:
            _exit_without_teardown()
        raise


def _exit_without_teardown() -> None:
    """Do what Python does at exit, but for taking each module apart. Returns if output fails."""
    atexit._run_exitfuncs()
    with suppress(OSError, ValueError):
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
