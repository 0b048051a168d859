"""bitsandbytes: NF4 and FP4 in blocks of the flattened weight, and int8 by rows."""

import struct
from collections.abc import Mapping
from functools import partial
from math import isfinite, prod
from typing import Any

from reshard._containers.json_files import parse_object
from reshard._core import ops
from reshard._core.arithmetic.dequantizing import Coding, Packed, Scaled, levels_of, times
from reshard._core.box import is_shape
from reshard._core.checkpoint import Checkpoint, Tree
from reshard._core.dtypes import DTYPES, FLOAT32, UINT8
from reshard._core.errors import ConversionError
from reshard._core.graph import Node
from reshard._edits.adapters.base_models import BaseModel
from reshard._edits.adapters.settings import known
from reshard._edits.dequantizing.stored import FLOATS, Decoder, Stored, viewed_as
from reshard._edits.quantization import module_of, quantized_weights

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * n / 192 for sign in (1, -1) for n in (0, 1, 128, 192, 64, 96, 32, 48))
_LEVELS = {"nf4": _NF4, "fp4": _FP4}
_CODINGS = {kind: Coding(4, levels_of(own), is_high_first=True) for kind, own in _LEVELS.items()}
_FP4_WITH_SIGNED_ZERO = _CODINGS["fp4"]._replace(levels=levels_of((*_FP4[:8], -0.0, *_FP4[9:])))
_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind for kind in _LEVELS}
_ABSMAX, _TABLE, _NESTED_TABLE = "weight.absmax", "weight.quant_map", "weight.nested_quant_map"
_NESTED_ABSMAX, _FORMAT = "weight.nested_absmax", "weight_format"
_DECODER = __name__.rpartition(".")[2]
_GPU_ORDERS = {1: "col32", 2: "col_turing", 3: "col_ampere"}


def decoder(source: Checkpoint) -> Decoder:
    small_roles = *_STATES, _TABLE, _NESTED_TABLE, _FORMAT
    return Decoder(partial(_decode, source, _model_types(source)), small_roles)


def maybe_conv1d(source: Checkpoint) -> list[str]:
    """Name the weights that are called like a Conv1D's, in a model that no list of types has."""
    conv1d = known("conv1d")
    if _model_types(source) & {*conv1d["model_types"], *conv1d["linear_types"]}:
        return []
    weights = (own for own in quantized_weights(source).values() if own.decoder == _DECODER)
    return [own.name for own in weights if _is_named_like_conv1d(own.name)]


def _model_types(source: Checkpoint) -> set[str]:
    return BaseModel(source.config, ()).model_types


def _decode(source: Checkpoint, model_types: set[str], stored: Stored) -> Node:
    is_int8 = "SCB" in stored.parts or _FORMAT in stored.parts
    plain = _of_int8(stored, source) if is_int8 else _of_four_bits(stored)
    was_conv1d = _was_conv1d(stored, model_types, has_config=source.config is not None)
    return ops.transpose(plain) if was_conv1d else plain


def _is_named_like_conv1d(weight: str) -> bool:
    module = module_of(weight).removesuffix(".").removesuffix(".base_layer")
    return module.rpartition(".")[2] in known("conv1d")["modules"]


def _was_conv1d(stored: Stored, model_types: set[str], has_config: bool) -> bool:
    """Whether transformers has transposed the weight, to quantize it as a linear layer's."""
    if not _is_named_like_conv1d(stored.weight.name):
        return False
    if not model_types:
        way = "State the model_type in its config" if has_config else "Pass its --config"
        raise ConversionError(
            f"{stored.weight}, which stores a Conv1D transposed, and only the model's type tells "
            f"whether this is one. {way}."
        )
    return not model_types.isdisjoint(known("conv1d")["model_types"])


def _of_int8(stored: Stored, source: Checkpoint) -> Node:
    codes = stored.part("weight", ("int8",))
    if len(codes.shape) != 2:
        raise stored.damage("weight", f"has the shape {list(codes.shape)}, and is no matrix")
    _require_rows(stored, source)
    largest = stored.part("SCB", FLOATS, codes.shape[:1])
    products = Scaled(codes, viewed_as(largest, (codes.shape[0], 1)), (1, codes.shape[1]))
    # The library rounds each of its two products.
    return ops.cast(times(ops.cast(products, largest.dtype), ops.filled(1 / 127)), largest.dtype)


def _require_rows(stored: Stored, source: Checkpoint) -> None:
    order: object = "row"
    if _FORMAT in stored.parts:
        number = int.from_bytes(stored.contents.get(_FORMAT, b"\xff")[:8], "little")
        order = _GPU_ORDERS.get(number, number or "row")
    elif text := source.entries.get(module_of(stored.weight.name) + _FORMAT):
        order = text.content.root if isinstance(text.content, Tree) else order
    if order != "row":
        raise ConversionError(
            f"{stored.weight}, in the order {order!s:.20} of a GPU's kernels, which --dequantize "
            "does not know. Load it with bitsandbytes 0.44 or older, and save it from the CPU."
        )


