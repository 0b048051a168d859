"""What the two writers share: the layout, the padding and the state beside the tensors."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from reshard._core import ops
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Tree
from reshard._core.errors import WEIGHTS_ALONE, ConversionError, some_of
from reshard._core.output import OutputFile
from reshard._formats.common.trees import rebuild
from reshard._formats.contract import Target
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.cuts import WHOLE, Cut, Cuts
from reshard._formats.megatron.keys import EMBEDDING, OUTPUT, Key, is_megatron_name, parse
from reshard._formats.megatron.origin import KEEPS_NAMES_FLAG, RELEASE, TRACKER, Origin, origin_of
from reshard._layout.limits import Shared, require_shareable
from reshard._layout.mesh import Mesh
from reshard._layout.stages import chunk_sizes
from reshard._models.model import model_of
from reshard._models.namings import NAMINGS

_OTHER_HEADS = ("score.", "value_head.", "v_head.")


class Plan(NamedTuple):
    checkpoint: Checkpoint
    origin: Origin | None
    """The source's, if that is Megatron's."""
    model: Origin | None
    """The template's, or else the source's."""
    mesh: Mesh
    expert_tp: int
    cuts: Cuts
    stages: Sequence[int]
    """The layers in each model chunk."""
    experts: int
    keeps_layout: bool
    """Whether every rank has what it had in the source."""
    iteration: int | None
    """None for a release, from which Megatron starts afresh."""

    @property
    def folder(self) -> str:
        return RELEASE if self.iteration is None else f"iter_{self.iteration:07d}"

    @property
    def tracker(self) -> OutputFile:
        text = RELEASE if self.iteration is None else str(self.iteration)
        return OutputFile(TRACKER, text.encode(), commits=True)

    def chunk_of(self, key: Key) -> int:
        if key.block.endswith("decoder") and key.layer is not None:
            return bisect_right(list(accumulate(self.stages)), key.layer)
        return 0 if key.rest.startswith("embedding.") else len(self.stages) - 1

    def expert_rank(self, key: Key) -> int | None:
        return None if key.expert is None else key.expert * self.mesh.ep // self.experts

    def cut_of(self, key: Key) -> tuple[Cut, int]:
        """With the number of ranks that share it."""
        return self.cuts.of(key) or WHOLE, self.expert_tp if key.experts else self.mesh.tp


def planned(checkpoint: Checkpoint, target: Target, splits_latent: bool, is_dist: bool) -> Plan:
    origin = origin_of(checkpoint)
    model = origin_of(target.like) or origin
    names = list(dict.fromkeys(e.parameter or e.name for e in checkpoint.tensors() if is_named(e)))
    if not any(map(is_megatron_name, names)):
        raise ConversionError(
            f"Megatron would load none of {some_of(names or checkpoint.entries)}. "
            "Pass --config with --names megatron, or name the tensors with --rules."
        )
    recorded = model if target.like or target.has_format_of(checkpoint) else None
    if target.mesh is not None or recorded is None:
        mesh, recorded = target.mesh or Mesh(), None
        same = origin and (origin.mesh.tp, origin.mesh.ep) == (mesh.tp, mesh.ep)
        expert_tp = origin.expert_tp if origin and same else mesh.tp
    else:
        mesh, expert_tp = recorded.mesh, recorded.expert_tp
    keeps_layout = origin is not None and (origin.mesh, origin.expert_tp) == (mesh, expert_tp)
    is_recut = origin is not None and (not keeps_layout or target.vocab_multiple)
    if target.like is None and (is_recut or _vocabulary_rows(checkpoint) % mesh.tp):
        usual = NAMINGS[target.format.naming].vocab_multiple
        unit = (target.vocab_multiple or checkpoint.model.vocab_multiple or usual) * mesh.tp
        checkpoint = _padded(checkpoint, origin.args if origin else Args(), unit)
    keys = [parse(name) for name in names]
    layers = 1 + max((k.layer or 0 for k in keys if k.block.endswith("decoder")), default=-1)
    stated = origin and origin.args.size("num_layers")
    if stated and layers < stated and not is_dist:
        raise ConversionError(
            f"Megatron's args say {stated} layers, but only {layers} are left, so nothing could "
            "load these rank files. Write another format."
        )
    shapes = {
        e.parameter or e.name: e.tensor.shape
        for e in reversed(checkpoint.tensors())
        if is_named(e) and (e.parameter is None or e.tensor.shape)
    }
    kept = model if recorded or keeps_layout else None
    plan = Plan(
        checkpoint,
        origin,
        model,
        mesh,
        expert_tp,
        Cuts(shapes, splits_latent, origin.args.is_gated if origin else True),
        kept.stages
        if kept and kept.stages and sum(kept.stages) >= layers
        else chunk_sizes(layers, mesh),
        1 + max((key.expert for key in keys if key.expert is not None), default=-1),
        keeps_layout,
        _iteration(checkpoint, origin),
    )
    _require_possible(plan, keys)
    return plan._replace(checkpoint=_with_notes(_fit_to_resume(plan, target), plan))


def is_named(entry: Entry) -> bool:
    """Whether it is a weight, or optimizer state that knows its weight."""
    is_state = entry.kind is Kind.OPTIMIZER and is_megatron_name(entry.parameter or "")
    is_head = entry.kind is Kind.OPTIMIZER and (
        entry.place is None or (entry.parameter or "").startswith(_OTHER_HEADS)
    )
    return entry.is_tensor and (entry.kind is Kind.WEIGHT or is_state or is_head)


def is_common(entry: Entry) -> bool:
    """Whether it belongs in the state that all ranks share."""
    place = entry.place
    return (
        entry.kind is Kind.OTHER
        and isinstance(entry.content, Tree)
        and bool(place and not place.folder)
    )


def common_state(plan: Plan, is_dist: bool) -> dict[Any, Any]:
    checkpoint, mesh = plan.checkpoint, plan.mesh
    entries = [entry for entry in checkpoint.entries.values() if plan.origin and is_common(entry)]
    leaves = [
        (e.place.path, e.content.root)
        for e in entries
        if e.place and e.place.path and isinstance(e.content, Tree)
    ]
    common: dict[Any, Any] = rebuild(leaves, {("optimizer",): {}})
    common |= {"checkpoint_version": 3.0, "iteration": plan.iteration or 0}
    layout = {
        "tensor_model_parallel_size": mesh.tp,
        "pipeline_model_parallel_size": mesh.pp,
        "virtual_pipeline_model_parallel_size": mesh.vpp if mesh.vpp > 1 else None,
        "expert_model_parallel_size": mesh.ep,
        "expert_tensor_parallel_size": plan.expert_tp,
    }
    if EMBEDDING in plan.cuts.shapes:
        layout["padded_vocab_size"] = plan.cuts.shapes[EMBEDDING][0]
    own = {**layout, "make_vocab_size_divisible_by": checkpoint.model.vocab_multiple}
    own["untie_embeddings_and_output_weights"] = OUTPUT in plan.cuts.shapes
    if plan.origin is None:  # What decides the order of the rows, for whoever reads them back.
        own["rotary_interleaved"] = bool(plan.model and plan.model.args.flag("rotary_interleaved"))
        if (model := model_of(checkpoint.config)) and "k" in model.family.modules:
            heads = {"num_attention_heads": model.heads, "num_query_groups": model.kv_heads}
            own |= {**heads, "group_query_attention": True}
    if checkpoint.model.rotary_interleaved:
        own["rotary_interleaved"] = True
    if checkpoint.model.keeps_names:
        own[KEEPS_NAMES_FLAG] = True
    changes: dict[str, Any] = {
        "ckpt_format": "torch_dist" if is_dist else "torch",
        "use_dist_ckpt": is_dist,
    }
    if not plan.keeps_layout:
        changes |= {**layout, **_stage_settings(plan.stages, mesh)}
    elif "padded_vocab_size" in layout:
        changes["padded_vocab_size"] = layout["padded_vocab_size"]
    if own["make_vocab_size_divisible_by"]:
        changes["make_vocab_size_divisible_by"] = own["make_vocab_size_divisible_by"]
    if not checkpoint.of_kind(Kind.OPTIMIZER):
        changes["no_save_optim"] = True
    if not any("rng_state" in name for name in checkpoint.entries):
        changes["no_save_rng"] = True
    args = plan.origin.args if plan.origin else Args()
    return common | args.written(changes, {**args.fields, **own})


def _stage_settings(stages: Sequence[int], mesh: Mesh) -> dict[str, Any]:
    is_even, is_plain = len(set(stages)) == 1, mesh.vpp == 1
    return {
        "transformer_pipeline_model_parallel_size": mesh.pp,
        "decoder_first_pipeline_num_layers": stages[0] if is_plain and not is_even else None,
        "decoder_last_pipeline_num_layers": stages[-1] if is_plain and not is_even else None,
        "num_layers_per_virtual_pipeline_stage": stages[0] if is_even and not is_plain else None,
        "num_virtual_stages_per_pipeline_rank": None,
        "pipeline_model_parallel_layout": None if is_even or is_plain else _layout_text(stages),
        "account_for_embedding_in_pipeline_split": False,
        "account_for_loss_in_pipeline_split": False,
    }


def _layout_text(stages: Sequence[int]) -> str:
    return "E" + "|".join(f"t*{layers}" for layers in stages) + ",L"


def _iteration(checkpoint: Checkpoint, origin: Origin | None) -> int | None:
    if origin is not None and "iteration" in checkpoint.entries and not origin.is_release:
        iteration = origin.common.get("iteration")
        return iteration if type(iteration) is int and iteration >= 0 else None
    return checkpoint.optimizer.step if checkpoint.optimizer else None


def _vocabulary_rows(checkpoint: Checkpoint) -> int:
    """As stored, with any padding. A critic's output layer has other rows than the embedding."""
    tensors = [entry for entry in checkpoint.tensors() if len(entry.tensor.shape) == 2]
    for name in (EMBEDDING, OUTPUT):
        rows = (e.tensor.shape[0] for e in tensors if (e.parameter or e.name) == name)
        if (most := max(rows, default=0)) > 1:
            return most
    return 0


