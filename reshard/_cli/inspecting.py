"""What `reshard inspect` prints and writes."""

from collections.abc import Mapping
from typing import Any

from reshard._cli.output import print_json, print_lines
from reshard._core.collector import leave_to_exit
from reshard._core.errors import DestinationError, UsageError
from reshard._pipeline.request import Request
from reshard._report.checkpoints import checkpoint_json, checkpoint_lines, stream_json, stream_lines
from reshard._report.tensors import only_tensor, sources_json, tensor_lines
from reshard._storage import files
from reshard._storage.reader import Reader
from reshard._verify.inspection import Overview, StreamOverview, overview_of, stream_overview


def show(
    src: str, tensor: str | None, html: str | None, as_json: bool, arguments: Mapping[str, Any]
) -> int:
    """Print what `src` is, and return the exit status."""
    with Reader() as reader:
        request = Request({**arguments, "names": arguments["names"] or "keep"})
        if (stream := stream_overview(src, reader)) is not None:
            if tensor or html:
                raise UsageError(f"{src} is a delta stream, which has no shards to draw.")
            return _show_stream(stream, as_json, request.settings.quiet)
        overview = overview_of(src, request, reader)
        leave_to_exit(overview)
        problems = overview.checkpoint.source.problems
        if html is not None:
            _write_page(overview, files.normalized(html))
        if tensor is not None:
            _show_tensor(only_tensor(overview, tensor), tensor, as_json, reader)
        elif as_json:
            print_json(checkpoint_json(overview))
        elif problems or not request.settings.quiet:
            print_lines(checkpoint_lines(overview))
            if html:
                print_lines([f"Wrote {html}"])
    return 1 if problems else 0


def _show_stream(stream: StreamOverview, as_json: bool, quiet: bool) -> int:
    if as_json:
        print_json(stream_json(stream))
    elif stream.problems or not quiet:
        print_lines(stream_lines(stream))
    return 1 if stream.problems else 0


def _show_tensor(overview: Overview, name: str, as_json: bool, reader: Reader) -> None:
    if as_json:
        print_json(checkpoint_json(overview) | {"sources": sources_json(overview, name, reader)})
    else:
        print_lines(tensor_lines(overview, name, reader))


def _write_page(overview: Overview, path: str) -> None:
    from reshard._report.page import page
    from reshard._storage.writing import replace_file

    is_named_so = path.endswith((".html", ".htm"))
    is_page = is_named_so or files.small_content(path, 9) in (b"", b"<!doctype")
    if files.is_folder(path) or not is_page:
        raise DestinationError(f"--html {path} would replace something that is no page.")
    replace_file(path, page(overview))
