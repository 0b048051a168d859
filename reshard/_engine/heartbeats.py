"""Processes that share only a folder tell each other that they are alive, and how far they are.

A heartbeat is a file whose name changes at each beat, so one listing shows all of them, and one
that a killed process left behind is known by standing still.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import NamedTuple

from reshard._core.errors import DestinationError, Error
from reshard._storage import files, writing

BEAT_SECONDS = 0.5


class Beat(NamedTuple):
    sender: str
    number: int
    state: str

    @property
    def name(self) -> str:
        return f"{self.sender}.{self.number}.{self.state}"


def latest_beats(folder: str) -> dict[str, Beat]:
    """Read the latest beat of each sender."""
    parts = (name.split(".") for name in files.names_in(folder))
    found = [Beat(p[0], int(p[1]), p[2]) for p in parts if len(p) == 3 and p[1].isdecimal()]
    return {beat.sender: beat for beat in sorted(found)}


class Heartbeat:
    """A thread that shows this process to be alive, and in which state, every `pause` seconds."""

    def __init__(
        self,
        folder: str,
        sender: str,
        state: str,
        pause: float,
        on_beat: Callable[[], object] = lambda: None,
        may_stand_still: bool = False,
    ) -> None:
        """Begin to beat. With `may_stand_still`, one beat will do if no thread can be started."""
        self._folder, self._latest = folder, Beat(sender, 0, state)
        self._lock, self._ended = threading.Lock(), threading.Event()
        writing.make_folder(folder)
        try:
            self.send(state)
        except DestinationError:  # The last sender may have just removed the empty folder.
            writing.make_folder(folder)
            self.send(state)
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._keep_beating, pause, on_beat), daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError:
            if not may_stand_still:
                raise

    def send(self, state: str | None = None, text: str = "") -> None:
        with self._lock:
            old = self._latest
            new = Beat(old.sender, old.number + 1, state or old.state)
            path = files.join(self._folder, new.name)
            writing.put(path, text.encode(errors="replace"), is_durable=False)
            self._latest = new
            if old.number:
                writing.remove(files.join(self._folder, old.name))

    def end(self, state: str | None = None, text: str = "") -> None:
        """Stop beating. With no last state, the file goes."""
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        with suppress(Error):
            if state is None:
                writing.remove(files.join(self._folder, self._latest.name))
            else:
                self.send(state, text)

    def _keep_beating(self, pause: float, on_beat: Callable[[], object]) -> None:
        while not self._ended.wait(pause):
            with suppress(Error):  # The others notice a silence that lasts.
                self.send()
                on_beat()
