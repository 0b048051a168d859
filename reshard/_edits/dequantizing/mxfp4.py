"""MXFP4 in `blocks` of bytes, each with a power of two in `scales`."""

from math import prod

from reshard._core import ops
from reshard._core.arithmetic.dequantizing import E2M1, Packed, Scaled
from reshard._core.checkpoint import Checkpoint
from reshard._core.graph import Node
from reshard._edits.dequantizing.stored import Decoder, Stored, viewed_as

_BLOCK = 32


def decoder(_: Checkpoint) -> Decoder:
    return Decoder(_decode)


def _decode(stored: Stored) -> Node:
    role, blocks = stored.weight.role_of(stored.weight.codes), stored.codes
    if len(blocks.shape) < 2 or 2 * blocks.shape[-1] != _BLOCK:
        raise stored.damage(role, f"has the shape {list(blocks.shape)}, not blocks of 16 bytes")
    *outer, count, _ = blocks.shape
    scales = stored.part(
        role.replace("blocks", "scales"), ("uint8", "float8_e8m0fnu"), (*outer, count)
    )
    rows, columns = prod(outer), count * _BLOCK
    codes = Packed(viewed_as(blocks, (rows, columns // 2)), E2M1, columns)
    matrix = Scaled(codes, viewed_as(scales, (rows, count)), (1, _BLOCK))
    plain = ops.reshape(matrix, (*outer, columns))
    # transformers holds experts as [expert, in, out]. OpenAI's own code, whose names have a dot
    # before `blocks`, holds them as they are stored.
    return ops.permute(plain, (0, 2, 1)) if role == "weight_blocks" and len(outer) == 2 else plain
