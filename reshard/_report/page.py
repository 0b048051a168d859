"""`inspect --html`: one page that needs nothing but itself."""

import json
from importlib.resources import files
from typing import Any

from reshard._core.graph import is_damaged
from reshard._core.text import escaped
from reshard._report.checkpoints import facts
from reshard._verify.inspection import Overview


def page(overview: Overview) -> bytes:
    """Render the page. Names reach it only as JSON, and the script shows them only as text."""
    data = json.dumps(_data(overview), separators=(",", ":")).replace("<", "\\u003c")
    html, style, script = (
        (files(__package__) / f"page.{end}").read_text("utf-8") for end in ("html", "css", "js")
    )
    html = html.replace("/*style*/", style).replace("/*script*/", script)
    return html.replace("/*data*/", data).encode()


def _data(overview: Overview) -> dict[str, Any]:
    # Renamed and repacked tensors have no shards of their own, so then it shows the source's.
    checkpoint = overview.opened if overview.checkpoint.log.origins else overview.checkpoint
    has_problems = bool(checkpoint.source.problems)
    names: dict[str, int] = {}
    cuts: dict[tuple[Any, ...], int] = {}
    tensors = []
    for entry in checkpoint.tensors():
        cut = []
        for box, file, rank, data, flat, replica in entry.shards:
            number, ends = names.setdefault(file, len(names)), flat and (flat.start, flat.stop)
            cut.append((*box, number, rank, ends, replica, has_problems and is_damaged(data)))
        tensor, number = entry.tensor, cuts.setdefault(tuple(cut), len(cuts))
        form = tensor.dtype.name, tensor.dtype.itemsize, tensor.shape
        is_lost = has_problems and is_damaged(tensor)
        tensors.append((escaped(entry.name), entry.kind, *form, number, is_lost))
    return {
        "title": escaped(checkpoint.folder),
        "facts": [(title, escaped(text)) for title, text in facts(overview)],
        "problems": [escaped(str(problem)) for problem in checkpoint.source.problems],
        "ranks": checkpoint.source.ranks,
        "files": list(map(escaped, names)),
        "cuts": list(cuts),
        "tensors": tensors,
    }
