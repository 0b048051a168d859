"""Space is reserved ahead of the writes, except where that would fill memory in one thread."""

import os

from reshard._storage import writeback


def test_only_files_outside_memory_are_preallocated(monkeypatch):
    asked = []
    monkeypatch.setattr(writeback, "_linux_call", lambda name: lambda *call: asked.append(call[0]))
    with open(os.memfd_create("output"), "wb") as in_memory, open(os.devnull, "wb") as other:
        writeback.preallocate(in_memory.fileno(), 4096)
        writeback.preallocate(other.fileno(), 4096)
        assert asked == [other.fileno()]
