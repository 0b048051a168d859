"""Control of Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_LEFT_TO_EXIT: list[object] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector while an index or a plan is made: millions of objects without cycles."""
    if not gc.isenabled():  # Only whoever stopped it starts it again, so threads may overlap.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def stop_collecting() -> None:
    """Stop the collector for good, in a process that ends with its one job."""
    gc.disable()
    _LEFT_TO_EXIT.append(_LEFT_TO_EXIT)  # A cycle outlives the clearing of this module.


def leave_to_exit(*objects: object) -> None:
    """Never free these after `stop_collecting`: a million chunks would take seconds."""
    if _LEFT_TO_EXIT:
        _LEFT_TO_EXIT.extend(objects)
        gc.freeze()
