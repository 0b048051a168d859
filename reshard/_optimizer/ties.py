"""A tied embedding has two names, but optimizer state under only one."""

from collections.abc import Callable, Sequence

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.graph import Node
from reshard._core.ties import EMBEDDING, HEAD
from reshard._optimizer.slots import slots_of, swap_entries


def with_ties_found(checkpoint: Checkpoint, are_equal: Callable[[Node, Node], bool]) -> Checkpoint:
    """Give both names of a tied weight one node. Most formats store it twice, with no mark."""
    trained = slots_of(checkpoint)
    ends = [
        weight
        for weight in checkpoint.of_kind(Kind.WEIGHT)
        if len(weight.tensor.shape) == 2 and weight.tensor.box.volume
        if EMBEDDING.search(weight.name) or HEAD.search(weight.name)
        if "expert" not in weight.name
    ]
    tied = []
    partners = [weight for weight in ends if weight.name in trained]
    for alias in (weight for weight in ends if weight.name not in trained):
        if partner := next((p for p in partners if are_equal(alias.tensor, p.tensor)), None):
            tied.append(alias._replace(content=partner.content))
    return swap_entries(checkpoint, new=tied)


def with_tied_state_under(checkpoint: Checkpoint, choose: Callable[[list[str]], str]) -> Checkpoint:
    names: dict[Node, list[str]] = {}
    for weight in checkpoint.of_kind(Kind.WEIGHT):
        names.setdefault(weight.tensor, []).append(weight.name)
    trained = slots_of(checkpoint)
    moves: dict[str, Entry] = {}
    for tied in names.values():
        holders = [name for name in tied if name in trained]
        if len(holders) == 1 and (chosen := choose(tied)) != holders[0]:
            moves |= {e.name: e.following(chosen, e.content) for e in trained[holders[0]].values()}
    entries = [moves.get(name, entry) for name, entry in checkpoint.entries.items()]
    return checkpoint.derived(entries, {entry.name: [old] for old, entry in moves.items()})


def first_registered(names: Sequence[str]) -> str:
    """Pick the name that torch's `named_parameters` gives: a model makes its embedding first."""
    return next((name for name in names if EMBEDDING.search(name)), names[0])
