"""The class of transformers that an adapter makes of its base, such as a reward model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from reshard._architectures.architecture import architecture_of, classes_for
from reshard._architectures.checks import faults_of, is_often_absent, missing_weights
from reshard._architectures.reading import Reading
from reshard._architectures.true_configs import fit_config, with_labels
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError, some_of
from reshard._pipeline.architectures import has_own_code, try_reading
from reshard._pipeline.bases.matching import Base, Match, match_names
from reshard._pipeline.bases.targets import Targets

_BARE = "AutoModel"
_GENERATING = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}
_TASKS = {
    **_GENERATING,
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": _BARE,
}
"""The class that peft loads for each `task_type`."""


class Joined(NamedTuple):
    base: Base
    match: Match

    @property
    def lacking(self) -> list[str]:
        """The weights of the class that neither the base nor the adapter has."""
        supplied = {name for place in self.match.places.values() for name in place.live}
        missing = missing_weights(self.base.reading) if self.base.reading else []
        return [name for name in missing if name not in supplied]

    @property
    def is_whole(self) -> bool:
        return not self.match.unmatched and not self.lacking


def join(checkpoint: Checkpoint, targets: Targets, settings: Mapping[str, Any]) -> Joined:
    """Match the adapter with the base as the class that it was made for."""
    reading, mapping = _read(checkpoint), settings.get("auto_mapping")
    wrapped = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else None
    base = Base(checkpoint, reading)
    own = Joined(base, match_names(targets, base, wrapped))
    task = _TASKS.get(str(settings.get("task_type")))
    if reading is None:
        return _with_new_head(own, targets, task)

    def as_class(name: str) -> Joined:
        other = _as_class(checkpoint, reading, name)
        return Joined(other, match_names(targets, other, wrapped))

    classes = classes_for(checkpoint.config)
    auto = reading.architecture.settings.declared.get("auto") or {}
    stated = wrapped if wrapped in classes else auto.get(task)
    if stated in classes and stated != reading.architecture.class_name:
        kinds = {kind for kind, name in auto.items() if name == stated}
        own = _choose(own, as_class(stated), kinds, targets)
    if not own.match.unmatched or _has_unmatched_module(own.match, targets):
        return own
    return _only_class(own, {name: as_class(name) for name in classes})


def _with_new_head(own: Joined, targets: Targets, task: str | None) -> Joined:
    """State the class of a model of no table, if its own code has one for the task."""
    added = (name for name in targets.heads if own.match.places[name].live[0] not in own.base.live)
    if not (new := sorted(added)):
        return own
    base, shapes = own.base.checkpoint, (targets.weights[name].tensor.shape for name in new)
    labels = [shape[0] for shape in shapes if len(shape) == 2]
    code = base.config.values.get("auto_map") if base.config else None
    if base.config and isinstance(code, dict) and task in code and len(labels) == 1:
        name = str(code[task]).rpartition(".")[2]
        values = {**with_labels(base.config.values, labels[0]), "architectures": [name]}
        base = base.with_model(config=base.config._replace(values=values, edited=True))
        base = base.note(f"Changed the config: architectures to {name}, the labels to {labels[0]}")
    else:
        base = base.warn(
            f"The adapter adds the head {some_of(new)}, and reshard does not know this model's "
            "classes. Load the result with the class of that task, and with num_labels."
        )
    return own._replace(base=Base(base, None))


def _read(checkpoint: Checkpoint) -> Reading | None:
    reading = try_reading(checkpoint)
    if reading is None or checkpoint.config is None:
        return None
    with suppress(ConversionError):
        reading = fit_config(reading, checkpoint.config).reading
    faults = list(faults_of(reading, checkpoint.path, must_be_whole=False))
    if faults and has_own_code(checkpoint):
        return None
    if reading.gaps:
        raise ConversionError(faults[0])
    return reading


def _as_class(checkpoint: Checkpoint, reading: Reading, name: str) -> Base:
    """Keep of the base what `from_pretrained` of another class would take."""
    assert checkpoint.config is not None
    config = checkpoint.config._replace(
        values={**checkpoint.config.values, "architectures": [name]}, edited=True
    )
    other = reading.as_model(architecture_of(name, config))
    gone = [*other.foreign, *other.passed_over]
    checkpoint = checkpoint.without(dict.fromkeys(gone, f"no part of a {name}"))
    was = reading.architecture.class_name
    note = f"Changed the config: architectures from {was} to {name}, which the adapter is for"
    checkpoint = checkpoint.with_model(config=config).note(note)
    return Base(checkpoint, other.of_names(checkpoint.weight_shapes()))


def _choose(own: Joined, stated: Joined, kinds: set[str], targets: Targets) -> Joined:
    """Take the class that the adapter states, unless its weights show that it wrapped the base's.

    peft wraps whichever model it is given, whatever the `task_type`.
    """
    assert own.base.reading is not None and stated.base.reading is not None
    if len(stated.match.unmatched) > len(own.match.unmatched):
        return own
    if _BARE in kinds:
        root = f"{own.base.reading.architecture.base_prefix}."
        is_bare = not any(module.startswith(root) for module in targets.modules)
        return stated if is_bare and all(map(is_often_absent, stated.lacking)) else own
    loses_weights = len(stated.base.checkpoint.entries) < len(own.base.checkpoint.entries)
    if kinds & set(_GENERATING.values()):  # It may be the language model of a larger one.
        return stated if stated.is_whole and not loses_weights else own
    if stated.match.unmatched or not stated.lacking:
        return stated
    name, lacking = stated.base.reading.architecture.class_name, some_of(stated.lacking)
    way = "Pass the model that the run started from as --base."
    if not own.match.unmatched:
        was = own.base.reading.architecture.class_name
        way = f"If it is for a {was}, set task_type and auto_mapping to null in its config."
    raise ConversionError(
        f"The adapter is for a {name}, but neither it nor {own.base.checkpoint.path} has "
        f"{lacking}, which the run may have made at random and not saved. {way}"
    )


def _has_unmatched_module(match: Match, targets: Targets) -> bool:
    return not {entry.name for entry in targets.modules.values()}.isdisjoint(match.unmatched)


def _only_class(own: Joined, others: Mapping[str, Joined]) -> Joined:
    """Find the class by the head alone, for an adapter that states none or the wrong one."""
    fitting = {name: joined for name, joined in others.items() if joined.is_whole}
    if len(fitting) > 1:
        raise ConversionError(
            f"The adapter's {some_of(own.match.unmatched)} would fit any of {some_of(fitting)}. "
            "Set the task_type in its adapter_config.json, such as SEQ_CLS or TOKEN_CLS."
        )
    return next(iter(fitting.values()), own)
