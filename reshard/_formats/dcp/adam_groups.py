"""The setting that Adam's groups gained in a release of torch, and that `dcp.load` then demands."""

from reshard._consumers.releases import Consumers
from reshard._core.checkpoint import Checkpoint
from reshard._formats.common.param_groups import group_entries
from reshard._formats.common.trees import value_entry
from reshard._optimizer.slots import swap_entries

_OF_ADAM, _DECAY = "amsgrad", "decoupled_weight_decay"


def with_decay_setting(checkpoint: Checkpoint, consumers: Consumers) -> Checkpoint:
    """Add the setting where --for needs it. AdamW sets it on loading, and Adam has it off."""
    entries, added = group_entries(checkpoint), []
    for key, entry in entries.items():
        group, _, setting = key.rpartition(".")
        place = entry.place
        if setting == _OF_ADAM and f"{group}.{_DECAY}" not in entries and place and place.path:
            last = str(place.path[-1]).removesuffix(_OF_ADAM) + _DECAY
            added.append(value_entry((*place.path[:-1], last), False, place.folder))
    if not added:
        return checkpoint
    chosen = consumers.choose("adam_decay", "unrecorded")
    complete = checkpoint if chosen == "unrecorded" else swap_entries(checkpoint, new=added)
    return complete.with_traits(adam_decay=chosen)
