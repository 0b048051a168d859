"""torch_dist has a key for each part of a mixer's fused tensors, such as `in_proj.weight.z`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from reshard._core import ops
from reshard._core.box import Shape
from reshard._core.checkpoint import Entry
from reshard._formats.megatron.mixers import measure, places
from reshard._formats.megatron.plan import Plan, is_named


def fused_in(shapes: Mapping[str, Shape]) -> Iterator[tuple[str, list[str]]]:
    """Yield each tensor that is stored in parts, and their keys.

    The parts of a mixer of another design stay as they are, since no writer could find them again.
    """
    joined: dict[str, Shape] = {}
    for prefix, design in places(shapes).items():
        for name, parts in design.fused.items():
            own = [shapes.get(f"{prefix}{name}.{part}", ()) for part in parts]
            if all(own) and prefix + name not in shapes:
                joined[prefix + name] = (sum(shape[0] for shape in own), *own[0][1:])
        if mixer := measure(prefix, design, lambda name: joined.get(name) or shapes.get(name)):
            fused = {name: rows for name, rows in mixer.fused() if name in joined}
            if all(shapes[key][0] == n for rows in fused.values() for key, n in rows.items()):
                yield from ((name, list(rows)) for name, rows in fused.items())


def with_split_keys(plan: Plan) -> Plan:
    """Return a plan in which each part is a weight of its own, with its own optimizer state."""
    fused = dict(pair for mixer in plan.cuts.mixers for pair in mixer.fused())
    if not fused:
        return plan
    entries: dict[str, Entry] = {}
    shapes = dict(plan.shapes)
    for entry in plan.checkpoint.entries.values():
        rows = fused.get(entry.parameter or entry.name, {}) if is_named(entry) else {}
        if not rows or entry.tensor.shape[:1] != (sum(rows.values()),):
            entries[entry.name] = entry
            continue
        for key, part in zip(rows, ops.unweave(entry.tensor, [*rows.values()], 0, 1), strict=True):
            own = entry.following(key, part) if entry.parameter else Entry(key, entry.kind, part)
            entries[own.name], shapes[key] = own, part.shape
    return plan._replace(checkpoint=replace(plan.checkpoint, entries=entries), shapes=shapes)
