"""What both writers decide first: the layout, the vocabulary's padding and what to leave out."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, filterfalse
from typing import NamedTuple

from reshard._consumers.releases import NO_CONSUMERS, Consumers
from reshard._core import ops
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Tree
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, some_of
from reshard._core.facts import options_for_naming
from reshard._core.output import OutputFile
from reshard._formats.common.untrusted import dict_or_empty
from reshard._formats.contract import Target
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.cuts import WHOLE, Cut, Cuts
from reshard._formats.megatron.detection import RELEASE, TRACKER
from reshard._formats.megatron.head_norms import wide_norms
from reshard._formats.megatron.hybrids import Pattern, pattern_in, pattern_of
from reshard._formats.megatron.keys import Key, is_megatron_name, parse
from reshard._formats.megatron.origin import Origin
from reshard._formats.megatron.towers import LanguageModel
from reshard._layout.limits import Shared, require_shareable
from reshard._layout.mesh import Mesh
from reshard._layout.stages import chunk_sizes
from reshard._models.megatron_settings import USUAL
from reshard._models.model import Model, model_of
from reshard._models.name_maps import NameMap
from reshard._models.namings import NAMINGS
from reshard._optimizer.slots import swap_entries

_NAMING = "megatron"
_RERUN = "rerun_state_machine"
OTHER_HEADS = ("score.", "value_head.", "v_head.")


class Plan(NamedTuple):
    checkpoint: Checkpoint
    origin: Origin | None
    """How the source was saved, if Megatron saved it."""
    template: Origin | None
    """The origin of --like, or else the source's."""
    args: Args
    """The source's args, which are empty unless Megatron saved it."""
    mesh: Mesh
    expert_tp: int
    shapes: Mapping[str, Shape]
    """The whole shape of each weight."""
    language: LanguageModel
    cuts: Cuts
    stages: Sequence[int]
    """The layers in each model chunk."""
    experts: int
    keeps_layout: bool
    """Whether every rank has what it had in the source."""
    iteration: int | None
    """The step, or None for a release, from which Megatron starts afresh."""
    consumers: Consumers
    """The releases that may change the form of the files. None may where --like gives it."""

    def choose(self, trait: str, default: str) -> str:
        return self.consumers.choose(trait, default)

    @property
    def folder(self) -> str:
        return RELEASE if self.iteration is None else f"iter_{self.iteration:07d}"

    @property
    def vocabulary_rows(self) -> int | None:
        """The embedding's stored rows, if it is there."""
        shape = self.shapes.get(self.language.embedding)
        return shape[0] if shape else None

    @property
    def tracker(self) -> OutputFile:
        text = RELEASE if self.iteration is None else str(self.iteration)
        return OutputFile(TRACKER, text.encode(), commits=True)

    @property
    def pattern(self) -> Pattern | None:
        """A hybrid stack's pattern, which divides the layers if the source's did."""
        stated = pattern_in(self.args)
        is_whole = stated is not None and len(stated.layers) == sum(self.stages)
        own = (name for name in self.shapes if name.startswith(self.language.root))
        return stated if is_whole else pattern_of(own)

    def chunk_of(self, key: Key) -> int:
        if key.block == self.language.decoder and key.layer is not None:
            return bisect_right(list(accumulate(self.stages)), key.layer)
        return 0 if self.language.comes_first(key) else len(self.stages) - 1

    def expert_rank(self, key: Key) -> int | None:
        return None if key.expert is None else key.expert * self.mesh.ep // self.experts

    def cut_of(self, key: Key) -> tuple[Cut, int]:
        """Return a weight's cut, and the number of ranks that share it."""
        return self.cuts.of(key) or WHOLE, self.expert_tp if key.experts else self.mesh.tp


