"""The cuts that a save does not record, from the model's config or from --from-layout."""

from collections.abc import Mapping, Sequence

from reshard._architectures.true_configs import read_as_stated
from reshard._core.box import Box, Shape, replaced
from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError
from reshard._core.facts import ModelConfig
from reshard._core.ties import EMBEDDING, HEAD
from reshard._formats.deepspeed.cuts import (
    Cut,
    Piece,
    UnknownCut,
    WrongAccount,
    in_shares,
    in_widths,
    lengths_along,
    replicated,
    with_vocabulary,
)
from reshard._formats.deepspeed.pipeline_names import is_pipeline, model_names
from reshard._layout.files import LayoutFile
from reshard._models.model import Expected, model_of, settings_of
from reshard._models.name_maps import NameMap
from reshard._models.namings import NAMINGS, USUAL_NAMING
from reshard._models.packing import part_lengths

_HALVES = Regex(r"\.gate_up_proj\.(weight|bias)$")
_BY_HEAD = Regex(r"\.query_key_value\.")
"""Fused head by head, so that a layer which cuts itself has a plain slice. AutoTP may not."""
_PARALLEL_RESIDUAL = "use_parallel_residual"
"""Trainers of such layers may add each rank's bias before they sum the ranks' outputs."""
FUSED = Regex(r"qkv|query_key_value|gate_up|W_pack|\.c_attn\.|in_proj|input_linear")


