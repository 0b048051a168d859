"""Reading the legacy format: each rank's own state dict, with local layer and expert numbers."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard._containers.pickles.inert import Tensor
from reshard._containers.special_tensors import is_special
from reshard._core import ops
from reshard._core.box import replaced
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Place, Saved, Tree, dotted
from reshard._core.deferring import Regex
from reshard._core.errors import WEIGHTS_ALONE, CheckpointError, some_of
from reshard._core.graph import Damaged, Node
from reshard._core.spans import Span
from reshard._formats.common.rank_files import Local, look_alike, shards_of
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Source
from reshard._formats.megatron.args import Args, Numbering
from reshard._formats.megatron.config import find_config
from reshard._formats.megatron.cuts import WHOLE, Cut, Cuts
from reshard._formats.megatron.head_norms import shared_norms
from reshard._formats.megatron.keys import HYBRID_NORM, Key, parse
from reshard._formats.megatron.legacy_files import RankFile, open_rank_files
from reshard._formats.megatron.origin import (
    Origin,
    common_entries,
    is_empty_state,
    make_checkpoint,
)
from reshard._formats.megatron.ranks import OPTIMIZER_FILES, Rank
from reshard._formats.megatron.towers import LanguageModel
from reshard._models.model import model_of, settings_of

_OF_ONE_RANK = ("optimizer", "rng_state", "rerun_state_machine")
_OLD_GROUPED = Regex(r"(?:.*\.)?mlp\.experts\.weight[12]")
_MOST_EXPERTS = 100_000


class _Piece(NamedTuple):
    rank: Rank
    file: str
    chunk: int
    """The model chunk, numbered in the model's order."""
    data: Node


def read(source: Source) -> Checkpoint:
    return _LegacyReader(SourceFiles(source)).checkpoint()


