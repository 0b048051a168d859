"""RNG state for new ranks, where a trainer does not resume without any."""

from dataclasses import replace
from itertools import product

from reshard._core.checkpoint import Checkpoint, Entry, Place, Saved
from reshard._core.deferring import Regex
from reshard._formats.megatron.plan import Plan

_KEY = Regex(r"rng_state/shard_(\d+)\.(\d+)_(\d+)\.(\d+)")


def with_rng_for_new_ranks(plan: Plan, source: Checkpoint) -> Plan:
    """Give each rank the state of the old one at its position, counting round where they end."""
    old = {
        tuple(map(int, found.groups())): entry
        for name, entry in source.entries.items()
        if (found := _KEY.fullmatch(name)) and isinstance(entry.content, Saved)
    }
    checkpoint, mesh = plan.checkpoint, plan.mesh
    if not old or (stages := next(iter(old))[2]) * (ranks := next(iter(old))[3]) != len(old):
        return plan
    new, used = {}, set()
    for stage, rank in product(range(mesh.pp), range(mesh.tp)):
        if (entry := old.get((stage % stages, rank % ranks, stages, ranks))) is None:
            return plan
        key = f"rng_state/shard_{stage}.{rank}_{mesh.pp}.{mesh.tp}"
        new[key] = entry if key == entry.name else _renamed(entry, key)
        used.add(entry.name)
    dropped = {name: why for name, why in checkpoint.log.dropped.items() if name not in used}
    checkpoint = replace(checkpoint, log=checkpoint.log._replace(dropped=dropped))
    checkpoint = checkpoint.with_entries({**checkpoint.entries, **new}.values())
    if len(used) < len(new):
        checkpoint = checkpoint.with_traits(shared_rng="yes")
    return plan._replace(checkpoint=checkpoint)


def _renamed(entry: Entry, key: str) -> Entry:
    assert isinstance(entry.content, Saved)
    return Entry(key, entry.kind, Saved(entry.content.span), place=Place(key))
