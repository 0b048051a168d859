"""Reading what a trainer saves in the place of Megatron's `args`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from reshard._containers.json_files import read_object
from reshard._core.checkpoint import Entry, Kind
from reshard._core.deferring import Regex
from reshard._core.dtypes import CASTABLE, DType
from reshard._core.errors import CheckpointError
from reshard._core.facts import ModelConfig
from reshard._core.text import decode
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.megatron.args import Args
from reshard._formats.megatron.settings_files import CLASS, SettingsFile, parse_settings
from reshard._formats.megatron.trainers import (
    Sections,
    TrainerLayout,
    layout_of_folder,
    saved_parts,
    trainers_table,
)
from reshard._models.model import settings_of
from reshard._storage import files

TENSOR_SIZE = "tensor_model_parallel_size"
_DIST_FORMAT = "megatron_dist_checkpoint"
"""What a manifest calls torch_dist."""

_LONGEST_SETTINGS = 10_000_000
_SILU = ("silu", "swish")
_SPEC_SETTINGS = ("transformer_layer_spec", "hybrid_stack_spec", "mamba_stack_spec")
_FOR_WRITERS = Regex(
    r"\w+_(model|tensor)_parallel_size|num_(layers|attention_heads|query_groups)|(hidden|vocab)_size"
    r"|group_query_attention|kv_channels|multi_latent_attention|swiglu|moe_layer_freq"
    r"|make_vocab_size_divisible_by|untie_embeddings_and_output_weights|rotary_interleaved"
    r"|moe_\w+_glu_interleave_size|mamba_num_groups|linear_num_key_heads"
)


class Trainer(NamedTuple):
    """A trainer's folder as it was saved."""

    layout: TrainerLayout
    folder: str
    settings: Mapping[str, SettingsFile | str]
    """Each file that is there, or else what is wrong with it."""
    manifest: Mapping[str, Any]
    dtype: DType | None = None
    """That of most weights."""
    has_export: bool = False
    """Whether it has the weights as a Hugging Face folder."""
    has_sharded_weights: bool = True

    @property
    def model(self) -> dict[str, Any]:
        """The model's settings, from the first file that has any."""
        for name, file in self.settings.items():
            if not isinstance(file, str) and (own := model_in(file, self.layout.settings[name])):
                return own
        return {}

    @property
    def settings_path(self) -> str:
        return files.join(self.folder, next(iter(self.settings), ""))

    def with_dtype_of(self, entries: Iterable[Entry]) -> "Trainer":
        return self._replace(dtype=usual_dtype(entries))

    def has(self, name: str | None) -> bool:
        return name is not None and files.exists(files.join(self.folder, name))


def model_in(file: SettingsFile, sections: Sections) -> dict[str, Any]:
    """Join the sections of the model. The top level counts only where there is no other."""
    found = [own for path in sections.model if path and (own := file.section(path))]
    found = found or [file.section(path) or {} for path in sections.model]
    joined = {key: value for own in reversed(found) for key, value in own.items()}
    return joined | ({CLASS: found[-1][CLASS]} if CLASS in found[-1] else {})


def read_trainer(source_files: SourceFiles, entries: Iterable[Entry]) -> Trainer | None:
    """Read the trainer's files, which then count among the checkpoint's own."""
    source = source_files.source
    layout = layout_of_folder(source)
    if layout is None:
        return None
    named = filter(None, (*layout.settings, layout.manifest, layout.counters))
    present = [name for name in named if source.matching(re.escape(name))]
    for name in present:
        source_files.sizes[name] = source.reader.size_of(source.path(name)) or 0
    settings = {name: _read_settings(source, name) for name in present if name in layout.settings}
    manifest: Mapping[str, Any] = {}
    if layout.manifest in present:
        with suppress(CheckpointError):  # No loader reads it.
            manifest = read_object(source.path(layout.manifest or ""), source.reader)
    for part in _lost_parts(source, layout, manifest):
        reason = f"{source.path(part)} is missing or unfinished. Copy the checkpoint again."
        source_files.damage(part, reason)
    return Trainer(layout, source.folder, settings, manifest).with_dtype_of(entries)


def usual_dtype(entries: Iterable[Entry]) -> DType | None:
    weights = (entry for entry in entries if entry.kind is Kind.WEIGHT and entry.is_tensor)
    counts = Counter(w.tensor.dtype for w in weights if w.tensor.dtype in CASTABLE)
    return max(counts, key=counts.__getitem__, default=None)


def _read_settings(source: Source, name: str) -> SettingsFile | str:
    size = files.file_size(source.path(name)) or 0
    if not 0 < size <= _LONGEST_SETTINGS:
        return f"it has {size:,} bytes"
    try:
        return parse_settings(name, decode(source.reader.open(source.path(name)).read(0, size)))
    except ValueError as cause:
        return str(cause)


