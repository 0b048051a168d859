"""What each framework's naming does, apart from its names: see data/namings.toml."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reshard._models.data_files import read_shipped
from reshard._models.expressions import Expression

USUAL_NAMING = "hf"
"""The naming of a merged model, and of a format that states no other."""


class Variant(NamedTuple):
    """How a framework's own model of a family differs from the family."""

    rotates_neighbours: bool | None = None
    unties: bool = False
    """Whether its head is a parameter of its own, whatever the config says."""
    lacks: Mapping[str, Expression] = {}
    """What it cannot be built with, each with the condition under which a model has that."""
    ignores: Mapping[str, Expression] = {}
    """The same for settings that change no weight."""


class Naming(NamedTuple):
    """One framework's way to name and pack a model's weights."""

    framework: str
    """The framework, whose namings read each other's names."""
    name: str = ""
    title: str = ""
    """What messages call it, if it is no value of --names."""
    families: Mapping[str, Variant] = {}
    """The framework's models, by one or several families' titles, if it has only some."""
    has_biases: bool = True
    zero_filled: tuple[str, ...] = ()
    """Buffers that the framework has beside each router, and that are 0 if the source has none."""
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
    keeps_fp32: bool = False
    """Whether --dtype spares the weights that transformers keeps in float32."""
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
    takes_multi_token: bool = False
    """Whether any family may have multi-token layers in it, and not only those that list them."""
    multi_token_copies: Mapping[str, tuple[str, ...]] = {}
    """The start of a layer's names, and what stands in its place within a multi-token layer."""
    usual_for: tuple[str, ...] = ()
    """The model types that then get the usual names, if no release is named. Others get the
    newest release's."""
    other_way: str = ""
    """What to do with a model whose names in it are unknown, if the framework can do without."""
    drops_multi_token: str = ""
    """The reason to leave out multi-token layers, if the framework has none."""
    keeps_trained_rows: bool = False
    """Whether what its rows mean depends on the trainer's settings, as `ModelInfo` records."""
    has_paired_layers: bool = False
    """Whether a family with `paired_layers` may have two layers for each of its own."""
    cuts_unevenly: bool = False
    """Whether tensor ranks may hold unequal shares of an MLP."""
    keeps_experts_whole: bool = False
    """Whether tensor ranks do not share a routed expert whose gate and up are plainly joined."""
    repeats_fused_units: bool = False
    """Whether there may be more tensor ranks than key/value heads that are fused by unit."""
    cuts: Mapping[str, tuple[str, ...]] = {}
    """The framework's own modules, by how ranks share them, for jobs that have no config."""

    def __str__(self) -> str:
        return self.title or self.name

    def shows_in(self, names: Iterable[str]) -> bool:
        return self.sign is not None and any(map(re.compile(self.sign).search, names))

    def has_family(self, family: str) -> bool:
        return not self.families or self.variant(family) is not None

    def variant(self, family: str) -> Variant | None:
        return next((own for key, own in self.families.items() if family in key.split()), None)


_FILE: Mapping[str, Naming] = read_shipped("namings.toml", Mapping[str, Naming])
NAMINGS = {name: naming._replace(name=name) for name, naming in _FILE.items()}
NAMING_CHOICES = ("auto", "keep", *(name for name, naming in NAMINGS.items() if not naming.title))
"""The values of --names."""


def related_namings(naming: Naming) -> list[str]:
    """List a naming, and then the others of its framework, whose names it reads too."""
    others = (own.name for own in NAMINGS.values() if own.framework == naming.framework)
    return list(dict.fromkeys((naming.name, *others)))
