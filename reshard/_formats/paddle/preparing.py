"""Bringing one of Paddle's checkpoints to the form that another of them needs."""

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import FLOAT32
from reshard._formats.contract import Purpose, Target
from reshard._formats.paddle.origin import MASTER_SLOT, Form, form_for, is_for_trainer, origin_of
from reshard._formats.paddle.transposes import transposed
from reshard._optimizer.masters import promote_masters, widen
from reshard._optimizer.slots import in_slots, slots_of, state_entry, swap_entries
from reshard._optimizer.ties import with_tied_state_under


def prepare(source: Checkpoint, purpose: Purpose) -> Checkpoint:
    if source.source.problems:
        return source
    target = purpose.target
    form = form_for(source, target) if target else origin_of(purpose.reference).form
    stays_unified = form is Form.UNIFIED and (target is None or purpose.state != "optimizer")
    if purpose.may_repack and not stays_unified and not _is_turned_alike(source, purpose):
        source = _as_paddle_holds_it(source)
    if purpose.state == "all" and form in (Form.FOLDERS, Form.UNIFIED):
        return _with_fitting_masters(source, purpose)
    return source


def fit_ties(checkpoint: Checkpoint, source: Checkpoint, target: Target) -> Checkpoint:
    """Paddle looks for a tied weight's state under the name that sorts first."""
    is_renamed = checkpoint.model.given_naming and not (target.like or target.merging)
    return with_tied_state_under(checkpoint, min) if is_renamed else checkpoint


def _is_turned_alike(source: Checkpoint, purpose: Purpose) -> bool:
    """Whether the reference, such as a file of digests, has the shapes that the source shows."""
    unified = origin_of(source).unified
    if unified is None or purpose.reference is None:
        return False
    own, wanted = source.weight_shapes(), purpose.reference.weight_shapes()
    return any(wanted.get(name) == own[name] != own[name][::-1] for name in unified.turned)


def _as_paddle_holds_it(source: Checkpoint) -> Checkpoint:
    """Undo the transposes of `save_to_hf`, which needs no description of the model."""
    origin = origin_of(source)
    if origin.unified is None or not origin.unified.is_shown_turned:
        return source
    held = transposed(source, origin.unified.turned, Kind.WEIGHT, Kind.OPTIMIZER)
    origin = origin._replace(unified=origin.unified._replace(is_shown_turned=False))
    return held.with_source(native=origin).with_model(usual_naming="paddle")


def _with_fitting_masters(source: Checkpoint, purpose: Purpose) -> Checkpoint:
    """The Trainer loads a master for each 16-bit weight that it trains, and for no other."""
    target, (dtype, spared) = purpose.target, purpose.casting
    mastered = {entry.parameter for entry in in_slots(source, [MASTER_SLOT])}
    trained = [source.entries[name] for name in slots_of(source) if name in source.entries]
    if target is None:
        assert purpose.reference is not None
        kept = {entry.parameter for entry in in_slots(purpose.reference, [MASTER_SLOT])}
        trained = [
            weight for weight in trained if (weight.name in kept) != (weight.name in mastered)
        ]
    elif target.like is not None or not (dtype or is_for_trainer(target)):
        return source
    if dtype is not None and dtype.itemsize >= FLOAT32.itemsize and not spared:
        return promote_masters(source, {weight.name for weight in trained})
    masters = [
        state_entry(weight.name, MASTER_SLOT, widen(weight.tensor))._replace(shards=weight.shards)
        for weight in trained
        if weight.name not in mastered
        and (dtype or weight.tensor.dtype).itemsize < FLOAT32.itemsize
    ]
    return swap_entries(source, new=masters)
