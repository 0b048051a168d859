"""Reading the weights, each shard of which says in its header where it lies in the whole."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from reshard._containers.json_files import read_object
from reshard._containers.safetensors import Contents, read_safetensors
from reshard._core import ops
from reshard._core.box import Box, Shape, replaced
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.errors import CheckpointError, some_of
from reshard._core.graph import Node
from reshard._core.grouping import group_by
from reshard._core.shards import Shard
from reshard._core.spans import Window
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.nanotron.folders import FILE, WEIGHTS, files_below
from reshard._layout.mesh import Mesh

_DATA, _CONFIG = "data", "model_config.json"
_TRAINERS_FILES = r"(optimizer|lr_scheduler|random)/.*"
_SETTINGS = rf"{_CONFIG}|config\.yaml"
_OPTIMIZERS = r"optimizer/optimizer_.*\.pt"


class _File(NamedTuple):
    """What the name of a shard's file says. A whole tensor's has no ranks."""

    path: str
    weight: str
    position: Mapping[str, int]
    sizes: Mapping[str, int]


def read(source: Source) -> Checkpoint:
    if source.file is not None:
        raise CheckpointError(
            f"{source.file} is only one weight of a nanotron checkpoint, or one rank's part of "
            f"one. Pass its folder, {source.folder}."
        )
    source_files = SourceFiles(source)
    listed = list(_files(source))
    mesh = _mesh(listed, source.folder)
    by_weight = group_by(listed, lambda file: file.weight)
    entries = [_weight(name, files, mesh, source_files) for name, files in by_weight.items()]
    warnings = [*_check_stages(listed, mesh, source_files), *_check_experts(listed, source)]
    checkpoint = source_files.checkpoint(
        filter(None, entries),
        Nesting(),
        ranks=prod(mesh),
        layout=mesh.sizes,
        trainer_files=[*source.matching(_TRAINERS_FILES), *source.matching(_SETTINGS)],
        unread_state="in optimizer/" if source.names(_OPTIMIZERS) else "",
    )
    return checkpoint.warn(*warnings)


def _files(source: Source) -> Iterator[_File]:
    for path in files_below(source.child(WEIGHTS)):
        *modules, name = path.split("/")
        if found := FILE.fullmatch(name):
            axes = [axis for axis in ("ep", "pp", "tp") if found[axis]]
            yield _File(
                f"{WEIGHTS}/{path}",
                ".".join([*modules, found["doubled"] or found["name"]]),
                {axis: int(found[axis]) for axis in axes},
                {axis: int(found[f"{axis}_size"]) for axis in axes},
            )


def _mesh(listed: Sequence[_File], folder: str) -> Mesh:
    firsts: dict[str, _File] = {}
    for file in listed:
        for axis, size in file.sizes.items():
            first = firsts.setdefault(axis, file)
            if first.sizes[axis] != size or file.position[axis] >= size:
                raise CheckpointError(
                    f"{folder} has files of different saves: {first.path} and {file.path}. Copy "
                    "one checkpoint again, into an empty folder."
                )
    return Mesh(**{axis: file.sizes[axis] for axis, file in firsts.items()})


def _contents(window: Window) -> Contents:
    contents = read_safetensors(window)
    if _DATA not in contents.tensors:
        raise CheckpointError(f"{window.span.file} has no tensor {_DATA!r}, as nanotron's have.")
    return contents


def _weight(name: str, files: list[_File], mesh: Mesh, source_files: SourceFiles) -> Entry | None:
    files = sorted(files, key=lambda file: list(file.position.values()))
    opened = [(file, source_files.parsed(file.path, _contents, name)) for file in files]
    held = [(file, contents) for file, contents in opened if contents is not None]
    shards, shapes, seen = list[Shard](), set[Shape](), set[Box]()
    for file, (tensors, header) in held:
        try:
            shape, pieces = _pieces(tensors[_DATA], header, file)
        except (AttributeError, LookupError, TypeError, ValueError) as cause:
            raise CheckpointError(
                f"{source_files.source.path(file.path)} does not say where its "
                f"{list(tensors[_DATA].shape)} values lie in {name}: {cause}."
            ) from cause
        shapes.add(shape)
        at = {"ep": 0, "pp": 0, "tp": 0, **file.position}
        rank = (at["ep"] * mesh.pp + at["pp"]) * mesh.tp + at["tp"]
        shards += (Shard(box, file.path, rank, data, None, box in seen) for box, data in pieces)
        seen.update(box for box, _ in pieces)
    if not shards:
        return None
    dtype, shape = shards[0].data.dtype, max(shapes)
    if len(shapes) > 1:
        reason = f"The files of {name} give it different shapes, so they come from different saves."
        source_files.damage(files[0].path, reason, name)
    is_short = sum(box.volume for box in seen) < prod(shape)
    if is_short and _name_missing_files(name, files, source_files) + len(files) > len(held):
        return Entry(name, Kind.WEIGHT, source_files.cost(name, dtype, shape), shards)
    return Entry(name, Kind.WEIGHT, source_files.tensor(name, dtype, shape, shards), shards)


def _name_missing_files(name: str, files: Sequence[_File], source_files: SourceFiles) -> int:
    """Record the damage of each tensor-parallel rank that has no file, and count them."""
    first = files[0]
    absent = set(range(first.sizes.get("tp", 0))) - {file.position.get("tp") for file in files}
    for rank in sorted(absent):
        source_files.parsed(re.sub(r"(?<=_tp-rank-)\d+", str(rank), first.path), _contents, name)
    return len(absent)


def _pieces(
    data: Node, header: Mapping[str, Any], file: _File
) -> tuple[Shape, list[tuple[Box, Node]]]:
    """Give the whole tensor's shape, and each box of it that this file holds."""
    if not file.position:
        return data.shape, [(data.box, data)]
    if "concat_dim" in header:  # Version 1.0 has equal shards, end to end.
        axis, box = range(len(data.shape))[int(header["concat_dim"])], data.box
        length = data.shape[axis]
        shape = replaced(data.shape, axis, length * file.sizes["tp"])
        return shape, [(box.narrowed(axis, length * file.position["tp"], length), data)]
    # numpy 2 spells a size `np.int64(8)`.
    shape = tuple(map(int, re.findall(r"\b\d{1,18}\b", header["unsharded_shape"])))
    pieces = []
    for pair in header["local_global_slices_pairs"].split(";"):
        local, whole = map(_box, pair.split("#"), (data.shape, shape))
        if local.shape != whole.shape:
            raise ValueError(f"its header puts {local} at {whole}")
        pieces.append((whole, ops.crop(data, local)))
    return shape, pieces


