"""What the content of a file says of the rank that saved it."""

import re
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from operator import mul
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Record, Tensor
from reshard._core.box import Box, Shape
from reshard._core.checkpoint import Entry, Kind, Tree
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE
from reshard._core.errors import Error
from reshard._core.graph import Node, View
from reshard._core.job_caches import job_cache
from reshard._formats.common.headers import WithHeader
from reshard._formats.common.keys import PARAMETER
from reshard._formats.common.placeholders import Placeholders, placeholders_among
from reshard._formats.common.single_files import entries_of, load_tree
from reshard._formats.common.wrapped import kind_of, unwrap
from reshard._formats.ranks.names import STEP
from reshard._storage.reader import Reader

_METADATA_KEYS = {"shard_info", "param_metadata"}
_RANK = Regex(
    r"(?:(?:meta\w*|dist\w*|parallel\w*|topology)\.)?"
    r"(?:(?P<axis>[tpme]p|(?:tensor|pipeline|model)\w*_parallel)_rank|(?:global_|local_)?rank"
    r"|process_index)"
)
_LOGGED = Regex(
    r"(\w+_)?(loss(es)?|stats|history|times?|rewards?|batch(es)?|buffer|grad_norms?)(\..*)?"
)
_LONGEST_SAMPLE = 256


class Cuts(Enum):
    """How a file records what its rank holds."""

    UNRECORDED = auto()
    IN_TENSORS = auto()
    """As DTensors or ShardedTensors."""
    IN_METADATA = auto()
    """As the shard metadata of XLA's or fairscale's FSDP."""


class Stated(NamedTuple):
    """A rank, as its file has it among its values."""

    key: str
    rank: int
    size: int | None


class Glance(NamedTuple):
    cuts: Cuts = Cuts.UNRECORDED
    place: Hashable = None
    """Something that differs from rank to rank, if the file shows that it is a rank's."""
    shapes: Mapping[str, Shape] = {}
    """Those of its plain weights."""
    has_weights: bool = False
    """Whether it has anything learned. An RNG state or a step is not."""
    placeholders: Placeholders | None = None
    stated: tuple[Stated, ...] = ()
    steps: Mapping[str, int] = {}


@job_cache(256)
def glance_at(path: str) -> Glance | None:
    """Read a file's index. None if that fails: whatever then reads the file says why."""
    # With a reader of its own, the file is no part of the job's source.
    with Reader() as reader, suppress(Error):
        root = load_tree(reader.open(path))
        return _glance(root, path) if isinstance(root, dict) else Glance()
    return None


def _glance(root: dict[Any, Any], path: str) -> Glance:
    entries = entries_of(root, path)
    weights = [entry for entry in entries if entry.kind is Kind.WEIGHT]
    if (metadata := shard_metadata_in(root)) is not None:
        place = metadata["rank"] if type(metadata.get("rank")) is int else path
        return Glance(Cuts.IN_METADATA, place, has_weights=bool(weights))
    values = _values_in(entries)
    if wrapped := [value for value in values if kind_of(value)]:
        return Glance(Cuts.IN_TENSORS, tuple(map(_place_of, wrapped[:100])), has_weights=True)
    numbers = whole_numbers(entries, root.header if isinstance(root, WithHeader) else None)
    stated = stated_ranks(numbers)
    return Glance(
        place=stated or None,
        stated=stated,
        steps={key: number for key, number in numbers.items() if STEP.fullmatch(key)},
        shapes={weight.name: weight.tensor.shape for weight in weights},
        has_weights=any(map(is_reference, values)) or any(map(_is_learned, weights)),
        placeholders=placeholders_among(weights),
    )


def _values_in(entries: Iterable[Entry]) -> list[Any]:
    """List what is no plain tensor, outside the optimizer's state."""
    return [
        entry.content.root
        for entry in entries
        if isinstance(entry.content, Tree) and entry.kind is not Kind.OPTIMIZER
    ]


def _is_learned(weight: Entry) -> bool:
    if PARAMETER.fullmatch(weight.name):
        return True
    is_array = weight.tensor.dtype in CASTABLE and bool(weight.tensor.shape)
    return (is_array or len(weight.tensor.shape) > 1) and not _LOGGED.fullmatch(weight.name)


def _place_of(value: Record) -> Hashable:
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        _, _, pieces, spec = unwrap(value)
        coordinate = spec and spec.fields["mesh"].fields["_coordinate_on_dim"]
        return str(coordinate), tuple(box for box, _ in pieces)
    return None


def whole_numbers(entries: Iterable[Entry], header: Mapping[str, Any] | None) -> dict[str, int]:
    """Collect the integers among a file's values, and in its header."""
    values = {e.name: e.content.root for e in entries if isinstance(e.content, Tree)}
    texts = {key: str(value) for key, value in (header or {}).items()}
    return {key: int(text) for key, text in texts.items() if re.fullmatch("[0-9]{1,9}", text)} | {
        key: value for key, value in values.items() if type(value) is int
    }


def stated_ranks(numbers: Mapping[str, int]) -> tuple[Stated, ...]:
    """List each rank that a file states, with the number of ranks if it has that too."""
    found = []
    for match in filter(None, map(_RANK.fullmatch, numbers)):
        key, axis = match[0], match["axis"]
        sizes = (f"{axis}_size", f"{axis}_world_size") if axis else ("world_size", "num_processes")
        group = key[: key.rfind(".") + 1]
        size = next(filter(None, (numbers.get(group + name) for name in sizes)), None)
        # A `rank` that is not below the world size is a LoRA's.
        if numbers[key] >= 0 and (size is None or numbers[key] < size > 1):
            found.append(Stated(key, numbers[key], size))
    return tuple(found)


def first_values(tensor: Node, box: Box, reader: Reader) -> bytes | None:
    """Read the start of a box's first row, if that is stored in one piece."""
    size = tensor.dtype.itemsize
    if not isinstance(tensor, View) or not box.volume or tensor.strides[-1:] != (size,):
        return None
    start = tensor.offset + sum(map(mul, box.offset, tensor.strides))
    return bytes(reader.window(tensor.span).read(start, min(box.shape[-1] * size, _LONGEST_SAMPLE)))


def shard_metadata_in(root: Any) -> dict[str, Any] | None:
    """Find `get_shard_metadata()` of XLA or `local_metadata_dict()` of fairscale, under any key."""
    values = [v for v in (root.values() if isinstance(root, dict) else ()) if isinstance(v, dict)]
    metadata = next((value for value in values if _METADATA_KEYS & value.keys()), None)
    return None if metadata is None or _is_gathered(values) else metadata


def _is_gathered(states: Iterable[dict[Any, Any]]) -> bool:
    """Whether the metadata lies beside whole weights, as in fairseq's consolidated files."""
    tensors = {str(k): v.node for own in states for k, v in own.items() if isinstance(v, Tensor)}
    if any("flat_param" in key or "_fsdp_shard" in key for key in tensors):
        return False
    return any(key.endswith("weight") and len(t.shape) > 1 for key, t in tensors.items())


def is_reference(value: Any) -> bool:
    """Whether torch_xla's `serialization.save` has put this in the place of a tensor."""
    return isinstance(value, Record) and value.origin.name == "TensorReference"
