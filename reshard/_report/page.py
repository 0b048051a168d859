"""`inspect --html`: one page that needs nothing but itself."""

import json
from importlib.resources import files
from typing import Any

from reshard._core.graph import is_damaged
from reshard._core.printing import escaped
from reshard._report.checkpoints import facts
from reshard._verify.inspection import Overview


def page(overview: Overview) -> bytes:
    """Names reach the page only as JSON, and the script shows them only as text."""
    data = json.dumps(_data(overview), separators=(",", ":")).replace("<", "\\u003c")
    html, style, script = (
        (files(__package__) / f"page.{end}").read_text("utf-8") for end in ("html", "css", "js")
    )
    return (
        html.replace("/*style*/", style)
        .replace("/*script*/", script)
        .replace("/*data*/", data)
        .encode()
    )


def _data(overview: Overview) -> dict[str, Any]:
    """Renamed and repacked tensors have no shards of their own, so then it shows the source's."""
    checkpoint = overview.opened if overview.checkpoint.log.origins else overview.checkpoint
    has_problems = bool(checkpoint.source.problems)
    names: dict[str, int] = {}
    cuts: dict[tuple[Any, ...], int] = {}
    tensors = []
    for entry in checkpoint.tensors():
        cut = tuple(
            (
                *box,
                names.setdefault(file, len(names)),
                rank,
                flat and (flat.start, flat.stop),
                replica,
                has_problems and is_damaged(data),
            )
            for box, file, rank, data, flat, replica in entry.shards
        )
        tensor = entry.tensor
        number = cuts.setdefault(cut, len(cuts))
        tensors.append(
            (
                escaped(entry.name),
                entry.kind,
                tensor.dtype.name,
                tensor.dtype.itemsize,
                tensor.shape,
                number,
                has_problems and is_damaged(tensor),
            )
        )
    return {
        "title": escaped(checkpoint.folder),
        "facts": [(title, escaped(text)) for title, text in facts(overview)],
        "problems": [escaped(str(problem)) for problem in checkpoint.source.problems],
        "ranks": checkpoint.source.ranks,
        "files": list(map(escaped, names)),
        "cuts": list(cuts),
        "tensors": tensors,
    }
