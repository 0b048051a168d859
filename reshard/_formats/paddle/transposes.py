"""Which weights of a unified checkpoint were transposed for torch. The files do not say."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.shards import sole_shard
from reshard._core.text import decode
from reshard._models.data_files import parse_file


class _Table(NamedTuple):
    usual: tuple[str, ...]
    fused: tuple[str, ...]
    only_paddles: tuple[str, ...]
    more: Mapping[str, tuple[str, ...]]


class Transposes(NamedTuple):
    turned: frozenset[str] = frozenset()
    are_all: bool = False
    """Whether no matrix is left in Paddle's own form, so that transformers would load them."""
    unsure: Collection[str] = ()
    """The square weights of a model that the table lacks."""


def find_transposes(stored: Checkpoint, model_type: object) -> Transposes:
    """Go by each weight's state, which is never transposed, and else by its name."""
    table, matrices = _table(), {n: s for n, s in stored.weight_shapes().items() if len(s) == 2}
    shown = {
        state.parameter: state.tensor.shape != matrices[state.parameter]
        for state in stored.of_kind(Kind.OPTIMIZER)
        if state.parameter in matrices and len(set(state.tensor.shape)) == 2
    }
    listed = _named(matrices, (*table.usual, *table.more.get(str(model_type), ())))
    if not any(shown.values()) and listed & shown.keys():
        return Transposes()  # Older classes of a model ignore `save_to_hf`.
    turned = frozenset(name for name in matrices if shown.get(name, name in listed))
    left = _named(matrices, (*table.usual, *table.fused)) - turned
    unsure = [] if str(model_type) in table.more else [n for n in matrices if n not in shown]
    return Transposes(turned, not left and not only_paddles(matrices), unsure)


def only_paddles(names: Iterable[str]) -> set[str]:
    """Pick the names that no Hugging Face model has."""
    return _named(names, _table().only_paddles)


def transposed(checkpoint: Checkpoint, weights: Collection[str], *kinds: Kind) -> Checkpoint:
    """Transpose the entries of some kinds that are these weights, or that belong to them."""

    def turn(entry: Entry) -> Entry:
        is_meant = entry.kind in kinds and (entry.parameter or entry.name) in weights
        if not is_meant or len(entry.tensor.shape) != 2:
            return entry
        tensor = ops.transpose(entry.tensor)
        shards = sole_shard(entry.shards[0].file, tensor) if entry.shards else ()
        return entry._replace(content=tensor, shards=shards)

    return checkpoint.with_entries(map(turn, checkpoint.entries.values()))


def _named(names: Iterable[str], modules: Iterable[str]) -> set[str]:
    return set(filter(re.compile(rf"(.*\.)?({'|'.join(modules)})\.weight").fullmatch, names))


@cache
def _table() -> _Table:
    path = Path(__file__).with_suffix(".toml")
    return parse_file(path, decode(path.read_bytes()), _Table)
