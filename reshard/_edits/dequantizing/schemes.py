"""What a config of compressed-tensors says of each module's weight."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard._containers.json_files import nested_items
from reshard._core.box import is_shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError, ConversionError
from reshard._edits.quantization import stated_settings

_PATTERN = "re:"


class Scheme(NamedTuple):
    """How the weights of one of the `config_groups` are quantized."""

    name: str
    is_float: bool
    bits: int
    block: tuple[int | None, int | None]
    """The rows and the columns that share a scale. None stands for all."""
    is_symmetric: bool

    def __str__(self) -> str:
        rows, columns = (own or "all" for own in self.block)
        kind = "float" if self.is_float else "int"
        return f"{self.name} ({kind}{self.bits}, with a scale for {rows} x {columns})"


class Schemes:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path = (checkpoint.config and checkpoint.config.path) or "the config"
        self.all: list[Scheme] = []
        self._by_target: dict[str, Scheme] = {}
        for name, group in _groups_in(checkpoint):
            self.all.append(scheme := self._parse(name, group["weights"]))
            targets = group.get("targets")
            self._by_target |= {str(t): scheme for t in targets} if type(targets) is list else {}
        # The library tries a module's name, then the sorted patterns, then its class.
        patterns = sorted(own for own in self._by_target if own.startswith(_PATTERN))
        self._patterns = [(self._compile(own), self._by_target[own]) for own in patterns]
        self._of_classes = [s for t, s in self._by_target.items() if re.fullmatch(r"[A-Z]\w*", t)]

    def candidates(self, module: str) -> Iterator[Sequence[Scheme]]:
        """List a module's schemes, the likeliest first. Targets may go by another form's names."""
        if len(self.all) > 1:
            named = [self._by_target[module]] if module in self._by_target else []
            yield named or [own for pattern, own in self._patterns if pattern.match(module)][:1]
            yield self._of_classes
        yield self.all

    def _compile(self, target: str) -> re.Pattern[str]:
        try:
            return re.compile(target.removeprefix(_PATTERN))
        except re.error as error:
            raise CheckpointError(f"{self.path} has the target {target!r}: {error}.") from None

    def _parse(self, name: str, weights: Mapping[str, Any]) -> Scheme:
        bits, kind = _whole(weights.get("num_bits", 8)), str(weights.get("type", "int")).lower()
        size, structure = _whole(weights.get("group_size")), weights.get("block_structure")
        if isinstance(structure, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", structure):
            structure = list(map(int, structure.split("x")))
        implied = {"None": "tensor", "-1": "channel"}.get(str(size), "group")
        strategy = str(weights.get("strategy") or implied).lower()
        sizes = {"group": [1, size], "tensor_group": [1, size], "block": structure}.get(strategy)
        block: tuple[int | None, int | None] | None
        block = {"tensor": (None, None), "channel": (1, None)}.get(strategy)
        if sizes and is_shape(sizes) and len(sizes) == 2 and all(sizes):
            block = sizes[0], sizes[1]
        if block is None or kind not in ("int", "float") or bits not in range(1, 9):
            raise ConversionError(
                f"{name} of {self.path} has weights of the type {kind:.20}, with {bits!s:.20} bits "
                f"and the strategy {strategy:.20} ({structure or size!s:.20}), which --dequantize "
                "does not know. Dequantize the model with compressed-tensors."
            )
        return Scheme(name, kind == "float", int(bits), block, bool(weights.get("symmetric", True)))


def _whole(value: Any) -> Any:
    """Take 16.0 and "16" for 16, as the library does."""
    return int(float(value)) if re.fullmatch(r"-?\d{1,9}(\.0)?", str(value)) else value


def require_only_quantized(checkpoint: Checkpoint) -> None:
    """Refuse the settings without which plain weights would be another model."""
    for key, own in nested_items(stated_settings(checkpoint)):
        if key == "sparsity_config" and isinstance(own, dict):
            stored_as = own.get("format", "dense")
            fault = f"are stored sparse, as {stored_as!s:.40}" if stored_as != "dense" else ""
        elif key == "moe_sparsity_config" and own:
            fault = "have lost experts, as its moe_sparsity_config lists"
        elif key == "transform_config" and own and not _is_folded(own):
            fault = "need the rotations of its transform_config, such as Hadamard's, at run time"
        else:
            continue
        if fault:
            raise ConversionError(
                f"The config says that the weights {fault}, which --dequantize cannot undo. Leave "
                "it out, or take the model as it was before it was compressed."
            )


def _is_folded(transforms: object) -> bool:
    """Whether all transforms are in the weights, so that the model runs without them."""
    places = [str(own) for key, own in nested_items(transforms) if key == "location"]
    return bool(places) and all(own in ("weight_input", "weight_output") for own in places)


def _groups_in(checkpoint: Checkpoint) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, groups in nested_items(stated_settings(checkpoint)):
        if key == "config_groups" and isinstance(groups, dict):
            for name, group in groups.items():
                if isinstance(group, dict) and isinstance(group.get("weights"), dict):
                    yield name, group
