"""`verify`."""

from reshard._core.arguments import Globs, PathLike, Paths, Rules, Size
from reshard._core.job_caches import job_scope
from reshard._core.reports import VerifyReport


@job_scope()
def verify(
    src: PathLike,
    other: PathLike | None = None,
    *,
    save: PathLike | None = None,
    state: str | None = None,
    masters: bool = False,
    dtype: object = None,
    keep_dtype: Globs = (),
    names: str = "auto",
    from_: str | None = None,
    from_layout: PathLike | None = None,
    include: Globs = (),
    exclude: Globs = (),
    config: PathLike | None = None,
    family: Paths = (),
    rules: Rules | None = None,
    reverse: bool = False,
    workers: int | None = None,
    max_memory: Size = "256MiB",
    overwrite: bool = False,
    quiet: bool = False,
) -> VerifyReport:
    """Read all of `src`, and compare it with `other`. Damage is reported, not raised.

    Args:
        src: The checkpoint: its folder, a folder above it, an index, a single file, or a URL.
        other: A checkpoint of any format and layout, or a digest file. The edits apply to `src`.
        save: A file in which to store each tensor's digest, to be a later `other`.
        state: "model", "optimizer" or "all". Default: what both sides have.
        masters: Take the weights from the optimizer's float32 masters.
        dtype: Cast floating-point weights to this: a name such as "bf16", or a dtype object.
        keep_dtype: Globs of the weights that are not cast.
        names: "auto", "keep", or a naming, such as "hf": a framework's names and packing.
        from_: The source's format. Default: detected.
        from_layout: A layout file that says how a folder of plain rank files was cut.
        include: Globs of the source names to take. A weight takes its optimizer state along.
            One that names a group of tensors, such as "ema.*", makes that group the model.
        exclude: Globs of the source names to leave out.
        config: The model's `config.json`, or its folder. Default: found near the source.
        family: A TOML file that describes a model of your own, or a list of such files.
        rules: Statements such as "a, b -> c": a file, a list of lines, or Paddle's `aoa_config`.
        reverse: Run the rules backwards.
        workers: How many threads move data. Default: from the cores that this process may use.
        max_memory: The most tensor data that a process holds at once, in bytes or as text.
        overwrite: Replace the file `save`.
        quiet: Show no progress.
    """
    from reshard._pipeline.request import Request
    from reshard._verify.verifying import verify_checkpoint

    return verify_checkpoint(src, other, save, Request(locals()))
