"""Compare what jobs write and print with the record, or make the record."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.recorded import CACHE, HERE, jobs, models, record
from tests.recorded.running import run_jobs
from tests.support.folders import working_in


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.recorded", description=__doc__)
    add = parser.add_argument
    add(
        "-k",
        action="append",
        default=[],
        metavar="TEXT",
        help="only jobs with TEXT in their name; repeat for either, or write 'A & B' for both",
    )
    add("--quick", action="store_true", help="every pair of formats, and every family and naming")
    add("--record", action="store_true", help="write the record of the selected jobs")
    add("--list", action="store_true", help="print the recorded jobs' names and exit statuses")
    add("--show", action="store_true", help="print what each job printed")
    add("--package", type=Path, metavar="FOLDER", help="import reshard from this folder")
    add("--keep", type=Path, metavar="FOLDER", help="work in this new folder, and leave it")
    add("--most", type=int, default=10, metavar="N", help="explain N changes of each kind")
    add(
        "--extra",
        type=Path,
        metavar="FOLDER",
        help="instead, run the cases in FOLDER's corpus/ and inputs/, with a record in the cache",
    )
    return parser.parse_args()


def name_of(job):
    return " | ".join(job)


def select(listed, options):
    """Return the chosen jobs, with the steps that lead to them, in the order to run them."""
    chosen = set()
    for job, is_quick in listed:
        is_named = any(all(part in name_of(job) for part in k.split(" & ")) for k in options.k)
        if (is_named or not options.k) and (is_quick or not options.quick):
            chosen.update(job[:length] for length in range(2, len(job) + 1))
    return sorted(chosen)


@contextlib.contextmanager
def workplace(options):
    """Work in a folder that links to the inputs, so that jobs name the same paths everywhere."""
    links = {"corpus": HERE.parent / "corpus", "models": models.built(), "given": HERE / "given"}
    links["stored"] = HERE.parent / "stored"
    if options.extra:
        links["extra"] = options.extra.resolve()
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # Where fsync costs nothing.
    with tempfile.TemporaryDirectory(prefix="recorded-", dir=memory) as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for name, target in links.items():
            (folder / name).symlink_to(target)
        with working_in(folder):
            yield


def report(title, changes, most):
    if changes:
        print(f"\n== {title}: {len(changes)} ==")
    for job, lines in changes[:most]:
        print(name_of(job), *(f"    {line[:400]}" for line in lines), sep="\n")
    for job, _ in changes[most : 5 * most]:
        print(name_of(job))


def compare(outcomes, recorded, most):
    """Print the changes, and return whether there are none."""
    results, wordings, unknown, count = [], [], [], 0
    for job, outcome in outcomes:
        count += 1
        old, new = recorded.get(job), record.Line.of(outcome)
        if old is None:
            unknown.append((job, []))
        elif old.status != new.status:
            words = record.explain(old.wording, outcome.wording)
            results.append((job, [f"exit status {old.status} -> {new.status}", *words]))
        elif old.result != new.result:
            results.append((job, record.explain(old.result, outcome.result)))
        elif old.wording != new.wording:
            wordings.append((job, record.explain(old.wording, outcome.wording)))
    report("Changed bytes, JSON or exit status", results, most)
    report("Changed wording", wordings, most)
    report("Not in the record", unknown, most)
    print(
        f"\n{count} jobs in {time.process_time():.0f} s of CPU: {len(results)} changed results, "
        f"{len(wordings)} changed wordings, {len(unknown)} not in the record"
    )
    return count > 0 and not (results or wordings or unknown)


def run(chosen, options):
    with workplace(options):
        for job, outcome in run_jobs(chosen):
            record.keep_details(outcome.result)
            record.keep_details(outcome.wording)
            if options.show:
                print(outcome.status, name_of(job), outcome.wording)
            yield job, outcome


def main():
    options = parse_options()
    if options.package:
        sys.path.insert(0, str(options.package.resolve()))
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    path = CACHE / "extra.txt" if options.extra else HERE / "record.txt"
    recorded = record.read(path)
    listed = list(jobs.extra_jobs(options.extra) if options.extra else jobs.all_jobs())
    chosen = select(listed, options)
    if options.list:
        for job in filter(recorded.get, chosen):
            print(recorded[job].status, name_of(job))
        return 0

    import reshard

    print(f"Running {Path(reshard.__file__).parent}", flush=True)
    if not options.record:
        return 0 if compare(run(chosen, options), recorded, options.most) else 1
    known = {job[:length] for job, _ in listed for length in range(2, len(job) + 1)}
    lines = {job: recorded[job] for job in known.intersection(recorded).difference(chosen)}
    lines.update((job, record.Line.of(outcome)) for job, outcome in run(chosen, options))
    record.write(path, lines)
    print(f"{path} has {len(lines)} jobs ({time.process_time():.0f} s of CPU)")
    return 0


if __name__ == "__main__":
    sys.exit(main())
