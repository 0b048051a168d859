"""`open`: a checkpoint's weights as a mapping of tensors that are read when sliced."""

from __future__ import annotations

import operator
import platform
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from reshard._api.frameworks import FRAMEWORKS, materialized, native_dtype
from reshard._api.options import (
    Globs,
    Options,
    PathLike,
    Rules,
    Size,
    choice,
    options_from,
    with_absolute_paths,
)
from reshard._api.pipeline import edited, log_warnings, read_source
from reshard._core import ops
from reshard._core.dtypes import parse_cast_target
from reshard._core.errors import Error, UsageError, suggestion
from reshard._core.graph import Node
from reshard._edits.casting import cast_weights
from reshard._storage import files
from reshard._storage.reader import Reader
from reshard._storage.sources import changed

if TYPE_CHECKING:
    from reshard._engine.local import Engine


class _NoSuchTensor(Error, KeyError):
    def __str__(self) -> str:
        """Made on demand, since `in` and `get` also come this way."""
        name, known = self.args
        return f"The checkpoint has no tensor {name!r}.{suggestion(str(name), known)}"


class _BadIndex(Error, IndexError):
    pass


def open(
    src: PathLike,
    *,
    names: str = "keep",
    framework: str = "torch",
    state: str = "model",
    rules: Rules | None = None,
    reverse: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    dequantize: bool = False,
    from_: str | None = None,
    from_layout: PathLike | None = None,
    config: PathLike | None = None,
    max_memory: Size = "256MiB",
    workers: int | None = None,
) -> Weights:
    """Read the index of `src`, and no tensor data. `framework` is torch, numpy or paddle."""
    options = options_from(locals())
    choice(framework, "framework", FRAMEWORKS)
    path = files.absolute(files.normalized(src))
    weights = Weights(_Opening(path, with_absolute_paths(options), state, framework))
    log_warnings(weights._checkpoint.warnings)
    return weights


class _Opening(NamedTuple):
    """All that is needed to open the checkpoint again, in any process."""

    path: str
    options: Options
    state: str
    framework: str


class _Identity(NamedTuple):
    shared: str
    host: str
    local: str

    def is_like(self, other: _Identity) -> bool:
        """Inodes and ctimes may differ on another machine."""
        return self.shared == other.shared and (
            self.host != other.host or self.local == other.local
        )


def _reopened(opening: _Opening, identity: _Identity) -> Weights:
    weights = Weights(opening)
    if not weights._identity.is_like(identity):
        raise changed(opening.path)
    return weights


class Weights(Mapping[str, "LazyTensor"]):
    """What `reshard.open` returns. It gives the values that were opened, or an error.

    A pickled one holds no data, and opens the same files again.
    """

    def __init__(self, opening: _Opening) -> None:
        self._opening, self._reader = opening, Reader()
        path, self._options, state, self._framework = opening
        source = read_source(path, self._options, self._reader)
        source.require_sound()
        self._checkpoint = edited(source, self._options, state, self._reader)
        self._nodes = {entry.name: entry.tensor for entry in self._checkpoint.tensors()}
        sources = self._reader.sources
        sources.require_unchanged(sources.seen)
        self._identity = _Identity(
            sources.shared_identity(), platform.node(), sources.local_identity()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._opening, self._identity)

    def __getitem__(self, name: str) -> LazyTensor:
        if name not in self._nodes:
            raise _NoSuchTensor(name, self._nodes.keys())
        return LazyTensor(name, self._nodes[name], self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        checkpoint = self._checkpoint
        return f"<reshard.Weights: {len(self)} tensors, {checkpoint.format} in {checkpoint.folder}>"

    def full(self, dtype: object = None, device: Any = None) -> Iterator[tuple[str, Any]]:
        """Each name with its whole tensor, read one at a time. `dtype` casts as --dtype does."""
        checkpoint = self._checkpoint
        if dtype is not None:
            checkpoint = cast_weights(checkpoint, parse_cast_target(dtype))
        return ((e.name, self._read(e.name, e.tensor, device)) for e in checkpoint.tensors())

    def close(self) -> None:
        """Close the files now, not when this object is collected."""
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _engine(self) -> Engine:
        from reshard._engine.local import Engine

        return Engine(self._reader, self._options.max_memory, self._options.workers)

    def _read(self, name: str, node: Node, device: Any = None, framework: str = "") -> Any:
        with self._reader.objects_checked():
            return materialized(name, node, framework or self._framework, self._engine, device)


class LazyTensor:
    """Indexing with integers, slices, None and `...` reads that part and returns a tensor."""

    def __init__(self, name: str, node: Node, owner: Weights) -> None:
        self._name, self._node, self._owner = name, node, owner

    @property
    def shape(self) -> tuple[int, ...]:
        return self._node.shape

    @property
    def dtype(self) -> Any:
        """The framework's own dtype object."""
        return native_dtype(self._node.dtype, self._owner._framework)

    def __getitem__(self, index: Any) -> Any:
        return self._owner._read(self._name, _indexed(self._name, self._node, index))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """For `numpy.asarray`, which reads the whole tensor."""
        if copy is False:
            raise UsageError(f"{self._name} is still in its files, so an array of it is a copy.")
        array = self._owner._read(self._name, self._node, framework="numpy")
        return array if dtype is None else array.astype(dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._owner, self._name)

    def __repr__(self) -> str:
        return f"<reshard.LazyTensor {self._name}: {self._node.dtype} {list(self.shape)}>"


def _indexed(name: str, node: Node, index: Any) -> Node:
    shape: list[int] = []
    axis = 0
    for part in _for_every_axis(name, index, len(node.shape)):
        if part is None:
            shape.append(1)
            continue
        steps = _steps(name, part, node.shape[axis])
        length = steps[-1] - steps[0] + 1 if steps else 0
        node = ops.every_nth(
            ops.narrow(node, axis, steps[0] if steps else 0, length), axis, steps.step
        )
        if isinstance(part, slice):
            shape.append(len(steps))
        axis += 1
    return ops.reshape(node, tuple(shape))


def _for_every_axis(name: str, index: Any, axes: int) -> list[Any]:
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, part in enumerate(parts) if part is ...]
    spare = axes - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or len(ellipses) > 1:
        raise _BadIndex(f"Too many indices for {name}, which has {axes} axes.")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    return parts


def _steps(name: str, part: Any, length: int) -> range:
    try:
        if isinstance(part, slice) and (steps := range(length)[part]).step > 0:
            return steps
        if not isinstance(part, bool) and not getattr(part, "ndim", 0):
            position = range(length)[operator.index(part)]
            return range(position, position + 1)
    except IndexError:
        raise _BadIndex(
            f"{part} is outside an axis of {name} that has {length} elements."
        ) from None
    except (TypeError, ValueError):
        pass
    raise _BadIndex(f"{name} takes integers and slices with a positive step, not {part!r}.")
