"""The step that applies --rules. The language's modules load only for a job that has any."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from reshard._core.checkpoint import Checkpoint
from reshard._core.ops import uncast
from reshard._edits.quantization import quantized_parts
from reshard._formats.common.scalars import scalar_of
from reshard._formats.registry import format_of
from reshard._pipeline.goal import Job
from reshard._pipeline.placement import layout_for
from reshard._storage.reader import Reader

if TYPE_CHECKING:
    from reshard._rules.programs import Program


def read_rules(rules: object, reverse: bool, reader: Reader) -> Program | None:
    if rules is None:
        return None
    from reshard._rules.programs import read_program

    program = read_program(rules, reader)
    return program._replace(reverse=program.reverse or reverse)


def source_keys(program: Program | None) -> list[str]:
    """List the keys that the rules look for in the source."""
    if program is None:
        return []
    sides = (own.right if program.reverse else own.left for own in program.statements)
    return [name.key for side in sides for name in side]


def apply_rules(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    goal, target = job.goal, job.goal.target
    if goal.rules is None:
        return checkpoint
    from reshard._rules.apply import apply_program
    from reshard._rules.evaluation import Setting

    setting = Setting(
        partial(scalar_of, job.reader),
        quantized_parts(checkpoint),
        is_in_rank_order=lambda side: not format_of(side).framework.rejoins_fused,
    )
    # A naming that follows takes whole tensors from the rules, and packs them for the target.
    if goal.names.naming is None and target is None:
        setting = setting._replace(reference=goal.reference)
    elif goal.names.naming is None and target is not None and not target.merging:
        setting = setting._replace(
            template=target.like,
            layout=partial(layout_for, target=target),
            keeps_cuts=target.like is None and target.keeps_cuts(checkpoint),
            has_row_cuts=target.mesh is not None and target.mesh.fsdp > 1,
        )
    result = apply_program(goal.rules, checkpoint, setting)
    if result.model.recorded_naming and not has_stored_matrices(result, checkpoint):
        return result.with_model(recorded_naming=None)
    return result


def has_stored_matrices(result: Checkpoint, source: Checkpoint) -> bool:
    """Whether most are the source's, only renamed or cast, and so still in its packing."""
    stored = {uncast(entry.tensor) for entry in source.tensors()}
    matrices = [uncast(entry.tensor) for entry in result.tensors() if len(entry.tensor.shape) > 1]
    return 2 * sum(matrix not in stored for matrix in matrices) < max(len(matrices), 1)
