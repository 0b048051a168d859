"""Casts between floating-point types: to nearest, ties to even, with one NaN."""

from reshard._core.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, DType
from reshard._core.errors import ConversionError
from reshard._kernels.arrays import Array, np, numpy_dtype

_INFINITY = {BFLOAT16: 0x7F80, FLOAT16: 0x7C00, FLOAT32: 0x7F80_0000, FLOAT64: 0x7FF0 << 48}
_INFINITY |= {DTYPES["float8_e4m3fn"]: 0x7F, DTYPES["float8_e5m2"]: 0x7C}  # The first has only NaN.
HAVE_SPECIAL_VALUES = frozenset(_INFINITY)
_QUIET_NAN = {BFLOAT16: 0x7FC0, FLOAT16: 0x7E00, FLOAT32: 0x7FC0_0000, FLOAT64: 0x7FF8 << 48}
_SAFE_IN_BFLOAT16 = 3.38e38
_STAYS_IN_CACHE = 1 << 17


def cast(
    target: Array, dtype: DType, source: Array, source_dtype: DType, spare: memoryview | None = None
) -> None:
    """Cast between two arrays of plain bits. A finite value may not become infinite."""
    # Integer arithmetic is as fast as ml_dtypes, whose import takes over half a second.
    if (source_dtype, dtype) == (BFLOAT16, FLOAT32) and not has_special_values(source, BFLOAT16):
        np.left_shift(source, 16, out=target, dtype=np.uint32)
        return
    if (source_dtype, dtype) == (FLOAT32, BFLOAT16) and _fits_bfloat16(source):
        _round_to_bfloat16(target, source, spare)
        return
    values = source.view(numpy_dtype(source_dtype))
    with np.errstate(all="ignore"):
        rounds_twice = (source_dtype, dtype) == (FLOAT64, BFLOAT16)
        rounded = _to_odd_float32(values) if rounds_twice else values
        if rounds_twice and _fits_bfloat16(bits := rounded.view(np.uint32)):
            _round_to_bfloat16(target, bits, spare)
            return
        np.copyto(target.view(numpy_dtype(dtype)), rounded, casting="unsafe")
        if has_special_values(target, dtype):
            _settle_special_values(target, dtype, values)


def float_values(bits: Array, dtype: DType) -> Array:
    """Give the values of a kernel's input, in at least float32. They may share its memory."""
    if dtype != BFLOAT16:
        values = bits.view(numpy_dtype(dtype))
        return values.astype(np.float32) if dtype == FLOAT16 else values
    # Two bytes further on, each element fills the high half of its own float32, and zeros the low
    # half of the next. That takes one pass, and a shift takes two.
    room = np.empty(bits.size + 1, np.uint32)
    room[0] = 0
    np.copyto(np.ndarray(bits.shape, np.uint32, room, 2), bits)
    return room[:-1].view(np.float32).reshape(bits.shape)


def rounded_to_bfloat16(values: Array) -> Array:
    """Give the flat bits of float32 values. A NaN stays one only if its low half is zero."""
    result = np.empty(values.size, np.uint16)
    _round_to_bfloat16(result, values.view(np.uint32).ravel(), None)
    return result


def rounds_to(master: Array, weight: Array, dtype: DType) -> bool:
    """Whether each float32 master has its weight as a nearest value. Both are plain bits."""
    master, weight = master.reshape(-1), weight.reshape(-1)
    if dtype == BFLOAT16:
        distance = np.left_shift(weight, 16, dtype=np.uint32)
        distance -= master
        distance += 0x8000  # Half a step of bfloat16. A difference below 0 wraps round.
        if distance.max(initial=0) <= 0x10000:
            return True
    with np.errstate(all="ignore"):
        stored = weight.view(numpy_dtype(dtype))
        rounded = master.view(np.float32).astype(stored.dtype)
        return bool(((rounded == stored) | (np.isnan(rounded) & np.isnan(stored))).all())


def has_special_values(bits: Array, dtype: DType) -> bool:
    """Whether there is an infinity or a NaN. Two maxima need no temporary array."""
    sign = 1 << (8 * dtype.itemsize - 1)
    infinity = _INFINITY[dtype]
    signed = bits.view(f"i{dtype.itemsize}")
    return int(bits.max()) >= sign | infinity or int(signed.max()) >= infinity


def _settle_special_values(target: Array, dtype: DType, values: Array) -> None:
    result = target.view(numpy_dtype(dtype))
    overflowed = np.isinf(result) & np.isfinite(values)
    if overflowed.any():
        raise ConversionError(
            f"the value {float(values[overflowed][0]):g} overflows to infinity in {dtype}. "
            "Choose a wider --dtype, or spare this tensor with --keep-dtype."
        )
    target[np.isnan(result)] = _QUIET_NAN[dtype]


def _to_odd_float32(values: Array) -> Array:
    """Round to odd in float32, which ml_dtypes goes through, so the second rounding is exact."""
    narrow = values.astype(np.float32)
    bits = narrow.view(np.uint32)
    inexact = (narrow != values) & np.isfinite(narrow)
    bits -= inexact & (np.abs(narrow) > np.abs(values))
    bits |= inexact
    return narrow


def _fits_bfloat16(bits: Array) -> bool:
    values = bits.view(np.float32)
    return bool(values.max() < _SAFE_IN_BFLOAT16 and values.min() > -_SAFE_IN_BFLOAT16)


def _round_to_bfloat16(target: Array, bits: Array, spare: memoryview | None) -> None:
    """Round by adding just under half of the last kept bit, and one more if that bit is odd."""
    room = spare if spare is not None and len(spare) >= bits.nbytes else None
    steps = max(len(bits) * _STAYS_IN_CACHE // bits.size, 1)
    work: Array = np.ndarray(bits[:steps].shape, np.uint32, room)
    for start in range(0, len(bits), steps):
        part = bits[start : start + steps]
        rounded = work[: len(part)]
        np.right_shift(part, 16, out=rounded)
        rounded &= 1
        rounded += part
        rounded += 0x7FFF
        rounded >>= 16
        np.copyto(target[start : start + steps], rounded, casting="unsafe")
