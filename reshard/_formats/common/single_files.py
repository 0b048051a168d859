"""Reading a file that holds whole tensors, in any of the three containers."""

from typing import Any

from reshard._containers.pickles.inert import Record, Tensor
from reshard._containers.safetensors import is_safetensors, read_safetensors
from reshard._containers.torch_load import is_torch_file, load_torch
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.errors import CheckpointError
from reshard._core.spans import Window, start_of
from reshard._formats.common.headers import WithHeader
from reshard._formats.common.keys import classify
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.trees import flatten
from reshard._formats.contract import Source

WHOLE_TORCH_FILE = "model.pt"
"""The name that reshard gives a folder's one torch file."""


def first_bytes(source: Source) -> bytes:
    """Return the start of the file that SRC names, or nothing if SRC is a folder."""
    if source.file is None:
        return b""
    return start_of(source.reader.open(source.path(source.file)), 32)


def load_tree(window: Window) -> Any:
    """Load a file's content, with `Tensor` leaves."""
    from reshard._containers.paddle_load import load_saved

    start, file = start_of(window, 32), window.span.file
    if is_torch_file(start):
        return load_torch(window)
    if is_safetensors(start) or file.endswith(".safetensors"):
        tensors, header = read_safetensors(window)
        root = WithHeader((name, Tensor(view)) for name, view in tensors.items())
        root.header = header
        return root
    if start.startswith(b"\x80") and not file.endswith((".pt", ".pth", ".bin")):
        return load_saved(window).root
    return load_torch(window)


def entries_of(root: Any, file: str) -> list[Entry]:
    """Classify a file's content for a look at it. What is no container has no entries."""
    tree = dict(enumerate(root)) if isinstance(root, list | tuple) else root
    return classify(flatten(tree, file)[0])[0] if isinstance(tree, dict) else []


def read_tree_file(source_files: SourceFiles, file: str) -> Checkpoint:
    return tree_checkpoint(source_files, file, load_tree(source_files.index(file)))


def tree_checkpoint(source_files: SourceFiles, file: str, root: Any) -> Checkpoint:
    path = source_files.source.path(file)
    if isinstance(root, Record):
        raise CheckpointError(
            f"{path} holds a whole {root.origin} object, not a state dict. "
            "Save its state_dict() instead."
        )
    if not isinstance(root, dict | list | tuple):
        raise CheckpointError(f"{path} holds a single value, not a state dict.")
    items, empty = flatten(root if isinstance(root, dict) else dict(enumerate(root)), file)
    if not isinstance(root, dict):
        empty[()] = root[:0]
    entries, nesting = classify(items)
    nesting = nesting._replace(empty_containers=empty)
    header = root.header if isinstance(root, WithHeader) else None
    owns_folder = source_files.source.file is None
    return source_files.checkpoint(entries, nesting, owns_folder=owns_folder, header=header)
