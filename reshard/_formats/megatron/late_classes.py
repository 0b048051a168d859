"""The objects in `args` whose classes an older release lacks, or refuses to unpickle."""

from collections.abc import Mapping
from typing import Any

from reshard._containers.pickles.inert import Global, Record
from reshard._formats.megatron.tables import profile_table

_SIGNALS = Global("signal", "Signals")
_DEEPEST = 4


def with_plain_signals(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Put each signal's number in its place. The two are equal, and any release loads a number."""
    return {
        name: value.args[0]
        if isinstance(value, Record) and value.origin == _SIGNALS and value.args
        else value
        for name, value in fields.items()
    }


def late_fields(fields: Mapping[str, Any]) -> dict[str, str]:
    """Find the fields that hold such an object, each with its group, the newest group last."""
    held = {name: _classes_in(value, _DEEPEST) for name, value in fields.items()}
    found: dict[str, str] = {}
    for group, classes in profile_table("late_classes").items():
        for name in (name for name, own in held.items() if not own.isdisjoint(classes)):
            found.pop(name, None)
            found[name] = group
    return found


def _classes_in(value: Any, depth: int) -> set[str]:
    if isinstance(value, Record):
        return {value.origin.name}
    if isinstance(value, frozenset):
        return {"frozenset"}
    if not depth or not isinstance(value, dict | list | tuple):
        return set()
    members = value.values() if isinstance(value, dict) else value
    return {name for member in members for name in _classes_in(member, depth - 1)}
