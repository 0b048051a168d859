"""Reading torch_dist: a DCP folder in which layers and experts are axes of the tensors."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from reshard._containers.torch_load import load_torch
from reshard._core import ops
from reshard._core.box import Box, Shape, is_shape, replaced
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Saved, Tree
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE, DType
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError
from reshard._core.graph import Damaged, Node
from reshard._core.optimizer import MASTER
from reshard._core.shards import Shard, assemble
from reshard._formats.common.keys import Item
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.dcp.read import INDEX, FolderReader, count_ranks
from reshard._formats.megatron import fsdp
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.detection import (
    BACKENDS,
    COMMON,
    backend_of,
)
from reshard._formats.megatron.exported import with_exported_weights
from reshard._formats.megatron.hybrids import stages_in
from reshard._formats.megatron.keys import Key, parse
from reshard._formats.megatron.local_norms import name_norms_for_dist
from reshard._formats.megatron.origin import (
    KeyStyle,
    Origin,
    common_entries,
    is_empty_state,
    make_checkpoint,
    refuse_old_order,
)
from reshard._formats.megatron.split_keys import fused_in
from reshard._formats.megatron.trainers import (
    TrainerLayout,
    layout_of_folder,
    saved_parts,
)
from reshard._storage import files

TRUE_SHAPE = "nd_reformulated_orig_global_shape"
REMAINDER = "master_remainder"
"""The slot in which a precision-aware optimizer keeps the bits that a bfloat16 weight lacks."""

_COMMON_INSIDE = "common_state/shard_0_1"
OPTIMIZER_KEY = Regex(r"(chained_\d+\.)?optimizer\.")
_NAMED_STATE = Regex(r"(?:chained_\d+\.)?optimizer\.state\.([^.]+)\.(.+)")
_WRAPPERS = Regex(r"((?:module\.|model\.)*)(?:language_model\.)?(embedding|decoder|output_layer)\.")
_MOST_STACKED = 1_000_000


class _Unassembled(SourceFiles):
    """Leaves tensors in shards, to be joined once unstacked. Flat buckets may have gaps."""

    def tensor(self, key: str, dtype: DType, shape: Shape, shards: Sequence[Shard]) -> Node:
        return Damaged(dtype, shape, f"{key} has gaps between its stored parts.")


class _Stored(NamedTuple):
    dtype: DType
    shape: Shape
    shards: Sequence[Shard]


_Tensors = dict[tuple[str, str | None], _Stored]
"""Each tensor by its weight's name and its slot."""


def read(source: Source) -> Checkpoint:
    source = replace(source, file=None)
    layout = layout_of_folder(source)
    backends = {part: backend_of(source.child(part)) for part in saved_parts(source, layout)}
    if others := [backend for backend in backends.values() if backend not in (None, "torch_dist")]:
        raise CheckpointError(
            f"{source.folder} was saved with Megatron's {others[0]} backend, which reshard does "
            "not read. Have Megatron-LM save it again with --ckpt-convert-format torch_dist."
        )
    marked = {part: backend is not None for part, backend in backends.items()}
    checkpoint = _DistReader(_Unassembled(source), marked, layout).checkpoint()
    return with_exported_weights(checkpoint, source)


