"""`load`."""

from typing import Any

from reshard._core.arguments import PathLike, Paths, Rules, Size
from reshard._core.job_caches import job_scope
from reshard._core.reports import LoadReport


@job_scope()
def load(
    target: Any,
    src: PathLike,
    *,
    names: str = "keep",
    rules: Rules | None = None,
    reverse: bool = False,
    dequantize: bool = False,
    from_: str | None = None,
    from_layout: PathLike | None = None,
    config: PathLike | None = None,
    family: Paths = (),
    max_memory: Size = "256MiB",
    workers: int | None = None,
) -> LoadReport:
    """Fill every tensor of a torch or Paddle model, or of a state dict, from `src`.

    Of a DTensor or ShardedTensor, this process reads only its own shard, and nothing is
    communicated. Names and shapes are checked before any tensor is changed. If they do not fit as
    they are, they are converted as transformers would: a folder with a tensor for each expert
    fills a model that has them stacked.

    Args:
        target: A model, or a state dict that may hold modules, lists and other state dicts.
        src: The checkpoint: its folder, a folder above it, an index, a single file, or a URL.
        names: "auto", "keep", or a naming, such as "hf": a framework's names and packing.
        rules: Statements such as "a, b -> c": a file, a list of lines, or Paddle's `aoa_config`.
        reverse: Run the rules backwards.
        dequantize: Turn quantized weights into plain ones, of bf16.
        from_: The source's format. Default: detected.
        from_layout: A layout file that says how a folder of plain rank files was cut.
        config: The model's `config.json`, or its folder. Default: found near the source.
        family: A TOML file that describes a model of your own, or a list of such files.
        max_memory: The most tensor data that a process holds at once, in bytes or as text.
        workers: How many threads move data. Default: from the cores that this process may use.
    """
    from reshard._interop.loading import fill_target
    from reshard._pipeline.request import Request

    return fill_target(target, src, Request(locals()))
