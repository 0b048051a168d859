"""The warnings that the commands which write nothing give where `merge` would refuse."""

from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError
from reshard._models.matching import match_weights, model_for
from reshard._pipeline.architectures import recognize
from reshard._pipeline.goal import Job


def check_config(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Warn if the config does not fit the weights, or if any of them are missing."""
    names, goal = checkpoint.weight_shapes(), job.goal
    is_base_model = names and not any(".lora_" in name for name in names)
    may_be_other = goal.has_rules or checkpoint.model.has_numbered_layers
    if checkpoint.source.problems or may_be_other or not is_base_model:
        return checkpoint
    try:
        model = model_for(checkpoint)
        if weights := model and match_weights(checkpoint, model):
            weights.require_fitting_config()
            if not goal.selection.has_globs:
                weights.require_whole_model()
    except ConversionError as misfit:
        return checkpoint.warn(misfit.problem.text)  # Its hint is for a command that writes.
    if goal.names.naming is not None and model is None:
        return checkpoint  # The step that gave the names has checked them.
    found = recognize(checkpoint, job, job.source)
    return checkpoint.warn(*(fault.text for fault in found.faults), *found.doubts)
