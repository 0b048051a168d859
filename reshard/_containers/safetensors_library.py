"""Asking the safetensors library whether it opens a file, since it is what will load it.

To open one, the library maps it, parses the header and checks that against the file's length. It
reads no tensor, so this takes no memory beyond the header's, and needs no framework.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reshard._containers.safetensors import LIBRARY_HEADER_LIMIT, read_safetensors
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError, some_of
from reshard._core.sizes import MIB
from reshard._core.spans import Span, Window
from reshard._storage import files
from reshard._storage.reader import Reader

_COPIED_AT_ONCE = 4 * MIB


class Verdict(NamedTuple):
    refusals: list[str]
    warnings: list[str]
    """About files that the library was unable to judge."""


def open_with_library(paths: Iterable[tuple[str, str]]) -> Verdict:
    """Open each file whose name is that of a safetensors file. `paths` has names with paths."""
    chosen = [(name, path) for name, path in paths if name.endswith(".safetensors")]
    if not chosen:
        return Verdict([], [])
    import safetensors

    library = f"safetensors {safetensors.__version__}"
    refusals, unjudged = [], dict[str, list[str]]()
    with Reader() as reader:
        for name, path in chosen:
            window = reader.window(Span(path, 0, files.file_size(path) or 0))
            try:
                with _on_disk(window) as local, safetensors.safe_open(local, "numpy"):
                    continue
            except (OSError, MemoryError) as error:  # It is too large for `ulimit -v`, for one.
                unjudged.setdefault(str(error), []).append(name)
            except safetensors.SafetensorError as error:
                if lacking := sorted(dtype.name for dtype in _dtypes(window) if _lacks(dtype)):
                    why = f"it lacks {some_of(lacking)}. Loading needs a newer release"
                    unjudged.setdefault(why, []).append(name)
                else:
                    refusals.append(f"{library} refuses {name}: {error!s:.300}.")
    warnings = [f"{library} could not open {some_of(n)}: {why}." for why, n in unjudged.items()]
    return Verdict(refusals, warnings)


@contextmanager
def _on_disk(window: Window) -> Iterator[str]:
    """Yield the file's path. For an object, that of its header followed by a hole."""
    path, size = window.span.file, window.span.length
    if not files.is_url(path):
        yield path
        return
    import tempfile

    header_size = int.from_bytes(window.read(0, min(size, 8)), "little")
    end = min(size, 8 + header_size if header_size <= LIBRARY_HEADER_LIMIT else 8)
    with tempfile.NamedTemporaryFile(prefix="reshard-") as copy:
        for start in range(0, end, _COPIED_AT_ONCE):
            copy.write(window.read(start, min(_COPIED_AT_ONCE, end - start)))
        copy.truncate(size)
        yield copy.name


def _dtypes(window: Window) -> set[DType]:
    try:
        return {view.dtype for view in read_safetensors(window).tensors.values()}
    except CheckpointError:
        return set()


def _lacks(dtype: DType) -> bool:
    """Whether the library refuses even an empty tensor of this type."""
    import safetensors

    empty = {"dtype": dtype.safetensors, "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps({"empty": empty}).encode()
    content = len(header).to_bytes(8, "little") + header
    try:
        safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError:
        return True
    return False
