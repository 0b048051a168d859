"""Space is reserved ahead of the writes: blocks on a disk, and huge pages on tmpfs."""

import errno
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from reshard._storage import huge_pages, writeback
from reshard._storage.writing import FileWriter

MIB = 1 << 20
SIZE = 9 * MIB + 123


@pytest.fixture
def in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder) / "file"


def write_in_pieces(path, content, start=0):
    """Write from `start` on, in any order, on four threads."""
    offsets = list(range(start, len(content), 300_001))
    random.Random(0).shuffle(offsets)
    with closing(FileWriter(str(path), len(content))) as writer, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda at: writer.write(at, [content[at : at + 300_001]]), offsets))


def test_only_files_outside_memory_are_preallocated(monkeypatch, in_memory):
    asked = []
    monkeypatch.setattr(writeback, "_linux_call", lambda name: lambda *call: asked.append(call))
    FileWriter(str(in_memory), SIZE).close()
    assert not asked
    FileWriter(os.devnull, SIZE).close()
    assert [call[-1].value for call in asked] == [SIZE]


def test_threads_fill_a_file_in_memory_and_leave_nothing_mapped(in_memory):
    content = os.urandom(SIZE)
    write_in_pieces(in_memory, content)
    assert in_memory.read_bytes() == content
    assert str(in_memory) not in Path("/proc/self/maps").read_text()


def test_a_file_in_memory_keeps_what_an_earlier_run_wrote(in_memory):
    content = os.urandom(SIZE)
    in_memory.write_bytes(content[: 3 * MIB + 5])
    write_in_pieces(in_memory, content, start=3 * MIB + 5)
    assert in_memory.read_bytes() == content


def test_a_kernel_without_huge_pages_is_asked_once(monkeypatch, in_memory):
    asked = []

    def madvise(address, size, advice):
        asked.append(advice)
        huge_pages.ctypes.set_errno(errno.EINVAL)
        return -1

    monkeypatch.setattr(huge_pages._libc(), "madvise", madvise)
    content = os.urandom(SIZE)
    with closing(FileWriter(str(in_memory), SIZE)) as writer:
        for at in range(0, SIZE, MIB):
            writer.write(at, [content[at : at + MIB]])
    assert in_memory.read_bytes() == content
    assert asked.count(huge_pages._MADV_COLLAPSE) == 1
