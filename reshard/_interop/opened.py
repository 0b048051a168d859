"""A checkpoint that stays open, from which parts of tensors are read on demand."""

import platform
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from reshard._core.arguments import PathLike, choice
from reshard._core.dtypes import parse_cast_target
from reshard._core.errors import Error, UsageError, suggestion
from reshard._core.graph import Node
from reshard._core.job_caches import job_scope
from reshard._edits.casting import Casting, cast_weights
from reshard._interop.frameworks import FRAMEWORKS, module_for
from reshard._interop.indexing import select_part
from reshard._pipeline.precision import spare_fp32
from reshard._pipeline.request import Request
from reshard._pipeline.steps import apply_edits, log_warnings
from reshard._storage import files
from reshard._storage.reader import Reader
from reshard._storage.sources import changed


class _NoSuchTensor(Error, KeyError):
    def __str__(self) -> str:
        """Make the message on demand, since `in` and `get` also come this way."""
        name, known = self.args
        return f"The checkpoint has no tensor {name!r}.{suggestion(str(name), known)}"


class _Identity(NamedTuple):
    shared: str
    host: str
    local: str

    def is_like(self, other: "_Identity") -> bool:
        """Whether the files are the same. Inodes and ctimes may differ on another machine."""
        is_same_locally = self.host != other.host or self.local == other.local
        return self.shared == other.shared and is_same_locally


class OpenCheckpoint:
    """The state behind `Weights`. Unpickling opens the files again, and checks their identity."""

    @job_scope()
    def __init__(
        self, path: str, request: Request, framework: str, expected: _Identity | None = None
    ) -> None:
        self._path, self._request, self._framework = path, request, framework
        self.reader = Reader()
        source = request.open(path, self.reader)
        source.require_sound()
        self.checkpoint = apply_edits(request.decide(source, self.reader, "model"))
        self.nodes = {entry.name: entry.tensor for entry in self.checkpoint.tensors()}
        seen = self.reader.sources
        seen.require_unchanged(seen.seen)
        self._identity = _Identity(seen.shared_identity(), platform.node(), seen.local_identity())
        if expected is not None and not self._identity.is_like(expected):
            raise changed(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenCheckpoint, (self._path, self._request, self._framework, self._identity)

    def require(self, name: str) -> None:
        if name not in self.nodes:
            raise _NoSuchTensor(name, self.nodes.keys())

    def dtype_of(self, name: str) -> Any:
        return module_for(self._framework).native_dtype(self.nodes[name].dtype)

    def read_part(self, name: str, index: Any) -> Any:
        return self._read(self._framework, name, select_part(name, self.nodes[name], index))

    def read_array(self, name: str, dtype: Any, copy: bool | None) -> Any:
        if copy is False:
            raise UsageError(f"{name} is still in its files, so an array of it is a copy.")
        array = self._read("numpy", name, self.nodes[name])
        return array if dtype is None else array.astype(dtype, copy=False)

    def read_all(self, dtype: object, device: Any) -> Iterator[tuple[str, Any]]:
        checkpoint, framework = self.checkpoint, self._framework
        if dtype is not None:
            wanted = parse_cast_target(dtype)
            checkpoint = cast_weights(spare_fp32(checkpoint, wanted), Casting(wanted))
        entries = checkpoint.tensors()
        return ((e.name, self._read(framework, e.name, e.tensor, device)) for e in entries)

    @cached_property
    def _engine(self) -> Any:
        return self._request.settings.local_engine(self.reader)

    def _read(self, framework: str, name: str, node: Node, device: Any = None) -> Any:
        with self.reader.objects_checked():
            return module_for(framework).new_tensor(name, node, self._engine, device)


def open_checkpoint(src: PathLike, framework: str, request: Request) -> OpenCheckpoint:
    choice(framework, "framework", FRAMEWORKS)
    opened = OpenCheckpoint(files.absolute(files.normalized(src)), request, framework)
    log_warnings(opened.checkpoint.log.warnings)
    return opened
