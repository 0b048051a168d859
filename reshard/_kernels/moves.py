"""Strided copies."""

from reshard._kernels.arrays import Array, np

_CACHE_LINE = 64
_WORTH_PADDING = 16384


def transposes(target: Array, source: Array) -> bool:
    """Whether the two are dense along different axes. `source` has its densest axis last."""
    return source.ndim > 1 and target.strides[-1] != min(target.strides)


def move(target: Array, source: Array, spare: memoryview) -> None:
    """Copy `source`, whose densest axis is its last, using `spare` as working space."""
    if source.size < _WORTH_PADDING or not transposes(target, source):
        target[...] = source
        return
    # Rows of weights are multiples of large powers of two long, so a column of them falls into
    # a few cache sets. Padding rows to an odd number of cache lines is about ten times faster.
    lines = -(-source.shape[-1] * source.itemsize // _CACHE_LINE) | 1
    pitch = lines * _CACHE_LINE // source.itemsize
    steps = len(spare) // (pitch * source.itemsize * (source[0].size // source.shape[-1]))
    if not steps or source.shape[-1] * source.itemsize < 2 * _CACHE_LINE:
        target[...] = source
        return
    for start in range(0, len(source), steps):
        block = source[start : start + steps]
        padded: Array = np.ndarray((*block.shape[:-1], pitch), source.dtype, spare)
        padded = padded[..., : block.shape[-1]]
        padded[...] = block
        target[start : start + steps] = padded
