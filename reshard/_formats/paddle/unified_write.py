"""Writing a unified checkpoint, in the form of the source's or of the --like checkpoint's."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from reshard._containers.json_files import json_bytes
from reshard._containers.safetensors import safetensors_file
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.dtypes import FLOAT32
from reshard._core.graph import Node
from reshard._core.output import OutputFile
from reshard._formats.common.headers import REMARKS_KEY, USUAL
from reshard._formats.contract import Target
from reshard._formats.paddle.detection import INDEX_END, MASTERS, STATE, WEIGHTS
from reshard._formats.paddle.origin import MASTER_SLOT, Unified
from reshard._formats.paddle.transposes import transposed
from reshard._optimizer.slots import state_entry

_NUMPY_HEADER = {"format": "np"}


def unified_files(checkpoint: Checkpoint, unified: Unified, target: Target) -> list[OutputFile]:
    turned = unified.turned if target.like else _renamed(unified.turned, checkpoint)
    if unified.is_shown_turned:
        held = transposed(checkpoint, turned, Kind.WEIGHT, Kind.OPTIMIZER)
    else:
        held, checkpoint = checkpoint, transposed(checkpoint, turned, Kind.WEIGHT)
    states = list(_with_tied_again(held.of_kind(Kind.OPTIMIZER), unified.repeated))
    moments = {f"{e.parameter}/{e.slot}": e for e in states if e.slot != MASTER_SLOT}
    masters = {str(e.parameter): e for e in states if e.slot == MASTER_SLOT}
    outputs = []
    if masters:
        wide = {w.name: w for w in held.of_kind(Kind.WEIGHT) if w.tensor.dtype == FLOAT32}
        masters = {name: w._replace(shards=()) for name, w in wide.items()} | masters
        outputs += _series(MASTERS, masters, _NUMPY_HEADER)
    if moments:
        outputs += _series(STATE, moments, _NUMPY_HEADER, master_weights=bool(masters))
    header = USUAL if unified.is_for_torch else _NUMPY_HEADER
    if target.remarks:
        header = header | {REMARKS_KEY: target.remarks}
    weights = {e.name: e for e in checkpoint.tensors() if e.kind is not Kind.OPTIMIZER}
    return outputs + _series(WEIGHTS, weights, header)


def _renamed(names: Collection[str], checkpoint: Checkpoint) -> set[str]:
    """Name the weights that are made of these."""
    weights, origins = checkpoint.of_kind(Kind.WEIGHT), checkpoint.log.origins
    return {w.name for w in weights if any(part in names for part in origins.get(w.name, [w.name]))}


def _with_tied_again(states: Iterable[Entry], repeated: Mapping[str, str]) -> Iterator[Entry]:
    for state in states:
        yield state
        for alias in (alias for alias, holder in repeated.items() if holder == state.parameter):
            yield state_entry(alias, str(state.slot), state.tensor)._replace(shards=state.shards)


def _series(
    stem: str, entries: Mapping[str, Entry], header: Mapping[str, str], **facts: Any
) -> list[OutputFile]:
    """Lay out an index, and no more files than there were: one card reads only the first."""
    homes = {key: entry.shards[0].file for key, entry in entries.items() if entry.shards}
    groups: dict[str, dict[str, Node]] = {}
    first = min(homes.values(), default="")
    for key, entry in entries.items():
        groups.setdefault(homes.get(key, first), {})[key] = entry.tensor
    parts = [
        safetensors_file(f"{stem}-{number:05d}-of-{len(groups):05d}.safetensors", group, header)
        for number, (_, group) in enumerate(sorted(groups.items()), 1)
    ]
    index = {
        "metadata": {"total_size": sum(entry.tensor.nbytes for entry in entries.values())},
        "weight_map": {payload.name: part.name for part in parts for payload in part.payloads},
        **facts,
    }
    return [*parts, OutputFile(stem + INDEX_END, json_bytes(index), commits=True)]
