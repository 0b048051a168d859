"""The closing summaries of the commands that move data, and the plan of a dry run."""

from reshard._core.reports import DeltaReport, Report, VerifyReport
from reshard._core.sizes import format_size
from reshard._report.folding import fold, fold_names, without_numbers
from reshard._report.naming import named_by_reason
from reshard._report.tables import bad_news, count_of, problem_lines, shorten, table

_MOST_FILES = 20


def job_lines(report: Report) -> list[str]:
    size, files = format_size(sum(report.files.values())), count_of(len(report.files), "file")
    tensors = count_of(report.tensors, "tensor")
    what = f"{tensors} to {report.destination} ({report.format}, {files}, {size})"
    if report.dry_run:
        return [*report.notes, f"Would write {what}", *_plan(report), *report.loading]
    left_out = named_by_reason("Left out", report.dropped)
    wrote = f"Wrote {what} in {report.seconds:.1f} s"
    return [*report.notes, wrote, *_rounding(report), *left_out, *report.loading]


def verify_lines(report: VerifyReport, other: str | None) -> list[str]:
    lines = [*report.notes, *problem_lines(report.problems)]
    if report.differences:
        rows = [(folded.pattern, what) for folded, what in fold(report.differences.items())]
        lines += [bad_news(len(report.differences), "difference"), *table(rows)]
    if report.ok:
        same = "" if other is None else f", and the same as in {other}"
        work = f"{format_size(report.bytes_read)} read in {report.seconds:.1f} s"
        lines.append(f"{count_of(len(report.digests), 'tensor')}: whole{same} ({work})")
    return [*lines, *named_by_reason("Did not compare", report.not_compared)]


def delta_lines(report: DeltaReport, is_new: bool) -> list[str]:
    changed, size = count_of(report.tensors, "tensor"), format_size(report.bytes_written)
    work = f"{changed} changed, {size} written, {report.seconds:.1f} s"
    if is_new:
        return [f"Added version {report.version} as {report.folder} ({work})"]
    if not report.bytes_written:
        return [f"{report.folder} is at version {report.version}"]
    return [f"{report.folder} is now at version {report.version} ({work})"]


def _rounding(report: Report) -> list[str]:
    if (error := report.largest_error) is None:
        return []
    return [
        f"Largest error of quantizing: {error['absolute']:.3g} in {error['tensor']} "
        f"({error['relative']:.1%} of the largest magnitude in its block)"
    ]


def _plan(report: Report) -> list[str]:
    files = table([(name, format_size(size)) for name, size in report.files.items()])
    lines = shorten(files, _MOST_FILES, " (--json lists all)")
    if report.replaced:
        fates = {True: "written anew", False: "deleted"}
        lines += ["Replaced:", *table([(n, fates[n in report.files]) for n in report.replaced])]
    if report.renamed:
        lines += ["Made from:", *table(_renames(report))]
    if report.dropped:
        dropped = [(folded.pattern, reason) for folded, reason in fold(report.dropped.items())]
        lines += ["Left out:", *table(dropped)]
    return lines


def _renames(report: Report) -> list[tuple[str, str]]:
    shapes = (
        (name, tuple(dict.fromkeys(map(without_numbers, sources))))
        for name, sources in report.renamed.items()
    )
    rows = []
    for folded, _ in fold(shapes):
        sources = fold_names(source for name in folded.names for source in report.renamed[name])
        rows.append((folded.pattern, f"<- {', '.join(sources) or 'zeros'}"))
    return rows
