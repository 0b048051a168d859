"""Writing DCP folders."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from reshard._containers.torch_load import load_torch
from reshard._containers.torch_save import embedded_size, embedded_tensor, torch_file
from reshard._core import ops
from reshard._core.box import Box
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting, Place, Saved
from reshard._core.dtypes import DType
from reshard._core.output import Deferred, OutputFile, Payload
from reshard._core.spans import Span
from reshard._edits.adapters.names import as_peft_saves
from reshard._formats.common.remarks import append_remarks
from reshard._formats.common.trees import (
    TRAINER_NESTING,
    group_by_folder,
    nest_like_trainer,
    value_of,
)
from reshard._formats.contract import Target, Written
from reshard._formats.dcp import torchtitan
from reshard._formats.dcp.accelerate_forms import Forms, forms_to_write, in_containers, in_folders
from reshard._formats.dcp.adam_groups import with_decay_setting
from reshard._formats.dcp.index_writing import Chunks, IndexWriter
from reshard._formats.dcp.read import INDEX
from reshard._formats.dcp.whole_files import whole_files
from reshard._layout.blocks import Layout, choose_owners
from reshard._storage import files
from reshard._storage.reader import Reader


def write(checkpoint: Checkpoint, target: Target) -> Written:
    checkpoint = with_decay_setting(checkpoint, target.consumers)
    forms = forms_to_write(checkpoint, target)
    if forms.whole or forms.joint_index:
        return _write_for_accelerate(checkpoint, target, forms)
    keeps = target.keeps_containers(checkpoint) or torchtitan.is_asked_for(target)
    placed = checkpoint if keeps else nest_like_trainer(checkpoint)
    outputs = [
        append_remarks(file, target.remarks) if file.commits else file
        for folder, entries in group_by_folder(placed).items()
        for file in folder_files(folder, entries, placed.nesting, target.layout, target.reader)
    ]
    if not keeps and placed.nesting == TRAINER_NESTING:
        choice = "given" if target.consumers.releases else "default"
        checkpoint = checkpoint.with_traits(containers=_containers(placed), trainer_choice=choice)
    if forms.sharded:
        checkpoint = checkpoint.with_traits(state_dict_type=forms.trait)
    return Written(outputs, torchtitan.with_traits(checkpoint, placed, target))


def _write_for_accelerate(checkpoint: Checkpoint, target: Target, forms: Forms) -> Written:
    placed = in_containers(checkpoint, target)
    outputs = list(whole_files(placed, target)) if forms.whole else []
    if forms.sharded:
        keys: list[tuple[Place, Chunks]] = []
        for folder, entries in group_by_folder(in_folders(placed)).items():
            own = folder_files(
                folder, entries, placed.nesting, target.layout, target.reader, {}, keys
            )
            outputs += (append_remarks(f, target.remarks) if f.commits else f for f in own)
        outputs.append(append_remarks(_index_file("", keys, {}), target.remarks))
    result = replace(checkpoint, log=placed.log).with_entries(
        entry for entry in checkpoint.entries.values() if entry.name in placed.entries
    )
    has_adapter = any(as_peft_saves(name) != name for name in result.weight_shapes())
    if has_adapter and forms.whole and not target.keeps_containers(checkpoint):
        result = result.with_traits(adapter_names="live")
    return Written(outputs, result.with_traits(state_dict_type=forms.trait))


def _containers(placed: Checkpoint) -> str:
    """Spell the state dict that `dcp.load` fills, with a variable for each of its keys."""
    held = {Kind.WEIGHT: placed.nesting.weights, Kind.OPTIMIZER: placed.nesting.optimizer}
    keys = [path[0] for kind, path in held.items() if path and placed.of_kind(kind)]
    return "{" + ", ".join(f'"{key}": {key}_state' for key in keys) + "}"


def folder_files(
    folder: str,
    entries: Sequence[Entry],
    nesting: Nesting,
    layout: Layout,
    reader: Reader,
    attributes: Mapping[str, Any] | None = None,
    seen_from_above: list[tuple[Place, Chunks]] | None = None,
) -> list[OutputFile]:
    """Plan the data files and the index of one folder, where each entry has its place's key.

    `seen_from_above` receives the keys for an index in the folder above.
    """
    names = [f"__{rank}_0.distcp" for rank in range(layout.ranks)]
    chunks = _deal_chunks([entry for entry in entries if entry.is_tensor], layout, names)
    values = _Values(folder, names, reader)
    chunks |= {entry.name: values.add(entry) for entry in entries if not entry.is_tensor}

    @cache
    def payloads() -> dict[str, list[Payload]]:
        held: dict[str, list[Payload]] = {name: [] for name in names}
        for entry in entries:
            _, _, boxes, own_files, _ = chunks[entry.name]
            if entry.is_tensor:
                name, tensor = entry.name, entry.tensor
                for box, file in zip(boxes, own_files, strict=True):
                    held[file].append(embedded_tensor(name, ops.crop(tensor, box)))
            elif entry.name in values.payloads:
                held[own_files[0]].append(values.payloads[entry.name])
        return held

    def data_file(name: str) -> OutputFile:
        return OutputFile(files.join(folder, name), payloads=payloads()[name])

    outputs = [
        OutputFile(files.join(folder, name), deferred=Deferred(size, partial(data_file, name)))
        for name, size in _file_sizes(chunks.values(), names).items()
    ]
    keys = [(nesting.place_of(e), chunks[e.name]) for e in entries]
    if seen_from_above is not None:
        seen_from_above += _keys_within(folder, keys)
    return [*values.own_files, *outputs, _index_file(folder, keys, attributes or {})]


def _keys_within(folder: str, keys: Sequence[tuple[Place, Chunks]]) -> list[tuple[Place, Chunks]]:
    """Put the folder before each file's name. Keys that shared their chunks still do."""
    distinct = {id(own): own for _, own in keys}
    moved = {
        number: own._replace(files=[files.join(folder, name) for name in own.files])
        for number, own in distinct.items()
    }
    return [(place, moved[id(own)]) for place, own in keys]