def _padded(checkpoint: Checkpoint, args: Args, unit: int) -> Checkpoint:
    """The stored padding stays as far as it reaches, since training has changed it."""
    model = model_of(checkpoint.config)
    stated = checkpoint.config and checkpoint.config.values.get("vocab_size")
    stored = _vocabulary_rows(checkpoint)
    vocab = model.vocab if model else stated if type(stated) is int else args.vocab
    rows = (vocab or stored) + -(vocab or stored) % unit
    entries = [
        entry._replace(content=ops.with_rows(entry.tensor, rows), shards=())
        if entry.is_tensor
        and (entry.parameter or entry.name) in (EMBEDDING, OUTPUT)
        and entry.tensor.shape[:1] == (stored,)
        else entry
        for entry in checkpoint.entries.values()
    ]
    if (vocab or 0) > stored > 0:
        raise ConversionError(
            f"The config has {vocab:,} tokens, but {EMBEDDING} only {stored:,} rows."
        )
    result = checkpoint.with_entries(entries)
    if vocab is None and stored:
        return result.warn(
            f"The true vocabulary size is unknown, so its {stored:,} stored rows become {rows:,}. "
            "Megatron may pad to fewer: --config gives the size."
        )
    return result


def _require_possible(plan: Plan, keys: Sequence[Key]) -> None:
    mesh, checkpoint = plan.mesh, plan.checkpoint
    if mesh.ep > 1 and not plan.experts:
        raise ConversionError(f"--ep {mesh.ep} needs experts, and {checkpoint.folder} has none.")
    require_shareable("--ep", mesh.ep, [Shared(plan.experts, "experts")])
    if mesh.tp > 1:
        require_shareable("--tp", mesh.tp, _shared(plan, keys))


