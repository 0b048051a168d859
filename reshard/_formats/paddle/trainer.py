"""What the PaddleFormers Trainer needs to resume, and what its user must be told."""

from dataclasses import replace

from reshard._core.checkpoint import Checkpoint, Entry, Kind, Place
from reshard._core.dtypes import BFLOAT16, FLOAT16
from reshard._core.facts import options_for_naming
from reshard._core.optimizer import OptimizerInfo
from reshard._core.output import OutputFile
from reshard._edits.rank_order import rank_order
from reshard._formats.contract import Target
from reshard._formats.paddle import trainer_files
from reshard._formats.paddle.detection import (
    MASTERS_FOLDER,
    SCHEDULER,
    STATE_FOLDER,
    WEIGHTS_FOLDER,
)
from reshard._formats.paddle.origin import MASTER_SLOT, TRAINER, Form, is_for_trainer, origin_of
from reshard._formats.paddle.trainer_files import JSON_STATE, PICKLED_STATE, beside
from reshard._formats.paddle.training import read_optimizer
from reshard._models.matching import MatchedWeights, try_matching
from reshard._models.model import settings_of
from reshard._models.name_maps import NameMap
from reshard._models.name_rules import Order
from reshard._models.namings import NAMINGS

_NAMING = "paddle"
_PRECISIONS = {BFLOAT16: "bf16", FLOAT16: "fp16"}
_FUSED = (".qkv_proj.", ".up_gate_proj.")


def in_folders(checkpoint: Checkpoint, keeps_places: bool) -> Checkpoint:
    """Put each entry in the Trainer's folder for its kind, unless it is in one already."""

    def place(entry: Entry) -> Place:
        if keeps_places and entry.place is not None and entry.place.folder:
            return entry.place
        if entry.kind is not Kind.OPTIMIZER:
            return Place(entry.name, (entry.name,), WEIGHTS_FOLDER)
        folder = MASTERS_FOLDER if entry.slot == MASTER_SLOT else STATE_FOLDER
        return Place(entry.name, (entry.name,), folder)

    return checkpoint.with_entries(e._replace(place=place(e)) for e in checkpoint.entries.values())


def with_side_files(checkpoint: Checkpoint, target: Target) -> tuple[Checkpoint, list[OutputFile]]:
    """Make the Trainer's files that the source's folder cannot supply as they are."""
    is_own, reader = target.has_format_of(checkpoint), target.reader
    names = (SCHEDULER, JSON_STATE, PICKLED_STATE)
    present = [name for name in names if is_own and beside(checkpoint, name)]
    made: list[OutputFile] = []
    if (is_for_trainer(target) or target.like is not None) and len(present) < len(names):
        checkpoint, made = _progress_files(checkpoint, target, present)
    mesh = trainer_files.recorded_mesh(target.like, reader) if target.like else target.mesh
    if is_own and mesh is not None:
        made += trainer_files.files_with_sizes(checkpoint, mesh, reader)
    states = [name for name in (*present, *(file.name for file in made)) if name in names[1:]]
    if states and checkpoint.of_kind(Kind.OPTIMIZER):
        checkpoint = checkpoint.with_traits(trainer_state=states)
    return checkpoint, made


def _progress_files(
    checkpoint: Checkpoint, target: Target, present: list[str]
) -> tuple[Checkpoint, list[OutputFile]]:
    reader, is_trained = target.reader, bool(checkpoint.of_kind(Kind.OPTIMIZER))
    saved = trainer_files.read_state(checkpoint, reader) if present else {}
    info = checkpoint.optimizer or OptimizerInfo(None)
    if is_trained and checkpoint.optimizer is None and not saved:
        info = read_optimizer(checkpoint, reader)
        checkpoint = replace(checkpoint, optimizer=info).warn(*info.doubts)
    step = saved.get("global_step", info.step or 0)
    rates = (group.settings.get("lr") for group in info.groups)
    rate = next((float(rate) for rate in rates if isinstance(rate, int | float)), None)
    if rate is None and is_trained and SCHEDULER not in present:
        checkpoint = checkpoint.warn(
            f"The source records no learning rate, so {SCHEDULER} gives the first step a rate of "
            "0. The job's own schedule sets it from the second step on."
        )
    made = [trainer_files.scheduler_file(step, rate or 0.0)]
    made += trainer_files.state_files(step, saved, reader)
    return checkpoint, [file for file in made if file.name not in present]


