"""Control of Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_LEFT_TO_EXIT: list[object] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    """Indexes and plans are millions of small objects without cycles: scanning them is waste."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def stop_collecting() -> None:
    """For a process that ends with its one job, so that freeing anything at the end is waste."""
    gc.disable()
    _LEFT_TO_EXIT.append(_LEFT_TO_EXIT)  # A cycle outlives the clearing of this module.


def leave_to_exit(*objects: object) -> None:
    """After `stop_collecting`, never free these. A million chunks would take seconds."""
    if _LEFT_TO_EXIT:
        _LEFT_TO_EXIT.extend(objects)
        gc.freeze()
