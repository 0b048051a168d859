"""The step and the hyperparameters of a Paddle optimizer, which its tensors only imply."""

from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.errors import ConversionError
from reshard._core.optimizer import Group, OptimizerInfo, from_step_counts
from reshard._formats.common.scalars import number_in
from reshard._formats.paddle.powers import Estimate, Pair, estimate_step
from reshard._formats.paddle.trainer_files import JSON_STATE, read_arguments, read_rate, read_step
from reshard._optimizer.slots import POWERS, torch_slot
from reshard._storage.reader import Reader

_SETTINGS = {"learning_rate": "lr", "adam_epsilon": "eps", "weight_decay": "weight_decay"}


def read_optimizer(checkpoint: Checkpoint, reader: Reader) -> OptimizerInfo:
    arguments = read_arguments(checkpoint, reader)
    settings = {_SETTINGS[key]: value for key, value in arguments.items() if key in _SETTINGS}
    if (rate := read_rate(checkpoint, reader)) and rate != settings.get("lr"):
        settings |= {"initial_lr": settings["lr"], "lr": rate} if "lr" in settings else {"lr": rate}
    betas = None
    if all(0 <= arguments.get(f"adam_beta{which}", -1) < 1 for which in (1, 2)):
        betas = arguments["adam_beta1"], arguments["adam_beta2"]
    step = read_step(checkpoint, reader)

    estimates: dict[Pair, Estimate] = {}
    counts: dict[str, int] = {}
    members: dict[Pair | None, list[str]] = {}
    for parameter, powers in _powers(checkpoint, reader).items():
        if powers not in estimates:
            is_valid = all(0 <= power < 1 for power in powers)
            estimate = estimate_step(powers, betas, step) if is_valid else None
            if estimate is None:
                raise ConversionError(
                    f"Paddle records no step, and the beta powers of {parameter} ({powers[0]:.7g} "
                    f"and {powers[1]:.7g}) fit no usual betas. Put a {JSON_STATE} with the "
                    f'"global_step" in {checkpoint.folder}, or pass --state model.'
                )
            estimates[powers], betas = estimate, betas or estimate.betas
        counts[parameter] = estimates[powers].step
        members.setdefault(estimates[powers].betas, []).append(parameter)
    groups = tuple(
        Group({**settings, "betas": pair} if pair else settings, tuple(names))
        for pair, names in members.items()
    )
    unsure = next((estimate for estimate in estimates.values() if not estimate.is_sure), None)
    return from_step_counts(counts, groups)._replace(doubts=_doubts(unsure, step, checkpoint))


def _doubts(unsure: Estimate | None, step: int | None, checkpoint: Checkpoint) -> tuple[str, ...]:
    if unsure is None:
        return ()
    betas = f" and the betas {unsure.betas}" if unsure.betas else ""
    advice = f' A {JSON_STATE} with the "global_step" in {checkpoint.folder} gives the true step.'
    return (
        "Paddle's beta powers have become too small for float32 to tell the step and the betas "
        f"for sure. Taking step {unsure.step:,}{betas}.{advice if step is None else ''}",
    )


def _powers(checkpoint: Checkpoint, reader: Reader) -> dict[str, Pair]:
    found: dict[str, dict[str, float]] = {}
    for entry in checkpoint.of_kind(Kind.OPTIMIZER):
        if (slot := torch_slot(entry.slot)) in POWERS and entry.parameter is not None:
            found.setdefault(entry.parameter, {})[slot] = number_in(entry, reader)
    return {name: (own[POWERS[0]], own[POWERS[1]]) for name, own in found.items() if len(own) == 2}
