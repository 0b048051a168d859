"""Reading the files of --family."""

import os
from collections.abc import Iterable

from reshard._core.arguments import Paths
from reshard._core.errors import UsageError
from reshard._core.facts import FamilyFile, FamilyFiles
from reshard._core.text import decode
from reshard._models.catalog import Listed, catalog_of
from reshard._models.family_checks import check_family
from reshard._storage import files
from reshard._storage.reader import Reader

_LONGEST = 1_000_000


def read_own_families(given: Paths) -> FamilyFiles:
    """Read one file or several, and check all that they say, whatever the job needs of it."""
    paths = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(f"family is a path or a list of paths, not {given!r:.60}.")
    distinct = {files.resolved(path): path for path in map(files.normalized, paths)}
    own = tuple(map(_read, distinct.values()))
    if own:
        listed = catalog_of(own).listed
        _require_distinct_types(listed)
        for one in listed:
            check_family(one, [heir for heir in listed if one in heir.lineage])
    return own


def _read(path: str) -> FamilyFile:
    size = files.file_size(path)
    if files.is_folder(path):
        raise UsageError(f"--family {path} is a folder. Pass each file with a --family of its own.")
    if size is None:
        fault = "is no regular file" if os.path.exists(path) else "does not exist"
        raise UsageError(f"--family {path} {fault}. It takes a TOML file that describes a model.")
    if not 0 < size <= _LONGEST:
        raise UsageError(f"--family {path} has {size:,} bytes, so it describes no model.")
    with Reader() as reader:
        return FamilyFile(path, decode(reader.open(path).read(0, size)))


def _require_distinct_types(listed: Iterable[Listed]) -> None:
    paths: dict[str, str] = {}
    for one in listed:
        if not one.model_types or not all(one.model_types):
            raise UsageError(f"{one.path}: model_types must list the model_type in config.json.")
        for model_type in one.model_types:
            if (other := paths.setdefault(model_type, one.path)) != one.path:
                raise UsageError(
                    f"{one.path}: model_types has {model_type}, and so has {other}. Pass only one "
                    "of them, or give each its own type."
                )
