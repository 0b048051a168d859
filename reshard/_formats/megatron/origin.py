"""What the two readers share, and what they keep for the writers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Tensor
from reshard._core.box import Shape
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.errors import CheckpointError
from reshard._core.facts import ModelConfig
from reshard._core.text import decode
from reshard._formats.common.remarks import inherited_refusal
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.common.trees import value_entry
from reshard._formats.contract import Source
from reshard._formats.megatron import trainer_read
from reshard._formats.megatron.args import OWN_KEY, Args
from reshard._formats.megatron.config import (
    ARGS,
    contradiction,
    find_config,
    remark_on_derived,
)
from reshard._formats.megatron.detection import RELEASE
from reshard._formats.megatron.tokens import find_tokens
from reshard._formats.megatron.towers import LanguageModel
from reshard._formats.megatron.trainer_read import Trainer
from reshard._layout.mesh import Mesh
from reshard._models.megatron_settings import FLAGS
from reshard._storage import files

KEEPS_NAMES_FLAG = "reshard_keeps_names"
"""The flag in reshard's own entry that stands for a setting which forbids other names."""

_NESTING = Nesting(optimizer=("optimizer", "state"))
_LONGEST_YAML = 1_000_000
_SMALLEST_FP8_STATE = 9


class KeyStyle(NamedTuple):
    """The choices in a torch_dist checkpoint's keys."""

    prefix: str = ""
    stacked_blocks: frozenset[str] = frozenset()
    stacks_experts: bool = True
    """False with `singleton_local_shards`, which also stores gate and up apart."""
    master: str = "param"
    is_flattened: bool = False
    is_chained: bool = False
    empty_states: Sequence[str] = ()
    """The keys of the `_extra_state` entries that hold nothing."""


@dataclass(frozen=True)
class Origin:
    """How a Megatron checkpoint was saved."""

    common: Mapping[Any, Any]
    args: Args
    mesh: Mesh
    expert_tp: int
    dist: KeyStyle | None = None
    stages: Sequence[int] | None = None
    """The number of layers in each model chunk, in the model's order, if the files tell."""
    expert_style: str | None = None
    """Legacy: `sequential`, `grouped` or `old-grouped`."""
    splits_latent: bool | None = None
    copies_norms: bool = False
    """Legacy: whether several tensor ranks each had the whole norms of queries and keys."""
    why_unnamed: str | None = None
    """Why the optimizer state serves only this format and layout."""
    is_fsdp: bool = False
    """Whether it is fsdp_dtensor, which is read as torch_dist and never written."""
    is_release: bool = False
    weight_shapes: Mapping[str, Shape] = field(default_factory=dict)
    trainer: Trainer | None = None
    """The folders and settings around it, which Megatron-LM itself has only from 0.20 on."""
    config_doubts: Sequence[str] = ()
    """The warnings about a config that was derived."""


def common_entries(common: Mapping[Any, Any]) -> Iterator[Entry]:
    for key, value in common.items():
        if key == "optimizer" and isinstance(value, dict):
            yield from (value_entry((key, inner), part) for inner, part in value.items())
        elif key != OWN_KEY:
            yield value_entry((key,), value)


def is_empty_state(value: Any) -> bool:
    """Whether an `_extra_state` is None, no bytes or a pickled None, as it is without FP8."""
    return value is None or (isinstance(value, Tensor) and value.node.nbytes < _SMALLEST_FP8_STATE)


def refuse_old_order(common: Mapping[Any, Any], where: str) -> None:
    version = common.get("checkpoint_version")
    if isinstance(version, int | float) and version < 2:
        raise CheckpointError(
            f"{where} has checkpoint_version {version}, whose QKV rows are in an order that "
            "reshard does not read. Load and save it once with Megatron-LM."
        )


