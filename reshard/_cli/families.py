"""`reshard families`."""

import click

from reshard._cli import options
from reshard._cli.output import print_json, print_lines
from reshard._report.tables import table

_HEADINGS = ("Family", "model_type", "Layouts", "Namings")


@click.command(short_help="List the known models, with their layouts and namings.")
@options.family
@options.as_json
def families(family: tuple[str, ...], as_json: bool) -> None:
    """List the known models, with the layouts and namings of each.

    The files of --family are checked, and listed first.

    \b
    Example:
      reshard families --family my_model.toml
    """
    from reshard._models.abilities import known_families  # Other commands start sooner without.
    from reshard._models.own_families import read_own_families

    known = known_families(read_own_families(family))
    if as_json:
        print_json({"families": [own._asdict() for own in known]})
        return
    rows = [
        (own.title, *map(", ".join, (own.model_types, own.layouts, own.namings))) for own in known
    ]
    print_lines(table([_HEADINGS, *rows]))
    print_lines(["--fsdp takes any model. --family FILE describes one that is not here."])
