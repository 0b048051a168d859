"""What the table knows of a base, under the names that an adapter has for its weights."""

from collections.abc import Collection, Mapping, Sequence

from reshard._architectures.architecture import Architecture
from reshard._core.dtypes import DType
from reshard._core.facts import ModelConfig
from reshard._pipeline.adapted_models import KnownModel


class SpelledModel(KnownModel):
    def __init__(
        self,
        architecture: Architecture,
        config: ModelConfig,
        live: Mapping[str, str],
        names: Collection[str],
    ) -> None:
        """`live` gives the live name for each of the adapter's that stands for a whole weight."""
        super().__init__(architecture, config, names)
        self._live, self._spelling = live, {own: name for name, own in live.items()}

    def _spelled(self, live: str) -> str:
        return self._spelling.get(live, live)

    def ties(self) -> list[Sequence[str]]:
        return [list(map(self._spelled, tie)) for tie in super().ties()]

    def vocabulary_axes(self) -> dict[str, int]:
        return {self._spelled(name): axis for name, axis in super().vocabulary_axes().items()}

    def order(self) -> Collection[str]:
        return list(map(self._spelled, super().order()))

    def keeps_fp32(self, name: str, dtype: DType) -> bool:
        return super().keeps_fp32(self._live.get(name, name), dtype)