def _lost_parts(
    source: Source, layout: TrainerLayout, manifest: Mapping[str, Any]
) -> Iterator[str]:
    """Yield the parts that the manifest lists or that have data, but that cannot be read."""
    contents = manifest.get("contents")
    listed = [e.get("path") for e in _mappings(contents) if e.get("format") == _DIST_FORMAT]
    for part in filter(None, layout.parts):
        is_expected = part in listed or source.matching(rf"{re.escape(part)}/.*\.distcp")
        if is_expected and part not in saved_parts(source, layout):
            yield part


def _mappings(value: Any) -> list[dict[Any, Any]]:
    return [v for v in value.values() if isinstance(v, dict)] if isinstance(value, dict) else []


def trainer_files(trainer: Trainer) -> list[str]:
    """List what lies in its folder for the trainer's sake."""
    layout = trainer.layout
    names = [*layout.settings, layout.manifest, layout.counters]
    own = [name for name in names if name and "/" not in name and trainer.has(name)]
    return own + [f"{name}/" for name in layout.assets if trainer.has(name)]


def tokenizer_folder(trainer: Trainer) -> str | None:
    found = filter(trainer.has, trainer.layout.tokenizers)
    return next((files.join(trainer.folder, name) for name in found), None)


def as_args(trainer: Trainer) -> dict[str, Any]:
    """Spell the model's settings as Megatron's args do."""
    model, names = trainer.model, trainers_table().arg_names
    fields = {names.get(key, key): value for key, value in model.items()}
    if type(shares := model.get("share_embeddings_and_output_weights")) is bool:
        fields["untie_embeddings_and_output_weights"] = not shares
    if "num_query_groups" in model:
        fields["group_query_attention"] = bool(model["num_query_groups"])
    if model.get("scale_factor"):
        fields["use_rope_scaling"] = True
    # Another activation leaves the rows as they are, so it only keeps a config from being derived.
    if model.get("gated_linear_unit") is False:
        fields["swiglu"] = False
        if "activation_func" in model:
            fields["squared_relu"] = _last_name(model["activation_func"]) == "squared_relu"
    return fields


def yaml_names() -> list[str]:
    names = (name for layout in trainers_table().layouts for name in layout.settings)
    return [name for name in names if name.endswith(".yaml")]


def for_writers(trainer: Trainer, rows: int | None, config: ModelConfig | None) -> dict[str, Any]:
    """Choose the sizes that a recut goes by. `rows` are those of the stored embedding."""
    fields = as_args(trainer)
    own = {k: v for k, v in fields.items() if _FOR_WRITERS.fullmatch(k) and _is_plain(v)}
    # A trainer that builds its model from the config takes the rows from there too.
    stated = settings_of(config).get("vocab_size")
    is_as_stated = trainer.layout.exported and (rows is None or stated in (None, rows))
    if is_unpadded(fields, rows) or is_as_stated:
        own["make_vocab_size_divisible_by"] = 1
    return own


def is_unpadded(model: Mapping[str, Any], rows: int | None) -> bool:
    """Whether the trainer gives the embedding as many rows as its settings say, at any TP."""
    return (
        rows is not None and model.get("vocab_size") == rows and not model.get("should_pad_vocab")
    )


def _is_plain(value: Any) -> bool:
    items: Sequence[Any] = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | None) for item in items)


def described(trainer: Trainer, rows: int | None) -> Args:
    """Return all of the model's settings as args, from which a config can be derived."""
    fields = as_args(trainer) | {"padded_vocab_size": rows}
    if folder := tokenizer_folder(trainer):
        fields["tokenizer_type"] = "HuggingFaceTokenizer"
        fields["tokenizer_model"] = files.absolute(folder)
    return Args(fields, fields)


def why_not_plain(trainer: Trainer, derived: ModelConfig | None) -> str | None:
    """Say why the settings may not tell all about the model. It completes `They ...`."""
    model, plain = trainer.model, trainers_table().plain
    if CLASS in model and not re.fullmatch(plain.classes, _last_name(model[CLASS])):
        return f"are those of a {_last_name(model[CLASS]):.80}, which reshard does not know"
    specs = filter(None, map(model.get, _SPEC_SETTINGS))
    if any(_last_name(spec) not in plain.layer_specs for spec in specs):
        return "have a layer spec that reshard does not know"
    for name, usual in plain.values.items():
        if model.get(name) not in (None, usual):
            return f"have {name}, and no known family does"
    is_silu = _last_name(model.get("activation_func", _SILU[0])) in _SILU
    if not is_silu and not as_args(trainer).get("squared_relu"):
        return "have an activation other than swiglu, and no known family does"
    if CLASS not in model and "arch" not in trainer.manifest:
        return "do not record the model's class"
    if derived and trainer.manifest.get("arch") not in (None, *derived.values["architectures"]):
        return f"do not tell all about a {trainer.manifest['arch']!s:.80}"
    needed = ("position_embedding_type", "normalization", "gated_linear_unit")
    return next((f"do not record {name}" for name in needed if name not in model), None)


def _last_name(dotted: Any) -> str:
    return str(dotted).rpartition(".")[2]
