"""A model's own tensor, expert and pipeline plans, as the placement of each weight."""

from collections.abc import Iterator, Mapping
from itertools import filterfalse
from math import gcd
from typing import Any, NamedTuple

from reshard._architectures.reading import Packing, Reading
from reshard._architectures.settings import Settings
from reshard._architectures.table import common
from reshard._core.box import Shape
from reshard._core.checkpoint import Entry
from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError, Problem
from reshard._layout.blocks import Layout, grid_layout, is_cut_by_fsdp
from reshard._layout.grids import Grid, Placement, Split
from reshard._layout.limits import Shared, require_shareable
from reshard._layout.mesh import Mesh
from reshard._layout.stages import chunk_sizes

_NUMBER = Regex(r"\.\d+(?=\.|$)")
_ATTENTION = Regex(r"attn|attention")


class Style(NamedTuple):
    """How a plan's word for a module cuts its parameters."""

    axis: int
    cuts_bias: bool = True
    parts: int = 1
    """Each rank has its share of so many equal parts."""
    by_heads: bool = False
    """Whether ranks get whole heads, which neighbours repeat if there are too few."""


class Plans:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._model = reading, reading.architecture
        self._tp, self._ep = self._model.plan("tp_plan"), self._model.plan("ep_plan")
        self._live = {own.names[0]: own.live[0] for own in reading.packings if own.names}
        self._stacks = self._count_layers(list(self._model.plan("pp_plan")))

    def why_not(self, mesh: Mesh) -> Problem | None:
        """Say why the plans cannot give this layout, or None."""
        # Many a head has a plan of its own, also where its model has none.
        has_base_plan = any(key.count(".") > 1 or "embed" in key for key in self._tp)
        kinds = [
            ("tp", has_base_plan, "tensor"),
            ("ep", self._ep, "expert"),
            ("pp", self._stacks, "pipeline"),
        ]
        for axis, plan, kind in kinds:
            if getattr(mesh, axis) > 1 and not plan:
                return Problem(
                    f"transformers has no {kind}-parallel plan for the {self._model}",
                    hint="Use --fsdp, or describe the cuts with --layout.",
                )
        if packing := next(filterfalse(self._is_as_live, self._reading.packings), None):
            text = f"{packing.names[0]} is not as the live {self._model.class_name} has it"
            return Problem(text, hint="Pass --names hf.")
        return None

    def _is_as_live(self, packing: Packing) -> bool:
        reading = self._reading
        stored, live = (
            reading.shapes.get(packing.names[0]),
            reading.live_shapes.get(packing.live[0]),
        )
        return packing.rule is None or (reading.is_live and stored == live)

    def layout(self, mesh: Mesh) -> Layout:
        if mesh.ep > 1:
            self._require_experts(mesh.ep)
        if mesh.tp > 1:
            self._require_cuttable(mesh.tp)
        stages = {stack: _stages(count, mesh) for stack, count in self._stacks.items()}
        later = self._after_layers()

        def placement(entry: Entry) -> Placement:
            stored, shape = entry.parameter or entry.name, entry.tensor.shape
            name = self._live.get(self._reading.companions.get(stored, stored))
            splits, at = list[Split](), list[tuple[str, int]]()
            if name is not None:
                end = mesh.pp - 1 if name.startswith(later) else 0
                at.append(("pp", _stage_of(name, stages, end)))
            if name is not None and shape == self._reading.shapes.get(stored):
                splits += self._splits(name, shape, mesh)
            if stored in self._reading.companions:  # One scale for all rows is every rank's.
                splits = [split for split in splits if shape[split.axis] > 1]
            if is_cut_by_fsdp(entry):
                splits.append(Split("fsdp", 0))
            return Placement(tuple(splits), tuple(at))

        axes = tuple((axis, getattr(mesh, axis)) for axis in ("pp", "ep", "fsdp", "tp"))
        return grid_layout(Grid(axes), placement)

    def _splits(self, name: str, shape: Shape, mesh: Mesh) -> Iterator[Split]:
        weight = self._model.weights.get(name)
        if not shape or (weight is not None and weight.is_buffer):
            return
        along = "ep" if mesh.ep > 1 and _word(self._ep, name) else "tp"
        style, ranks = _style(self._ep if along == "ep" else self._tp, name), getattr(mesh, along)
        if style and ranks > 1:
            is_bias = name.endswith(".bias") or (style.parts > 1 and len(shape) == 1)
            if style.cuts_bias or not is_bias:
                yield self._split(
                    style._replace(parts=1) if is_bias else style, shape, along, ranks
                )

    def _split(self, style: Style, shape: Shape, along: str, ranks: int) -> Split:
        axis = style.axis % len(shape)
        if style.by_heads:
            heads = shape[axis] // self._head_size()
            return Split(along, axis, (shape[axis],), (gcd(heads, ranks),))
        if style.parts > 1:
            return Split(along, axis, (shape[axis] // style.parts,) * style.parts)
        return Split(along, axis)

    def _head_size(self) -> int:
        text = self._text()
        heads = text.size("num_attention_heads") or 1
        return text.size("head_dim") or max((text.size("hidden_size") or 1) // heads, 1)

    def _text(self) -> Settings:
        text = self._model.settings.of_text()
        return text if isinstance(text, Settings) else self._model.settings

    def _require_experts(self, ranks: int) -> None:
        stacked = (name for name in self._reading.live if _style(self._ep, name) == Style(0))
        shapes = filter(None, map(self._model.shape, stacked))
        if not (counts := [Shared(shape[0] or 0, "experts") for shape in shapes]):
            raise ConversionError(f"--ep {ranks} needs experts, and the {self._model} has none.")
        require_shareable("--ep", ranks, counts)

    def _require_cuttable(self, ranks: int) -> None:
        if any(_ATTENTION.search(key) and own == "rowwise" for key, own in self._tp.items()):
            heads, groups = map(self._text().size, ("num_attention_heads", "num_key_value_heads"))
            shared = [
                Shared(heads or 0, "attention heads"),
                Shared(groups or 0, "key/value heads", True),
            ]
            require_shareable("--tp", ranks, [own for own in shared if own.amount])

    def _count_layers(self, modules: list[str]) -> dict[str, int]:
        """Find the lists of layers among the modules of the pipeline plan."""
        counts: dict[str, int] = {}
        for name in self._model.weights:
            if (found := _NUMBER.search(name)) and name[: found.start()] in modules:
                counts[name[: found.start() + 1]] = int(found[0][1:]) + 1
        return counts

    def _after_layers(self) -> tuple[str, ...]:
        """Give the starts of the names that the last stage has: the model's end, and its head."""
        names, last = list(self._model.weights), next(reversed(self._stacks), "")
        end = max((at for at, name in enumerate(names) if name.startswith(last)), default=0)
        plan = [f"{module}." for module in self._model.plan("pp_plan")]
        planned = [own for own in plan if any(name.startswith(own) for name in names[end + 1 :])]
        base = f"{self._model.base_prefix}."
        has_base = any(name.startswith(base) for name in names)
        return (
            *planned,
            *(name for name in names[end + 1 :] if has_base and not name.startswith(base)),
        )


def _word(plan: Mapping[str, Any], name: str) -> object:
    """Give what a plan says of a parameter, or else of its module."""
    general = _NUMBER.sub(".*", name)
    return plan.get(general, plan.get(general.rpartition(".")[0]))


def _style(plan: Mapping[str, Any], name: str) -> Style | None:
    word = _word(plan, name)
    fields = common("styles").get(word) if isinstance(word, str) else None
    return Style(**fields) if fields else None


def _stages(layers: int, mesh: Mesh) -> list[int]:
    """Give each layer's stage. As in transformers, the first stages take one that is left over."""
    sizes = chunk_sizes(layers, mesh)
    if mesh.vpp == 1:
        sizes = [layers // mesh.pp + (stage < layers % mesh.pp) for stage in range(mesh.pp)]
    return [chunk % mesh.pp for chunk, size in enumerate(sizes) for _ in range(size)]


def _stage_of(name: str, stages: Mapping[str, list[int]], otherwise: int) -> int:
    for start, own in stages.items():
        if name.startswith(start) and (word := name[len(start) :].partition(".")[0]).isdecimal():
            return own[min(int(word), len(own) - 1)]
    return otherwise