def _of_four_bits(stored: Stored) -> Node:
    role, state = _state_of(stored)
    shape, block, codes = tuple(state["shape"]), state["blocksize"], stored.codes
    count, coding = prod(shape), _coding(_STATES[role], shape[-1], block)
    needed = len(coding.units(0, count, codes.dtype.itemsize))
    if codes.shape not in ((needed, 1), (needed,)):
        raise stored.damage(
            role,
            f"gives the shape {list(shape)}, which takes [{needed}, 1] of {codes.dtype}, not "
            f"{list(codes.shape)}",
        )
    scales = _absmax(stored, state, -(-count // block))
    # Blocks run on through the ends of rows.
    has_whole_rows = shape[-1] % block == 0 and shape[-1] % (2 * codes.dtype.itemsize) == 0
    rows = count // shape[-1] if has_whole_rows else 1
    codes, scales = (viewed_as(own, (rows, own.box.volume // rows)) for own in (codes, scales))
    plain = Scaled(Packed(codes, coding, count // rows), scales, (1, block))
    return ops.cast(ops.reshape(plain, shape), DTYPES[state["dtype"]])


def _coding(kind: str, columns: int, block: int) -> Coding:
    """FP4 has a second 0, whose sign differs between the library's kernels. Follow the CPU's."""
    is_unvectorized = columns % block and not columns % 2 and block < 2048
    return _FP4_WITH_SIGNED_ZERO if kind == "fp4" and is_unvectorized else _CODINGS[kind]


def _state_of(stored: Stored) -> tuple[str, dict[str, Any]]:
    """Find the JSON that describes a weight, and check it against the other parts."""
    role, *others = [own for own in _STATES if own in stored.parts] or [_expected_state(stored)]
    text = stored.content(role, ("uint8",))
    state, kind = parse_object(text, stored.parts[role].name), _STATES[role]
    if others:
        raise stored.damage(others[0], "is a second description of it")
    for key in _unsound_keys(state, kind, _NESTED_ABSMAX in stored.parts):
        raise stored.damage(role, f"gives {state.get(key)!r:.40} as its {key}")
    if not _has_levels(stored, kind):
        raise stored.damage(_TABLE, f"is not the table of {kind.upper()}")
    return role, state


def _unsound_keys(state: Mapping[str, Any], kind: str, is_nested: bool) -> list[str]:
    is_nested |= "nested_offset" in state
    shape, offset = state.get("shape"), state.get("nested_offset")
    sound = {
        "quant_type": state.get("quant_type") == kind,
        "shape": is_shape(shape) and min(shape or [0]) > 0,
        "blocksize": _is_size(state.get("blocksize")),
        "dtype": state.get("dtype") in FLOATS,
        "nested_blocksize": not is_nested or _is_size(state.get("nested_blocksize")),
        "nested_dtype": not is_nested or state.get("nested_dtype") in FLOATS,
        "nested_offset": not is_nested or (isinstance(offset, int | float) and abs(offset) < 3e38),
    }
    return [key for key, is_sound in sound.items() if not is_sound]


def _expected_state(stored: Stored) -> str:
    has_table = _TABLE in stored.parts
    fitting = (role for role, kind in _STATES.items() if has_table and _has_levels(stored, kind))
    return next(fitting, next(iter(_STATES)))


def _has_levels(stored: Stored, kind: str) -> bool:
    """The library goes by the kind, so a table that a cast has rounded does no harm."""
    pairs = zip(stored.numbers(_TABLE, FLOATS, (16,)), _LEVELS[kind], strict=True)
    return all(abs(own - level) < 0.004 for own, level in pairs)


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 31


def _absmax(stored: Stored, state: Mapping[str, Any], count: int) -> Node:
    """Give the scale of each block. Double quantization stores those as codes too."""
    if "nested_offset" not in state:
        return stored.part(_ABSMAX, FLOATS, (count,))
    block, dtype = state["nested_blocksize"], DTYPES[state["nested_dtype"]]
    codes = viewed_as(stored.part(_ABSMAX, (UINT8.name,), (count,)), (1, count))
    scales = stored.part(_NESTED_ABSMAX, (FLOAT32.name,), (-(-count // block),))
    levels = stored.content(_NESTED_TABLE, (FLOAT32.name,), (256,))
    if not isfinite(sum(struct.unpack("<256f", levels))):
        raise stored.damage(_NESTED_TABLE, "has values that are not finite")
    packed, scales = Packed(codes, Coding(8, levels), count), viewed_as(scales, (1, *scales.shape))
    offset = state["nested_offset"]
    if dtype == FLOAT32:
        return Scaled(packed, scales, (1, block), offset=offset)
    centered = ops.cast(Scaled(packed, scales, (1, block)), dtype)
    return ops.cast(times(centered, ops.filled(1), ops.cast(ops.filled(-offset), dtype)), dtype)
