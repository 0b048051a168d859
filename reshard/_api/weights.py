"""`open`: a checkpoint's weights as a mapping of tensors that are read when sliced."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from reshard._api.frameworks import FRAMEWORKS, materialized, native_dtype
from reshard._api.options import Globs, Options, PathLike, Rules, Size, choice, options_from
from reshard._api.pipeline import edited, log_warnings, read_source
from reshard._core import ops
from reshard._core.checkpoint import Checkpoint
from reshard._core.dtypes import parse_cast_target
from reshard._core.errors import Error, suggestion
from reshard._core.graph import Node
from reshard._edits.casting import cast_weights
from reshard._storage.reader import Reader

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
    options, reader = options_from(locals()), Reader()
    choice(framework, "framework", FRAMEWORKS)
    source = read_source(src, options, reader)
    source.require_sound()
    checkpoint = edited(source, options, state, reader)
    log_warnings(checkpoint.warnings)
    return Weights(checkpoint, framework, reader, options)


class Weights(Mapping[str, "LazyTensor"]):
    """What `reshard.open` returns."""

    def __init__(
        self, checkpoint: Checkpoint, framework: str, reader: Reader, options: Options
    ) -> None:
        self._checkpoint, self._framework = checkpoint, framework
        self._reader, self._options = reader, options
        self._nodes = {entry.name: entry.tensor for entry in checkpoint.tensors()}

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

    def _read(self, name: str, node: Node, device: Any = None) -> Any:
        return materialized(name, node, self._framework, self._engine, device)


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
