"""Writing the state that all of Megatron's ranks share, which holds its args."""

from typing import Any

from reshard._core.checkpoint import Checkpoint, Kind, Tree
from reshard._core.errors import some_of
from reshard._formats.common.trees import rebuild
from reshard._formats.megatron.args import MADE_FLAG, Args, own_entry
from reshard._formats.megatron.cuts import Cuts
from reshard._formats.megatron.hybrids import OLD_PATTERN, PATTERN
from reshard._formats.megatron.keys import parse
from reshard._formats.megatron.late_classes import late_fields, with_plain_signals
from reshard._formats.megatron.new_args import model_args
from reshard._formats.megatron.origin import KEEPS_NAMES_FLAG
from reshard._formats.megatron.plan import Plan, is_common, vocabulary_multiple
from reshard._formats.megatron.tables import profile_table
from reshard._models.catalog import family_of
from reshard._models.megatron_settings import (
    interleaves_rotary,
    settings_to_record,
    settings_to_write,
)
from reshard._models.model import NEEDS_FILE, Model, model_of, settings_of
from reshard._storage import files

_FIRST_VERSION = 3.0


def common_state(
    plan: Plan, format_args: dict[str, Any], numbers_layers: bool, makes_args: bool = True
) -> tuple[dict[Any, Any], Plan]:
    """Return the source's common state with the plan's iteration and layout, and the new plan."""
    entries = filter(is_common, plan.checkpoint.entries.values()) if plan.origin else ()
    leaves = [
        (e.place.path, e.content.root)
        for e in entries
        if e.place and e.place.path and isinstance(e.content, Tree)
    ]
    common: dict[Any, Any] = rebuild(leaves, {("optimizer",): {}})
    # A later version tells a job how the optimizer's flat buffers are keyed.
    version = max(Args(common).number("checkpoint_version") or 0, _FIRST_VERSION)
    common |= {"checkpoint_version": version, "iteration": plan.iteration or 0}
    if plan.args.saved is not None:
        fields, plan = _loadable({**plan.args.fields, **format_args, **_changed_args(plan)}, plan)
        return common | {"args": plan.args.with_fields(fields)}, plan
    common.pop("args", None)
    if makes_args and (model := model_args(plan, numbers_layers)):
        common["args"] = Args().with_fields(model | format_args | _new_args(plan))
    return common | own_entry(_own_args(plan)), plan


def _loadable(fields: dict[str, Any], plan: Plan) -> tuple[dict[str, Any], Plan]:
    """Leave out the args whose classes a release of --for lacks. No loader reads those."""
    fields = with_plain_signals(fields)
    late = late_fields(fields)
    lost = [name for name, group in late.items() if plan.choose("args_classes", group) != group]
    if lost:
        note = f"Left {some_of(lost)} out of the args, since that release cannot unpickle them"
        plan = plan._replace(checkpoint=plan.checkpoint.note(note))
    return {name: value for name, value in fields.items() if name not in lost}, plan


def _new_args(plan: Plan) -> dict[str, Any]:
    """Return what args that reshard makes say of the files, as opposed to the model."""
    own, missing = _own_args(plan), missing_states(plan.checkpoint)
    args = _parallel_args(plan) | stage_args(plan) | _vocabulary_args(plan)
    args |= {f"no_save_{state}": state in missing for state in ("optim", "rng")}
    args["make_vocab_size_divisible_by"] = vocabulary_multiple(plan)
    is_untied = settings_of(plan.checkpoint.config).get("tie_word_embeddings") is False
    args["untie_embeddings_and_output_weights"] = is_untied or plan.language.output in plan.shapes
    is_interleaved = interleaves_rotary(own, model_of(plan.checkpoint.config))
    return args | {"rotary_interleaved": is_interleaved, MADE_FLAG: True}


