"""Writing FlexCheckpoints and `.pdparams` files."""

from collections.abc import Mapping
from typing import Any

from reshard._containers.numpy_pickles import arrays_file
from reshard._containers.paddle_load import NAME_TABLE
from reshard._containers.pickles.inert import Tensor
from reshard._core import ops
from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.dtypes import DTYPES, needs_scale
from reshard._core.errors import ConversionError
from reshard._core.output import OutputFile
from reshard._formats.common.remarks import append_remarks
from reshard._formats.common.side_tensors import drop_other_values
from reshard._formats.common.trees import group_by_folder, tree_of
from reshard._formats.contract import Target, Written
from reshard._formats.paddle.index import Described, Piece, index_bytes
from reshard._formats.paddle.read import Origin
from reshard._layout.blocks import Layout, deal, holdings
from reshard._storage import files

_UNKNOWN_TO_PADDLE = {DTYPES[name] for name in ("uint16", "uint32", "uint64")}


def write(checkpoint: Checkpoint, target: Target) -> Written:
    keeps = target.keeps_containers(checkpoint)
    layout = target.layout
    if not keeps:
        checkpoint = drop_other_values(checkpoint, target.format, "Paddle's files")
    for entry in checkpoint.tensors():
        _check_dtype(entry, has_index=target.file is None)
    placed = checkpoint if keeps else checkpoint.unnested()
    origin = (target.like or checkpoint).native(Origin)
    names = origin.internal_names if origin else {}
    if target.file is not None:
        if layout.ranks > 1:
            raise ConversionError(f"One file cannot hold {layout.ranks} ranks. Name a folder.")
        tree = tree_of(placed.entries.values(), placed.nesting, target.reader)
        file = arrays_file(target.file, _with_name_table(tree, names), commits=True)
        return Written([append_remarks(file, target.remarks)], checkpoint)
    others = (entry.name for entry in placed.entries.values() if not entry.is_tensor)
    values = dict.fromkeys(others, "a FlexCheckpoint holds only tensors")
    checkpoint, placed = checkpoint.without(values), placed.without(values)
    if keeps:
        placed = placed.without(dict.fromkeys(_repeats_of_masters(placed), ""))
    outputs = [
        append_remarks(file, target.remarks) if file.commits else file
        for folder, entries in group_by_folder(placed).items()
        for file in _folder_files(folder, entries, placed.nesting, layout, names)
    ]
    return Written(outputs, checkpoint)


def _check_dtype(entry: Entry, has_index: bool) -> None:
    dtype = entry.tensor.dtype
    if dtype in _UNKNOWN_TO_PADDLE or (needs_scale(dtype) and not has_index):
        raise ConversionError(
            f"Paddle would load {entry.name} ({dtype}) from this file as another dtype. "
            "Write safetensors, or --exclude it."
        )


def _repeats_of_masters(checkpoint: Checkpoint) -> list[str]:
    """Name the weights that the source had only as masters, while those masters stay."""
    origin = checkpoint.native(Origin) or Origin()
    masters = {e.parameter for e in checkpoint.of_kind(Kind.OPTIMIZER) if e.slot == "w_0"}
    return [name for name in origin.only_masters if name in masters]


def _with_name_table(arrays: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Add the table of internal names if it lists every key. Paddle takes no partial one."""
    if arrays and all(key in names for key in arrays):
        return {**arrays, NAME_TABLE: {key: names[key] for key in arrays}}
    return arrays


def _folder_files(
    folder: str, entries: list[Entry], nesting: Nesting, layout: Layout, names: Mapping[str, str]
) -> list[OutputFile]:
    places = {entry.name: nesting.place_of(entry) for entry in entries}
    holders: dict[str, dict[Box, list[str]]] = {entry.name: {} for entry in entries}
    outputs = []
    by_rank = holdings(entries, layout) if layout.stores_replicas else deal(entries, layout)
    for rank, boxes in enumerate(by_rank):
        file, arrays = f"{rank}_0.distcp", {}
        for entry, box in boxes:
            if not box.volume and entry.tensor.box.volume:
                continue
            key = places[entry.name].key
            if key in arrays:
                raise ConversionError(
                    f"Rank {rank} would hold two blocks of {entry.name}, but a Paddle file has "
                    "room for one. Choose another layout."
                )
            arrays[key] = Tensor(ops.crop(entry.tensor, box), name=entry.name)
            holders[entry.name].setdefault(box, []).append(file)
        outputs.append(arrays_file(files.join(folder, file), _with_name_table(arrays, names)))
    described = []
    for entry in entries:
        key, path, _ = places[entry.name]
        pieces = [Piece(box, None, held) for box, held in sorted(holders[entry.name].items())]
        described.append(Described(key, path, entry.tensor.dtype, entry.tensor.shape, pieces))
    index = OutputFile(files.join(folder, "0.metadata"), index_bytes(described), commits=True)
    return [*outputs, index]
