"""Writing FlexCheckpoints and `.pdparams` files."""

from collections.abc import Mapping
from dataclasses import replace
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
from reshard._formats.paddle import trainer
from reshard._formats.paddle.detection import MASTERS_FOLDER, STATE_FOLDER, WEIGHTS_FOLDER
from reshard._formats.paddle.index import USUAL_MODULE, Described, Piece, index_bytes
from reshard._formats.paddle.origin import MASTER_SLOT, Form, form_for, is_for_trainer, origin_of
from reshard._formats.paddle.read import FIRST_INDEX
from reshard._formats.paddle.unified_write import unified_files
from reshard._layout.blocks import Layout, deal, holdings
from reshard._optimizer.checks import require_named
from reshard._storage import files

_UNKNOWN_TO_PADDLE = {DTYPES[name] for name in ("uint16", "uint32", "uint64")}


def write(checkpoint: Checkpoint, target: Target) -> Written:
    form, keeps = form_for(checkpoint, target), target.keeps_containers(checkpoint)
    if form is Form.UNIFIED and not _fits_unified(checkpoint, target):
        form = Form.FLAT
    _require_usable_state(checkpoint, form)
    if not keeps:
        checkpoint = drop_other_values(checkpoint, target.format, "Paddle's files")
    for entry in checkpoint.tensors():
        _check_dtype(entry, has_index=target.file is None)
    checkpoint = checkpoint.with_traits(paddle_form=form)
    if target.file is not None:
        return Written([_single_file(checkpoint, target, target.file)], checkpoint)
    others = (entry.name for entry in checkpoint.entries.values() if not entry.is_tensor)
    checkpoint = checkpoint.without(dict.fromkeys(others, "a FlexCheckpoint holds only tensors"))
    outputs: list[OutputFile] = []
    if form is not Form.FLAT:
        checkpoint, outputs = trainer.with_side_files(checkpoint, target)
        checkpoint = trainer.with_trainer_traits(checkpoint, target, form)
    if form is Form.UNIFIED and (unified := origin_of(target.like or checkpoint).unified):
        return Written([*outputs, *unified_files(checkpoint, unified, target)], checkpoint)
    module = origin_of(target.like).index_module or USUAL_MODULE
    module = target.consumers.choose("index_module", module)
    checkpoint = checkpoint.with_traits(index_module=module)
    outputs += _flex_files(checkpoint, target, form, module)
    if form is Form.FOLDERS and _wants_flat_copy(checkpoint, target):
        copied = (file for file in outputs if files.parent(file.name) == WEIGHTS_FOLDER)
        outputs += [replace(file, name=files.basename(file.name)) for file in copied]
        checkpoint = checkpoint.with_traits(flat_copy=True)
    return Written(outputs, checkpoint)


def _fits_unified(checkpoint: Checkpoint, target: Target) -> bool:
    """Whether there are weights, in a packing of which it is known how the Trainer stores it."""
    model = checkpoint.model
    is_known = target.like is not None or model.given_naming in (None, model.usual_naming)
    return is_known and bool(checkpoint.of_kind(Kind.WEIGHT))


def _wants_flat_copy(checkpoint: Checkpoint, target: Target) -> bool:
    """With nothing to resume, a script loads the folder itself into its model."""
    is_asked = is_for_trainer(target) or origin_of(target.like or checkpoint).has_flat_copy
    return is_asked and not checkpoint.of_kind(Kind.OPTIMIZER)


def _require_usable_state(checkpoint: Checkpoint, form: Form) -> None:
    is_placed_anew = form is Form.FOLDERS and origin_of(checkpoint).form is not form
    if checkpoint.source.why_unnamed or is_placed_anew:
        require_named(checkpoint, checkpoint, "be given to the PaddleFormers Trainer")


def _single_file(checkpoint: Checkpoint, target: Target, name: str) -> OutputFile:
    if target.layout.ranks > 1:
        raise ConversionError(f"One file cannot hold {target.layout.ranks} ranks. Name a folder.")
    placed = checkpoint if target.keeps_containers(checkpoint) else checkpoint.unnested()
    tree = tree_of(placed.entries.values(), placed.nesting, target.reader)
    names = origin_of(target.like or checkpoint).internal_names
    file = arrays_file(name, _with_name_table(tree, names), commits=True)
    return append_remarks(file, target.remarks)


def _flex_files(
    checkpoint: Checkpoint, target: Target, form: Form, module: str
) -> list[OutputFile]:
    """Lay out one FlexCheckpoint, or the Trainer's three."""
    keeps = target.keeps_containers(checkpoint)
    placed = checkpoint if keeps else checkpoint.unnested()
    if keeps:
        placed = placed.without(dict.fromkeys(_repeats_of_masters(placed), ""))
    folders: dict[str, list[Entry]] = {}
    if form is Form.FOLDERS:
        placed = trainer.in_folders(placed, keeps)
        # The Trainer wants an index in each. The weights' comes last, and completes the folder.
        folders = {STATE_FOLDER: [], MASTERS_FOLDER: []}
        folders |= {WEIGHTS_FOLDER: []} if checkpoint.of_kind(Kind.WEIGHT) else {}
    names = origin_of(target.like or checkpoint).internal_names
    outputs = []
    for folder, entries in (folders | group_by_folder(placed)).items():
        data, keys = _folder_files(folder, entries, placed.nesting, target.layout, names)
        index = OutputFile(files.join(folder, FIRST_INDEX), index_bytes(keys, module), commits=True)
        outputs += [*data, append_remarks(index, target.remarks)]
    return outputs


def _check_dtype(entry: Entry, has_index: bool) -> None:
    dtype = entry.tensor.dtype
    if dtype in _UNKNOWN_TO_PADDLE or (needs_scale(dtype) and not has_index):
        raise ConversionError(
            f"Paddle would load {entry.name} ({dtype}) from this file as another dtype. "
            "Write safetensors, or --exclude it."
        )


def _repeats_of_masters(checkpoint: Checkpoint) -> list[str]:
    """Name the weights that the source had only as masters, while those masters stay."""
    masters = {e.parameter for e in checkpoint.of_kind(Kind.OPTIMIZER) if e.slot == MASTER_SLOT}
    return [name for name in origin_of(checkpoint).only_masters if name in masters]


def _with_name_table(arrays: Any, names: Mapping[str, str]) -> Any:
    """Add the table of internal names if it lists every key. Paddle takes no partial one."""
    if isinstance(arrays, dict) and arrays and all(key in names for key in arrays):
        return {**arrays, NAME_TABLE: {key: names[key] for key in arrays}}
    return arrays


def _folder_files(
    folder: str, entries: list[Entry], nesting: Nesting, layout: Layout, names: Mapping[str, str]
) -> tuple[list[OutputFile], list[Described]]:
    """Lay out a FlexCheckpoint's data files, and describe them for its index."""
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
    return outputs, described
