"""What each framework's naming does, apart from its names: see data/namings.toml."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reshard._models.data_files import read_shipped

USUAL_NAMING = "hf"
"""The naming of a merged model, and of a format that states no other."""


class Naming(NamedTuple):
    """One framework's way to name and pack a model's weights."""

    framework: str
    """The framework, whose namings read each other's names."""
    name: str = ""
    title: str = ""
    """The value of --names that gives it, if that is not its name."""
    only_for: tuple[str, ...] = ()
    """The titles of the families that it can express, if it cannot express all."""
    tied_names: tuple[str, ...] = ("embedding", "head")
    """The modules that are stored of a tied weight. The first has the optimizer state."""
    vocab_multiple: int = 1
    pads_for_each_rank: bool = False
    rotates_neighbours: bool | None = None
    """Whether rotary pairs are neighbouring rows, not half a head apart. None: as the family."""
    takes_scales: bool = False
    """Whether the framework loads FP8 weights with scales beside them."""
    in_memory: str | None = None
    """The naming that takes its place in a format that a trainer loads."""
    sign: str | None = None
    """A pattern for names that no other framework has, by which any model's naming is told."""
    rank_order_sign: str | None = None
    """A part of the names that it fuses rank by rank, if it fuses any so."""
    transposes: bool = False
    """Whether matrices are [in, out]."""
    keeps_root: bool = False
    """Whether each class of model has its own first word in the names, which a result keeps."""
    other_roots: tuple[str, ...] = ()
    """What may stand for the `model.` that starts most names."""
    takes_any_root: bool = False
    refuses_unknown: bool = False
    """Whether the framework fails on a tensor that its model does not have."""
    has_name_tables: bool = False
    """Whether its names move between releases, as data/name_tables records."""
    drops_multi_token: str = ""
    """The reason to leave out multi-token layers, if the framework has none."""
    keeps_trained_rows: bool = False
    """Whether what its rows mean depends on the trainer's settings, as `ModelInfo` records."""
    foreign_flags: Mapping[str, str] = {}
    """Flags among those settings that no other naming can express, each with what it does."""
    foreign_sizes: Mapping[str, str] = {}
    cuts_unevenly: bool = False
    """Whether tensor ranks may hold unequal shares of an MLP."""
    repeats_fused_units: bool = False
    """Whether there may be more tensor ranks than key/value heads that are fused by unit."""
    cuts: Mapping[str, tuple[str, ...]] = {}
    """The framework's own modules, by how ranks share them, for jobs that have no config."""

    def __str__(self) -> str:
        return self.title or self.name

    def shows_in(self, names: Iterable[str]) -> bool:
        return self.sign is not None and any(map(re.compile(self.sign).search, names))


_FILE: Mapping[str, Naming] = read_shipped("namings.toml", Mapping[str, Naming])
NAMINGS = {name: naming._replace(name=name) for name, naming in _FILE.items()}
NAMING_CHOICES = ("auto", "keep", *(name for name, naming in NAMINGS.items() if not naming.title))
"""The values of --names."""
