"""`create_delta` and `apply_delta`."""

from reshard._core.arguments import Globs, PathLike, Paths, Rules, Size
from reshard._core.job_caches import job_scope
from reshard._core.reports import DeltaReport


@job_scope()
def create_delta(
    old: PathLike,
    new: PathLike,
    stream: PathLike,
    *,
    encoding: str = "xor",
    names: str = "auto",
    config: PathLike | None = None,
    family: Paths = (),
    dtype: object = None,
    keep_dtype: Globs = (),
    from_: str | None = None,
    reverse: bool = False,
    rules: Rules | None = None,
    max_memory: Size = "256MiB",
    workers: int | None = None,
    quiet: bool = False,
) -> DeltaReport:
    """Add the next version to `stream`: the bytes in which `new` differs from `old`.

    Args:
        old: The stream's newest version, or the base of a new stream.
        new: The checkpoint with the new weights. The arguments that name and cast apply to it.
        stream: The folder or URL that holds the versions.
        encoding: "xor", or "overwrite", which stores the changed bytes and their positions.
        names: "auto", "keep", or a naming, such as "hf": a framework's names and packing.
        config: The model's `config.json`, or its folder. Default: found near the source.
        family: A TOML file that describes a model of your own, or a list of such files.
        dtype: Cast floating-point weights to this: a name such as "bf16", or a dtype object.
        keep_dtype: Globs of the weights that are not cast.
        from_: The format of `new`. Default: detected.
        reverse: Run the rules backwards.
        rules: Statements such as "a, b -> c": a file, a list of lines, or Paddle's `aoa_config`.
        max_memory: The most tensor data that a process holds at once, in bytes or as text.
        workers: How many threads move data. Default: from the cores that this process may use.
        quiet: Show no progress.
    """
    from reshard._delta.creating import add_version
    from reshard._pipeline.request import Request

    return add_version(old, new, stream, encoding, Request(locals()))


@job_scope()
def apply_delta(
    base: PathLike,
    stream: PathLike,
    local: PathLike,
    *,
    version: int | None = None,
    max_memory: Size = "256MiB",
    workers: int | None = None,
    quiet: bool = False,
) -> DeltaReport:
    """Bring `local` to a version of `stream`.

    Any number of processes may call this at once. Each returns once `local` is whole and synced.

    Args:
        base: The Hugging Face folder from which the stream starts.
        stream: The folder or URL that holds the versions.
        local: The folder on this machine that is patched. It is made from `base` if need be.
        version: The one to reach, where 0 is `base`. Default: the newest complete one.
        max_memory: The most tensor data that a process holds at once, in bytes or as text.
        workers: How many threads move data. Default: from the cores that this process may use.
        quiet: Show no progress.
    """
    from reshard._delta.applying import apply_versions
    from reshard._pipeline.request import Request

    return apply_versions(base, stream, local, version, Request(locals()).settings)
