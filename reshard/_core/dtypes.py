"""Element types, under the names that torch, numpy and Paddle share."""

from typing import NamedTuple

from reshard._core.errors import UsageError, suggestion


class DType(NamedTuple):
    name: str
    itemsize: int
    safetensors: str | None
    """The code in a safetensors header, if that format has the type."""

    def __str__(self) -> str:
        return self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 1, "BOOL"),
        DType("uint8", 1, "U8"),
        DType("uint16", 2, "U16"),
        DType("uint32", 4, "U32"),
        DType("uint64", 8, "U64"),
        DType("int8", 1, "I8"),
        DType("int16", 2, "I16"),
        DType("int32", 4, "I32"),
        DType("int64", 8, "I64"),
        DType("bfloat16", 2, "BF16"),
        DType("float16", 2, "F16"),
        DType("float32", 4, "F32"),
        DType("float64", 8, "F64"),
        DType("float8_e4m3fn", 1, "F8_E4M3"),
        DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
        DType("float8_e5m2", 1, "F8_E5M2"),
        DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", 1, "F8_E8M0"),
        # As in torch, one element is a byte that holds two values.
        DType("float4_e2m1fn_x2", 1, "F4"),
        DType("complex32", 4, None),
        DType("complex64", 8, "C64"),
        DType("complex128", 16, None),
    )
}

UINT8, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOAT4_PAIR = (
    DTYPES[name]
    for name in ("uint8", "bfloat16", "float16", "float32", "float64", "float4_e2m1fn_x2")
)

CASTABLE = frozenset((BFLOAT16, FLOAT16, FLOAT32, FLOAT64))
"""The types whose values mean the same without a scale, so that a cast between them is sound."""

_SHORT_NAMES = {
    "bf16": BFLOAT16,
    **dict.fromkeys(("fp16", "f16", "half"), FLOAT16),
    **dict.fromkeys(("fp32", "f32", "float"), FLOAT32),
    **dict.fromkeys(("fp64", "f64", "double"), FLOAT64),
}


def needs_scale(dtype: DType) -> bool:
    return dtype.name.startswith(("float8", "float4"))


def parse_cast_target(dtype: object) -> DType:
    """Return the type that `dtype` names: a string, or a dtype of torch, numpy or Paddle."""
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().rpartition(".")[2]
    choices = _SHORT_NAMES | {known.name: known for known in CASTABLE}
    if name not in choices:
        nearest = suggestion(name, (choice for choice in choices if choice[-1].isdigit()))
        raise UsageError(f"Cannot cast to {name!r}: choose bf16, fp16, fp32 or fp64.{nearest}")
    return choices[name]