def _index_file(
    folder: str, keys: Sequence[tuple[Place, Chunks]], attributes: Mapping[str, Any]
) -> OutputFile:
    index = IndexWriter(keys, attributes)
    blank = OutputFile(files.join(folder, INDEX), commits=True)
    later = Deferred(index.size, lambda: replace(blank, header=index.content()))
    return replace(blank, deferred=later)


def _deal_chunks(tensors: list[Entry], layout: Layout, names: list[str]) -> dict[str, Chunks]:
    alike: dict[tuple[int, DType], Chunks] = {}
    chunks = {}
    for entry, own in zip(tensors, choose_owners(tensors, layout), strict=True):
        dtype, shape = entry.tensor.dtype, entry.tensor.shape
        if (id(own), dtype) not in alike:
            sizes = [embedded_size(dtype, box.shape) for box in own.boxes]
            holders = [names[rank] for rank in own.ranks]
            alike[id(own), dtype] = Chunks(dtype, shape, own.boxes, holders, sizes)
        chunks[entry.name] = alike[id(own), dtype]
    return chunks


def _file_sizes(chunks: Collection[Chunks], names: Sequence[str]) -> dict[str, int]:
    sizes, repeats = dict.fromkeys(names, 0), Counter(map(id, chunks))
    for own in {id(own): own for own in chunks}.values():
        count = repeats[id(own)]
        for file, size in zip(own.files, own.sizes, strict=True):
            if file in sizes:
                sizes[file] += count * size
    return sizes


class _Values:
    """The entries that are no tensors."""

    def __init__(self, folder: str, rank_files: Sequence[str], reader: Reader) -> None:
        self._folder, self._rank_files, self._reader = folder, rank_files, reader
        self._laid_out: dict[int, OutputFile] = {}  # Megatron has one under thousands of keys.
        self.payloads: dict[str, Payload] = {}
        self.own_files: list[OutputFile] = []

    def add(self, entry: Entry) -> Chunks:
        content, file = entry.content, self._rank_files[0]
        if isinstance(content, Saved):
            window = self._reader.window(content.span)
            load_torch(window)  # Refuses a value that is damaged or would run code.
            span, file = window.span, self._rank_files[content.rank % len(self._rank_files)]
        else:
            if id(content) not in self._laid_out:
                self._laid_out[id(content)] = torch_file(entry.name, value_of(entry, self._reader))
            saved = self._laid_out[id(content)]
            if saved.payloads:  # The CRCs of the tensors in the value go in a file's footer.
                file = f"__0_{len(self.own_files) + 1}.distcp"
                self.own_files.append(replace(saved, name=files.join(self._folder, file)))
                return Chunks(None, (), [Box((), ())], [file], [saved.size])
            span = Span.of(saved.footer)
        self.payloads[entry.name] = Payload(entry.name, ops.raw_bytes(span))
        return Chunks(None, (), [Box((), ())], [file], [span.length])
