"""`reshard delta`."""

from typing import Any

import click

from reshard._api import deltas
from reshard._cli import options
from reshard._cli.output import print_json, print_lines
from reshard._core.arguments import ENCODINGS
from reshard._core.reports import DeltaReport
from reshard._report.jobs import delta_lines


@click.group(short_help="Publish and apply only the bytes that changed.")
def delta() -> None:
    """Publish and apply the bytes that changed between two versions of a model.

    \b
    Example:
      reshard delta create model run/step-1010 stream
      reshard delta apply model stream /local/model
    """


@delta.command()
@click.argument("old", type=options.PATH)
@click.argument("new", type=options.PATH)
@click.argument("stream", type=options.PATH)
@options.word("--encoding", ENCODINGS, "How changes are stored. Default: xor.")
@options.from_format
@options.naming
@options.casting
@options.moving
@options.printing
def create(as_json: bool, **arguments: Any) -> None:
    """Add the next version to STREAM: what NEW changes in OLD, its newest version.

    The options that name and cast apply to NEW.

    \b
    Example:
      reshard delta create model run/step-1010 stream --dtype bf16
    """
    _show(deltas.create_delta(**arguments), True, as_json, arguments["quiet"])


@delta.command()
@click.argument("base", type=options.PATH)
@click.argument("stream", type=options.PATH)
@click.argument("local", type=options.PATH)
@options.count("--version", "0 is BASE. Default: the newest complete version.")
@options.moving
@options.printing
def apply(as_json: bool, **arguments: Any) -> None:
    """Bring LOCAL, a copy of BASE, to a version of STREAM. Many ranks may do so at once.

    \b
    Example:
      reshard delta apply model stream /local/model --version 12
    """
    _show(deltas.apply_delta(**arguments), False, as_json, arguments["quiet"])


def _show(report: DeltaReport, is_new: bool, as_json: bool, quiet: bool) -> None:
    if as_json:
        print_json(vars(report))
    elif not quiet:
        print_lines(delta_lines(report, is_new))
