"""Meta's consolidated.NN.pth: each tensor-parallel rank's own state dict, beside params.json."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from reshard._containers.json_files import read_object
from reshard._containers.pickles.inert import Tensor
from reshard._containers.torch_load import load_torch
from reshard._core.box import Box, replaced
from reshard._core.checkpoint import Checkpoint, Entry, Kind, Nesting
from reshard._core.deferring import Regex
from reshard._core.errors import CheckpointError
from reshard._core.facts import FamilyFiles, ModelConfig
from reshard._core.graph import Damaged
from reshard._core.spans import Window
from reshard._formats.common.source_files import SourceFiles
from reshard._formats.contract import Format, Framework, Source
from reshard._models.model import Model, model_of

if TYPE_CHECKING:
    from reshard._formats.common.rank_files import Local

_FILES = r"consolidated\.(\d\d)\.pth"
_PARAMS = "params.json"
_EMBEDDING = "tok_embeddings.weight"
_AXES = {
    Regex(r"(output|layers\.\d+\.(attention\.w[qkv]|feed_forward\.w[13]))\.weight"): 0,
    Regex(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight"): 1,
}
_COPIES = Regex(r".*(norm\.weight|rope\.freqs)")
_KEYS_AND_VALUES = Regex(r".*\.w[kv]\.weight")


def detect(source: Source) -> bool:
    if source.file is not None:
        return source.names(_FILES) and len(source.matching(_FILES)) == 1
    return source.names(_FILES)


def read(source: Source) -> Checkpoint:
    from reshard._formats.common.rank_files import Local

    source_files = SourceFiles(source)
    ranks = 1 + max(int(name.split(".")[1]) for name in source.matching(_FILES))
    params = _params(source_files)
    pieces: dict[str, list[Local]] = {}
    for rank in range(ranks):
        file = f"consolidated.{rank:02d}.pth"
        state = source_files.parsed(file, _state_dict) or {}
        source_files.note_unreadable(state)
        for name, value in state.items():
            if isinstance(value, Tensor):
                pieces.setdefault(str(name), []).append(Local(rank, file, value.node))
    entries = {
        name: _join(name, held, ranks, params, source_files) for name, held in pieces.items()
    }
    dim, queries = params["dim"], entries.get("layers.0.attention.wq.weight")
    rows = params["n_heads"] * params["head_dim"]
    if queries and queries.tensor.shape != (rows, dim):
        source_files.damage(
            "ranks",
            f"{queries.name} is {list(queries.tensor.shape)} in {ranks} files, but {_PARAMS} makes "
            f"it {[rows, dim]}. The last files may be missing from {source.folder}.",
        )
    checkpoint = source_files.checkpoint(
        entries.values(), Nesting(), ranks=ranks, layout=f"tp={ranks}"
    )
    if source.config:
        refusal = _contradiction(source.config, params, source.folder)
        return checkpoint.with_model(config=source.config, naming_refusal=refusal)
    if (model := _derive_model(params, entries, source.families)) is None:
        return checkpoint
    return checkpoint.with_model(config=model.config).warn(
        f"The config is derived from {_PARAMS}, which gives neither the context length nor the "
        f"factor of a scaled rotary embedding, so those are {model.family.title}'s usual ones. "
        "--config gives yours."
    )


def _contradiction(config: ModelConfig, params: Mapping[str, Any], folder: str) -> str | None:
    for own, name in (("n_heads", "num_attention_heads"), ("n_kv_heads", "num_key_value_heads")):
        if (stated := config.values.get(name)) and stated != params[own]:
            return (
                f"{config.path} is not the config of {folder}: {name} is {stated} there, but "
                f"{params[own]} in {_PARAMS}. Pass the right one with --config."
            )
    return None


def _params(source_files: SourceFiles) -> dict[str, Any]:
    if _PARAMS not in source_files.source.listing:
        raise CheckpointError(
            f"{source_files.source.path(_PARAMS)} is missing, and the ranks' consolidated.NN.pth "
            "do not record how they were cut. Put it beside them, or describe the cuts with "
            "--from-layout."
        )
    path = source_files.index(_PARAMS).span.file
    params = read_object(path, source_files.source.reader)
    params = params["model"] if isinstance(params.get("model"), dict) else params
    params = {key: value for key, value in params.items() if value is not None}
    for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim"):
        if name == "n_kv_heads":
            params.setdefault(name, params["n_heads"])
        if name == "head_dim":
            params.setdefault(name, params["dim"] // params["n_heads"])
        if type(params.get(name)) is not int or params[name] < 1:
            raise CheckpointError(f"{path} must give {name}, a number from 1 up.")
    return params


def _state_dict(window: Window) -> dict[Any, Any]:
    root = load_torch(window)
    if not isinstance(root, dict):
        raise CheckpointError(f"{window.span.file} holds no state dict.")
    return root


def _join(
    name: str,
    pieces: "list[Local]",
    ranks: int,
    params: Mapping[str, Any],
    source_files: SourceFiles,
) -> Entry:
    from reshard._formats.common.rank_files import shards_of
    from reshard._layout.grids import Split

    first = pieces[0].data
    axis = next((axis for pattern, axis in _AXES.items() if pattern.fullmatch(name)), None)
    if name == _EMBEDDING:  # Early releases cut its columns, later ones its rows.
        axis = 0 if first.shape[1:] == (params["dim"],) else 1
    if axis is None or len(first.shape) != 2:
        if ranks > 1 and not _COPIES.fullmatch(name):
            reason = (
                f"It is not known how {ranks} ranks share {name}. Use --from-layout or --exclude."
            )
            return Entry(name, Kind.WEIGHT, Damaged(first.dtype, first.shape, reason))
        shape, held = first.shape, [piece._replace(boxes=[first.box]) for piece in pieces]
    else:
        most = min(ranks, params["n_kv_heads"]) if _KEYS_AND_VALUES.fullmatch(name) else ranks
        shape = replaced(first.shape, axis, first.shape[axis] * most)
        split, whole = Split("tp", axis, most=(most,)), Box.whole(shape)
        held = [
            piece._replace(boxes=list(split.boxes(whole, ranks, piece.rank))) for piece in pieces
        ]
    shards = shards_of(held)
    return Entry(name, Kind.WEIGHT, source_files.tensor(name, first.dtype, shape, shards), shards)


def _derive_model(
    params: Mapping[str, Any], entries: Mapping[str, Entry], families: FamilyFiles
) -> Model | None:
    from reshard._models.derived_configs import derive_config

    embedding, gate = entries.get(_EMBEDDING), entries.get("layers.0.feed_forward.w1.weight")
    if not (embedding and gate and embedding.tensor.shape and gate.tensor.shape):
        return None
    rows, dtype = embedding.tensor.shape[0], embedding.tensor.dtype.name
    seen = {"embedding_rows": rows, "embedding_dtype": dtype, "gate_rows": gate.tensor.shape[0]}
    return model_of(
        ModelConfig(derive_config("meta", {**params, **seen}, families), families=families)
    )


FORMAT = Format(
    "meta", Framework("meta"), detect, read, data_files=[_FILES], default_target="hf", naming="meta"
)
