"""Runs a job in this process, and notes what it wrote and printed."""

import contextlib
import hashlib
import io
import json
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from tests.recorded import calls, edits

_WORDING = ("notes", "warnings", "problems", "dropped", "differences", "not_compared")
_READABLE = (".json", ".txt", ".yaml", ".toml")
_UNSTABLE = ".weight_sync/reshard.json"  # It holds the inodes and times of files.
_INTERRUPTED = 130


class Outcome(NamedTuple):
    status: int
    result: dict
    """The files, and the JSON without its sentences."""
    wording: dict


def source_path(source):
    path = Path(source)
    return path / "ckpt" if (path / "ckpt").exists() else path


def run_step(step, source, previous, folder):
    """Run one step on `previous`, and return its outcome and the path that the next step reads.

    `folder` is empty, and takes all that the step writes.
    """
    config = source_path(source) / "config.json"
    if not config.exists():
        config = source_path(source).parent / "config.json"
    places = {"SOURCE": source_path(source), "CONFIG": config, "PREVIOUS": previous, "HERE": folder}
    read = places["SOURCE"] if "PREVIOUS" in step else previous
    command, *options = shlex.split(re.sub("|".join(places), lambda m: str(places[m[0]]), step))
    if command == "edit":
        return Outcome(0, {}, {}), edits.edit_copy(read, folder, *options)
    if command in calls.CALLS:
        status, printed, errors = calls.run_call(command, read, edits.settings_in(options))
        return _outcome(status, printed, errors, folder), read
    arguments, written = _command_line(command, options, read, folder)
    return _outcome(*_run_command(arguments), folder), written


def _command_line(command, options, read, folder):
    """Return the arguments for reshard, and the path that the next step reads."""
    written = folder / "dst"
    if options and options[0].startswith("."):
        written = written.with_suffix(options.pop(0))
    if "--onto" in options:
        at = options.index("--onto")
        shutil.copytree(options[at + 1], written)
        del options[at : at + 2]
    if command != "inspect":
        options += ["--workers", "1"]  # With more, bytes_read varies.
    if "--plain" in options:
        options.remove("--plain")
    else:
        options.append("--json")
    if command in ("merge", "convert"):
        return [command, read, written, *options], written
    if command == "delta":
        return [command, *options], folder
    return [command, read, *options], Path(options[1]) if options[:1] == ["--save"] else read


def _run_command(arguments):
    from reshard._cli import run

    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = run(list(map(str, arguments)))
    if status == _INTERRUPTED:
        raise KeyboardInterrupt
    return status, stdout.getvalue(), stderr.getvalue()


def _outcome(status, stdout, stderr, folder):
    result = {"files": _describe_files(folder)}
    wording = {"stderr": _normalize(stderr).splitlines()}
    stdout = _normalize(stdout)
    if stdout.startswith("{"):
        printed = json.loads(stdout)
        printed.pop("seconds", None)
        for key in _WORDING:
            if key in printed:
                wording[key] = printed[key]
                printed[key] = list(printed[key]) if isinstance(printed[key], dict) else "..."
        result["json"] = printed
    else:
        wording["stdout"] = stdout.splitlines()
    return Outcome(status, result, wording)


def _normalize(text):
    """Take out what differs between runs and machines: paths and timings."""
    for link in Path().iterdir():
        if link.is_symlink():
            text = text.replace(str(link.resolve()), link.name)
    text = text.replace(os.getcwd() + "/", "")
    return re.sub(r"\b\d+\.\d s\b", "0.0 s", text)


def _describe_files(folder):
    described = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not path.match(_UNSTABLE):
            data = path.read_bytes()
            facts = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()[:16]}
            if path.suffix in _READABLE:
                facts["text"] = data.decode(errors="backslashreplace").splitlines()
            described[str(path.relative_to(folder))] = facts
    return described


def run_jobs(jobs):
    """Yield each job with its outcome. A job whose earlier step was refused is left out.

    `jobs` are sorted and include their earlier steps, so only one chain is on disk at a time.
    """
    paths = {}
    for job in jobs:
        source, *steps = job
        previous = source_path(source) if len(steps) == 1 else paths.get(job[:-1])
        if previous is None:
            continue
        # Two levels down, since reshard looks for a config in the folders above a checkpoint.
        folder = Path(f"step{len(steps)}", "in", "here")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        outcome, path = run_step(steps[-1], source, previous, folder)
        if outcome.status == 0:
            paths[job] = path
        yield job, outcome
