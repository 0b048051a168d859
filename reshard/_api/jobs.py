"""`merge` and `convert`."""

import time
from dataclasses import replace

from reshard._api.layouts import check_layout_options, layout_for, with_layout_warnings
from reshard._api.options import Globs, Options, PathLike, Rules, Size, options_from
from reshard._api.pipeline import edited, log_warnings, notes_of, read_source
from reshard._api.remarking import remarks_on
from reshard._api.results import Report
from reshard._api.targets import target_for
from reshard._core.checkpoint import Checkpoint, Entry
from reshard._core.collector import collector_paused, leave_to_exit
from reshard._core.errors import some_of
from reshard._core.globs import GlobSet
from reshard._core.output import OutputFile
from reshard._core.sizes import format_size
from reshard._edits.selection import require_tensors
from reshard._formats.contract import Target, Written
from reshard._formats.headers import carried_header
from reshard._formats.side_files import side_files
from reshard._formats.side_tensors import is_average, side_tensors
from reshard._storage import files
from reshard._storage.reader import Reader


def merge(
    src: PathLike,
    dst: PathLike,
    *,
    from_: str | None = None,
    from_layout: PathLike | None = None,
    config: PathLike | None = None,
    state: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    lora: str | None = None,
    dequantize: bool = False,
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

    The arguments are the options of `reshard merge`.
    """
    return _run(src, dst, options_from(locals()), merging=True)


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    vpp: int | None = None,
    ep: int | None = None,
    fsdp: int | None = None,
    vocab_multiple: int | None = None,
    like: PathLike | None = None,
    layout: PathLike | None = None,
    state: str | None = None,
    names: str = "auto",
    rules: Rules | None = None,
    reverse: bool = False,
    from_: str | None = None,
    from_layout: PathLike | None = None,
    config: PathLike | None = None,
    dtype: object = None,
    keep_dtype: Globs = (),
    dequantize: bool = False,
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

    The arguments are the options of `reshard convert`.
    """
    return _run(src, dst, options_from(locals()), merging=False)


def _run(src: PathLike, dst: PathLike, options: Options, merging: bool) -> Report:
    from reshard._api.delivery import deliver  # Brings in numpy, which `inspect` does without.

    started, destination = time.perf_counter(), files.normalized(dst)
    with Reader() as reader, collector_paused():
        source = read_source(src, options, reader)
        source.require_sound()
        target = target_for(source, destination, options, reader, merging)
        written, beside = _described(source, destination, options, target)
        log_warnings(written.checkpoint.warnings)
        planning = time.perf_counter() - started
        delivered = deliver(written, beside, source, destination, options, target, planning)
        leave_to_exit(source, written)
        result, warnings = written.checkpoint, delivered.warnings
        for note in delivered.notes:
            result = result.note(note)
        if delivered.replaced:
            result = result.note(f"Replacing {some_of(delivered.replaced)} in {destination}")
        log_warnings(warnings)
        if delivered.resumed:
            result = result.note(
                f"Resumed after the {format_size(delivered.resumed)} of an earlier run"
            )
        return Report(
            format=target.format.name,
            destination=destination,
            tensors=len(result.tensors()),
            bytes_read=reader.bytes_read + delivered.read_elsewhere,
            bytes_written=delivered.written,
            seconds=time.perf_counter() - started,
            files={file.name: file.size for file in (*beside, *written.files)},
            dropped=dict(result.dropped),
            renamed={name: old for name, old in result.origins.items() if name in result.entries},
            notes=notes_of(result),
            warnings=(*result.warnings, *warnings),
            dry_run=options.dry_run,
            replaced=tuple(delivered.replaced),
        )


def _described(
    source: Checkpoint, destination: str, options: Options, target: Target
) -> tuple[Written, list[OutputFile]]:
    """The checkpoint's files and the side files, before any tensor data has moved."""
    state = options.state or ("model" if target.merging else target.format.default_state)
    check_layout_options(options, target)
    checkpoint = edited(source, options, state, target.reader, target)
    require_tensors(checkpoint, state)
    layout = layout_for(checkpoint, options, target)
    remarks = remarks_on(
        checkpoint, source, options, target.format, lambda e: (b.box for b in layout.blocks(e))
    )
    header, lost_header = carried_header(source, checkpoint, target.format.has_header)
    target = replace(target, layout=layout, remarks=remarks.text(), header=header)
    assert target.format.write is not None
    written = target.format.write(with_layout_warnings(checkpoint, options, target), target)
    require_tensors(written.checkpoint, state)
    beside, left_out = side_files(written, target, destination)
    learned = [*side_tensors(source), *side_tensors(checkpoint)]
    result = _warned_of_side_tensors(written.checkpoint, learned, options, state)
    return written._replace(checkpoint=result.without(left_out | lost_header)), beside


def _warned_of_side_tensors(
    result: Checkpoint, learned: list[Entry], options: Options, state: str
) -> Checkpoint:
    """Unless the user has left them out, they may well be a part of the model."""
    included, excluded = GlobSet(options.include), GlobSet(options.exclude)
    lost = {
        entry.name: None
        for entry in learned
        if entry.name in result.dropped and not is_average(entry)
        if not options.include or included.match(entry.name)
        if not excluded.match(entry.name, entry.parameter)
    }
    if not lost or options.state not in (None, "all"):
        return result
    advice = " --state all takes them along." if state != "all" else ""
    return result.warn(
        f"{result.path} has tensors beside the model, which the result lacks: "
        f"{some_of(lost, 8)}.{advice}"
    )
