"""The FSDP of XLA and of fairscale: flat shards, with metadata that names what is in them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Record, Tensor, checked_shape
from reshard._containers.torch_load import dtype_named, load_torch
from reshard._core import ops
from reshard._core.box import Box, Shape, row_major_strides
from reshard._core.checkpoint import Checkpoint, Entry, KeyPath, Kind, Nesting, Tree, dotted
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import CheckpointError, some_of
from reshard._core.graph import Damaged, Node, View
from reshard._core.shards import Shard, sole_shard
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.trees import flatten
from reshard._formats.ranks.contents import shard_metadata_in
from reshard._formats.ranks.names import STEP, is_optimizers

_WRAPPERS = ("_fsdp_wrapped_module", "_fpw_module")
_ONLY_MASTER = " If there are no others, save again with xm.save(..., master_only=False)."


class _Saved(NamedTuple):
    """One rank's file."""

    file: str
    root: dict[Any, Any]
    metadata: dict[str, Any]
    container: Any
    """The key of the model's state dict."""

    @property
    def tensors(self) -> dict[str, Node]:
        held = self.root[self.container].items()
        return {key: value.node for key, value in held if isinstance(value, Tensor)}


class _Buffer(NamedTuple):
    """A sharded tensor, which holds these parameters end to end, and then padding."""

    key: str
    shapes: Mapping[str, Shape]
    is_each_ranks_own: bool = False


def read_flat_shards(source_files: SourceFiles, names: Sequence[str]) -> Checkpoint:
    ranks = _in_rank_order([_load(source_files, name) for name in names], source_files)
    try:
        weights = _weights(ranks, source_files)
    except (AttributeError, LookupError, TypeError, ValueError) as cause:
        path = source_files.source.path(ranks[0].file)
        raise CheckpointError(
            f"The shard metadata of {path} does not fit the rank files: {cause!r}. They may come "
            "from different saves."
        ) from cause
    first = ranks[0]
    values, state = _values(first)
    _compare_steps(ranks, values, source_files)
    checkpoint = source_files.checkpoint(
        [*weights, *values, *state],
        Nesting((first.container,)),
        ranks=len(ranks),
        layout=f"fsdp={len(ranks)}",
        has_foreign_cuts=True,
        unread_state=f"in {some_of(names, 1)}" if state else "",
    )
    return checkpoint.without({e.name: "optimizer state of flat shards" for e in state})


def _load(source_files: SourceFiles, name: str) -> _Saved:
    root = load_torch(source_files.index(name))
    if (metadata := shard_metadata_in(root)) is not None:
        for key, value in root.items():
            is_model = isinstance(value, dict) and not is_optimizers(f"{key}.pt")
            if is_model and any(isinstance(inner, Tensor) for inner in value.values()):
                container = "model" if "model" in root else key
                source_files.note_unreadable(root[container])
                return _Saved(name, root, metadata, container)
    raise CheckpointError(
        f"{source_files.source.path(name)} lacks the state dict or the shard metadata of FSDP. "
        "Pass the folder with the model's files of one save."
    )


def _in_rank_order(ranks: list[_Saved], source_files: SourceFiles) -> list[_Saved]:
    """Go by XLA's own record of each file's rank. fairscale has none."""
    if "world_size" not in ranks[0].metadata:
        return ranks
    size, folder = ranks[0].metadata["world_size"], source_files.source.folder
    by_rank = {str(saved.metadata.get("rank")): saved for saved in ranks}
    is_one_save = all(saved.metadata.get("world_size") == size for saved in ranks)
    if not is_one_save or size != len(ranks) or by_rank.keys() != set(map(str, range(len(ranks)))):
        raise CheckpointError(
            f"{ranks[0].file} was saved by one of {size!r:.20} ranks, but {folder} has the files "
            f"of the ranks {some_of((str(s.metadata.get('rank'))[:20] for s in ranks), 16)}. Put "
            "the files of all ranks of one save in that folder."
            + (_ONLY_MASTER if by_rank.keys() == {"0"} else "")
        )
    return [by_rank[str(rank)] for rank in range(len(ranks))]


def _weights(ranks: Sequence[_Saved], source_files: SourceFiles) -> list[Entry]:
    first, held = ranks[0], [saved.tensors for saved in ranks]
    is_xla = "shard_info" in first.metadata
    listed = _xla_buffers(first.metadata) if is_xla else _fairscale_buffers(first.metadata)
    buffers = {buffer.key: buffer for buffer in listed}
    weights: dict[str, Entry] = {}
    for key, tensor in held[0].items():
        if (buffer := buffers.pop(key, None)) is None:
            name, whole = _clean(key), _as_registered(key, tensor, first.metadata)
            shards = sole_shard(first.file, whole)  # As both libraries do, take rank 0's buffers.
            weights[name] = Entry(name, Kind.WEIGHT, whole, shards)
            continue
        pieces = [own[key] for own in held]
        if not is_xla:
            _require_all_shards(buffer, pieces, ranks, source_files)
        weights |= {e.name: e for e in _unflattened(buffer, pieces, ranks, source_files)}
    if buffers:
        raise KeyError(next(iter(buffers)))
    for original, tied in () if is_xla else _fairscale_ties(first.metadata):
        weights[tied] = weights[original]._replace(name=tied)
    return list(weights.values())


def _clean(*parts: str) -> str:
    return ".".join(s for part in parts for s in part.split(".") if s and s not in _WRAPPERS)


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _shape(size: Any) -> Shape:
    return checked_shape(size.args[0] if isinstance(size, Record) else size)


