"""From evaluated values to the entries of a checkpoint."""

from collections.abc import Iterator, Mapping

from reshard._core.checkpoint import Checkpoint, Entry, Kind
from reshard._core.errors import ConversionError
from reshard._core.optimizer import MASTER
from reshard._edits.attached import OWN, Attached, Slot, entry_of
from reshard._rules.cuts import fill_shards
from reshard._rules.flow import Flow, Value
from reshard._rules.operations import Verb


def with_results(
    checkpoint: Checkpoint, flow: Flow, weights: Mapping[Value, Attached]
) -> Checkpoint:
    """Replace what the rules took by what they made, each where its first source stood."""
    taken = {s.entry.name for v in flow.sources.values() for s in weights[v].members.values()}
    names = checkpoint.entries.keys() - taken
    made: dict[str, list[Entry]] = {}
    origins = {}
    for key, value in flow.latest.items():
        if not value.is_result or value not in weights:
            continue
        for slot, member in weights[value].members.items():
            old, shards = member.entry, member.shards
            if shards and shards is not old.shards:
                shards = fill_shards(member.tensor, shards)
            entry = entry_of(key, slot, member, shards)
            if entry.name in names:
                raise _error_at(
                    value,
                    f"Two results would be named {entry.name}. Rules name a weight only, and its "
                    "optimizer state follows it.",
                )
            names.add(entry.name)
            made.setdefault(old.name, []).append(entry)
            if entry.name != old.name or entry.content is not old.content:
                origins[entry.name] = member.origins
    entries = [
        entry
        for name, old in checkpoint.entries.items()
        for entry in (made.get(name, ()) if name in taken else (old,))
    ]
    return checkpoint.without(dict(_losses(flow, weights))).derived(entries, origins)


def _error_at(value: Value, message: str) -> ConversionError:
    """Make an error that points at the name that wrote `value`."""
    if value.maker is None:
        return ConversionError(message)
    return value.maker.step.outputs[value.maker.outputs.index(value)].name.mark.error(message)


def _losses(flow: Flow, weights: Mapping[Value, Attached]) -> Iterator[tuple[str, str]]:
    for value in flow.sources.values():
        if not value.is_needed:
            reason = _fate(value)
            yield from ((member.entry.name, reason) for member in weights[value].members.values())
    for link in flow.links:
        if len(link.outputs) > 1 and link.is_needed:
            for number, value in enumerate(link.outputs, 1):
                if not value.is_needed and value in weights:
                    part = f"part {number} of {len(link.outputs)} of {link.inputs[0].key}"
                    yield part, _fate(value)
    for key, value in flow.latest.items():
        if value.is_result and value not in weights and _is_added(value):
            yield key, "has no source in --rules"


def _fate(value: Value) -> str:
    while value.readers:
        value = value.readers[-1].outputs[0]
    ending = value.ending
    is_removed = ending is None or not value.key or ending.operation.verb in (Verb.REMOVE, Verb.ADD)
    return "removed by --rules" if is_removed else "overwritten by --rules"


def _is_added(value: Value) -> bool:
    while value.maker is not None and value.maker.inputs:
        value = value.maker.inputs[0]
    return value.maker is not None


def require_fit(
    result: Checkpoint, flow: Flow, template: Checkpoint, wanted: Mapping[str, Mapping[Slot, Entry]]
) -> Checkpoint:
    """Refuse a weight that lacks the destination's shape or dtype, as AOA's load mode does."""
    unfilled: dict[str, str] = {}
    for key, slots in wanted.items():
        own, model = result.entries.get(key), slots.get(OWN)
        if own is None and key in flow.latest and key in result.log.dropped:
            unfilled |= {entry.name: result.log.dropped[key] for entry in slots.values()}
        if own is None or model is None or not own.kind is model.kind is Kind.WEIGHT:
            continue
        value, have, want = flow.latest.get(key, Value(key)), own.tensor, model.tensor
        if have.shape != want.shape:
            shapes = f"{list(have.shape)}, but is {list(want.shape)}"
            raise _error_at(value, f"{key} comes out as {shapes} in {template.folder}.")
        if have.dtype != want.dtype and not _has_master(result, key, template):
            raise _error_at(
                value,
                f"{key} comes out as {have.dtype}, but is {want.dtype} in {template.folder}. With "
                f"--rules a cast is written out: {key} -> {key}, dtype='{want.dtype}'",
            )
    return result.without({n: why for n, why in unfilled.items() if n not in result.entries})


def _has_master(result: Checkpoint, key: str, template: Checkpoint) -> bool:
    """Whether a master copy may yet take the weight's place, on the way to another framework."""
    return result.source.format != template.source.format and any(
        f"{key}.{slot}" in result.entries for slot in (MASTER, "w_0")
    )
