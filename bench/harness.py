"""Timing commands against each other. It imports nothing large: children inherit its peak RSS."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

MAKERS, DATA = Path(__file__).parent / "make", Path(__file__).parent / "data"
OUT = "{out}"
"""In a command, stands for an output path that does not exist yet."""
MEMORY = Path("/dev/shm")


class Command(NamedTuple):
    label: str
    arguments: Sequence[str | Path]
    prepare: Callable[[Path], object] | None = None
    """Called with the output path before each run, and not timed."""
    rounds: int | None = None
    """Fewer than the others, for a peer that takes minutes."""


class Job(NamedTuple):
    name: str
    inputs: Callable[[], Sequence[Path]]
    """Makes the inputs if need be. They are read into the page cache before each run."""
    commands: Callable[..., Sequence[Command]]
    """From the inputs: reshard's command, the baseline of its ratio, then other peers."""
    most_ratio: float | None = None
    most_mib: int | None = None
    remark: Callable[["dict[str, list[Sample]]"], str] | None = None
    setting: Callable[..., AbstractContextManager[object]] = lambda *inputs: nullcontext()
    """From the inputs: what must be running meanwhile."""
    best_of: int | None = None
    """A number of rounds, of which the fastest counts instead of the median."""
    output: Path | None = None
    """Where to write, if not where the other jobs do."""
    is_cold: bool = False
    """Whether the inputs are dropped from the page cache instead."""

    def seconds(self, samples: "Sequence[Sample]") -> float:
        return min(s.seconds for s in samples) if self.best_of else median_seconds(samples)


TO_MEMORY = {"output": MEMORY, "best_of": 7}
"""Fields of a job. On a virtual machine, a page's first touch can cost more than its copy."""


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float
    stdout: str


def reshard(*arguments: str | Path, label: str = "reshard") -> Command:
    return Command(label, [sys.executable, "-m", "reshard", *arguments])


def python(label: str, code: str, *arguments: str | Path, rounds: int | None = None) -> Command:
    return Command(label, [sys.executable, "-c", code, *arguments], rounds=rounds)


def cp(source: Path) -> Command:
    return Command("cp -r", ["cp", "-r", source, OUT])


def cp_on_each_core(source: Path) -> Command:
    script = 'mkdir "$1" && find "$0" -type f -print0 | xargs -0 -n 1 -P "$(nproc)" cp -t "$1"'
    return Command("a cp on each core", ["sh", "-c", script, source, OUT])


@dataclass(frozen=True)
class Inputs:
    """Large checkpoints, made once by the real frameworks and kept in `folder`."""

    folder: Path

    def made(self, name: str, maker: str, *arguments: str | Path) -> Path:
        """The output of `bench/make/<maker> OUT <arguments>`."""
        return self.built(name, [sys.executable, MAKERS / maker, OUT, *arguments])

    def built(self, name: str, command: Sequence[str | Path]) -> Path:
        path, partial = self.folder / name, self.folder / f"partial-{name}"
        if not path.exists():
            print(f"making {name}", file=sys.stderr)
            self.folder.mkdir(parents=True, exist_ok=True)
            _remove(partial)
            _execute(Command(name, command), partial)
            partial.rename(path)
        return path

    def dcp(self) -> Path:
        return self.made("dcp", "make_dcp.py")

    def paddle(self) -> Path:
        return self.made("paddle", "make_paddle.py")

    def model(self) -> Path:
        return self.built("model", reshard("merge", self.dcp(), OUT).arguments)

    def chunks(self) -> Path:
        return self.made("chunks", "make_dcp.py", "--layers", "32", "--experts", "256")


def measure(
    job: Job, output: Path, rounds: int, cold: bool, peers: bool
) -> dict[str, list[Sample]]:
    inputs = job.inputs()
    with job.setting(*inputs):
        commands = job.commands(*inputs)[: None if peers else 2]
        return _in_turns(
            commands, inputs, job.output or output, job.best_of or rounds, job.is_cold or cold
        )


def _in_turns(
    commands: Sequence[Command], inputs: Sequence[Path], output: Path, rounds: int, cold: bool
) -> dict[str, list[Sample]]:
    """So that a slow spell of the machine hits all commands alike."""
    samples: dict[str, list[Sample]] = {command.label: [] for command in commands}
    for number in range(rounds):
        for command in commands[:: -1 if number % 2 else 1]:
            if number < (command.rounds or rounds):
                with tempfile.TemporaryDirectory(dir=output, prefix="bench-") as folder:
                    out = Path(folder) / "out"
                    if command.prepare:
                        command.prepare(out)
                    os.sync()
                    _set_cache(inputs, cold)
                    samples[command.label].append(_execute(command, out))
    return samples


def median_seconds(samples: Sequence[Sample]) -> float:
    return statistics.median(sample.seconds for sample in samples)


def bytes_read(samples: Sequence[Sample]) -> int:
    """Of a command that was given --json."""
    return int(re.search(r'"bytes_read": (\d+)', samples[0].stdout)[1])


def _execute(command: Command, out: Path) -> Sample:
    arguments = [str(argument).replace(OUT, str(out)) for argument in command.arguments]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if out.parent.exists() and any(out.parent.iterdir()):
            os.sync()
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{command.label} failed:\n{stderr.read()[-3000:]}")
        mib = usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
        return Sample(seconds, usage.ru_utime + usage.ru_stime, mib, stdout.read(1 << 20))


def _set_cache(inputs: Sequence[Path], cold: bool) -> None:
    buffer = bytearray(1 << 20)
    for path in (file for top in inputs for file in (top, *top.rglob("*")) if file.is_file()):
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
