"""What a trainer's files need to know of the live model: its order, its buffers and its ties."""

from contextlib import suppress

from reshard._architectures.reading import Reading
from reshard._architectures.true_configs import read_as_stated
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import ConversionError
from reshard._edits.attached import weights_with_state


def as_live_model(checkpoint: Checkpoint) -> Reading | None:
    """Read the weights, if they are those of the config's live model."""
    with suppress(ConversionError):
        reading = read_as_stated(checkpoint.config, weights_with_state(checkpoint)[1], False)
        if reading and reading.is_live and 2 * len(reading.packings) > len(reading.shapes):
            return reading
    return None


def in_live_order(reading: Reading) -> list[str] | None:
    """Sort the names as `model.parameters()` does. None if the table lacks a place for some."""
    places = {name: at for at, name in enumerate(reading.architecture.weights)}
    live = {own.names[0]: own.live[0] for own in reading.packings}
    if not places.keys() >= set(live.values()):
        return None
    return sorted(reading.shapes, key=lambda name: places.get(live.get(name, ""), len(places)))


def listed_buffers(reading: Reading) -> dict[str, bool]:
    """Say of each weight that the table lists whether it is a buffer."""
    weights = reading.architecture.weights
    own = ((packing.names[0], weights.get(packing.live[0])) for packing in reading.packings)
    return {name: weight.is_buffer for name, weight in own if weight}