def make_plan(checkpoint: Checkpoint, target: Target, splits_latent: bool, is_dist: bool) -> Plan:
    """Decide the layout, fit the checkpoint to it, and refuse what Megatron could not load."""
    origin = checkpoint.native(Origin)
    template, args = (target.like or checkpoint).native(Origin), origin.args if origin else Args()
    checkpoint = _with_users_state(checkpoint)
    keys = _weight_keys(checkpoint)
    recorded = template if target.keeps_cuts(checkpoint) else None
    mesh, expert_tp = _parallel_sizes(target, recorded, origin, keys)
    keeps_layout = origin is not None and (origin.mesh, origin.expert_tp) == (mesh, expert_tp)
    if target.vocab_multiple:
        checkpoint = checkpoint.with_model(vocab_multiple=target.vocab_multiple)
    is_recut = origin is not None and (not keeps_layout or target.vocab_multiple)
    if target.like is None and (is_recut or _vocabulary_rows(checkpoint) % mesh.tp):
        checkpoint = _pad_vocabulary(checkpoint, target, args, mesh.tp)
    shapes = _weight_shapes(checkpoint)
    saved_shapes = origin.weight_shapes if origin else {}
    language = LanguageModel.among(shapes).beside_towers_of(model_of(checkpoint.config))
    in_layers = [key for key in keys if key.block == language.decoder]
    least_layers = None if is_dist else args.size("num_layers")
    plan = Plan(
        checkpoint,
        origin,
        template,
        args,
        mesh,
        expert_tp,
        shapes,
        language,
        Cuts(
            shapes,
            splits_latent,
            args.is_gated,
            checkpoint.config,
            saved_shapes,
            _doubtful_norms(checkpoint, {**saved_shapes, **shapes}),
        ),
        _stages(in_layers, mesh, template if keeps_layout else recorded, least_layers),
        1 + max((key.expert for key in keys if key.expert is not None), default=-1),
        keeps_layout,
        _iteration(checkpoint, origin),
        NO_CONSUMERS if target.like else target.consumers,
    )
    _require_possible(plan, keys)
    _require_same_gate_order(plan)
    is_same = keeps_layout and target.has_format_of(checkpoint) and not (origin and origin.is_fsdp)
    return plan._replace(checkpoint=_drop_unloadable(checkpoint, origin, is_same))


def _with_users_state(checkpoint: Checkpoint) -> Checkpoint:
    """Accept the state of a weight that a user's file gives the name which it had already."""
    model = model_of(checkpoint.config)
    if model is None or not model.family.is_users:
        return checkpoint
    match = NameMap(model, NAMINGS[_NAMING]).match
    others = (e for e in checkpoint.of_kind(Kind.OPTIMIZER) if e.is_tensor and not is_named(e))
    own = [entry._replace(place=None) for entry in others if match(entry.parameter or "")]
    return swap_entries(checkpoint, new=own) if own else checkpoint


def _doubtful_norms(checkpoint: Checkpoint, shapes: Mapping[str, Shape]) -> dict[str, None]:
    """Find the norms that only a family could cut, unless the source's rank files had copies."""
    origin = checkpoint.native(Origin)
    if origin and origin.copies_norms:
        return {}
    return dict.fromkeys(wide_norms(shapes))


def is_named(entry: Entry) -> bool:
    """Whether it is a weight, or optimizer state that knows its weight."""
    if entry.kind is not Kind.OPTIMIZER or not entry.is_tensor:
        return entry.kind is Kind.WEIGHT and entry.is_tensor
    weight = entry.parameter or ""
    return entry.place is None or weight.startswith(OTHER_HEADS) or is_megatron_name(weight)


def is_common(entry: Entry) -> bool:
    """Whether it belongs in the state that all ranks share."""
    is_shared = entry.place is not None and not entry.place.folder
    return is_shared and entry.kind is Kind.OTHER and isinstance(entry.content, Tree)


def _weight_keys(checkpoint: Checkpoint) -> list[Key]:
    names = list(dict.fromkeys(e.parameter or e.name for e in checkpoint.tensors() if is_named(e)))
    if not any(map(is_megatron_name, names)):
        raise ConversionError(
            f"Megatron would load none of {some_of(names or checkpoint.entries)}. "
            f"Pass {options_for_naming(_NAMING, checkpoint.config)}, or name the tensors with "
            "--rules."
        )
    return [parse(name) for name in names]


def _weight_shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    """Return each weight's shape, which its optimizer state gives if it is left out."""
    return {
        e.parameter or e.name: e.tensor.shape
        for e in reversed(checkpoint.tensors())
        if is_named(e) and (e.parameter is None or e.tensor.shape)
    }