def _changed_args(plan: Plan) -> dict[str, Any]:
    """Return what to change in the args that Megatron saved."""
    changes = _vocabulary_args(plan)
    if not plan.keeps_layout:
        stages = {"transformer_pipeline_model_parallel_size": plan.mesh.pp, **stage_args(plan)}
        if PATTERN in stages and "|" in (plan.args.text(OLD_PATTERN) or ""):
            stages[OLD_PATTERN] = stages[PATTERN]
        changes = _parallel_args(plan) | changes | stages
    if plan.origin and plan.origin.is_fsdp:
        changes["use_megatron_fsdp"] = False
    if multiple := plan.checkpoint.model.vocab_multiple:
        changes["make_vocab_size_divisible_by"] = multiple
    return changes | {f"no_save_{state}": True for state in missing_states(plan.checkpoint)}


def _own_args(plan: Plan) -> dict[str, Any]:
    """Return what reshard records for itself in a checkpoint that has no args of Megatron's."""
    checkpoint, template = plan.checkpoint, plan.template
    own = {**plan.args.fields, **_parallel_args(plan), **_vocabulary_args(plan)}
    own["make_vocab_size_divisible_by"] = checkpoint.model.vocab_multiple
    own["untie_embeddings_and_output_weights"] = plan.language.output in plan.shapes
    if plan.origin is None:  # What decides the order of the rows, for whoever reads them back.
        own |= settings_to_write(model := model_of(checkpoint.config))
        own["rotary_interleaved"] = interleaves_rotary(
            template.args.fields if template else {}, model
        )
        if model and "k" in model.modules:
            own["num_attention_heads"] = model.size("heads")
            own["num_query_groups"] = model.size("kv_heads")
            own["group_query_attention"] = True
    own |= settings_to_record(checkpoint)
    if checkpoint.model.rotary_interleaved:
        own["rotary_interleaved"] = True
    if checkpoint.model.keeps_names:
        own[KEEPS_NAMES_FLAG] = True
    if (model := model_of(checkpoint.config)) and _needs_file(model, plan):
        own[NEEDS_FILE] = files.basename(model.family.path)
    return own


def _needs_file(model: Model, plan: Plan) -> bool:
    """Whether a job without this user's file would take another family, or other cuts."""
    if not model.family.is_users:
        return False
    if family_of(model.config.values["model_type"]):
        return True
    usual = Cuts(plan.shapes, plan.cuts.splits_latent, plan.args.is_gated, None)
    for name, shape in plan.shapes.items():
        own, other = (cuts.of(parse(name)) for cuts in (plan.cuts, usual))
        if own and other and (own.most or own.boxes(shape, 2, 0) != other.boxes(shape, 2, 0)):
            return True
    return False


def _parallel_args(plan: Plan) -> dict[str, Any]:
    return {
        "tensor_model_parallel_size": plan.mesh.tp,
        "pipeline_model_parallel_size": plan.mesh.pp,
        "virtual_pipeline_model_parallel_size": plan.mesh.vpp if plan.mesh.vpp > 1 else None,
        "expert_model_parallel_size": plan.mesh.ep,
        "expert_tensor_parallel_size": plan.expert_tp,
    }


def _vocabulary_args(plan: Plan) -> dict[str, Any]:
    return {"padded_vocab_size": rows} if (rows := plan.vocabulary_rows) else {}


def stage_args(plan: Plan) -> dict[str, Any]:
    """Return the args that give each model chunk its layers."""
    args, stages = profile_table("stage_args"), plan.stages
    is_even, is_virtual = len(set(stages)) == 1, plan.mesh.vpp > 1
    is_irregular, pattern = is_virtual or len(set(stages[1:-1])) > 1, plan.pattern
    if pattern and (is_irregular or len(pattern.stages) > 1):
        args[PATTERN] = str(pattern.divided(stages))
    elif is_even and is_virtual:
        args["num_layers_per_virtual_pipeline_stage"] = stages[0]
    elif is_irregular:
        args["pipeline_model_parallel_layout"] = "E" + "|".join(f"t*{n}" for n in stages) + ",L"
    elif not is_even:
        args["decoder_first_pipeline_num_layers"] = stages[0]
        args["decoder_last_pipeline_num_layers"] = stages[-1]
    return args


def missing_states(checkpoint: Checkpoint) -> list[str]:
    """Return Megatron's words for the training state that the checkpoint lacks."""
    missing = [] if checkpoint.of_kind(Kind.OPTIMIZER) else ["optim"]
    if not any("rng_state" in name for name in checkpoint.entries):
        missing.append("rng")
    return missing
