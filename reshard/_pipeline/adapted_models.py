"""The model that an adapter was trained on, as the table of architectures knows it."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property, partial

from reshard._architectures.architecture import Architecture, architecture_of, classes_for
from reshard._containers.json_files import read_object
from reshard._core.checkpoint import Checkpoint, Kind
from reshard._core.dtypes import DType
from reshard._core.errors import Error
from reshard._core.facts import ModelConfig
from reshard._edits.adapters.base_models import BaseModel
from reshard._edits.adapters.extracting import extract_adapter
from reshard._edits.adapters.folding import Means, fold_adapters
from reshard._edits.adapters.names import PeftModel, is_vocabulary, sort_weights
from reshard._edits.adapters.settings import Settings
from reshard._edits.adapters.tokens import with_vocabulary
from reshard._edits.casting import Casting
from reshard._pipeline.goal import Job
from reshard._storage import files
from reshard._storage.stores import is_url


def fold(checkpoint: Checkpoint, settings: Settings, casting: Casting, job: Job) -> Checkpoint:
    """Fold the adapter into the checkpoint's own weights."""
    is_in_order = checkpoint.source.is_in_model_order
    describe = partial(_describe, checkpoint.config, is_in_order=is_in_order)
    return fold_adapters(
        checkpoint, settings, Means(casting, job.are_equal, job.contents, describe)
    )


def set_apart(checkpoint: Checkpoint, settings: Settings, job: Job) -> Checkpoint:
    """Keep the adapter, with every weight that has optimizer state and any resized vocabulary."""
    settings.require_lora()
    trained = {state.parameter for state in job.source.of_kind(Kind.OPTIMIZER) if state.parameter}
    model, original = sort_weights(checkpoint, settings), _config_of_base(settings, job)
    configs = [config for config in (original, checkpoint.config) if config and model.is_whole]
    resized = {name for config in configs for name in _resized(model, config)}
    result = extract_adapter(checkpoint, settings, trained | resized)
    frozen = (e.name for n, e in model.own.items() if is_vocabulary(n) and n not in model.copies)
    recorded = settings.values.get("base_model_name_or_path")
    if recorded and original is None and not result.log.dropped.keys().isdisjoint(frozen):
        return result.note(
            f"Taking the vocabulary for that of {recorded}. If the run added tokens, pass that "
            "model's --config, which keeps their rows"
        )
    return result


def _resized(model: PeftModel, config: ModelConfig) -> list[str]:
    """Name the vocabulary's entries, if the config gives them another size."""
    base = _describe(config, model.own)
    axes = {name: axis for name, axis in base.vocabulary_axes().items() if name in model.own}
    for name, axis in axes.items():
        length = base.stated_length(name, axis)
        if length and model.own[name].tensor.shape[axis : axis + 1] != (length,):
            return [model.own[name].name for name in axes]
    return []


def _config_of_base(settings: Settings, job: Job) -> ModelConfig | None:
    """Read it if the adapter names a folder on this machine."""
    folder = settings.values.get("base_model_name_or_path")
    if isinstance(folder, str) and folder and not is_url(folder):
        path = files.join(folder, "config.json")
        with suppress(Error, OSError, ValueError):  # The path is the training machine's.
            return ModelConfig(read_object(path, job.reader), path)
    return None


def _describe(
    config: ModelConfig | None, names: Collection[str], is_in_order: bool = False
) -> BaseModel:
    """Find a class that has these modules. A config often names another task's."""
    modules = {name.partition(".")[0] for name in names}
    if config is None:
        return BaseModel(config, names, is_in_order)
    for class_name in classes_for(config):
        architecture = architecture_of(class_name, config)
        if modules <= {name.partition(".")[0] for name in architecture.weights}:
            return KnownModel(architecture, config, names)
    return BaseModel(config, names, is_in_order)


class KnownModel(BaseModel):
    is_of_known_class = True

    def __init__(
        self, architecture: Architecture, config: ModelConfig, names: Collection[str]
    ) -> None:
        super().__init__(config, names)
        self._architecture, self._config = architecture, config

    def ties(self) -> list[Sequence[str]]:
        return [tie.names for tie in dict.fromkeys(self._architecture.ties.values())]

    def config_unties(self) -> bool:
        return not self._architecture.ties_regardless

    def vocabulary_axes(self) -> dict[str, int]:
        return self._axes or super().vocabulary_axes()

    @cached_property
    def _axes(self) -> dict[str, int]:
        """Find the lengths that grow with `vocab_size`."""
        sizes = (with_vocabulary(self._config, 1, size) for size in (1, 2))
        small, large = (architecture_of(self._architecture.class_name, own) for own in sizes)
        return {
            name: axis
            for name in small.weights
            for axis, pair in enumerate(
                zip(small.shape(name) or (), large.shape(name) or (), strict=False)
            )
            if pair[0] != pair[1]
        }

    def stated_length(self, name: str, axis: int) -> int | None:
        shape = self._architecture.shape(name)
        return shape[axis] if shape else None

    def order(self) -> Collection[str]:
        return self._architecture.weights

    def keeps_fp32(self, name: str, dtype: DType) -> bool:
        return self._architecture.keeps_fp32(name, dtype.name)

    def ignores(self, name: str) -> bool:
        return self._architecture.may_have(name)
