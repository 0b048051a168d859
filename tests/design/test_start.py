"""What a job imports, which is most of the time that a small one takes."""

import re
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

import reshard
from reshard._core.deferring import resolve
from tests.support.corpus import checkpoint
from tests.support.processes import ENVIRONMENT

LIST_MODULES = """
import sys
from reshard._cli import run
assert run(sys.argv[1:]) == 0
print(*sys.modules, file=sys.stderr)
"""
LIBRARIES = """
    numpy torch fsspec yaml tqdm zstandard hashlib decimal difflib socket safetensors tempfile
    packaging logging concurrent
"""
ONLY_FOR_WRITING = """
    ctypes shutil reshard._engine.journal reshard._engine.locks reshard._formats.ranks.sets
"""
MOST_MODULES = {True: 232, False: 270}
"""Of reshard's own, for a dry run and a real one. Each costs about 0.3 ms."""
OWN = """
    _delta* _verify* _interop* _rules.[!l]* _edits.adapters.folding _edits.dequantizing*
    _formats.megatron.*_read _formats.deepspeed.*_read _formats.megatron.origin
    _formats.paddle.read _formats.verl.read _formats.vllm.read _formats.nanotron.read
    _formats.[!h]*write _formats.dcp.torchtitan _formats.ranks.reading
    _formats.megatron.trainers _optimizer.groups _engine.ranks _engine.ray_cluster
"""
UNUSED = [*LIBRARIES.split(), *(f"reshard.{pattern}" for pattern in OWN.split())]


@pytest.mark.parametrize("is_dry", [True, False])
def test_a_plain_merge_imports_only_what_it_uses(tmp_path, is_dry):
    arguments = ["merge", checkpoint("dcp-fsdp2-adam-uneven"), tmp_path / "out", "--quiet"]
    command = [sys.executable, "-c", LIST_MODULES, *arguments, *(["--dry-run"] if is_dry else [])]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    modules = done.stderr.split()
    assert "reshard._formats.hf.write" in modules
    assert ("reshard._engine.fill" in modules) != is_dry
    assert not [name for name in modules if any(fnmatch(name, unused) for unused in UNUSED)]
    assert not (is_dry and set(ONLY_FOR_WRITING.split()).intersection(modules))
    assert sum(name.startswith("reshard") for name in modules) <= MOST_MODULES[is_dry]


def test_each_deferred_function_exists():
    sources = (path.read_text() for path in Path(reshard.__file__).parent.rglob("*.py"))
    paths = {path for text in sources for path in re.findall(r'\bdeferred\(\s*"(.+?)"', text)}
    assert len(paths) > 30
    assert all(callable(resolve(path)) for path in paths)


AFTER_HANDLER = """
import atexit, sys
atexit.register(sys.stdout.write, "no newline, and so still in the buffer")
from reshard.__main__ import main
main()
"""


@pytest.mark.parametrize(("argument", "status"), [("--version", 0), ("--no-such-option", 2)])
def test_the_command_ends_with_its_exit_handlers_run_and_its_output_flushed(argument, status):
    unset = ("RESHARD_DEBUG", "PYTHONUNBUFFERED")
    environment = {name: value for name, value in ENVIRONMENT.items() if name not in unset}
    command = [sys.executable, "-c", AFTER_HANDLER, argument]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("still in the buffer")) == (status, 1)
