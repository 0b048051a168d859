"""Finding a model's family: among the files of --family, and then among the shipped ones."""

import os
import re
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from typing import Any

from reshard._core import toml
from reshard._core.deferring import Regex
from reshard._core.errors import UsageError, suggestion
from reshard._core.facts import FamilyFile, FamilyFiles
from reshard._core.text import decode
from reshard._models.data_files import SHIPPED, from_table, parse_table
from reshard._models.families import Description, Family, Recipe, inheriting

_MODEL_TYPES = Regex(r"^model_types = \[([^\]]*)\]", re.MULTILINE)


class Listed:
    """A family's file. TOML is too slow to parse them all, so that waits until it is needed."""

    def __init__(self, file: FamilyFile, catalog: "Catalog") -> None:
        self.path, self.text, self._catalog = file.path, file.text, catalog

    @cached_property
    def stated(self) -> dict[str, Any]:
        return parse_table(self.path, self.text)

    @cached_property
    def description(self) -> Description:
        """What the file itself says, without what it inherits."""
        return from_table(self.path, self.stated, Description)

    @cached_property
    def model_types(self) -> tuple[str, ...]:
        if not self._catalog.is_users and (found := _MODEL_TYPES.search(self.text)):
            return tuple(found[1].split('"')[1::2])
        return self.description.model_types

    @cached_property
    def parent(self) -> "Listed | None":
        """The file that it is `like`. For a type of its own, that is the one which it replaces."""
        if "like" not in self.stated:
            return None
        like, catalog = self.description.like, self._catalog
        if (parent := (_shipped() if like in self.model_types else catalog).find(like)) is None:
            known = [own for listed in catalog for own in listed.model_types if listed is not self]
            advice = suggestion(like, known) or " `reshard families` lists them."
            raise UsageError(f"{self.path}: like: no family has the model_type {like!r}.{advice}")
        return parent

    @cached_property
    def lineage(self) -> list["Listed"]:
        """This file, the one that it is `like`, and so on."""
        lineage = [self]
        while parent := lineage[-1].parent:
            if parent in lineage:
                circle = " is like ".join(listed.path for listed in (*lineage, parent))
                raise UsageError(f"{self.path}: like goes round in a circle: {circle}.")
            lineage.append(parent)
        return lineage

    @cached_property
    def family(self) -> Family:
        parent = next((listed.family for listed in self.lineage[1:]), None)
        file = (
            inheriting(self.description, self.stated, parent.file) if parent else self.description
        )
        for key in ("title", "architecture"):
            if not getattr(file, key):
                raise UsageError(f"{self.path}: {key} is missing.")
        return Family(self.path, file, parent, self._catalog.is_users)


class Catalog:
    """The shipped families, or those of a user in front of them."""

    def __init__(self, files: FamilyFiles, is_users: bool) -> None:
        self.is_users, self.listed = is_users, [Listed(file, self) for file in files]

    def __iter__(self) -> Iterator[Listed]:
        yield from self.listed
        yield from _shipped() if self.is_users else ()

    def find(self, model_type: str) -> Listed | None:
        return next((listed for listed in self if model_type in listed.model_types), None)

    def recipes(self, trainer: str) -> Iterator[tuple[Listed, Recipe]]:
        """Yield the files that derive a config from a trainer's settings, with the condition."""
        table = re.compile(rf"^\[args\.{trainer}\].*\n((?:(?!\[).*\n)*)", re.MULTILINE)
        for listed in self.listed:
            if self.is_users:
                if trainer in listed.description.args:
                    yield listed, listed.description.args[trainer]
            elif found := table.search(listed.text):  # That table alone says when it applies.
                yield listed, from_table(listed.path, toml.loads(found[1]), Recipe)


@lru_cache(maxsize=16)  # By the texts, so that a file which has changed is parsed again.
def catalog_of(own: FamilyFiles) -> Catalog:
    """Give the families of a job that has these files for --family."""
    return Catalog(own, is_users=True) if own else _shipped()


@cache
def _shipped() -> Catalog:
    files = []
    for path in sorted(entry.path for entry in os.scandir(SHIPPED / "families")):
        if path.endswith(".toml"):
            with open(path, "rb", buffering=0) as file:
                files.append(FamilyFile(path, decode(file.read())))
    return Catalog(tuple(files), is_users=False)


def family_of(model_type: str, own: FamilyFiles = ()) -> Family | None:
    listed = catalog_of(own).find(model_type)
    return listed.family if listed else None