class ConfigCuts:
    """A weight is cut on the axis where a slice falls short of the config's shape."""

    def __init__(self, config: ModelConfig, local: Mapping[str, Shape], folder: str) -> None:
        """Raise `ConversionError` if the names in `local` are not the model's."""
        self._path, self._is_pipeline = config.path or "the config", is_pipeline(local)
        self._names = model_names(local, config, folder, ()) if self._is_pipeline else {}
        self._family = _family_names(config)
        rows = settings_of(config).get("vocab_size")
        self._vocabulary = rows if type(rows) is int else 0
        self.may_sum_biases = self._is_pipeline and bool(config.values.get(_PARALLEL_RESIDUAL))
        self._shapes: dict[str, Expected | None] = {}
        self._bare = {name: self._names.get(name, name) for name in local}
        if reading := read_as_stated(config, dict.fromkeys(self._bare.values()), False):
            self._bare = {name: reading.bare(own) for name, own in self._bare.items()}
            plain = (own for own in reading.packings if own.rule is None)
            shape = reading.architecture.shape
            self._shapes = {reading.bare(own.names[0]): shape(own.live[0]) for own in plain}
        if not any(self._expected(name) for name in self._bare.values()):
            raise ConversionError(f"{self._path} does not give the shapes of its weights.")

    def whole_shape(self, name: str) -> Shape | None:
        expected = self._expected(self._bare[name])
        return None if expected is None or None in expected else tuple(n or 0 for n in expected)

    def cut(self, name: str, shapes: Sequence[Shape]) -> Cut | None:
        """Give a weight's cut, or None if the config does not describe the weight."""
        if (expected := self.whole_shape(name)) is None:
            return None
        cut = self._cut(self._bare[name], shapes, expected)
        if cut is None:
            slices = f"{len(shapes)} slices of {list(shapes[0])}"
            raise WrongAccount(f"{slices} do not make the {list(expected)} of {self._path}")
        return cut._replace(claimed_by=self._path) if len(cut.shape) > 1 else cut

    def _expected(self, name: str) -> Expected | None:
        if (shape := self._shapes.get(name)) is not None:
            return shape
        match = self._family and self._family.match(name)
        return self._family.expected(*match[:2]) if self._family and match else None

    def _cut(self, name: str, shapes: Sequence[Shape], whole: Shape) -> Cut | None:
        """Give the cut that makes `whole` of the slices, if any does."""
        if any(len(shape) != len(whole) for shape in shapes):
            return None
        axes = [at for at, size in enumerate(whole) if any(own[at] != size for own in shapes)]
        if len(axes) != 1:
            return None if axes else replicated(shapes)
        axis, lengths = axes[0], lengths_along(shapes, axes[0])
        is_end = EMBEDDING.search(name) or HEAD.search(name)
        if is_end and axis == 0 and whole[0] == self._vocabulary <= sum(lengths):
            return _vocabulary_cut(shapes, whole[0])
        parts = self._parts(name, whole, axis)
        if sum(lengths) == whole[axis]:
            return in_shares(shapes, axis, parts)
        return None if parts else _among_neighbours(shapes, axis, whole)

    def _parts(self, name: str, whole: Shape, axis: int) -> list[int]:
        """Give the lengths in a weight that is fused along the axis that is cut."""
        if self._family and (match := self._family.match(name)) and not match.rule.stacked:
            is_fused = len(match.rule.modules) > 1 and axis == 0
            return part_lengths(match, whole[0], self._family.model) if is_fused else []
        if _HALVES.search(name):
            return [whole[0] // 2] * 2 if axis == 0 else []
        if FUSED.search(name) and not (self._is_pipeline and _BY_HEAD.search(name)):
            raise UnknownCut("it may be fused, and reshard does not know the parts in this model")
        return []


def _vocabulary_cut(shapes: Sequence[Shape], rows: int) -> Cut:
    """Keep all rows: those beyond the config's may be padding, or tokens that were added."""
    if min(shapes)[0] >= rows:
        return replicated(shapes)
    cut = in_shares(shapes, 0)
    return with_vocabulary(cut, cut.shape[0])._replace(is_exact=cut.shape[0] == rows)


def _among_neighbours(shapes: Sequence[Shape], axis: int, whole: Shape) -> Cut | None:
    """Cut for more ranks than there are key heads, where neighbours hold the same one."""
    ranks, count = len(shapes), whole[axis] // max(shapes[0][axis], 1)
    if not count or ranks % count or any(own[axis] * count != whole[axis] for own in shapes):
        return None
    local, boxes = Box.whole(shapes[0]), Box.whole(whole).split(axis, count)
    return Cut(whole, [Piece(rank, local, boxes[rank * count // ranks]) for rank in range(ranks)])


class LayoutCuts:
    """The splits of a layout file. Which stage has a weight, the files themselves say."""

    def __init__(self, layout: LayoutFile, tp: int, folder: str) -> None:
        self.layout, sizes = layout, dict(layout.grid.axes)
        used = {split.along for rule in layout.rules for split in rule.placement.splits}
        if len(used) > 1 or any(sizes[axis] != tp for axis in used):
            listed = " and ".join(f"{axis} = {sizes[axis]}" for axis in sorted(used))
            raise ConversionError(
                f"{layout.path} splits along {listed}, but {folder} was saved with tp={tp}. "
                "Describe only that axis: the files record how stages and ZeRO cut."
            )

    def cut(self, name: str, shapes: Sequence[Shape]) -> Cut:
        try:
            return self._cut(name, shapes)._replace(claimed_by=self.layout.path)
        except UnknownCut as error:
            raise WrongAccount(str(error)) from None

    def _cut(self, name: str, shapes: Sequence[Shape]) -> Cut:
        splits = self.layout.placement(name, None, shapes[0]).splits
        if not splits:
            return replicated(shapes)
        split, ranks = splits[0], range(len(shapes))
        lengths = lengths_along(shapes, split.axis)
        if not split.parts or all(
            p * n % sum(split.parts) == 0 for p in split.parts for n in lengths
        ):
            return in_shares(shapes, split.axis, split.parts)
        whole = Box.whole(replaced(shapes[0], split.axis, sum(split.parts)))
        held = ([box.shape[split.axis] for box in split.boxes(whole, len(ranks), r)] for r in ranks)
        return in_widths(shapes, split.axis, list(zip(*held, strict=True)))


def _family_names(config: ModelConfig) -> NameMap | None:
    model = model_of(config)
    is_general = model is not None and not model.family.file.only_for
    return NameMap(model, NAMINGS[USUAL_NAMING]) if model and is_general else None
