"""Symbolic links: which names a path depends on, and where one leads out of a folder."""

import os
from collections.abc import Hashable, Iterable

from reshard._storage import files


def place_of(path: str) -> Hashable:
    """Return a value that is equal for two paths if replacing one replaces the other."""
    if files.is_url(path):
        return path
    try:
        folder = os.stat(files.parent(path))
    except OSError:
        return path
    return folder.st_dev, folder.st_ino, files.basename(path)


def places_leading_to(paths: Iterable[str]) -> set[Hashable]:
    """Return the place of each file, and of every folder and link on the way to it."""
    pending, visited = list(paths), set[str]()
    places: set[Hashable] = set()
    while pending:
        path = pending.pop()
        if path in visited:
            continue
        visited.add(path)
        place, folder = place_of(path), os.path.dirname(path)
        if place not in places and (target := files.link_target(path)):
            pending.append(os.path.join(files.resolved(folder), target.rstrip("/")))
        places.add(place)
        if folder and not files.is_url(path):
            pending.append(folder)
    return places


def stays_inside(name: str) -> bool:
    """Whether a relative path, as it is spelled, leads to something within its folder."""
    return not name.startswith("/") and ".." not in name.split("/")


def linked_folder(folder: str, name: str) -> str | None:
    """Return the first of the folders in the relative path `name` that is a link."""
    return next((inner for inner in folders_of(name) if is_link(files.join(folder, inner))), None)


def folders_of(name: str) -> list[str]:
    """List the folders on the way to a relative path, the outermost first."""
    return [name[:at] for at, character in enumerate(name) if character == "/"]


def is_link(path: str) -> bool:
    return files.link_target(path) is not None
