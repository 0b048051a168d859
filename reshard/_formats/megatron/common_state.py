"""Writing the state that all of Megatron's ranks share, which holds its args."""

import tomllib
from pathlib import Path
from typing import Any

from reshard._core.checkpoint import Checkpoint, Kind, Tree
from reshard._formats.common.trees import rebuild
from reshard._formats.megatron.keys import EMBEDDING, OUTPUT
from reshard._formats.megatron.origin import KEEPS_NAMES_FLAG
from reshard._formats.megatron.plan import Plan, is_common
from reshard._models.model import model_of


def profile_table(name: str, **values: Any) -> dict[str, Any]:
    """Return a table of profile.toml, with `values` filled in."""
    text = Path(__file__).with_name("profile.toml").read_text("utf-8")
    table = tomllib.loads(text)[name]
    return {key: None if value == {} else value for key, value in table.items()} | values


def common_state(plan: Plan, format_args: dict[str, Any]) -> dict[Any, Any]:
    """Return the source's common state, with the plan's iteration and layout."""
    entries = filter(is_common, plan.checkpoint.entries.values()) if plan.origin else ()
    leaves = [
        (e.place.path, e.content.root)
        for e in entries
        if e.place and e.place.path and isinstance(e.content, Tree)
    ]
    common: dict[Any, Any] = rebuild(leaves, {("optimizer",): {}})
    common |= {"checkpoint_version": 3.0, "iteration": plan.iteration or 0}
    return common | plan.args.to_state(format_args | _changed_args(plan), _own_args(plan))


def note_load_flags(plan: Plan) -> Checkpoint:
    """Return the plan's checkpoint, with a note of the flags that Megatron-LM needs to load it."""
    checkpoint = plan.checkpoint
    args = {} if plan.keeps_layout else _stage_args(plan)
    flags = [f"--{name.replace('_', '-')} {value!r}" for name, value in args.items() if value]
    if plan.iteration is not None:
        flags += [f"--no-load-{state}" for state in _missing_states(checkpoint)]
    if not flags:
        return checkpoint
    return checkpoint.note(f"Load it in Megatron-LM with {' '.join(flags)}")


def _changed_args(plan: Plan) -> dict[str, Any]:
    """Return what to change in the args that Megatron saved."""
    changes = _vocabulary_args(plan)
    if not plan.keeps_layout:
        stages = {"transformer_pipeline_model_parallel_size": plan.mesh.pp, **_stage_args(plan)}
        changes = _parallel_args(plan) | changes | stages
    if multiple := plan.checkpoint.model.vocab_multiple:
        changes["make_vocab_size_divisible_by"] = multiple
    return changes | {f"no_save_{state}": True for state in _missing_states(plan.checkpoint)}


def _own_args(plan: Plan) -> dict[str, Any]:
    """Return what reshard records for itself in a checkpoint that has no args of Megatron's."""
    checkpoint, template = plan.checkpoint, plan.template
    own = {**plan.args.fields, **_parallel_args(plan), **_vocabulary_args(plan)}
    own["make_vocab_size_divisible_by"] = checkpoint.model.vocab_multiple
    own["untie_embeddings_and_output_weights"] = OUTPUT in plan.shapes
    if plan.origin is None:  # What decides the order of the rows, for whoever reads them back.
        own["rotary_interleaved"] = bool(template and template.args.flag("rotary_interleaved"))
        if (model := model_of(checkpoint.config)) and "k" in model.modules:
            own["num_attention_heads"] = model.size("heads")
            own["num_query_groups"] = model.size("kv_heads")
            own["group_query_attention"] = True
    if checkpoint.model.rotary_interleaved:
        own["rotary_interleaved"] = True
    if checkpoint.model.keeps_names:
        own[KEEPS_NAMES_FLAG] = True
    return own


def _parallel_args(plan: Plan) -> dict[str, Any]:
    return {
        "tensor_model_parallel_size": plan.mesh.tp,
        "pipeline_model_parallel_size": plan.mesh.pp,
        "virtual_pipeline_model_parallel_size": plan.mesh.vpp if plan.mesh.vpp > 1 else None,
        "expert_model_parallel_size": plan.mesh.ep,
        "expert_tensor_parallel_size": plan.expert_tp,
    }


def _vocabulary_args(plan: Plan) -> dict[str, Any]:
    return {"padded_vocab_size": plan.shapes[EMBEDDING][0]} if EMBEDDING in plan.shapes else {}


def _stage_args(plan: Plan) -> dict[str, Any]:
    """Return the args that give each model chunk its layers."""
    args, stages = profile_table("stage_args"), plan.stages
    is_even, is_virtual = len(set(stages)) == 1, plan.mesh.vpp > 1
    if is_even and is_virtual:
        args["num_layers_per_virtual_pipeline_stage"] = stages[0]
    elif is_virtual:
        args["pipeline_model_parallel_layout"] = "E" + "|".join(f"t*{n}" for n in stages) + ",L"
    elif not is_even:
        args["decoder_first_pipeline_num_layers"] = stages[0]
        args["decoder_last_pipeline_num_layers"] = stages[-1]
    return args


def _missing_states(checkpoint: Checkpoint) -> list[str]:
    """Return Megatron's words for the training state that the checkpoint lacks."""
    missing = [] if checkpoint.of_kind(Kind.OPTIMIZER) else ["optim"]
    if not any("rng_state" in name for name in checkpoint.entries):
        missing.append("rng")
    return missing
