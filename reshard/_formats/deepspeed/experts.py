"""The experts of `deepspeed.moe`, which each rank numbers from 0, and their files globally."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from reshard._core.deferring import Regex
from reshard._formats.deepspeed.model_states import MOST_RANKS, ModelStates, whole_states
from reshard._formats.deepspeed.values import as_list, load_dict

EXPERT = Regex(r"(.*\.deepspeed_experts\.)([0-9]{1,9})(\..*)")
_WITHIN_LAYER = "experts.deepspeed_experts."
T = TypeVar("T")


def count_experts(names: Iterable[str]) -> dict[str, int]:
    """Count the experts of each layer, by what precedes their numbers."""
    counts: dict[str, int] = {}
    for found in filter(None, map(EXPERT.fullmatch, names)):
        counts[found[1]] = max(counts.get(found[1], 0), int(found[2]) + 1)
    return counts


def global_names(local: Collection[str], block: int) -> dict[str, str]:
    """Map the names of a rank's experts to those that they have if it holds this block."""
    counts = count_experts(local)
    return {
        found[0]: f"{found[1]}{block * counts[found[1]] + int(found[2])}{found[3]}"
        for found in filter(None, map(EXPERT.fullmatch, local))
    }


def held_by(weights: Mapping[str, T], rank: int, ranks: int) -> dict[str, T]:
    """Pick what one expert rank has, in the model's order: a layer's experts follow its gate."""
    counts = count_experts(weights)
    experts = sorted(filter(None, map(EXPERT.fullmatch, weights)), key=lambda one: int(one[2]))
    places = {name: at for at, name in enumerate(weights) if not EXPERT.fullmatch(name)}
    gates = {}
    for layer in counts:
        start = layer.removesuffix(_WITHIN_LAYER)
        gates[layer] = max((at for n, at in places.items() if n.startswith(start)), default=0)
    for found in experts:
        if int(found[2]) * ranks // counts[found[1]] == rank:
            places[found[0]] = gates[found[1]]
    return {name: weights[name] for name in sorted(places, key=places.__getitem__)}


def require_expert_files(states: ModelStates) -> None:
    counts = as_list(states.root.get("num_experts"))
    if all(type(count) is int for count in counts) and sum(map(abs, counts)) <= MOST_RANKS:
        for layer, count in enumerate(counts):
            for expert in range(count):
                file = f"layer_{layer}_expert_{expert}_{whole_states(states.model_rank)}"
                states.source_files.parsed(file, load_dict)
