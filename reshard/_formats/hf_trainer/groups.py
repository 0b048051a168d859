"""The optimizer groups that the Trainer builds: weights that decay, then those that do not."""

import re
from collections.abc import Sequence
from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.deferring import Regex
from reshard._core.errors import some_of
from reshard._core.optimizer import Group
from reshard._formats.common import param_groups
from reshard._formats.common.trees import value_entry
from reshard._formats.contract import Target
from reshard._formats.hf_trainer.schedule import (
    IN_DEEPSPEED,
    deepspeed_config,
    saved_schedule,
    state_for,
)
from reshard._formats.registry import format_of
from reshard._optimizer.slots import swap_entries
from reshard._storage.reader import Reader

_NO_DECAY = Regex(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def groups_in(checkpoint: Checkpoint, reader: Reader) -> tuple[Group, ...]:
    if checkpoint.optimizer is not None:
        return checkpoint.optimizer.groups
    return param_groups.read_groups(checkpoint, reader)


def with_trainers_groups(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    """Give the groups that the Trainer has under the target's framework, unless --like does."""
    if target.format.framework.saves_beside_merged:
        return _for_deepspeed(checkpoint, source, target)
    if target.like is not None or target.has_format_of(source):
        return checkpoint
    groups = _with_peak_rates(groups_in(checkpoint, target.reader), source, target.reader)
    if len(groups) == 1:
        checkpoint, groups = _in_two(checkpoint, groups[0], "optimizer" in deepspeed_config(source))
    return param_groups.with_groups(checkpoint, groups, param_groups.Form.NESTED)


def _for_deepspeed(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    """Drop empty groups as its engine does, and put the schedule where a config may want it."""
    info, is_own = checkpoint.optimizer, format_of(source).framework is target.format.framework
    if info is None or (is_own and target.like is None):
        return checkpoint
    filled = tuple(group for group in info.groups if group.parameters)
    checkpoint = replace(checkpoint, optimizer=info._replace(groups=filled))
    saved = saved_schedule(source, target.reader)
    if not saved.state or saved.is_deepspeeds:
        return checkpoint
    state = state_for(saved, filled, info.step or 0)
    return swap_entries(checkpoint, new=[value_entry((IN_DEEPSPEED,), state)])


def _with_peak_rates(groups: Sequence[Group], source: Checkpoint, reader: Reader) -> list[Group]:
    """Add `initial_lr`, which torch's schedulers set, and which `dcp.load` then asks for."""
    if all("initial_lr" in group.settings for group in groups):
        return list(groups)
    peak = saved_schedule(source, reader).peak_rate
    return [
        Group({"initial_lr": own["lr"] if peak is None else peak, **own}, members)
        for own, members in groups
    ]


def _in_two(
    checkpoint: Checkpoint, group: Group, is_joined: bool
) -> tuple[Checkpoint, list[Group]]:
    """Add the group that DeepSpeed dropped as empty, or that its config's optimizer lacks."""
    settings, members = group.settings, group.parameters or ()
    spared, unsure = _without_decay(members, checkpoint)
    decayed = tuple(name for name in members if name not in spared)
    if not spared:
        groups = [group, Group({**settings, "weight_decay": 0.0}, ())]
    elif is_joined or not decayed:
        groups = [Group(settings, decayed), Group(settings, tuple(spared))]
    else:
        return checkpoint, [group]  # The script made its own optimizer.
    if is_joined and spared and settings.get("weight_decay"):
        checkpoint = checkpoint.note(
            "Biases and norms keep their weight decay, as in the optimizer of DeepSpeed's config"
        )
    if is_joined and unsure:
        checkpoint = checkpoint.warn(
            f"The Trainer's two optimizer groups go by the class of a module, so the group of "
            f"{some_of(unsure)} is inferred from names and shapes. To be sure, pass --like a "
            "checkpoint of the script that will resume."
        )
    return checkpoint, groups


def _without_decay(names: Sequence[str], model: Checkpoint) -> tuple[dict[str, None], list[str]]:
    """Give the weights of the Trainer's second group, and those whose names leave a doubt."""
    vectors = {w.name for w in model.of_kind(Kind.WEIGHT) if len(w.tensor.shape) == 1}
    unsure = [name for name in names if name in vectors and not _NO_DECAY.search(name)]
    # The Trainer also spares every nn.LayerNorm, whatever its name. Few other vectors have a bias.
    norms = {name for name in unsure if name.removesuffix("weight") + "bias" in vectors}
    return dict.fromkeys(n for n in names if n in norms or _NO_DECAY.search(n)), unsure
