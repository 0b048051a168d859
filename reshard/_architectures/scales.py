"""The scales of FP8 weights, which can follow a weight that is stacked, fused or split."""

from reshard._architectures.operations import Lanes, only_regroups
from reshard._architectures.reading import FP8_SCALES
from reshard._architectures.table import Json
from reshard._containers.json_files import nested_items
from reshard._core.box import is_shape
from reshard._core.checkpoint import Kind
from reshard._core.errors import DEQUANTIZE, ConversionError
from reshard._core.facts import ModelConfig
from reshard._edits.attached import Slot

SCALES: Slot = (Kind.WEIGHT, FP8_SCALES)


def require_whole_blocks(
    steps: Json, before: Lanes, after: Lanes, config: ModelConfig | None
) -> None:
    """Refuse moves that would cut a block of weights which share a scale."""
    stated = nested_items(config.values if config else {})
    blocks = [own for key, own in stated if key == "weight_block_size" and is_shape(own)]
    shapes = {tensor.shape[-2:] for lane in (*before, *after) for tensor in lane}
    is_sound = only_regroups(steps) and bool(blocks) and len(blocks[0]) == 2
    for lengths, block in zip(
        zip(*shapes, strict=False), blocks[0] if is_sound else (), strict=False
    ):
        is_sound &= len(set(lengths)) == 1 or all(block and n % block == 0 for n in lengths)
    if not is_sound:
        raise ConversionError(
            "It is FP8, and the blocks that share a scale do not survive its repacking.",
            hint=DEQUANTIZE,
        )
