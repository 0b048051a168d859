"""`reshard inspect`."""

from typing import Any

import click

from reshard._cli import options
from reshard._cli.output import print_json, print_lines
from reshard._core.collector import leave_to_exit
from reshard._core.errors import DestinationError, UsageError
from reshard._pipeline.request import Request
from reshard._report.checkpoints import checkpoint_json, checkpoint_lines, stream_json, stream_lines
from reshard._report.tensors import only_tensor, sources_json, tensor_lines
from reshard._storage import files
from reshard._storage.reader import Reader
from reshard._verify.inspection import Overview, overview_of, stream_overview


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
    request = Request({**arguments, "names": arguments["names"] or "keep"})
    with Reader() as reader:
        if (stream := stream_overview(src, reader)) is not None:
            if tensor or html:
                raise UsageError(f"{src} is a delta stream, which has no shards to draw.")
            if as_json:
                print_json(stream_json(stream))
            elif stream.problems or not request.settings.quiet:
                print_lines(stream_lines(stream))
            return 1 if stream.problems else 0
        overview = overview_of(src, request, reader)
        leave_to_exit(overview)
        problems = overview.checkpoint.source.problems
        if html is not None:
            _write_page(overview, files.normalized(html))
        if tensor is not None:
            overview = only_tensor(overview, tensor)
        if as_json:
            sources = {} if tensor is None else {"sources": sources_json(overview, tensor, reader)}
            print_json(checkpoint_json(overview) | sources)
        elif tensor is not None:
            print_lines(tensor_lines(overview, tensor, reader))
        elif problems or not request.settings.quiet:
            print_lines([*checkpoint_lines(overview), *[f"Wrote {html}"] * bool(html)])
    return 1 if problems else 0


def _write_page(overview: Overview, path: str) -> None:
    from reshard._report.page import page
    from reshard._storage.writing import replace_file

    is_page = path.endswith((".html", ".htm")) or files.small_content(path, 9) in (
        b"",
        b"<!doctype",
    )
    if files.is_folder(path) or not is_page:
        raise DestinationError(f"--html {path} would replace something that is no page.")
    replace_file(path, page(overview))
