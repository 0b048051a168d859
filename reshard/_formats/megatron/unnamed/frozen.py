"""The parts of a model with towers that a job may freeze, which then have no optimizer state."""

from collections.abc import Collection, Iterator
from itertools import combinations

from reshard._core.grouping import group_by
from reshard._formats.megatron.keys import Key
from reshard._formats.megatron.unnamed.order import is_in_tower, tower_words


def trainable_sets(keys: Collection[Key]) -> Iterator[list[Key]]:
    """Yield all weights, and then each choice among the language model, towers and projectors."""
    parts = list(group_by(keys, _part_of).values())
    for count in range(len(parts), 0, -1):
        for chosen in combinations(parts, count):
            trained = {key for part in chosen for key in part}
            yield [key for key in keys if key in trained]


def _part_of(key: Key) -> str:
    if not is_in_tower(key):
        return "language model"
    is_projector = any(word in key.to_name().split(".") for word in tower_words("projectors"))
    return "projector" if is_projector else "encoder"
