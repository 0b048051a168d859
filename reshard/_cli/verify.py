"""`reshard verify`."""

from typing import Any

import click

from reshard._api import verification
from reshard._cli import options
from reshard._cli.output import print_json, print_lines
from reshard._report.jobs import verify_lines


@click.command(short_help="Check a checkpoint, or compare two.")
@click.argument("src", type=options.PATH)
@click.argument("other", type=options.PATH, required=False)
@options.path("--save", "FILE", "Write each tensor's digest, to compare with later as OTHER.")
@options.reading
@options.values
@options.moving
@options.flag("--overwrite", "Replace the file of --save.")
@options.printing
def verify(as_json: bool, **arguments: Any) -> int:
    """Check that a checkpoint is whole, and that it is the same model as OTHER.

    OTHER is a checkpoint of any format and layout, or a file from --save.

    \b
    Example:
      reshard verify run/step-1000 model
    """
    report = verification.verify(**arguments)
    if as_json:
        print_json(vars(report))
    elif not report.ok or not arguments["quiet"]:
        print_lines(verify_lines(report, arguments["other"]))
    return 0 if report.ok else 1
