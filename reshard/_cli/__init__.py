"""The `reshard` command."""

import errno
import io
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

import click

from reshard._cli.commands import Commands
from reshard._cli.memory import require_room_for_numpy, reserve_sparingly, why_out_of_memory
from reshard._cli.output import red
from reshard._core.allocator import share_freed_buffers_between_threads
from reshard._core.collector import stop_collecting
from reshard._core.errors import Error, RuleError, UsageError
from reshard._core.log import warnings_printed
from reshard._core.text import escaped
from reshard._core.version import VERSION
from reshard._storage.remote.connections import silence_clients
from reshard._storage.remote.outages import stop_waiting

_FAILED, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130


@click.group(
    commands=Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="reshard")
def cli() -> None:
    """Merge, convert and inspect sharded training checkpoints, offline.

    \b
    Example:
      reshard inspect run/step-1000
      reshard merge run/step-1000 model
      reshard convert run/step-1000 step-1000-on-8 --fsdp 8
    """
    require_room_for_numpy()


def main() -> NoReturn:
    stop_collecting()
    silence_clients()
    reserve_sparingly()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As stderr is by default.
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Carry out one command, and return the exit status."""
    if any("://" in argument for argument in arguments):
        share_freed_buffers_between_threads()
    try:
        with warnings_printed():
            return int(cli.main(arguments, "reshard", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get("RESHARD_DEBUG") == "1":
            raise
        lines = error.args if isinstance(error, RuleError) else [_message(error)]
        click.echo(red("error:") + " " + "\n".join(map(escaped, lines)), err=True)
        return _WRONG_USAGE if isinstance(error, UsageError) else _FAILED


def _message(error: Exception) -> str:
    if why := why_out_of_memory(error):
        return why
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return "The output cannot be printed: its disk is full."
    return f"reshard itself failed ({error!r}). RESHARD_DEBUG=1 shows where, for a bug report."


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    stop_waiting()
    raise KeyboardInterrupt