def _named_shapes(prefix: str, names: Sequence[str], sizes: Sequence[Any]) -> dict[str, Shape]:
    return {_clean(prefix, name): _shape(size) for name, size in zip(names, sizes, strict=True)}


def _xla_buffers(metadata: Mapping[str, Any]) -> Iterator[_Buffer]:
    for module, shards in metadata["shard_info"].items():
        for key, about in shards.items():
            name = _joined(module, about["_orig_name"])
            shapes = {_clean(name): _shape(about["_orig_size"])}
            if flat := metadata["flatten_info"].get(name):
                shapes = _named_shapes(name.rpartition(".")[0], *flat[:2])
            yield _Buffer(_joined(module, key), shapes)


def _as_registered(key: str, tensor: Node, metadata: Mapping[str, Any]) -> Node:
    """Undo the cast of a buffer to XLA's compute dtype."""
    about = metadata.get("buffer_info", {}).get(key)
    dtype = dtype_named(about["_orig_dtype"]) if about else tensor.dtype
    return ops.cast(tensor, dtype) if {dtype, tensor.dtype} <= CASTABLE else tensor


def _fairscale_buffers(metadata: Mapping[str, Any]) -> Iterator[_Buffer]:
    for unit in metadata["param_metadata"]:
        for key, about in unit["params"].items():
            shapes = _named_shapes(unit["fsdp_path"], about["names"], about["shapes"])
            is_own = bool(unit.get("no_broadcast_optim_state"))
            yield _Buffer(_joined(unit["fsdp_path"], key), shapes, is_own)


def _fairscale_ties(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for unit in metadata["param_metadata"]:
        for original, tied in unit.get("shared_param_info", ()):
            yield _clean(unit["fsdp_path"], original), _clean(unit["fsdp_path"], tied)


def _require_all_shards(
    buffer: _Buffer, pieces: Sequence[Node], ranks: Sequence[_Saved], source_files: SourceFiles
) -> None:
    """Check the number of files, which fairscale does not record, by the length of a shard."""
    total, length = sum(map(prod, buffer.shapes.values())), prod(pieces[0].shape)
    if length != -(-total // len(ranks)) and not buffer.is_each_ranks_own:
        raise CheckpointError(
            f"{buffer.key} has {total:,} elements, of which {ranks[0].file} holds {length:,}, but "
            f"{source_files.source.folder} has {len(ranks)} such files. Put the files of all ranks "
            "of one save in that folder."
        )


def _unflattened(
    buffer: _Buffer, pieces: Sequence[Node], ranks: Sequence[_Saved], source_files: SourceFiles
) -> Iterator[Entry]:
    if len({piece.shape for piece in pieces}) > 1:
        raise ValueError(f"{buffer.key} has different shapes")
    length, dtype = pieces[0].box.volume, pieces[0].dtype
    starts = accumulate(map(prod, buffer.shapes.values()), initial=0)
    for (name, shape), start in zip(buffer.shapes.items(), starts, strict=False):
        if buffer.is_each_ranks_own and len(ranks) > 1:
            reason = f"Each rank has an expert of its own as {name}. Leave it out with --exclude."
            yield Entry(name, Kind.WEIGHT, Damaged(dtype, shape, reason))
            continue
        shards = []
        for rank, piece in enumerate(pieces):
            low, high = max(start, rank * length), min(start + prod(shape), (rank + 1) * length)
            if low < high:
                data = _run_of(piece, low - rank * length, high - low)
                run = range(low - start, high - start)
                shards.append(Shard(Box.whole(shape), ranks[rank].file, rank, data, run))
        whole = source_files.tensor(name, dtype, shape, shards) if prod(shape) else None
        yield Entry(name, Kind.WEIGHT, whole or ops.zeros(dtype, shape), shards)


def _run_of(piece: Node, start: int, length: int) -> Node:
    """Take row-major elements. With XLA's shard_param_on_dim_0, a piece has several axes."""
    size = piece.dtype.itemsize
    if isinstance(piece, View) and piece.strides == row_major_strides(piece.shape, size):
        # As a view it can be sampled, to see whether another rank has a copy.
        return View(piece.dtype, (length,), piece.span, piece.offset + start * size)
    return ops.narrow(ops.reshape(piece, (piece.box.volume,)), 0, start, length)


def _values(saved: _Saved) -> tuple[list[Entry], list[Entry]]:
    """List what a file has beside the model: other values, and the optimizer's state."""
    rest = {k: v for k, v in saved.root.items() if k != saved.container and v is not saved.metadata}
    values, state = list[Entry](), list[Entry]()
    for place, content, shards in flatten(rest, saved.file)[0]:
        path: KeyPath = place.path or ()
        is_state = is_optimizers(f"{path[0]}.pt") and not dotted(path[:1]).endswith("history")
        (state if is_state else values).append(Entry(place.key, Kind.OTHER, content, shards, place))
    return values, state


def _compare_steps(ranks: Sequence[_Saved], values: list[Entry], source_files: SourceFiles) -> None:
    steps = {
        entry.name: entry.content.root
        for entry in values
        if isinstance(entry.content, Tree) and type(entry.content.root) is int
        if STEP.fullmatch(entry.name)
    }
    for saved in ranks[1:] if steps else ():
        for entry in _values(saved)[0]:
            step = entry.content.root if isinstance(entry.content, Tree) else None
            if entry.name in steps and step != steps[entry.name]:
                source_files.mixed_saves(saved.file, step, ranks[0].file, steps[entry.name])