def make_checkpoint(
    source_files: SourceFiles, entries: Sequence[Entry], origin: Origin, ranks: int
) -> Checkpoint:
    source, origin = source_files.source, _with_trainer(origin, source_files, entries)
    args, trainer = origin.args, origin.trainer
    origin = replace(
        origin,
        is_release=files.basename(source.folder) == RELEASE,
        weight_shapes={e.name: e.tensor.shape for e in entries if e.kind is Kind.WEIGHT},
    )
    config, why_no_config, remark = _find_config(origin, source, _rows(entries))
    version = origin.common.get("checkpoint_version")
    settings, doubt = (args, None) if args.saved is not None else _with_flags(origin, source)
    checkpoint = source_files.checkpoint(
        entries,
        _NESTING,
        ranks=ranks,
        tp=origin.mesh.tp,
        writer=f"checkpoint_version {version}" if type(version) is float else None,
        layout=origin.mesh.sizes if args.size("tensor_model_parallel_size") else None,
        why_unnamed=origin.why_unnamed,
        trainer_files=trainer_read.trainer_files(trainer) if trainer else (),
        native=origin,
    ).with_model(
        config=config,
        why_no_config=why_no_config,
        tokenizer_folder=trainer and trainer_read.tokenizer_folder(trainer),
        vocab_multiple=args.size("make_vocab_size_divisible_by"),
        rotary_interleaved=settings.flag("rotary_interleaved"),
        keeps_names=settings.flag(KEEPS_NAMES_FLAG) or bool(doubt),
        trained_with=settings.fields,
        naming_refusal=_naming_refusal(settings, source) or doubt,
    )
    checkpoint = remark(checkpoint)
    return checkpoint.with_source(native=replace(origin, config_doubts=checkpoint.log.warnings))


def _find_config(
    origin: Origin, source: Source, rows: int | None
) -> tuple[ModelConfig | None, str, Callable[[Checkpoint], Checkpoint]]:
    """Return the config or why there is none, and what adds the remarks on a derived one."""
    args, called = origin.args, ARGS
    trainer = origin.trainer if args.saved is None and source.config is None else None
    if trainer and trainer.model:
        args = trainer_read.described(trainer, rows)
        called = f"the settings in {trainer.settings_path}"
    tokens = find_tokens(args, source)
    config, why_none = find_config(args, source, origin.weight_shapes, tokens, called)
    if trainer and trainer.model and (lack := trainer_read.why_not_plain(trainer, config)):
        config, why_none = None, f"The settings in {trainer.settings_path} {lack}."
    if source.config is not None or config is None:
        return config, why_none, lambda checkpoint: checkpoint
    return (
        config,
        "",
        partial(remark_on_derived, config=config, args=args, tokens=tokens, called=called),
    )


def _with_trainer(origin: Origin, source_files: SourceFiles, entries: Sequence[Entry]) -> Origin:
    """Add the trainer's files, whose settings stand in for the args that it does not save."""
    may_have_one = origin.dist or origin.args.saved is not None
    trainer = trainer_read.read_trainer(source_files, entries) if may_have_one else None
    if trainer is None or origin.args.saved is not None:
        return replace(origin, trainer=trainer)
    sizes = trainer_read.for_writers(trainer, _rows(entries), source_files.source.config)
    args = Args({**origin.args.fields, **sizes})
    return replace(origin, trainer=trainer, args=args, mesh=args.mesh, expert_tp=args.expert_tp)


def _rows(entries: Sequence[Entry]) -> int | None:
    """Return the embedding's stored rows, which its optimizer state has too."""
    embedding = LanguageModel.among({e.parameter or e.name for e in entries}).embedding
    shapes = (e.tensor.shape for e in entries if e.is_tensor and embedding in (e.name, e.parameter))
    return max((shape[0] for shape in shapes if shape), default=None)


def _naming_refusal(args: Args, source: Source) -> str | None:
    if args.flag(KEEPS_NAMES_FLAG):
        return inherited_refusal(source.folder)
    if source.config and (difference := contradiction(args, source.config)):
        return (
            f"{source.config.path} is not the config of {source.folder}: {difference}. "
            "Pass the right one with --config."
        )
    return None


def _with_flags(origin: Origin, source: Source) -> tuple[Args, str | None]:
    """Add the flags that another trainer saves in the place of `args`, at any depth of its YAML.

    Also return the refusal of other names, if damage to the file may hide a flag.
    """
    args = origin.args
    if origin.trainer:
        args = Args({**args.fields, **trainer_read.as_args(origin.trainer)})
    names = trainer_read.yaml_names()
    beside = (files.join(files.parent(source.folder), name) for name in names if "/" in name)
    for path in (*map(source.path, names), *beside):
        if 0 < (size := files.file_size(path) or 0) <= _LONGEST_YAML:
            break
    else:
        return args, None
    from reshard._containers.yaml_files import true_keys

    text = decode(source.reader.open(path).read(0, size))
    flags = [flag for flag in FLAGS if flag in text]
    try:
        found = {key: True for key in true_keys(text) if key in flags} if flags else {}
    except ValueError as cause:
        return args, (
            f"{path} cannot tell whether the weights keep their meaning under other names: "
            f"{cause}. Correct the file, or pass --names keep."
        )
    return Args({**args.fields, **found}), None
