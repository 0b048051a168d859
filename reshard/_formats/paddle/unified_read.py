"""Reading PaddleFormers' unified checkpoint: safetensors files of weights, state and masters."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard._containers.json_files import read_object, weight_map_in
from reshard._containers.safetensors import read_safetensors
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting, Place
from reshard._core.dtypes import FLOAT32
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError, some_of
from reshard._core.graph import Node
from reshard._core.shards import sole_shard
from reshard._core.ties import EMBEDDING, HEAD
from reshard._formats.common.headers import USUAL, join_headers
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.paddle.detection import (
    ADAPTER,
    INDEX_END,
    MASTERS,
    STATE,
    STATE_PARTS,
    WEIGHTS,
)
from reshard._formats.paddle.origin import MASTER_SLOT, Form, Origin, Unified
from reshard._formats.paddle.transposes import Transposes, find_transposes, transposed
from reshard._models.namings import USUAL_NAMING
from reshard._optimizer.slots import slots_of, state_entry, swap_entries

_UNMERGED = rf"({STATE}|{MASTERS})(\.\w+)?\.safetensors(_shard_\d+)?"


def read(source: Source) -> Checkpoint:
    if ADAPTER + INDEX_END in source.listing:
        raise CheckpointError(
            f"{source.folder} is the unified checkpoint of a LoRA run, and reshard does not know "
            "PaddleFormers' adapters. Merge them with `paddleformers-cli export`, or pass "
            f"{source.path(ADAPTER + INDEX_END)} with --names keep for their tensors as they are."
        )
    reader = _Reader(SourceFiles(source))
    entries = [*reader.weights(), *reader.state()]
    header = join_headers(reader.headers)
    is_for_torch = header.pop("format", None) == USUAL["format"]
    stored = reader.files.checkpoint(
        entries, Nesting(flat_optimizer=""), header=header, why_unnamed=reader.refusal
    ).warn(*reader.warnings)
    settings = source.config.values if source.config else {}
    stored, repeated = _without_repeats(stored, bool(settings.get("tie_word_embeddings")))
    found = find_transposes(stored, settings.get("model_type")) if is_for_torch else Transposes()
    unified = Unified(is_for_torch, found.turned, found.are_all, repeated)
    return _in_one_form(stored, found).with_source(
        native=Origin(form=Form.UNIFIED, unified=unified)
    )


def _in_one_form(stored: Checkpoint, found: Transposes) -> Checkpoint:
    """Have weights and state agree: as transformers has them if that can be, else as Paddle."""
    if found.unsure and (not found.are_all or slots_of(stored).keys() & found.unsure):
        stored = stored.warn(
            f"Only their names say whether PaddleFormers transposed {some_of(found.unsure)} as it "
            "saved them, and reshard does not know this model. Taking the attention and MLP "
            "projections for transposed, and no others."
        )
    if found.are_all:
        shown = transposed(stored, found.turned, Kind.OPTIMIZER)
        return shown.with_model(usual_naming=USUAL_NAMING)
    return transposed(stored, found.turned, Kind.WEIGHT)


def _without_repeats(stored: Checkpoint, is_tied: bool) -> tuple[Checkpoint, dict[str, str]]:
    """Take out what the Trainer saves twice: a float32 weight as a master, and tied state."""
    wide = {w.name for w in stored.of_kind(Kind.WEIGHT) if w.tensor.dtype == FLOAT32}
    states = stored.of_kind(Kind.OPTIMIZER)
    copies = [e for e in states if e.slot == MASTER_SLOT and e.parameter in wide]
    trained = [name for name in slots_of(stored) if is_tied and "layers." not in name]
    ends = sorted(name for name in trained if EMBEDDING.search(name) or HEAD.search(name))
    repeated = {ends[1]: ends[0]} if len(ends) == 2 else {}
    copies += (entry for entry in states if entry.parameter in repeated)
    return swap_entries(stored, copies), repeated


class _Reader:
    def __init__(self, files: SourceFiles) -> None:
        self.files, self._source = files, files.source
        self.headers: list[Mapping[str, Any]] = []
        """Those of the weights' files."""
        self.warnings: list[str] = []
        self.refusal: str | None = None
        self._has_wide_weights = True

    def weights(self) -> Iterator[Entry]:
        for key, file, tensor in self._indexed(WEIGHTS, self._index(WEIGHTS)):
            self._has_wide_weights &= tensor.dtype.itemsize >= FLOAT32.itemsize
            yield Entry(key, Kind.WEIGHT, tensor, sole_shard(file, tensor), Place(key, (key,)))

    def state(self) -> Iterator[Entry]:
        source = self._source
        if source.matching(_UNMERGED):
            yield from self._unmerged()
        elif source.matching(STATE_PARTS):
            yield from self._merged(self._index(STATE))
        elif STATE + INDEX_END in source.listing:
            self.files.index(STATE + INDEX_END)
            self.warnings.append(
                f"{source.folder} has {STATE}{INDEX_END}, but none of the optimizer's files, so "
                "only the weights are read."
            )

    def _merged(self, index: dict[str, Any]) -> Iterator[Entry]:
        if (stage := index.get("ckpt_quant_stage", "O0")) != "O0":
            self._refuse(f"is quantized (ckpt_quant_stage {stage!s:.10})")
        for key, file, tensor in self._indexed(STATE, index):
            parameter, _, slot = key.rpartition("/")
            if not parameter:
                self._refuse(f"has {key}, which names no weight")
            yield self._state(key, parameter, slot, file, tensor)
        # With `skip_save_model_weight`, the masters are stored as the weights.
        needs_masters = index.get("master_weights") and not self._has_wide_weights
        if needs_masters or MASTERS + INDEX_END in self._source.listing:
            for key, file, tensor in self._indexed(MASTERS, self._index(MASTERS)):
                yield self._state(f"{key}/{MASTER_SLOT}", key, MASTER_SLOT, file, tensor)

    def _unmerged(self) -> Iterator[Entry]:
        self._refuse("is each rank's own (ignore_merge_optimizer), with no record of its cuts")
        if STATE + INDEX_END in self._source.listing:
            self.files.index(STATE + INDEX_END)
        for file in self._source.matching(_UNMERGED):
            for key, tensor in self._tensors_in(file).items():
                yield self._state(f"{file}/{key}", "", "", file, tensor)

    def _state(self, key: str, parameter: str, slot: str, file: str, tensor: Node) -> Entry:
        entry = state_entry(parameter, slot, tensor)
        if self.refusal:
            entry = Entry(key, Kind.OPTIMIZER, tensor)
        place = Place(entry.name, (entry.name,))
        return entry._replace(shards=sole_shard(file, tensor), place=place)

    def _refuse(self, fault: str) -> None:
        self.refusal = self.refusal or (
            f"The optimizer state of {self._source.folder} {fault}, so reshard cannot carry it. "
            f"{WEIGHTS_ALONE}"
        )

    def _index(self, stem: str) -> dict[str, Any]:
        name = stem + INDEX_END
        if name not in self._source.listing:
            raise CheckpointError(
                f"{self._source.path(name)} is missing, so the save did not finish or the copy is "
                "incomplete. Copy the checkpoint again, with all its files.",
                is_missing=True,
            )
        return read_object(self.files.index(name).span.file, self._source.reader)

    def _indexed(self, stem: str, index: dict[str, Any]) -> Iterator[tuple[str, str, Node]]:
        name = stem + INDEX_END
        weight_map = weight_map_in(index, self._source.path(name))
        for key, file in weight_map.items():
            if (tensor := self._tensors_in(file, key).get(key)) is not None:
                yield key, file, tensor
            else:
                self._mismatch(file, f"lacks what {name} says that it holds", key)
        # A rank with nothing to save still has a file, which the index does not name.
        for file in self._source.matching(rf"{stem}-\d+-of-\d+\.safetensors"):
            held = self._tensors_in(file)
            if stem == WEIGHTS and held:
                self.headers.append(self._header_of(file))
            # The index of quantized state does not list its scales.
            if not self.refusal and (more := held.keys() - weight_map.keys()):
                self._mismatch(file, f"holds {some_of(sorted(more))}, which {name} lacks")

    def _mismatch(self, file: str, fault: str, key: str = "") -> None:
        reason = f"{self._source.path(file)} {fault}. The two may come from different saves."
        self.files.damage(file, reason, key)

    def _tensors_in(self, file: str, key: str = "") -> Mapping[str, Node]:
        contents = self.files.parsed(file, read_safetensors, key)
        return contents.tensors if contents else {}

    def _header_of(self, file: str) -> Mapping[str, Any]:
        contents = self.files.parsed(file, read_safetensors)
        return contents.metadata if contents else {}
