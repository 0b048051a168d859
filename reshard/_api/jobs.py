"""`merge`, `average` and `convert`."""

from collections.abc import Sequence

from reshard._core.arguments import Globs, PathLike, Paths, Rules, Size
from reshard._core.job_caches import job_scope
from reshard._core.reports import Report


@job_scope()
def merge(
    src: PathLike,
    dst: PathLike,
    *,
    from_: str | None = None,
    from_layout: PathLike | None = None,
    config: PathLike | None = None,
    family: Paths = (),
    state: str | None = None,
    masters: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    lora: str | None = None,
    base: PathLike | None = None,
    dequantize: bool = False,
    quantize: str | None = None,
    rules: Rules | None = None,
    reverse: bool = False,
    names: str = "auto",
    dtype: object = None,
    keep_dtype: Globs = (),
    max_shard_size: Size = "5GB",
    max_memory: Size = "256MiB",
    workers: int | None = None,
    engine: str = "local",
    verify: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> Report:
    """Write full parameters: a Hugging Face folder, or one file if `dst` is named like one.

    Args:
        src: The checkpoint: its folder, a folder above it, an index, a single file, or a URL.
        dst: A folder or a URL, or a file ending in .safetensors, .pt, .pth, .bin or .pdparams.
        from_: The source's format. Default: detected.
        from_layout: A layout file that says how a folder of plain rank files was cut.
        config: The model's `config.json`, or its folder. Default: found near the source.
        family: A TOML file that describes a model of your own, or a list of such files.
        state: What to take: "model" (the default), "optimizer" or "all".
        masters: Take the weights from the optimizer's float32 masters.
        include: Globs of the source names to take. A weight takes its optimizer state along.
            One that names a group of tensors, such as "ema.*", makes that group the model.
        exclude: Globs of the source names to leave out.
        lora: "fold" adds adapters to the base weights, and "adapter" writes them alone for peft.
        base: The model that the adapter in `src` is folded into. It may be any source, and
            implies `lora="fold"`. The adapter's tokenizer takes the place of the base's.
        dequantize: Turn quantized weights into plain ones, of `dtype` or else of bf16.
        quantize: "fp8" stores the linear layers as e4m3, with a scale for each 128 x 128 block.
        rules: Statements such as "a, b -> c": a file, a list of lines, or Paddle's `aoa_config`.
        reverse: Run the rules backwards.
        names: "auto", "keep", or a naming, such as "hf": a framework's names and packing.
        dtype: Cast floating-point weights to this: a name such as "bf16", or a dtype object.
        keep_dtype: Globs of the weights that are neither cast nor quantized.
        max_shard_size: The largest safetensors file, in bytes or as text.
        max_memory: The most tensor data that a process holds at once, in bytes or as text.
        workers: How many threads move data. Default: from the cores that this process may use.
        engine: "local", "ray", or "ranks" in each process of torchrun, srun or mpirun.
        verify: Read the result back and compare it, before it is published.
        dry_run: Make every check and report the plan, but write nothing.
        overwrite: Replace the checkpoint in `dst`, once the new one is complete.
        quiet: Show no progress.
    """
    from reshard._pipeline.request import Request
    from reshard._pipeline.writing import write_checkpoint

    return write_checkpoint(src, dst, Request(locals()), merging=True)


@job_scope()
def average(
    sources: Sequence[PathLike],
    dst: PathLike,
    *,
    weights: str | Sequence[float] | None = None,
    from_: str | None = None,
    from_layout: PathLike | None = None,
    config: PathLike | None = None,
    family: Paths = (),
    state: str | None = None,
    masters: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    lora: str | None = None,
    base: PathLike | None = None,
    dequantize: bool = False,
    quantize: str | None = None,
    rules: Rules | None = None,
    reverse: bool = False,
    names: str = "auto",
    dtype: object = None,
    keep_dtype: Globs = (),
    max_shard_size: Size = "5GB",
    max_memory: Size = "256MiB",
    workers: int | None = None,
    engine: str = "local",
    verify: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> Report:
    """Write the mean of several checkpoints' weights, as `merge` would write one of them.

    Integer tensors come from the last source, and the config and the tokenizer from the last that
    has a config.

    Args:
        sources: The checkpoints, each as `merge` takes it. Their formats and layouts may differ.
        dst: A folder or a URL, or a file ending in .safetensors, .pt, .pth, .bin or .pdparams.
        weights: How much each source counts: numbers from 0 up, as a list or as "1,1,2". They are
            normalized. Default: all alike.
        from_: Every source's format. Default: detected.
        from_layout: A layout file that says how a folder of plain rank files was cut.
        config: The model's `config.json`, or its folder. Default: each source's own, or else that
            of the last which has one.
        family: A TOML file that describes a model of your own, or a list of such files.
        state: What to take: only "model", since a mean has no optimizer state.
        masters: Take the weights from the optimizer's float32 masters.
        include: Globs of the source names to take. A weight takes its optimizer state along.
            One that names a group of tensors, such as "ema.*", makes that group the model.
        exclude: Globs of the source names to leave out.
        lora: "fold" adds adapters to the base weights, and "adapter" writes them alone for peft.
        base: The model that each adapter is folded into. It may be any source.
        dequantize: Turn quantized weights into plain ones, of `dtype` or else of bf16.
        quantize: "fp8" stores the linear layers as e4m3, with a scale for each 128 x 128 block.
        rules: Statements such as "a, b -> c": a file, a list of lines, or Paddle's `aoa_config`.
        reverse: Run the rules backwards.
        names: "auto", "keep", or a naming, such as "hf": a framework's names and packing.
        dtype: Cast floating-point weights to this: a name such as "bf16", or a dtype object.
        keep_dtype: Globs of the weights that are neither cast nor quantized.
        max_shard_size: The largest safetensors file, in bytes or as text.
        max_memory: The most tensor data that a process holds at once, in bytes or as text.
        workers: How many threads move data. Default: from the cores that this process may use.
        engine: "local", "ray", or "ranks" in each process of torchrun, srun or mpirun.
        verify: Read the result back and compare it, before it is published.
        dry_run: Make every check and report the plan, but write nothing.
        overwrite: Replace the checkpoint in `dst`, once the new one is complete.
        quiet: Show no progress.
    """
    from reshard._pipeline.averages import write_average
    from reshard._pipeline.request import Request

    return write_average(sources, dst, weights, Request(locals()))


@job_scope()
def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str | None = None,
    for_: str | Sequence[str] = (),
    tp: int | None = None,
    pp: int | None = None,
    vpp: int | None = None,
    ep: int | None = None,
    fsdp: int | None = None,
    vocab_multiple: int | None = None,
    zero: int | None = None,
    like: PathLike | None = None,
    layout: PathLike | None = None,
    state: str | None = None,
    masters: bool = False,
    names: str = "auto",
    rules: Rules | None = None,
    reverse: bool = False,
    from_: str | None = None,
    from_layout: PathLike | None = None,
    config: PathLike | None = None,
    family: Paths = (),
    dtype: object = None,
    keep_dtype: Globs = (),
    dequantize: bool = False,
    quantize: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    max_shard_size: Size = "5GB",
    max_memory: Size = "256MiB",
    workers: int | None = None,
    engine: str = "local",
    verify: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> Report:
    """Write the checkpoint in another parallel layout, another format, or both.

    Args:
        src: The checkpoint: its folder, a folder above it, an index, a single file, or a URL.
        dst: A folder or a URL, or a file ending in .safetensors, .pt, .pth, .bin or .pdparams.
            With to="torch" and one rank, .ckpt is a file too.
        to: The format to write. Default: the source's.
        for_: The releases that will load the result, each as "NAME==VERSION", or as a NAME for
            the newest known one.
        tp: Tensor-parallel ranks.
        pp: Pipeline stages.
        vpp: Model chunks on each stage.
        ep: Expert-parallel ranks.
        fsdp: Ranks that share axis 0 of every tensor. For DeepSpeed, all data-parallel ranks.
        vocab_multiple: Pad Megatron's vocabulary to a multiple of this times `tp`.
        zero: The ZeRO stage of the DeepSpeed job that will load the result.
        like: A checkpoint whose format, names, dtypes and shards the result takes.
        layout: A layout file that says how each tensor is to be cut.
        state: "model", "optimizer" or "all". Default: "model" for hf and vllm, else "all".
        masters: Take the weights from the optimizer's float32 masters.
        names: "auto", "keep", or a naming, such as "hf": a framework's names and packing.
        rules: Statements such as "a, b -> c": a file, a list of lines, or Paddle's `aoa_config`.
        reverse: Run the rules backwards.
        from_: The source's format. Default: detected.
        from_layout: A layout file that says how a folder of plain rank files was cut.
        config: The model's `config.json`, or its folder. Default: found near the source.
        family: A TOML file that describes a model of your own, or a list of such files.
        dtype: Cast floating-point weights to this: a name such as "bf16", or a dtype object.
        keep_dtype: Globs of the weights that are neither cast nor quantized.
        dequantize: Turn quantized weights into plain ones, of `dtype` or else of bf16.
        quantize: "fp8" stores the linear layers as e4m3, with a scale for each 128 x 128 block.
        include: Globs of the source names to take. A weight takes its optimizer state along.
            One that names a group of tensors, such as "ema.*", makes that group the model.
        exclude: Globs of the source names to leave out.
        max_shard_size: The largest safetensors file, in bytes or as text.
        max_memory: The most tensor data that a process holds at once, in bytes or as text.
        workers: How many threads move data. Default: from the cores that this process may use.
        engine: "local", "ray", or "ranks" in each process of torchrun, srun or mpirun.
        verify: Read the result back and compare it, before it is published.
        dry_run: Make every check and report the plan, but write nothing.
        overwrite: Replace the checkpoint in `dst`, once the new one is complete.
        quiet: Show no progress.
    """
    from reshard._pipeline.request import Request
    from reshard._pipeline.writing import write_checkpoint

    return write_checkpoint(src, dst, Request(locals()), merging=False)