class _DistReader:
    """Reads one or several folders as one. `marked` says of each whether it names its backend."""

    def __init__(
        self, source_files: SourceFiles, marked: Mapping[str, bool], layout: TrainerLayout | None
    ) -> None:
        self._source_files, self._source = source_files, source_files.source
        self._marked, self._layout = marked, layout
        self._items: dict[str, Item] = {}
        self._true_shapes: dict[Any, Any] = {}
        self._common: dict[Any, Any] = {}
        self._others: list[Entry] = []
        self._is_fsdp = False
        for part in marked:
            folder = FolderReader(source_files, part)
            self._items |= _readable(folder.items(), source_files)
            if isinstance(true_shapes := folder.attributes.get("mcore_data"), dict):
                self._true_shapes |= true_shapes
            self._common |= self._read_common(part)
        if self._is_fsdp:
            self._items, self._common, own = fsdp.as_dist(self._items, self._load_value)
            self._others += map(_own_value, own)
        if layout and layout.lists_optimizer:
            match self._common.get("optimizer"):
                case [dict() as only]:
                    self._common["optimizer"] = only
        wrapped = [found[1] for key in self._items if (found := _WRAPPERS.match(key))]
        self._style = KeyStyle(prefix=min(wrapped, key=len, default=""))
        self._is_empty: dict[tuple[str, int], bool] = {}

    def checkpoint(self) -> Checkpoint:
        common = self._common
        refuse_old_order(common, self._source.folder)
        tensors: _Tensors = {}
        others = self._others
        empty_states = []
        for key, item in self._items.items():
            state = _NAMED_STATE.fullmatch(key)
            if isinstance(item.content, Node) and (state or not OPTIMIZER_KEY.match(key)):
                slot, model_key = state.groups() if state else (None, key)
                tensors |= self._split_stack(item, item.content, slot, model_key)
            elif OPTIMIZER_KEY.match(key):
                others.append(_unnamed_state(item))
            elif "._extra_state/" in key and self._holds_nothing(item):
                empty_states.append(key)
            else:
                others.append(Entry(key, Kind.OTHER, item.content, place=item.place))
        split = [name[:-2] for name, _ in tensors if name.endswith("_w")]
        self._join_halves(tensors)
        self._join_parts(tensors)
        entries = [*self._entries(tensors), *others]
        args = Args.within(common)
        style = self._style._replace(empty_states=empty_states)
        unnamed = self._why_unnamed(others)
        layout = args.mesh, args.expert_tp, style, stages_in(args)
        origin = Origin(common, args, *layout, why_unnamed=unnamed, is_fsdp=self._is_fsdp)
        names = {entry.name for entry in entries}
        entries += [entry for entry in common_entries(common) if entry.name not in names]
        ranks = count_ranks(self._source_files)
        checkpoint = make_checkpoint(self._source_files, entries, origin, ranks)
        if self._is_fsdp:
            fsdp.require_readable(checkpoint, checkpoint.native(Origin) or origin, split)
            return replace(name_norms_for_dist(checkpoint), log=checkpoint.log)
        return self._with_backends(checkpoint)

    def _with_backends(self, checkpoint: Checkpoint) -> Checkpoint:
        for part, is_marked in self._marked.items():
            if is_marked:
                self._source_files.index(files.join(part, BACKENDS))
            else:
                path = self._source.path(part, BACKENDS)
                checkpoint = checkpoint.warn(
                    f"{path} is missing or damaged. Only Megatron needs it."
                )
        return checkpoint

    def _read_common(self, part: str) -> Mapping[Any, Any]:
        inside = self._items.pop(_COMMON_INSIDE, None)
        has_file = COMMON in self._source.child(part).listing
        if inside is not None and not has_file:
            common = self._load_object(inside)
        elif has_file or self._marked[part]:
            common = self._source_files.parsed(files.join(part, COMMON), load_torch)
        elif fsdp.is_fsdp(self._items):
            self._is_fsdp, common = True, {}
        else:
            raise CheckpointError(
                f"{self._source.folder} has no {BACKENDS}, so it is in Megatron's torch_dcp "
                "format, which reshard does not convert. Have Megatron-LM save it as torch_dist, "
                "or pass --from dcp for the tensors as they are stored."
            )
        return common if isinstance(common, dict) else {}

    def _load_object(self, item: Item) -> Any:
        """Load a pickled object, which Megatron saves as a list of one."""
        return only_item(self._load_value(item))

    def _load_value(self, item: Item) -> Any:
        if not isinstance(item.content, Saved):
            return None
        try:
            return load_torch(self._source.reader.window(item.content.span))
        except CheckpointError as error:
            self._source_files.damage(item.content.span.file, error.problem, item.place.key)
            return None

    def _holds_nothing(self, item: Item) -> bool:
        """Whether an `_extra_state` is empty. Only one is read for each module and length."""
        if not isinstance(item.content, Saved):
            return True
        kind = parse(item.place.key.partition("/")[0]).rest, item.content.span.length
        if kind not in self._is_empty:
            self._is_empty[kind] = is_empty_state(self._load_object(item))
        return self._is_empty[kind]

    def _split_stack(self, item: Item, tensor: Node, slot: str | None, model_key: str) -> _Tensors:
        """Split a stored tensor into its layers and experts, and note how its key is spelled."""
        stored = _Stored(tensor.dtype, tensor.shape, item.shards)
        if slot is not None:
            if item.place.key.startswith("chained_"):
                self._style = self._style._replace(is_chained=True)
            stored = self._unflatten(item.place.key, stored, model_key)
        if slot in ("param", "fp32_param"):
            self._style = self._style._replace(master=slot)
            slot = MASTER if tensor.dtype in CASTABLE else REMAINDER
        key = parse(model_key.removeprefix(self._style.prefix))
        if key.block and key.layer is None:
            stacked = self._style.stacked_blocks | {key.block}
            self._style = self._style._replace(stacked_blocks=stacked)
        if key.expert is not None:
            self._style = self._style._replace(stacks_experts=False)
        parts = _unstack(key, stored, f"{self._source.path(INDEX)}: {item.place.key}")
        return {(name, slot): part for name, part in parts}

    def _unflatten(self, key: str, stored: _Stored, model_key: str) -> _Stored:
        """Give flattened state its shape: it is a grid of equal blocks, each one a last axis."""
        about = self._true_shapes.get(key)
        shape = about.get(TRUE_SHAPE) if isinstance(about, dict) else None
        if shape is None:
            return stored
        if not _is_flattened_form(stored, shape):
            raise CheckpointError(
                f"{self._source.path(INDEX)} is damaged: {key} is stored as {list(stored.shape)}, "
                f"which is no flattened form of {model_key}."
            )
        self._style = self._style._replace(is_flattened=True)
        block = tuple(size // pieces for size, pieces in zip(shape, stored.shape[:-1], strict=True))
        shards = []
        for shard in stored.shards:
            corner = tuple(at * size for at, size in zip(shard.box.offset, block, strict=False))
            data = ops.reshape(shard.data, shard.box.shape[-1:])
            flat = range(shard.box.offset[-1], shard.box.stop[-1])
            shards.append(shard._replace(box=Box(corner, block), data=data, flat=flat))
        return _Stored(stored.dtype, tuple(shape), shards)

    def _join_halves(self, tensors: _Tensors) -> None:
        """Join gate and up, which `singleton_local_shards` stores as `_w` and `_v`."""
        for name, slot in [pair for pair in tensors if re.search(r"linear_fc1\.\w+_w$", pair[0])]:
            other = f"{name[:-2]}_v"
            gate, up = tensors[name, slot], tensors.get((other, slot))
            if up is None or gate[:2] != up[:2] or not gate.shape:
                self._source_files.damage(name, f"{name} has no {other} of its shape beside it.")
                continue
            del tensors[name, slot], tensors[other, slot]
            tensors[name[:-2], slot] = _end_to_end([gate, up])
            self._style = self._style._replace(stacks_experts=False)

    def _join_parts(self, tensors: _Tensors) -> None:
        """Join the parts of each mixer's fused tensors."""
        shapes = {name: stored.shape for (name, _), stored in tensors.items() if stored.shape}
        slots = {slot for _, slot in tensors}
        for (name, keys), slot in itertools.product(list(fused_in(shapes)), slots):
            parts = [tensors[key, slot] for key in keys if (key, slot) in tensors]
            is_alike = len({(part.dtype, part.shape[1:]) for part in parts}) == 1
            if is_alike and [part.shape for part in parts] == [shapes[key] for key in keys]:
                tensors[name, slot] = _end_to_end([tensors.pop((key, slot)) for key in keys])
            elif parts:
                whole = name if slot is None else f"{name}.{slot}"
                self._source_files.damage(whole, f"The parts of {whole} are incomplete or unlike.")

    def _entries(self, tensors: _Tensors) -> Iterator[Entry]:
        for parameter, slot in sorted(tensors, key=lambda pair: _order(*pair)):
            dtype, shape, shards = tensors[parameter, slot]
            name = parameter if slot is None else f"{parameter}.{slot}"
            tensor = SourceFiles.tensor(self._source_files, name, dtype, shape, shards)
            if slot is None:
                yield Entry(name, Kind.WEIGHT, tensor, shards)
            else:
                yield Entry(name, Kind.OPTIMIZER, tensor, shards, None, parameter, slot)

    def _why_unnamed(self, others: Iterable[Entry]) -> str | None:
        if not any(entry.kind is Kind.OPTIMIZER for entry in others):
            return None
        return (
            f"The optimizer state in {self._source.folder} is flat buffers that record no "
            f"parameter names, so they serve only the weights and layout that saved them. "
            f"{WEIGHTS_ALONE}"
        )


def only_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _end_to_end(parts: Sequence[_Stored]) -> _Stored:
    """Join tensors by rows."""
    first, rows, shards = parts[0], 0, list[Shard]()
    for part in parts:
        down = replaced((0,) * len(first.shape), 0, rows)
        shards += (shard._replace(box=shard.box.shifted(down)) for shard in part.shards)
        rows += part.shape[0]
    return _Stored(first.dtype, replaced(first.shape, 0, rows), shards)


def _is_flattened_form(stored: _Stored, shape: Any) -> bool:
    grid = stored.shape[:-1]
    return (
        is_shape(shape)
        and len(shape) == len(grid)
        and 0 < prod(shape) == prod(stored.shape)
        and not any(size % pieces for size, pieces in zip(shape, grid, strict=True))
        and all(s.box.shape[:-1] == (1,) * len(grid) for s in stored.shards)
        and all(len(s.box.offset) == len(stored.shape) for s in stored.shards)
    )


def _order(name: str, slot: str | None) -> tuple[Any, ...]:
    key = parse(name)
    section = 1 if key.block else 2
    if "embedding." in name:
        section = 0
    return slot is not None, section, key.block, key.layer or 0, key.expert or 0, name, slot or ""


def _unnamed_state(item: Item) -> Entry:
    parameter, _, slot = item.place.key.rpartition(".")
    key, shards = item.place.key, item.shards
    return Entry(key, Kind.OPTIMIZER, _whole(item), shards, item.place, parameter, slot)


def _own_value(item: Item) -> Entry:
    return Entry(item.place.key, Kind.OTHER, _whole(item), item.shards, item.place)


def _whole(item: Item) -> Node | Saved | Tree:
    """Join a tensor's shards, unless they leave gaps."""
    place, content, shards = item
    if isinstance(content, Node):
        with suppress(CheckpointError):
            return assemble(place.key, content.dtype, content.shape, shards)
    return content


def _unstack(key: Key, stored: _Stored, where: str) -> Iterator[tuple[str, _Stored]]:
    axes = ["layer"] if key.block and key.layer is None else []
    if key.experts and key.expert is None:
        axes.append("expert")
    if not axes:
        yield key.to_name(), stored
        return
    depth, whole = len(axes), Box.whole(stored.shape)
    counts = stored.shape[:depth]
    fits = all(whole.contains(shard.box) for shard in stored.shards)
    if len(counts) < depth or not 0 < prod(counts) <= _MOST_STACKED or not fits:
        raise CheckpointError(
            f"{where} has the shape {list(stored.shape)}, which is no stack of {axes[-1]}s "
            "that holds its chunks. The index is damaged."
        )
    shards: dict[Shape, list[Shard]] = {at: [] for at in itertools.product(*map(range, counts))}
    for shard in stored.shards:
        for at, part in _slabs(shard, depth):
            shards[at].append(part)
    for at, parts in shards.items():
        numbers: dict[str, Any] = dict(zip(axes, at, strict=True))
        yield key._replace(**numbers).to_name(), _Stored(stored.dtype, stored.shape[depth:], parts)


def _slabs(shard: Shard, depth: int) -> Iterator[tuple[Shape, Shard]]:
    """Yield the shard's part of each layer or expert. Megatron's own chunks lie in one."""
    offset, shape = shard.box
    inner = Box(offset[depth:], shape[depth:])
    for index, at in enumerate(itertools.product(*map(range, offset[:depth], shard.box.stop))):
        if shard.flat is None:
            rows = ops.reshape(shard.data, (prod(shape[:depth]), *inner.shape))
            yield at, shard._replace(box=inner, data=ops.select(rows, index))
            continue
        first = index * inner.volume
        start, stop = max(shard.flat.start, first), min(shard.flat.stop, first + inner.volume)
        if start < stop:
            data = ops.narrow(shard.data, 0, start - shard.flat.start, stop - start)
            yield at, shard._replace(box=inner, data=data, flat=range(start - first, stop - first))


def _readable(items: Iterable[Item], source_files: SourceFiles) -> dict[str, Item]:
    """Return the items by key, less the unreadable tensors, which count as weights."""
    found = {item.place.key: item for item in items}
    trees = {key: item.content.root for key, item in found.items() if type(item.content) is Tree}
    for key in source_files.note_unreadable(trees):
        del found[key]
    return found
