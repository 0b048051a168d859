"""accelerate's FULL_STATE_DICT: what its two DCP folders would hold, in two `torch.save` files."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from reshard._containers.pickles.inert import Record
from reshard._containers.special_tensors import is_special
from reshard._containers.torch_load import load_torch
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._core.output import OutputFile
from reshard._core.spans import Window
from reshard._edits.adapters.settings import ADAPTER_WEIGHTS
from reshard._formats.common.keys import Item, classify
from reshard._formats.common.remarks import append_remarks
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.trees import flatten, rebuild, value_of
from reshard._formats.contract import Target

WHOLE_MODEL, WHOLE_OPTIMIZER = "pytorch_model_fsdp.bin", "optimizer.bin"
_FILES = {"model": WHOLE_MODEL, "optimizer": WHOLE_OPTIMIZER}


def load_optimizer(window: Window) -> dict[str, Any]:
    root = load_torch(window)
    if not isinstance(root, dict) or not isinstance(root.get("state"), dict):
        raise CheckpointError(f"{window.span.file} is not the state dict of a torch optimizer.")
    slots = (own.values() for own in root["state"].values() if isinstance(own, dict))
    if any(map(is_special, chain.from_iterable(slots))):
        raise CheckpointError(
            f"{window.span.file} holds no plain tensors: older releases of accelerate saved only "
            f"the first rank's part, and some optimizers quantize their state. {WEIGHTS_ALONE}"
        )
    return root


def items_under(container: str, root: Any, file: str) -> list[Item]:
    return flatten({container: root}, file)[0]


def read_whole(source_files: SourceFiles) -> Checkpoint:
    """Read them under the containers that the DCP folders have."""
    source, model = source_files.source, load_torch(source_files.index(WHOLE_MODEL))
    if not isinstance(model, dict):
        raise CheckpointError(f"{source.path(WHOLE_MODEL)} holds no state dict.")
    if any(isinstance(value, Record) and ".lora_" in str(name) for name, value in model.items()):
        raise CheckpointError(
            f"{source.path(WHOLE_MODEL)} has only the first rank's part of the adapter, as older "
            f"releases of accelerate saved it. Pass {source.path(ADAPTER_WEIGHTS)}, which is whole."
        )
    items = items_under("model", model, WHOLE_MODEL)
    if WHOLE_OPTIMIZER in source.listing:
        state = source_files.parsed(WHOLE_OPTIMIZER, load_optimizer)
        items += items_under("optimizer", state, WHOLE_OPTIMIZER) if state else []
    entries, nesting = classify(items)
    return source_files.checkpoint(entries, nesting, writer="accelerate")


def whole_files(placed: Checkpoint, target: Target) -> Iterator[OutputFile]:
    """Plan the files for entries that lie in those containers."""
    from reshard._containers.torch_save import torch_file

    for container, name in _FILES.items():
        entries = {
            path[1:]: entry
            for entry in placed.entries.values()
            if (path := placed.nesting.place_of(entry).path or ())[:1] == (container,)
        }
        if entries:
            root = rebuild(((path, value_of(e, target.reader)) for path, e in entries.items()), {})
            file = torch_file(name, root, commits=name == WHOLE_MODEL)
            yield append_remarks(file, target.remarks) if file.commits else file
