"""Finding a chunk's elements within the `torch.save` zip that holds it."""

from typing import TYPE_CHECKING

from reshard._containers import zips
from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_load import load_archive, load_torch
from reshard._core.box import Shape
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError
from reshard._core.graph import LazyView, View
from reshard._core.spans import Span, Window, start_of

if TYPE_CHECKING:
    from reshard._core.columns import Framing

_LONGEST_HEAD = 4096


class ChunkUnpacker:
    """Parses a header once for all chunks of one shape and dtype, and compares the others."""

    def __init__(self) -> None:
        self._framings: dict[tuple[DType, Shape, int], Framing] = {}

    def unpack(self, chunk: LazyView, window: Window) -> View:
        source, start, length, _ = window.span
        framing = self._framings.get((chunk.dtype, chunk.shape, length))
        if framing is None or window.read(0, len(framing.head)) != framing.head:
            return self._parse(chunk, window)
        head, size, offset, strides, crc_offset = framing
        crc = None if crc_offset is None else int.from_bytes(window.read(crc_offset, 4), "little")
        data = Span(source, start + len(head), size, crc)
        return View(chunk.dtype, chunk.shape, data, offset, strides)

    def framing(self, chunk: LazyView, window: Window) -> "Framing | None":
        """Give the framing that chunks like this one probably have."""
        self.unpack(chunk, window)
        return self._framings.get((chunk.dtype, chunk.shape, window.span.length))

    def _parse(self, chunk: LazyView, window: Window) -> View:
        is_zip = start_of(window, 4) == zips.MAGIC
        archive = zips.Archive(window) if is_zip else None
        value = load_archive(archive) if archive else load_torch(window)
        view = value.node if isinstance(value, Tensor) else None
        if not isinstance(view, View) or (view.dtype, view.shape) != (chunk.dtype, chunk.shape):
            found = f"{view.dtype} {list(view.shape)}" if view else "no tensor"
            raise CheckpointError(
                f"{window.span.file} holds {found} at byte {chunk.span.offset:,}, where the index "
                f"has {chunk.dtype} {list(chunk.shape)}. They may come from different saves."
            )
        if archive is not None and view.span.source == window.span.source:
            self._remember(view, archive)
        return view

    def _remember(self, view: View, archive: zips.Archive) -> None:
        from reshard._core.columns import Framing

        window = archive.window
        head_size = view.span.offset - window.span.offset
        before = {name: m for name, m in archive.members.items() if m.header_offset < head_size}
        if head_size <= _LONGEST_HEAD and any(name.endswith("/data.pkl") for name in before):
            member = max(before.values(), key=lambda member: member.header_offset)
            head = window.read(0, head_size)
            crc_offset = member.crc_offset if archive.has_crcs else None
            framing = Framing(head, view.span.length, view.offset, view.strides, crc_offset)
            self._framings[view.dtype, view.shape, window.span.length] = framing
