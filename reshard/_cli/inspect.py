"""`reshard inspect`."""

from typing import Any

import click

from reshard._cli import options


@click.command(short_help="Show what a checkpoint is, and what is wrong with it.")
@click.argument("src", type=options.PATH)
@click.option(
    "--tensor", metavar="NAME", help="Draw this tensor's shards, and say where its bytes lie."
)
@options.path("--html", "FILE", "Also write a page to look at in a browser.")
@options.reading
@options.printing
def inspect(src: str, tensor: str | None, html: str | None, as_json: bool, **arguments: Any) -> int:
    """Show what a checkpoint is, how it is cut, and what is wrong with it.

    \b
    Example:
      reshard inspect run/step-1000 --tensor lm_head.weight
    """
    from reshard._cli.inspecting import show  # Other commands do without its many imports.

    return show(src, tensor, html, as_json, arguments)
