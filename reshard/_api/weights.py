"""`open`: a checkpoint's weights as a mapping of tensors that are read when sliced."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from reshard._core.arguments import Globs, PathLike, Paths, Rules, Size
from reshard._core.backports import Self
from reshard._core.job_caches import job_scope

if TYPE_CHECKING:
    from reshard._interop.opened import OpenCheckpoint


@job_scope()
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
    family: Paths = (),
    max_memory: Size = "256MiB",
    workers: int | None = None,
) -> Weights:
    """Read the index of `src`, and no tensor data.

    Args:
        src: The checkpoint: its folder, a folder above it, an index, a single file, or a URL.
        names: "auto", "keep", or a naming, such as "hf": a framework's names and packing.
        framework: Whose tensors to return: "torch", "numpy" or "paddle".
        state: What to list: "model", "optimizer" or "all".
        rules: Statements such as "a, b -> c": a file, a list of lines, or Paddle's `aoa_config`.
        reverse: Run the rules backwards.
        include: Globs of the source names to take. A weight takes its optimizer state along.
            One that names a group of tensors, such as "ema.*", makes that group the model.
        exclude: Globs of the source names to leave out.
        dequantize: Turn quantized weights into plain ones, of bf16.
        from_: The source's format. Default: detected.
        from_layout: A layout file that says how a folder of plain rank files was cut.
        config: The model's `config.json`, or its folder. Default: found near the source.
        family: A TOML file that describes a model of your own, or a list of such files.
        max_memory: The most tensor data that a process holds at once, in bytes or as text.
        workers: How many threads move data. Default: from the cores that this process may use.
    """
    from reshard._interop.opened import open_checkpoint
    from reshard._pipeline.request import Request

    return Weights(open_checkpoint(src, framework, Request(locals(), outlives_call=True)))


class Weights(Mapping[str, "LazyTensor"]):
    """The tensors of an open checkpoint, by name. It gives the values that were opened, or fails.

    A pickled one holds no data, and opens the same files again.
    """

    def __init__(self, opened: OpenCheckpoint) -> None:
        self._opened = opened

    def __getitem__(self, name: str) -> LazyTensor:
        self._opened.require(name)
        return LazyTensor(name, self._opened)

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened.nodes)

    def __len__(self) -> int:
        return len(self._opened.nodes)

    def __repr__(self) -> str:
        source = self._opened.checkpoint.source
        return f"<reshard.Weights: {len(self)} tensors, {source.format} in {source.folder}>"

    def full(self, dtype: object = None, device: Any = None) -> Iterator[tuple[str, Any]]:
        """Yield each name with its whole tensor, reading one at a time.

        Args:
            dtype: Cast floating-point weights to this: a name such as "bf16", or a dtype object.
            device: Where the framework puts the tensors. Default: the CPU.
        """
        return self._opened.read_all(dtype, device)

    def close(self) -> None:
        """Close the files now, not when this object is collected."""
        self._opened.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LazyTensor:
    """A tensor that is still in its files. Integers, slices, None and `...` read a part of it."""

    def __init__(self, name: str, opened: OpenCheckpoint) -> None:
        self._name, self._opened = name, opened

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        return self._opened.nodes[self._name].shape

    @property
    def dtype(self) -> Any:
        """The framework's own dtype object."""
        return self._opened.dtype_of(self._name)

    def __getitem__(self, index: Any) -> Any:
        return self._opened.read_part(self._name, index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._opened.read_array(self._name, dtype, copy)

    def __repr__(self) -> str:
        node = self._opened.nodes[self._name]
        return f"<reshard.LazyTensor {self._name}: {node.dtype} {list(node.shape)}>"
