"""Mamba and the gated delta net, whose own shapes tell the parts of their fused tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint
from reshard._edits.renaming import parameter_names, rename_weights
from reshard._models.data_files import parse_file

IN_PROJ, CONV, OUT_PROJ, DECAY = "in_proj.weight", "conv1d.weight", "out_proj.weight", "A_log"
SPELLINGS = "module", "parameters"
"""The values of the trait `convolution`: what Mamba has it as before 0.19, and from then on."""


class Design(NamedTuple):
    """A kind of mixer, as mixers.toml describes it. Names start at the mixer."""

    called: tuple[str, ...]
    """What a layer calls it."""
    rows: tuple[str, ...]
    """The parameters that ranks cut by rows, apart from the fused ones."""
    groups: Mapping[str, str]
    """The args that count what no rank may have a part of, each with its noun."""
    fused: Mapping[str, Mapping[str, str]]
    """The parts of each fused parameter. torch_dist has a key for each part."""
    later_names: Mapping[str, str] = {}
    """What later releases call a parameter. Its keys in torch_dist stay."""


class Mixer(NamedTuple):
    prefix: str
    design: Design
    sizes: Mapping[str, int]

    def fused(self) -> Iterator[tuple[str, dict[str, int]]]:
        """Yield each name of a fused parameter, and the rows of its parts by their own keys."""
        for name, parts in self.design.fused.items():
            rows = {f"{self.prefix}{name}.{part}": self.sizes[size] for part, size in parts.items()}
            for own in {name, self.design.later_names.get(name, name)}:
                yield self.prefix + own, rows


@cache
def designs() -> dict[str, Design]:
    """Return each design by the names that layers give it."""
    path = Path(__file__).with_name("mixers.toml")
    listed = parse_file(path, path.read_text("utf-8"), Mapping[str, Design])  # type: ignore[type-abstract]
    return {word: design for design in listed.values() for word in design.called}


def has_delta_net(names: Iterable[str]) -> bool:
    return any(name.endswith(f".self_attention.{DECAY}") for name in names)


def places(names: Iterable[str]) -> dict[str, Design]:
    """Return the prefixes of the modules that may be mixers."""
    found = {}
    for name in names:
        for word, design in designs().items():
            before, module, rest = name.rpartition(f".{word}.")
            if module and not rest.startswith("linear_"):
                found[before + module] = design
    return found


def measure(prefix: str, design: Design, shape_of: Callable[[str], Shape | None]) -> Mixer | None:
    """Size a mixer by its shapes, whole or one rank's. None if they are not this design's."""
    conv = shape_of(prefix + CONV) or shape_of(prefix + design.later_names.get(CONV, CONV))
    match [shape_of(prefix + name) for name in (IN_PROJ, OUT_PROJ, DECAY)], conv:
        case [(rows, _), (_, inner), (heads,)], (channels, _, _) if channels > inner > 0 < heads:
            state, odd = divmod(channels - inner, 2)
            sizes = {"inner": inner, "state": state, "heads": heads}
            if not odd and sum(map(sizes.__getitem__, design.fused[IN_PROJ].values())) == rows:
                return Mixer(prefix, design, sizes)
    return None


def spellings(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Give each name that releases spell in two ways, with the earlier way and the later."""
    names = set(names)
    pairs = (
        (prefix + earlier, prefix + later)
        for prefix, design in places(names).items()
        for earlier, later in design.later_names.items()
    )
    return {name: pair for pair in pairs for name in pair if name in names}


def spelling_of(names: Iterable[str]) -> str | None:
    found = spellings(names).items()
    return next((SPELLINGS[pair.index(name)] for name, pair in found), None)


def respelled(checkpoint: Checkpoint, spelling: str) -> Checkpoint:
    names = parameter_names(checkpoint)
    wanted = {name: pair[SPELLINGS.index(spelling)] for name, pair in spellings(names).items()}
    return rename_weights(checkpoint, {old: new for old, new in wanted.items() if old != new})


def find_mixers(shapes: Mapping[str, Shape], usual: Callable[[str], Shape | None]) -> list[Mixer]:
    """`usual` gives the whole shapes of weights that were left out."""
    found = (
        measure(prefix, design, shapes.get)
        or measure(prefix, design, lambda name: shapes.get(name) or usual(name))
        for prefix, design in places(shapes).items()
    )
    return list(filter(None, found))
