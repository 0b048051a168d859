"""The families of `tiny/` that have a `vllm` naming, in each form that changes vLLM's state."""

import functools
import hashlib
import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from reshard._core import toml
from reshard._models.catalog import family_of
from reshard._models.namings import NAMINGS
from tests.support import releases
from tests.support.served import quantize
from tests.support.tensors import bits
from tests.support.tiny_families import TINY, build

RECORD = releases.RECORDED / "vllm-families.json"
_TABLES = toml.loads(Path(__file__).with_suffix(".toml").read_text())
_QUANTIZATIONS = {"fp8": "fp8-block", "channels": "compressed-tensors-channel"}
_SCRATCH = tempfile.TemporaryDirectory(prefix="served-tiny-")
SERVED = {
    name: _TABLES["usual"] | _TABLES.get(name, {})
    for name in TINY
    if "model_type" not in TINY[name] and name not in NAMINGS["vllm"].usual_for
    if family_of(name).is_for("vllm")
}
VARIANTS = [
    variant
    for name, table in SERVED.items()
    for forms in [["other-tie", *table["quantized"], *table["variants"]]]
    for variant in (name, *(f"{name}.{form}" for form in forms))
]
CASES = [
    (variant, ranks)
    for variant in VARIANTS
    for table in [SERVED[variant.partition(".")[0]]]
    if variant.partition(".")[2] not in table["refused"]
    for ranks in ((2,) if "." in variant else table["ranks"])
]


def _write(folder, weights, config):
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _read(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


@functools.cache
def saved(variant):
    """A bfloat16 folder as transformers saves it, which no test may change."""
    name, _, form = variant.partition(".")
    table, root = SERVED[name], Path(_SCRATCH.name)
    changes = {"num_hidden_layers": 2} | table["config"] | table["variants"].get(form, {})
    changes = {key: None if own == "none" else own for key, own in changes.items()}
    if form == "fp8":
        changes |= _TABLES["usual"]["blocks"] | table["blocks"]
    if form == "other-tie":
        changes["tie_word_embeddings"] = not _read(saved(name))[1]["tie_word_embeddings"]
    build(name, **changes).bfloat16().save_pretrained(root / "built" / variant)
    weights, config = _read(root / "built" / variant)
    if config["tie_word_embeddings"] and "lm_head.weight" in weights:  # Nemotron-H saves both.
        weights["lm_head.weight"] = weights["backbone.embeddings.weight"].clone()
    if form in _QUANTIZATIONS:
        config["quantization_config"] = quantize(weights, _QUANTIZATIONS[form], table["plain"])
    return _write(root / "saved" / variant, weights, config)


@functools.cache
def published(variant):
    """The same model as its makers publish it, which is what vLLM's usual loader expects."""
    table, (weights, config) = SERVED[variant.partition(".")[0]], _read(saved(variant))
    config.get("text_config", config).update(table["published_config"])
    config.get("text_config", config)["tie_word_embeddings"] = config["tie_word_embeddings"]
    for old, new in table["published_names"].items():
        weights = {re.sub(old, new, key): tensor for key, tensor in weights.items()}
    for key in [key for key in weights if key.endswith(tuple(table["published_transposed"]))]:
        weights[key] = weights[key].mT.contiguous()
    if config["tie_word_embeddings"] and table["never_ties"]:  # Else its head would stay empty.
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    return _write(Path(_SCRATCH.name) / "published" / variant, weights, config)


def comparable(tensors):
    """Round Mamba's A, since each implementation of exp has its own last bit."""
    return {
        key: tensor.half().to(tensor.dtype) if key.endswith(".A") else tensor
        for key, tensor in tensors.items()
    }


def digest(tensors: dict[str, torch.Tensor]):
    """One value for the names, dtypes, shapes and bytes."""
    state = hashlib.sha256()
    for key, tensor in sorted(comparable(tensors).items()):
        state.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode() + bits(tensor))
    return state.hexdigest()[:16]
