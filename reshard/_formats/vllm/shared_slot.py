"""A shared expert that lies in one more slot of the stacked experts, as SGLang has it on a GPU.

It is taken out of each rank's tensors when they are read, and put back when they are written.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from reshard._core import ops
from reshard._core.checkpoint import Entry
from reshard._formats.common.rank_files import Local
from reshard._models.name_maps import NameMap
from reshard._models.roles import Role

_SHARED = {"expert_gate": "shared_gate", "expert_down": "shared_down"}


def with_shared_apart(
    pieces: Mapping[str, list[Local]], name_map: NameMap
) -> dict[str, list[Local]]:
    result, experts = dict(pieces), name_map.model.experts
    for stacked, shared in _pairs(pieces, name_map):
        held = pieces[stacked]
        if shared not in pieces and all(p.data.shape[:1] == (experts + 1,) for p in held):
            result[stacked] = [p._replace(data=ops.narrow(p.data, 0, 0, experts)) for p in held]
            result[shared] = [p._replace(data=ops.select(p.data, experts)) for p in held]
    return result


def with_shared_in_slot(local: Sequence[Entry], name_map: NameMap) -> list[Entry] | None:
    """Put a rank's shared experts into their slots. None if any is unlike the routed ones."""
    entries = {entry.name: entry for entry in local}
    for stacked, shared in list(_pairs(entries, name_map)):
        if shared not in entries:
            return None
        routed, own = entries[stacked].tensor, entries.pop(shared).tensor
        if (routed.dtype, routed.shape[1:]) != (own.dtype, own.shape):
            return None
        joined = ops.concat([routed, ops.stack([own])], 0)
        entries[stacked] = entries[stacked]._replace(content=joined)
    return list(entries.values())


def _pairs(names: Iterable[str], name_map: NameMap) -> Iterator[tuple[str, str]]:
    """Yield the name of each stacked tensor, with that of the shared expert's like tensor."""
    model = name_map.model
    if "shared_down" not in model.modules or model.size("shared_experts") != 1:
        return
    for name in names:
        if (match := name_map.match(name)) and match.rule.stacked and match.module in _SHARED:
            role = Role(_SHARED[match.module], match.parameter, match.layer)
            if shared := name_map.rule_for(role, ()):
                yield name, name_map.name(shared)
