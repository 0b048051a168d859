"""Recognizing the folders that trainers save around torch_dist, which trainers.toml describes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from reshard._core.errors import Error
from reshard._core.text import decode
from reshard._formats.contract import Source
from reshard._models.data_files import parse_file
from reshard._models.expressions import Expression
from reshard._storage import files

_DIST_FILES = r"(metadata\.json|common\.pt)"


class Sections(NamedTuple):
    """The parts of a file of settings, each by its dotted path."""

    model: tuple[str, ...]
    """Those that describe the model. The first one that has the parallel sizes counts."""
    layout: tuple[str, ...] = ()
    """Those that repeat the parallel sizes, but leave out any that has its default."""
    others: tuple[str, ...] = ()
    """Those that repeat some other setting."""


class TrainerLayout(NamedTuple):
    """Where a trainer keeps what. Paths start from the checkpoint's folder."""

    trainer: str
    settings: Mapping[str, Sections]
    signs: tuple[str, ...] = ()
    """Names of which the folder must have one, beside a torch_dist part."""
    weights: str = ""
    optimizer: str | None = None
    """The torch_dist part with the optimizer and its schedule, if that is not the weights'."""
    rng: str | None = None
    exported: str | None = None
    """The Hugging Face folder with the config, where the weights may be, too or instead."""
    config_folders: tuple[str, ...] = ()
    """Other places of a Hugging Face config."""
    tokenizers: tuple[str, ...] = ()
    assets: tuple[str, ...] = ()
    """Folders that belong with the settings, and so come from --like along with those."""
    manifest: str | None = None
    counters: str | None = None
    latest_counters: str | None = None
    """A copy of the counters beside the step's folder, by which the trainer finds the step."""
    loader_states: str | None = None
    """A folder beside the step's, with a folder of the dataloader's state for each step."""
    schedule_key: str | None = None
    lists_optimizer: bool = False
    """Whether the common state has a list of the one optimizer."""
    has_roles: bool = False
    """Whether a step's folder has one such checkpoint for each model, such as `actor`."""
    needs_rng: bool = False
    """Whether a job fails without RNG state for its own layout."""

    @property
    def parts(self) -> list[str]:
        """The torch_dist folders that it may have."""
        return [self.weights, *filter(None, (self.optimizer, self.rng))]


class Plain(NamedTuple):
    classes: str
    layer_specs: tuple[str, ...]
    values: Mapping[str, Any]


class Consequence(NamedTuple):
    when: Expression
    set: Mapping[str, Any]
    was: Mapping[str, Any] = {}


class _Table(NamedTuple):
    layouts: tuple[TrainerLayout, ...]
    arg_names: Mapping[str, str]
    plain: Plain
    consequences: tuple[Consequence, ...]


@cache
def trainers_table() -> _Table:
    path = Path(__file__).with_suffix(".toml")
    return parse_file(path, decode(path.read_bytes()), _Table)


def layout_of_folder(source: Source) -> TrainerLayout | None:
    """Return the layout of a folder that a trainer saved, going by names alone."""
    for layout in trainers_table().layouts:
        is_signed = not layout.signs or any(sign in source.listing for sign in layout.signs)
        if is_signed and (not layout.weights or saved_parts(source, layout)):
            return layout
    return None


def has_parts(source: Source) -> bool:
    """Whether it is a trainer's folder with torch_dist further down."""
    layout = layout_of_folder(source) if source.file is None else None
    return layout is not None and bool(layout.weights)


def saved_parts(source: Source, layout: TrainerLayout | None) -> Sequence[str]:
    if layout is None or not layout.weights:
        return [""]
    patterns = {part: f"{re.escape(part)}/{_DIST_FILES}" for part in layout.parts}
    return [part for part, pattern in patterns.items() if source.matching(pattern)]


def whole_folder(source: Source) -> Source:
    """Return the trainer's folder of which `source` is one part, or else `source`."""
    own = files.absolute(source.folder)
    for layout in trainers_table().layouts:
        for part in (part for part in layout.parts if part and own.endswith(f"/{part}")):
            named = source.folder if f"/{source.folder}".endswith(f"/{part}") else own
            around = replace(source, folder=named.removesuffix(part).rstrip("/") or ".", file=None)
            try:
                if layout_of_folder(around) == layout:
                    return around
            except Error:
                continue  # The user may have no right to a folder that they did not name.
    return source


def config_folders(source: Source) -> Sequence[str]:
    layout = layout_of_folder(source)
    return [*filter(None, [layout.exported]), *layout.config_folders] if layout else []
