"""The safetensors layout: a length, a JSON header, then the tensors with no gaps.

The safetensors library can neither stream a tensor nor tell or choose where one lies.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from reshard._containers.json_files import MOST_JSON_BYTES, parse_object
from reshard._core.box import Shape, is_shape
from reshard._core.deferring import Regex
from reshard._core.dtypes import DTYPES, FLOAT4_PAIR, FLOAT32
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.graph import Node, View
from reshard._core.output import OutputFile, Payload
from reshard._core.spans import Span, Window

_METADATA = "__metadata__"
_BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}
LIBRARY_HEADER_LIMIT = 100_000_000
_SURROGATE = Regex(r"[\ud800-\udfff]")
_as_json = json.JSONEncoder(separators=(",", ":")).encode


class Contents(NamedTuple):
    tensors: dict[str, View]
    metadata: dict[str, Any]


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{"


def is_unicode(text: str) -> bool:
    """Whether it has no lone surrogate, which Python and JSON allow but the library refuses."""
    return text.isascii() or not _SURROGATE.search(text)


def read_safetensors(window: Window, start: int = 0) -> Contents:
    """Locate the tensors of the blob that runs from `start` to the end of the window."""
    file, available = window.span.file, window.span.length - start
    first = window.read(start, min(available, 16))
    header_size = int.from_bytes(first[:8], "little")
    if not is_safetensors(first) or header_size > MOST_JSON_BYTES:
        raise CheckpointError(
            f"{file} is not a safetensors file: it starts with {first!r}.", file=file
        )
    header = parse_object(window.read(start + 8, header_size), f"The header of {file}", True)
    metadata = header.pop(_METADATA, None)
    data = window.span.part(start + 8 + header_size, available - 8 - header_size)
    tensors = {name: _view(name, fields, data) for name, fields in header.items()}
    _check_packing(tensors, data)
    return Contents(tensors, metadata if isinstance(metadata, dict) else {})


def _view(name: str, fields: Any, data: Span) -> View:
    if not (
        isinstance(fields, dict)
        and is_shape(fields.get("shape"))
        and is_shape(fields.get("data_offsets"))
        and len(fields["data_offsets"]) == 2
    ):
        raise CheckpointError(f"{data.file}: the header's entry for {name} is damaged.")
    dtype, shape = _BY_CODE.get(str(fields.get("dtype"))), tuple(fields["shape"])
    if dtype is None:
        raise CheckpointError(f"{data.file}: {name} has the unknown dtype {fields.get('dtype')}.")
    if dtype == FLOAT4_PAIR and shape:
        shape = (*shape[:-1], shape[-1] // 2)
    begin, end = fields["data_offsets"]
    view = View(dtype, shape, data.part(begin, end - begin))
    if view.nbytes != end - begin:
        raise CheckpointError(
            f"{data.file}: {name} is {dtype} {list(shape)}, which takes {view.nbytes:,} bytes, "
            f"but the header gives it {end - begin:,}."
        )
    return view


def _check_packing(tensors: Mapping[str, View], data: Span) -> None:
    position, size = data.offset, data.offset + data.length
    for name, view in sorted(tensors.items(), key=lambda item: item[1].span[1:3]):
        if view.span.offset != position:
            fault = "overlaps" if view.span.offset < position else "leaves a gap after"
            raise CheckpointError(f"{data.file} is damaged: {name} {fault} the data before it.")
        position += view.span.length
        if position > size:
            raise CheckpointError(
                f"{data.file} has {size:,} bytes, but {name} ends at byte {position:,}. "
                "Copy the file again."
            )
    if position != size:
        raise CheckpointError(
            f"{data.file} has {size - position:,} bytes after its last tensor. Copy the file again."
        )


@lru_cache(maxsize=1024)
def _form(code: str, shape: Shape) -> str:
    """Spell what most tensors share. To dump a dict for each takes three times as long."""
    return f'"dtype":"{code}","shape":{_as_json(shape)}'


def _in_order(tensors: Mapping[str, Node]) -> list[tuple[str, Node]]:
    """Put the widest types first, so that every tensor is aligned to its element size.

    New FP8 scales come last if they are aligned there too. A file that is made front to back
    would else have to read each weight for its scales, and again for its codes.
    """
    items = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    has_codes = any(tensor.dtype == DTYPES["float8_e4m3fn"] for tensor in tensors.values())
    if has_codes and sum(tensor.nbytes for tensor in tensors.values()) % FLOAT32.itemsize == 0:
        from reshard._core.arithmetic.quantizing import codes_of

        items.sort(key=lambda item: codes_of(item[1]) is not None)
    return items


def safetensors_file(
    name: str, tensors: Mapping[str, Node], metadata: Mapping[str, str], commits: bool = False
) -> OutputFile:
    records = [f'"{_METADATA}":{_as_json(dict(metadata))}'] if metadata else []
    payloads, position = [], 0
    for key, tensor in _in_order(tensors):
        code, shape, end = tensor.dtype.safetensors, tensor.shape, position + tensor.nbytes
        if code is None or key == _METADATA or (tensor.dtype == FLOAT4_PAIR and not shape):
            raise ConversionError(
                f"safetensors cannot hold {key} ({tensor.dtype}). Write a .pt file or --exclude it."
            )
        if not is_unicode(key):
            raise ConversionError(
                f"safetensors cannot hold the name {key!a}, which is not valid Unicode. Write a "
                ".pt file or --exclude it."
            )
        if tensor.dtype == FLOAT4_PAIR:
            shape = (*shape[:-1], shape[-1] * 2)
        records.append(
            f'{_as_json(key)}:{{{_form(code, shape)},"data_offsets":[{position},{end}]}}'
        )
        payloads.append(Payload(key, tensor))
        position = end
    text = f"{{{','.join(records)}}}".encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LIBRARY_HEADER_LIMIT:
        raise ConversionError(
            f"{name} would list {len(payloads):,} tensors, more than safetensors can load from "
            "one file. Write a folder, with a smaller --max-shard-size."
        )
    return OutputFile(name, len(text).to_bytes(8, "little") + text, payloads, commits=commits)
