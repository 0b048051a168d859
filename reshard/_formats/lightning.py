"""The one file that Lightning's Trainer loads, from the folders that its strategies save."""

from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, KeyPath, Kind, Place, dotted
from reshard._core.deferring import Regex
from reshard._edits.casting import Casting
from reshard._edits.renaming import rename_weights
from reshard._formats.common.trees import nest_like_trainer, top_key, value_entry, value_of
from reshard._formats.contract import Export, Target
from reshard._formats.registry import format_of

_VERSION = "pytorch-lightning_version"
_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"
_SHARDED_OPTIMIZER = Regex(r"optimizer(?:_(\d{1,3}))?")
_WITH_WEIGHTS_ALONE = Regex(
    rf"{_VERSION}|epoch|global_step|loops|(datamodule_)?(hyper_parameters|hparams_(name|type))"
)
"""What `save_weights_only` keeps."""
_ENGINES_OWN = Regex(
    r"lr_scheduler|csr_tensor_module_names|skipped_steps|global_steps|[dm]p_world_size|step"
)
_BEFORE_1_8 = Regex(r"0\.|1\.[0-7]\.")


def is_lightnings(checkpoint: Checkpoint) -> bool:
    """Whether the Trainer saved it. Fabric records no version, and keeps the user's own keys."""
    return _VERSION in checkpoint.entries


def needed_with_weights(source: Checkpoint) -> set[str]:
    """Name the values without which `load_from_checkpoint` fails."""
    others = source.of_kind(Kind.OTHER) if is_lightnings(source) else []
    return {e.name for e in others if _WITH_WEIGHTS_ALONE.fullmatch(str(top_key(source, e)))}


def from_engine(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    """Give what DeepSpeed saved for the Trainer the form that torch's own optimizer loads."""
    # Before 2.1, Lightning gave DeepSpeed a wrapper around the module.
    version = str(value_of(source.entries[_VERSION], target.reader))
    wrapper = "module." if _BEFORE_1_8.match(version) else "_forward_module."
    names = {name: name.removeprefix(wrapper) for name in checkpoint.weight_shapes()}
    checkpoint = rename_weights(checkpoint, names)
    others = (entry.name for entry in checkpoint.of_kind(Kind.OTHER))
    own = filter(_ENGINES_OWN.fullmatch, others)
    checkpoint = checkpoint.without(dict.fromkeys(own, "only DeepSpeed uses it"))
    read, export = (
        format_of(source).framework.read_optimizer,
        target.format.framework.export_optimizer,
    )
    if read is None or export is None or not checkpoint.of_kind(Kind.OPTIMIZER):
        return nest_like_trainer(checkpoint)
    return export(checkpoint, Export(source, read(source, target.reader), False, target, Casting()))


def as_one_file(checkpoint: Checkpoint) -> Checkpoint:
    """Move the weights to `state_dict`, and the optimizers into the list `optimizer_states`."""
    entries = []
    for entry in checkpoint.entries.values():
        path = _moved(checkpoint.nesting.place_of(entry).path or (entry.name,))
        entries.append(entry._replace(place=Place(dotted(path), path)))
    paths = (entry.place.path or () for entry in entries if entry.place)
    parts = {path[:3] for path in paths if path[0] == _OPTIMIZERS and len(path) > 2}
    # DCP records no empty dict, and so nothing of plain SGD's state.
    lacking = {(*part[:2], "state") for part in parts} - parts
    entries += (value_entry(path, {}) for path in lacking)
    kinds = {_moved(path): empty for path, empty in checkpoint.nesting.empty_containers.items()}
    nesting = checkpoint.nesting._replace(empty_containers=kinds)
    return replace(checkpoint.with_entries(entries), nesting=nesting)


def warn_unless_loadable(result: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    """Warn of a sharded folder that is made of the Trainer's file, but is not the Trainer's."""
    is_other = target.format.side_state and not target.has_format_of(source)
    if not is_other or target.like or target.consumers.releases or not is_lightnings(source):
        return result
    return result.warn(
        f"Lightning will not load the result, which lacks {target.format.side_state}. Pass --like "
        "a sharded checkpoint of your run, or give Lightning one file, which it shards itself."
    )


def _moved(path: KeyPath) -> KeyPath:
    if len(path) > 1 and path[0] == "model":
        return (_WEIGHTS, *path[1:])
    if len(path) > 1 and (found := _SHARDED_OPTIMIZER.fullmatch(str(path[0]))):
        return (_OPTIMIZERS, int(found[1] or 0), *path[1:])
    return path