def _parallel_sizes(
    target: Target, recorded: Origin | None, origin: Origin | None, keys: Sequence[Key]
) -> tuple[Mesh, int]:
    """Return the mesh, and the number of tensor-parallel ranks that share an expert."""
    if recorded:
        return recorded.mesh, recorded.expert_tp
    mesh, asked = target.mesh or Mesh(), target.consumers
    if origin and (origin.mesh.tp, origin.mesh.ep) == (mesh.tp, mesh.ep):
        return mesh, origin.expert_tp
    # Only older releases cut experts that have biases, so a source with such cuts is of one.
    was_cut = origin is not None and origin.expert_tp > 1
    may_cut = asked.accept("biased_experts", "cut") if asked.releases else was_cut
    has_biases = any(key.experts and key.parameter == "bias" for key in keys)
    return mesh, 1 if has_biases and not may_cut else mesh.tp


def _stages(keys: list[Key], mesh: Mesh, kept: Origin | None, least: int | None) -> Sequence[int]:
    """Return the layers in each model chunk: as in `kept`, if it has room for them all."""
    layers = 1 + max((key.layer or 0 for key in keys), default=-1)
    if least and layers < least:
        raise ConversionError(
            f"Megatron's args say {least} layers, but only {layers} are left, so nothing could "
            "load these rank files. Write another format."
        )
    if kept and kept.stages and sum(kept.stages) >= layers:
        return kept.stages
    return chunk_sizes(layers, mesh)


def _iteration(checkpoint: Checkpoint, origin: Origin | None) -> int | None:
    if origin is not None and "iteration" in checkpoint.entries and not origin.is_release:
        iteration = origin.common.get("iteration")
        return iteration if type(iteration) is int and iteration >= 0 else None
    return checkpoint.optimizer.step if checkpoint.optimizer else None


def _ends(checkpoint: Checkpoint) -> tuple[str, str]:
    """Return the names of the embedding and the output layer."""
    language = LanguageModel.among({e.parameter or e.name for e in checkpoint.tensors()})
    return language.embedding, language.output


def _vocabulary_rows(checkpoint: Checkpoint) -> int:
    """Return the vocabulary's stored rows, with any padding."""
    tensors = [entry for entry in checkpoint.tensors() if len(entry.tensor.shape) == 2]
    for name in _ends(checkpoint):  # A critic's output layer has other rows than the embedding.
        rows = (e.tensor.shape[0] for e in tensors if (e.parameter or e.name) == name)
        if (most := max(rows, default=0)) > 1:
            return most
    return 0


def _vocabulary_size(checkpoint: Checkpoint, args: Args) -> int | None:
    if model := model_of(checkpoint.config):
        return model.vocab
    values = dict(checkpoint.config.values) if checkpoint.config else {}
    stated = (values | dict_or_empty(values.get("text_config"))).get("vocab_size")
    return stated if type(stated) is int else args.vocab


def vocabulary_multiple(plan: Plan) -> int | None:
    """Return a --make-vocab-size-divisible-by with which a job pads to the stored rows."""
    checkpoint, tp = plan.checkpoint, plan.mesh.tp
    if not (rows := _vocabulary_rows(checkpoint)):
        return None
    vocab = _vocabulary_size(checkpoint, plan.args) or rows
    usual = checkpoint.model.vocab_multiple or NAMINGS[_NAMING].vocab_multiple
    return usual if vocab + -vocab % (usual * tp) == rows else rows // tp


def _pad_vocabulary(checkpoint: Checkpoint, target: Target, args: Args, tp: int) -> Checkpoint:
    """Pad for `tp` ranks. Stored padding stays as far as it reaches, since training changed it."""
    multiple = checkpoint.model.vocab_multiple or NAMINGS[target.format.naming].vocab_multiple
    vocab, stored = _vocabulary_size(checkpoint, args), _vocabulary_rows(checkpoint)
    rows = (vocab or stored) + -(vocab or stored) % (multiple * tp)
    ends = _ends(checkpoint)
    padded = [
        e._replace(content=ops.with_rows(e.tensor, rows), shards=())
        for e in checkpoint.tensors()
        if (e.parameter or e.name) in ends and e.tensor.shape[:1] == (stored,)
    ]
    if (vocab or 0) > stored > 0:
        raise ConversionError(
            f"The config has {vocab:,} tokens, but {ends[0]} only {stored:,} rows."
        )
    result = swap_entries(checkpoint, new=padded)
    if vocab is None and stored:
        way = "a vocab_size in the config" if checkpoint.config else "--config"
        return result.warn(
            f"The true vocabulary size is unknown, so its {stored:,} stored rows become {rows:,}. "
            f"Megatron may pad to fewer: {way} gives the size."
        )
    return result


