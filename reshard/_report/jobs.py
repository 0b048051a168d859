"""The closing summaries of the commands that move data, and the plan of a dry run."""

from reshard._core.reports import DeltaReport, Report, VerifyReport
from reshard._core.sizes import format_size
from reshard._report.folding import fold, without_numbers
from reshard._report.naming import named_by_reason
from reshard._report.tables import bad_news, counted, shortened, table

_MOST_FILES = 20


def job_lines(report: Report) -> list[str]:
    size = format_size(sum(report.files.values()))
    what = (
        f"{counted(report.tensors, 'tensor')} to {report.destination} "
        f"({report.format}, {counted(len(report.files), 'file')}, {size})"
    )
    if report.dry_run:
        return [*report.notes, f"Would write {what}", *_plan(report)]
    left_out = named_by_reason("Left out", report.dropped)
    return [*report.notes, f"Wrote {what} in {report.seconds:.1f} s", *left_out]


def verify_lines(report: VerifyReport, other: str | None) -> list[str]:
    lines = list(report.notes)
    if report.problems:
        lines += [
            bad_news(len(report.problems), "problem"),
            *(f"  {p}" for p in report.problems),
        ]
    if report.differences:
        rows = [(folded.pattern, what) for folded, what in fold(report.differences.items())]
        lines += [bad_news(len(report.differences), "difference"), *table(rows)]
    if report.ok:
        same = "" if other is None else f", and the same as in {other}"
        lines.append(
            f"{counted(len(report.digests), 'tensor')}: whole{same} "
            f"({format_size(report.bytes_read)} read in {report.seconds:.1f} s)"
        )
    return [*lines, *named_by_reason("Did not compare", report.not_compared)]


def delta_lines(report: DeltaReport, is_new: bool) -> list[str]:
    work = (
        f"{counted(report.tensors, 'tensor')} changed, {format_size(report.bytes_written)} written"
    )
    if is_new:
        return [
            f"Added version {report.version} as {report.folder} ({work}, {report.seconds:.1f} s)"
        ]
    if not report.bytes_written:
        return [f"{report.folder} is at version {report.version}"]
    return [f"{report.folder} is now at version {report.version} ({work}, {report.seconds:.1f} s)"]


def _plan(report: Report) -> list[str]:
    files = table([(name, format_size(size)) for name, size in report.files.items()])
    lines = shortened(files, _MOST_FILES, " (--json lists all)")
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
        sources = fold((source, None) for name in folded.names for source in report.renamed[name])
        made_of = ", ".join(source.pattern for source, _ in sources)
        rows.append((folded.pattern, f"<- {made_of or 'zeros'}"))
    return rows