def _shared(plan: Plan, keys: Sequence[Key]) -> Iterator[Shared]:
    model, args = model_of(plan.checkpoint.config), plan.origin.args if plan.origin else Args()
    if heads := model.heads if model else args.size("num_attention_heads"):
        yield Shared(heads, "attention heads")
    if groups := model.kv_heads if model else args.kv_heads:
        yield Shared(groups, "key/value heads", may_repeat=True)
    for key in {key._replace(layer=None, expert=None): key for key in keys}.values():
        cut, ranks = plan.cut_of(key)
        if cut.axis is not None and ranks == plan.mesh.tp:
            length = plan.cuts.shapes[key.spelled()][cut.axis] // cut.parts
            yield Shared(length, f"{('rows', 'columns')[cut.axis]} of {key.spelled()}")


def _fit_to_resume(plan: Plan, target: Target) -> Checkpoint:
    """Without what only the source's own ranks could load."""
    checkpoint, origin = plan.checkpoint, plan.origin
    if target.vocab_multiple:
        checkpoint = checkpoint.with_model(vocab_multiple=target.vocab_multiple)
    is_same = plan.keeps_layout and target.has_format_of(checkpoint)
    unnamed = [entry for entry in checkpoint.of_kind(Kind.OPTIMIZER) if not is_named(entry)]
    weights = {weight.name: weight.tensor.shape for weight in checkpoint.of_kind(Kind.WEIGHT)}
    if unnamed and origin and origin.unnamed_optimizer:
        was = {name: tensor.shape for name, tensor in origin.weights.items()}
        if not is_same or weights not in ({}, was):
            raise ConversionError(origin.unnamed_optimizer)
    if is_same:
        return checkpoint
    if not origin and (lost := [entry.name for entry in unnamed if entry.is_tensor]):
        raise ConversionError(f"Megatron has no place for {some_of(lost)}. {WEIGHTS_ALONE}")
    reason = "it serves only the ranks that saved it" if origin else "Megatron has no place for it"
    return checkpoint.without(
        {
            entry.name: reason
            for entry in checkpoint.entries.values()
            if not is_named(entry) and not (origin and is_common(entry))
        }
    )


def _with_notes(checkpoint: Checkpoint, plan: Plan) -> Checkpoint:
    flags = []
    if not plan.keeps_layout:
        settings = _stage_settings(plan.stages, plan.mesh)
        del settings["transformer_pipeline_model_parallel_size"]
        flags = [
            f"--{name.replace('_', '-')} {value!r}" for name, value in settings.items() if value
        ]
    if plan.iteration is not None:
        flags += ["--no-load-optim"] * (not checkpoint.of_kind(Kind.OPTIMIZER))
        flags += ["--no-load-rng"] * (not any("rng_state" in name for name in checkpoint.entries))
    return (
        checkpoint.note(f"Load it in Megatron-LM with {' '.join(flags)}") if flags else checkpoint
    )