def _require_possible(plan: Plan, keys: Sequence[Key]) -> None:
    mesh, checkpoint = plan.mesh, plan.checkpoint
    if mesh.ep > 1 and not plan.experts:
        raise ConversionError(f"--ep {mesh.ep} needs experts, and {checkpoint.folder} has none.")
    require_shareable("--ep", mesh.ep, [Shared(plan.experts, "experts")])
    if mesh.tp > 1:
        require_shareable("--tp", mesh.tp, _divided_counts(plan, keys))


def _require_same_gate_order(plan: Plan) -> None:
    """Refuse a new TP for state in which each rank has mixed its own gate and up rows."""
    origin, checkpoint = plan.origin, plan.checkpoint
    mixing = [name for name in USUAL.sizes if plan.args.size(name)]
    is_recut = origin and (origin.mesh.tp, origin.expert_tp) != (plan.mesh.tp, plan.expert_tp)
    if mixing and is_recut and checkpoint.of_kind(Kind.OPTIMIZER):
        raise ConversionError(
            f"{checkpoint.folder} was trained with {mixing[0]}, so its optimizer state serves "
            f"only the tensor parallel size that saved it. {WEIGHTS_ALONE}"
        )


def _divided_counts(plan: Plan, keys: Sequence[Key]) -> Iterator[Shared]:
    model, args = model_of(plan.checkpoint.config), plan.args
    if heads := model.size("heads") if model else args.size("num_attention_heads"):
        yield Shared(heads, "attention heads")
    if groups := model.size("kv_heads") if model else args.kv_heads:
        yield Shared(groups, "key/value heads", may_repeat=True)
    for mixer in plan.cuts.mixers:
        counts = ((args.size(field), noun) for field, noun in mixer.design.groups.items())
        yield from (Shared(count, noun) for count, noun in counts if count)
    yield from _tower_heads(model, filter(plan.language.is_in_tower, keys))
    for key in {key._replace(layer=None, expert=None): key for key in keys}.values():
        cut, ranks = plan.cut_of(key)
        yield from cut.units if ranks == plan.mesh.tp else ()
        if cut.axis is not None and cut.shares(ranks) == plan.mesh.tp:
            for length in cut.lengths(plan.shapes[key.to_name()][cut.axis]):
                what = {0: "rows", 1: "columns"}.get(cut.axis, f"entries on axis {cut.axis}")
                yield Shared(length, f"{what} of {key.to_name()}")


def _tower_heads(model: Model | None, keys: Iterable[Key]) -> Iterator[Shared]:
    """Yield the heads of a tower that has Megatron's attention. Each rank has all of any other."""
    if model and any(key.module == "linear_qkv" for key in keys):
        yield from map(model.shared, dict.fromkeys(model.units_of(model.family.tower_modules)))


def _drop_unloadable(checkpoint: Checkpoint, origin: Origin | None, is_same: bool) -> Checkpoint:
    """Leave out what Megatron could not load. `is_same`: the format and layout are the source's."""
    others = list(filterfalse(is_named, checkpoint.entries.values()))
    unnamed = [entry for entry in others if entry.kind is Kind.OPTIMIZER]
    if origin is None:
        if lost := [entry.name for entry in unnamed if entry.is_tensor]:
            raise ConversionError(f"Megatron has no place for {some_of(lost)}. {WEIGHTS_ALONE}")
        return checkpoint.without({e.name: "Megatron has no place for it" for e in others})
    keeps_state = is_same and checkpoint.weight_shapes() in ({}, origin.weight_shapes)
    if unnamed and origin.why_unnamed and not keeps_state:
        raise ConversionError(origin.why_unnamed)
    if is_same:
        return checkpoint
    reason = "it serves only the ranks that saved it"
    # A job that finds the common part of its rerun state asks for each rank's part too.
    lost = [entry.name for entry in others if not is_common(entry) or entry.name == _RERUN]
    return checkpoint.without(dict.fromkeys(lost, reason))
