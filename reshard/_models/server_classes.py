"""A config's `architectures`, by which a server picks its model. transformers does without it."""

from reshard._core.checkpoint import Checkpoint
from reshard._models.matching import MatchedWeights, try_matching
from reshard._models.model import Model
from reshard._models.roles import Role
from reshard._models.ties import has_head


def class_to_state(checkpoint: Checkpoint, model: Model) -> str | None:
    """Give the class for a config that names none, or the one that FSDP2 made of it."""
    match model.config.values.get("architectures"):
        case [str(named)] if named.startswith("FSDP"):
            return named.removeprefix("FSDP")
        case None | [] if (weights := try_matching(checkpoint)) and _is_causal(weights):
            return model.family.file.architecture
    return None


def class_fault(weights: MatchedWeights) -> str | None:
    """Say why the class that the config names has other heads than the weights."""
    model, heads = weights.name_map.model, weights.modules.get(None, {})
    named, where = model.config.values.get("architectures"), model.config.path or "the config"
    named = named[0] if isinstance(named, list) and named else named
    if model.predicts_tokens is None:
        return f"It picks its model by `architectures`, which {where} lacks. Name the class there."
    if "score" in heads and model.family.tower_modules and not model.predicts_tokens:
        return (
            f"It builds the {named} of {where} without the tower, and so under other names. Run "
            "`reshard merge`, and load that folder with transformers."
        )
    other = "score" if model.predicts_tokens else "head"
    is_embedding = other == "head" and model.flag("tie_word_embeddings")
    if (
        other in heads
        and not is_embedding
        and (name := weights.name_of(Role(other))) in weights.shapes
    ):
        return (
            f"It builds the {named} of {where}, which has no place for {name}. Correct "
            "`architectures` there, or leave the weight out with --exclude."
        )
    if "SequenceClassification" in str(named) and "score" not in heads:
        return f"It builds the {named} of {where}, and the result has no score head."
    return None


def rare_classes(model: Model) -> list[str]:
    """List the config's classes that neither generate nor score a sequence."""
    named = model.config.values.get("architectures")
    names = map(str, named) if isinstance(named, list) else ()
    return [n for n in names if not n.endswith(("ForCausalLM", "ForSequenceClassification"))]


def _is_causal(weights: MatchedWeights) -> bool:
    heads, model = weights.modules.get(None, {}), weights.name_map.model
    is_tied = model.flag("tie_word_embeddings") and has_head(weights)
    return "score" not in heads and ("head" in heads or is_tied)