def with_trainer_traits(checkpoint: Checkpoint, target: Target, form: Form) -> Checkpoint:
    """Record what the Trainer's arguments must agree with."""
    weights = checkpoint.of_kind(Kind.WEIGHT)
    traits: dict[str, object] = {"trainer": TRAINER, "has_weights": bool(weights)}
    if model_type := settings_of(checkpoint.config).get("model_type"):
        traits["model_type"] = model_type
    if precisions := [
        _PRECISIONS[w.tensor.dtype] for w in weights if w.tensor.dtype in _PRECISIONS
    ]:
        traits["precision"] = precisions[0]
    if any(sign in weight.name for weight in weights for sign in _FUSED):
        traits["fused"] = True
    if checkpoint.optimizer is not None:
        pairs = {tuple(g.settings.get("betas", ())) for g in checkpoint.optimizer.groups}
        if len(pairs) == 1:
            traits |= zip(("beta1", "beta2"), pairs.pop(), strict=False)
    if (unified := origin_of(target.like or checkpoint).unified) and form is Form.UNIFIED:
        return checkpoint.with_traits(**traits, from_hf=unified.is_for_torch)
    return _with_naming(checkpoint.with_traits(**traits), target)


def _with_naming(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Record which of Paddle's namings the weights have, and warn if it is none."""
    weights = try_matching(checkpoint)
    if weights is not None and weights.name_map.naming.framework == _NAMING:
        if ranks := _fused_ranks(weights):
            checkpoint = checkpoint.with_traits(fused_ranks=ranks)
        namings = [name for name, own in NAMINGS.items() if own.framework == _NAMING]
        fitting = [name for name in namings if _are_written_so(weights, name)]
        # Others are the names of a class of the user's own, or of the --like checkpoint's.
        return (
            checkpoint.with_traits(naming_variant=fitting)
            if fitting and not target.like
            else checkpoint
        )
    is_foreign = weights is not None or not (target.has_format_of(checkpoint) or target.like)
    if is_foreign and is_for_trainer(target) and not _is_renamed(checkpoint):
        return checkpoint.warn(
            "The weights keep another framework's names and packing, which PaddleFormers' models "
            f"do not load. {options_for_naming('paddle', checkpoint.config)} gives theirs, and so "
            "can --rules."
        )
    return checkpoint


def _fused_ranks(weights: MatchedWeights) -> int | None:
    """Count the tensor ranks for which gate and up are fused. The Trainer does not reorder them."""
    entries = weights.checkpoint.entries
    fused = (name for name, match in weights.matches.items() if match.rule.order is Order.BY_RANK)
    orders = (rank_order(weights.checkpoint, entries[n].tensor) for n in fused if n in entries)
    return next((order.ranks for order in orders if order), None)


def _is_renamed(checkpoint: Checkpoint) -> bool:
    """Whether rules have changed any weight, so that the user has seen to the names."""
    changed = (weight.name in checkpoint.log.origins for weight in checkpoint.of_kind(Kind.WEIGHT))
    return checkpoint.model.given_naming is None and any(changed)


def _are_written_so(weights: MatchedWeights, naming: str) -> bool:
    name_map = NameMap(weights.name_map.model, NAMINGS[naming])
    for name, match in weights.matches.items():
        own = name_map.rule_for(match.roles()[0], weights.modules.get(match.layer, ()))
        if own is None or name_map.name(own) != name:
            return False
    return True