class _LegacyReader:
    def __init__(self, source_files: SourceFiles) -> None:
        self._source_files, self._source = source_files, source_files.source
        self._files, self._args, self._mesh, self._expert_tp = open_rank_files(source_files)
        self._first = next(iter(self._files.values()), RankFile("", {}, {}))
        self._files_by_stage: dict[int, list[tuple[Rank, RankFile]]] = {}
        for rank, file in self._files.items():
            self._files_by_stage.setdefault(rank.stage, []).append((rank, file))
        chunks = (chunk for file in self._files.values() for chunk in file.chunks.values())
        self._language = LanguageModel.among(set[str]().union(*chunks))
        self._pieces: dict[Key, list[_Piece]] = {}
        self._others: list[Entry] = []
        self._stages: list[int] = []
        self._expert_style = "sequential"
        self._unknown: list[str] = []

    def checkpoint(self) -> Checkpoint:
        self._collect()
        self._drop_copies()
        shapes = {key.to_name(): pieces[0].data.shape for key, pieces in self._pieces.items()}
        splits_latent = self._splits_latent(shapes)
        config, _ = find_config(self._args, self._source, shapes)
        norms = shared_norms(shapes, self._mesh.tp, self._has_copies)
        cuts = Cuts(shapes, bool(splits_latent), self._args.is_gated, config, wide_norms=norms)
        weights = [self._join(key, pieces, cuts.of(key)) for key, pieces in self._pieces.items()]
        self._check_layers()
        own = [entry for file in self._files.values() for entry in self._own_values(file)]
        common = {k: v for k, v in self._first.values.items() if k not in _OF_ONE_RANK}
        unnamed = (
            f"The optimizer state in {self._source.folder} is each rank's own, so rank files take "
            "it only for the same weights and layout. Pass --to megatron, which a job loads at any "
            f"layout. {WEIGHTS_ALONE}"
        )
        origin = Origin(
            common,
            self._args,
            self._mesh,
            self._expert_tp,
            stages=self._stages,
            expert_style=self._expert_style,
            splits_latent=splits_latent,
            copies_norms=self._mesh.tp > 1 and not norms and not model_of(config),
            why_unnamed=unnamed if any(e.kind is Kind.OPTIMIZER for e in own) else None,
        )
        entries = [*weights, *common_entries(common), *own, *self._others]
        ranks = self._mesh.pp * self._mesh.ep * self._mesh.tp
        result = make_checkpoint(self._source_files, entries, origin, ranks)
        if self._unknown:
            return result.warn(f"It is not known how the ranks divide {some_of(self._unknown)}.")
        return result

    def _collect(self) -> None:
        """Gather each weight's pieces, under the model's own numbers for layers and experts."""
        before: Counter[str] = Counter()  # The layers of each block in earlier chunks.
        chunks, decoder = self._mesh.vpp * self._mesh.pp, self._language.decoder
        recorded = Numbering.within(self._first.values, chunks, self._source.path(self._first.name))
        for chunk in range(chunks):
            held = list(self._chunk_pieces(chunk))
            layers: Counter[str] = Counter()
            experts = 1 + max((key.expert or 0 for key, _ in held), default=0)
            if recorded is not None:
                experts = recorded.experts
                before[decoder] = sum(recorded.layers[:chunk])
            for key, piece in held:
                if key.layer is not None:
                    layers[key.block] = max(layers[key.block], key.layer + 1)
                    key = key._replace(layer=before[key.block] + key.layer)
                if key.expert is not None:
                    key = key._replace(expert=piece.rank.expert * experts + key.expert)
                self._pieces.setdefault(key, []).append(piece)
            if not held:  # A lost stage must not give its numbers to the next.
                before[decoder] += (self._args.size("num_layers") or 0) // chunks
            before += layers
            self._stages.append(recorded.layers[chunk] if recorded else layers[decoder])

    def _chunk_pieces(self, chunk: int) -> Iterator[tuple[Key, _Piece]]:
        # Chunk 0 of every stage comes first in the model, then chunk 1 of every stage.
        local, stage = divmod(chunk, self._mesh.pp)
        for rank, file in self._files_by_stage.get(stage, ()):
            for key, data in self._tensors(file, local):
                yield key, _Piece(rank, file.name, chunk, data)

    def _tensors(self, file: RankFile, chunk: int) -> Iterator[tuple[Key, Node]]:
        state = file.chunks.get(chunk, {})
        self._source_files.note_unreadable(state)
        for name, value in state.items():
            if "_extra_state" in name or not isinstance(value, Tensor):
                if not is_empty_state(value) and ("_extra_state" in name or not is_special(value)):
                    path = ("model" if self._mesh.vpp == 1 else f"model{chunk}", name)
                    self._others.append(_rank_entry(file, path, value))
                continue
            key = parse(name)
            if _OLD_GROUPED.fullmatch(key.rest):
                self._expert_style = "old-grouped"
                yield from self._split_old_experts(key, value.node, file, state)
                continue
            if key.experts and name == key.grouped():
                self._expert_style = "grouped"
            yield key, value.node

    def _split_old_experts(
        self, key: Key, data: Node, file: RankFile, state: Mapping[str, Any]
    ) -> Iterator[tuple[Key, Node]]:
        """Split the old grouped GEMM's tensor: a rank's experts end to end, each as [in, out]."""
        experts, _, which = key.rest.rpartition(".weight")
        router = state.get(key.to_name().rpartition("experts.")[0] + "router.weight")
        total = router.node.shape[0] if isinstance(router, Tensor) and router.node.shape else 0
        count = total // self._mesh.ep
        axis = 1 if which == "1" else 0
        if len(data.shape) != 2 or not 0 < count <= _MOST_EXPERTS or data.shape[axis] % count:
            raise CheckpointError(
                f"{self._source.path(file.name)}: {key.to_name()} is {list(data.shape)}, "
                f"which does not hold this rank's share of {total} experts."
            )
        each = replaced(data.shape, axis, data.shape[axis] // count)
        stack = ops.reshape(data, (count, *each))
        for expert in range(count):
            weight = ops.transpose(ops.select(stack, expert))
            yield Key(key.block, key.layer, experts, expert, f"linear_fc{which}.weight"), weight

    def _drop_copies(self) -> None:
        """Drop the last stage's copies of the embedding: a tied output layer, and the MTP's."""
        embedding = self._pieces.get(parse(self._language.embedding), [])
        embedding[:] = [piece for piece in embedding if piece.chunk == embedding[0].chunk]
        is_tied = self._args.is_tied
        if is_tied is None and self._source.config is not None:
            is_tied = settings_of(self._source.config).get("tie_word_embeddings") is True
        output = self._pieces.get(parse(self._language.output), [])
        if is_tied and len(output) == len(embedding) > 0:
            pairs = zip(output, embedding, strict=True)
            if all(look_alike(one.data, other.data, self._source.reader) for one, other in pairs):
                del self._pieces[parse(self._language.output)]

    def _splits_latent(self, shapes: Mapping[str, tuple[int, ...]]) -> bool | None:
        """Whether ranks share the down projections of latent attention, or None if unknown."""
        name = next((name for name in shapes if name.endswith("linear_kv_down_proj.weight")), "")
        down, up = shapes.get(name, ()), shapes.get(name.replace("_down_", "_up_"), ())
        if self._mesh.tp == 1 or len(down) != 2 or len(up) != 2:
            return None
        config = settings_of(self._source.config)
        rotary = self._args.size("qk_pos_emb_head_dim") or config.get("qk_rope_head_dim")
        # A whole down projection has a row for each latent, and more for the rotary key.
        return down[0] < up[1] + (rotary if type(rotary) is int else 1)

    def _has_copies(self, norm: str) -> bool:
        """Whether ranks have copies of a norm that is as long as their share of the queries."""
        config = Args(settings_of(self._source.config))
        heads = config.size("num_attention_heads") or self._args.size("num_attention_heads")
        if heads not in (None, self._mesh.tp):
            return False
        # With one head on each rank, only the family or the values tell.
        first, *others = (piece.data for piece in self._pieces[parse(norm)])
        is_known = model_of(self._source.config) is not None
        return is_known or all(look_alike(first, other, self._source.reader) for other in others)

    def _join(self, key: Key, pieces: list[_Piece], cut: Cut | None) -> Entry:
        name, first = key.to_name(), pieces[0].data
        ranks = self._expert_tp if key.experts else self._mesh.tp
        if cut is None and ranks > 1:
            self._unknown.append(name)
            reason = (
                f"{name} is no parameter of Megatron's own modules, so it is not known how "
                f"{ranks} ranks divide it. Leave it out with --exclude, or describe the model "
                "with --family or the files with --from-layout."
            )
            return Entry(name, Kind.WEIGHT, Damaged(first.dtype, first.shape, reason))
        cut = cut if cut and ranks > 1 else WHOLE
        shape = first.shape
        if cut.axis is not None:
            shape = replaced(shape, cut.axis, shape[cut.axis] * cut.shares(ranks))
        parts = []
        for rank, file, _, data in pieces:
            boxes = cut.boxes(shape, ranks, rank.tensor % ranks)
            parts.append(Local(rank.number(self._mesh), file, data, boxes))
        shards = shards_of(parts)
        tensor = self._source_files.tensor(name, first.dtype, shape, shards)
        return Entry(name, Kind.WEIGHT, tensor, shards)

    def _check_layers(self) -> None:
        """Look for a lost stage, which leaves no gap in any tensor."""
        stated, found = self._args.size("num_layers"), sum(self._stages)
        folder = self._source.folder
        end, root = f"{self._language.decoder}.final_layernorm", self._language.root
        has_end = any(key.rest.startswith((end, root + HYBRID_NORM)) for key in self._pieces)
        if found and stated not in (None, found):
            reason = f"The rank files in {folder} hold {found} layers, but their args say {stated}."
        elif found and not self._args.fields and not has_end:
            reason = f"The rank files in {folder} lack {end}."
        else:
            return
        self._source_files.damage("layers", f"{reason} A pipeline stage may be missing.")

    def _own_values(self, file: RankFile) -> Iterator[Entry]:
        for key in _OF_ONE_RANK:
            if file.values.get(key) is not None:
                entry = _rank_entry(file, (key,), file.values[key])
                if key == "optimizer":
                    entry = entry._replace(kind=Kind.OPTIMIZER, parameter=file.folder, slot=key)
                yield entry
        folder, inside = file.folder, self._source.child(file.folder)
        for name in inside.matching(OPTIMIZER_FILES):
            size = inside.reader.size_of(inside.path(name)) or 0
            self._source_files.sizes[f"{folder}/{name}"] = size
            content, place = Saved(Span(inside.path(name), 0, size)), Place(name, None, folder)
            yield Entry(f"{folder}.{name}", Kind.OPTIMIZER, content, (), place, folder, name)


def _rank_entry(file: RankFile, path: tuple[str, ...], value: Any) -> Entry:
    place = Place(dotted(path), path, file.folder)
    return Entry(f"{file.folder}.{place.key}", Kind.OTHER, Tree(value), place=place)