def _box(text: str, shape: Shape) -> Box:
    """Parse `start,stop,step` for each axis, with `|` between them."""
    runs = []
    for size, part in zip(shape, text.split("|"), strict=True):
        limits = (None if word == "None" else int(word) for word in part.split(","))
        runs.append(range(size)[slice(*limits)])
    if any(run.step != 1 for run in runs):
        raise ValueError("its slices have steps")
    return Box(tuple(run.start for run in runs), tuple(map(len, runs)))


def _check_stages(listed: Sequence[_File], mesh: Mesh, source_files: SourceFiles) -> list[str]:
    """Find the stages with no file. The last may have only a norm and a tied head, which is not."""
    absent = set(range(mesh.pp)) - {file.position.get("pp") for file in listed}
    if not absent or mesh.pp == 1:
        return []
    fault = (
        f"{source_files.source.path(WEIGHTS)} has no file of the pipeline stage "
        f"{some_of(map(str, sorted(absent)))} (of {mesh.pp})."
    )
    if absent == {mesh.pp - 1} and _may_end_in_norm(listed, source_files.source):
        return [f"{fault} Unless that stage had only a norm and a tied head, copy its files too."]
    source_files.damage(WEIGHTS, f"{fault} Copy the files of all nodes into one folder.")
    return []


def _may_end_in_norm(listed: Sequence[_File], source: Source) -> bool:
    """Whether a final norm is there, and no layer or untied head is seen to be missing."""
    by_layer = group_by(listed, lambda file: tuple(re.findall(r"\.(\d+)\.", file.weight)[:1]))
    has_norm = any(not file.position for file in by_layer.pop((), ()))
    has_config = _CONFIG in source.listing
    config = read_object(source.path(_CONFIG), source.reader) if has_config else {}
    return (
        has_norm
        and all(any(file.position for file in layer) for layer in by_layer.values())
        and config.get("num_hidden_layers", len(by_layer)) == len(by_layer)
        and config.get("tie_word_embeddings") is not False
    )


def _check_experts(listed: Sequence[_File], source: Source) -> list[str]:
    """Warn of experts that each rank had its own of, and that were saved under one name."""
    is_parallel = source.names(r"optimizer/.*_exp-\d+-of-(?!1\.)\d+\.pt")
    names = {f.weight for f in listed if ".experts." in f.weight and "ep" not in f.position}
    warning = (
        f"The run had expert parallelism, but {some_of(sorted(names))} have no file for each of "
        "its ranks. They may be the experts of only one rank."
    )
    return [warning] if is_parallel and names else []
