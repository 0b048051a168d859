"""Laying out what `torch.save` would write."""

import pickle
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from reshard._containers import zips
from reshard._containers.pickles.emit import Emitter, integer, integers, text
from reshard._containers.pickles.inert import Global, Ordered, Tensor
from reshard._containers.torch_load import STORAGE_DTYPES, Storage
from reshard._core import ops
from reshard._core.box import Shape, row_major_strides
from reshard._core.dtypes import DType
from reshard._core.errors import CheckpointError
from reshard._core.graph import Node, View
from reshard._core.output import OutputFile, Payload
from reshard._core.spans import Span, Window

_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}
_UNTYPED = Global("torch.storage", "UntypedStorage")


def torch_file(name: str, root: Any, commits: bool = False) -> OutputFile:
    """Lay out a file from which `torch.load` returns `root`, a tree with `Tensor` leaves."""
    payloads, footer = _lay_out(name, root)
    return OutputFile(name, payloads=payloads, footer=footer, commits=commits)


def is_own_file(window: Window) -> bool:
    """Whether `torch_file` laid it out. torch writes a serialization id beside the byteorder."""
    try:
        members = zips.Archive(window).members
    except CheckpointError:
        return False
    return "archive/byteorder" in members and "archive/.data/serialization_id" not in members


def embedded_tensor(name: str, tensor: Node) -> Payload:
    """Lay out one tensor as `torch.save` does, for a place within a larger file."""
    return Payload(name, tensor, *_framing(tensor.dtype, tensor.shape))


def embedded_size(dtype: DType, shape: Shape) -> int:
    head, tail, _ = _framing(dtype, shape)
    return len(head) + prod(shape) * dtype.itemsize + len(tail)


@lru_cache(maxsize=4096)
def _framing(dtype: DType, shape: Shape) -> tuple[bytes, bytes, tuple[int, ...]]:
    """Return what surrounds the data of a tensor that is saved alone, and where its CRC goes."""
    [payload], footer = _lay_out("", Tensor(View(dtype, shape, Span.of(b""))))
    moved = tuple(len(payload.tail) + position for position in payload.crc_in_footer)
    return payload.head, payload.tail + footer, payload.crc_in_tail + moved


def _lay_out(name: str, root: Any) -> tuple[list[Payload], bytes]:
    emitter = _TorchEmitter(name)
    emitter.value(root)
    end = emitter.finish()
    pickled = (name, _join_runs(emitter.payloads, end)) if emitter.payloads else end
    storages = [(f"archive/data/{key}", named) for key, named in emitter.storages.values()]
    first = [("archive/data.pkl", pickled), ("archive/byteorder", b"little")]
    return zips.lay_out([*first, *storages, ("archive/version", b"3\n")])


def _join_runs(runs: Sequence[Payload], end: bytes) -> Node:
    """Describe a pickle whose long runs stay where they are until the engine copies them."""
    parts = [part for run in runs for part in (ops.raw_bytes(Span.of(run.head)), run.tensor)]
    return ops.concat([*parts, ops.raw_bytes(Span.of(end))], 0)


class _TorchEmitter(Emitter):
    def __init__(self, name: str) -> None:
        super().__init__(protocol=2)
        self._name = name
        self.storages: dict[Node, tuple[str, tuple[str, Node]]] = {}
        """The key and the name of each node. Each is stored once, so tied weights stay tied."""

    def tensor(self, tensor: Tensor) -> None:
        if tensor.is_parameter:
            self.name(Global("torch._utils", "_rebuild_parameter"))
            self.out += pickle.MARK
        self._plain_tensor(tensor)
        if tensor.is_parameter:
            self.value(tensor.requires_grad)
            self.value(Ordered())
            self.out += pickle.TUPLE + pickle.REDUCE

    def _immutable(self, value: Any) -> None:
        if isinstance(value, Storage):
            count = value.span.length // value.dtype.itemsize
            self._storage(self._name, ops.raw_bytes(value.span), value.kind, count)
        else:
            super()._immutable(value)

    def _storage(self, name: str, node: Node, kind: Global, count: int) -> None:
        key, _ = self.storages.setdefault(node, (str(len(self.storages)), (name, node)))
        self.out += pickle.MARK + text("storage")
        self.name(kind)
        self.out += text(key) + text("cpu") + integer(count) + pickle.TUPLE + pickle.BINPERSID

    def _plain_tensor(self, tensor: Tensor) -> None:
        node = tensor.node
        storage = _STORAGE_NAMES.get(node.dtype)
        self.name(Global("torch._utils", "_rebuild_tensor_v2" if storage else "_rebuild_tensor_v3"))
        self.out += pickle.MARK
        kind = Global("torch", storage) if storage else _UNTYPED
        count = node.box.volume if storage else node.nbytes
        self._storage(tensor.name or self._name, node, kind, count)
        self.out += integer(0) + integers(node.shape) + integers(row_major_strides(node.shape))
        self.value(tensor.requires_grad and not tensor.is_parameter)
        self.name(Global("collections", "OrderedDict"))
        self.out += pickle.EMPTY_TUPLE + pickle.REDUCE
        if not storage:
            self.name(Global("torch", node.dtype.name))
        self.out += pickle.TUPLE + pickle.REDUCE
