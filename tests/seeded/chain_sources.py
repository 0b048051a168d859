"""Where a chain starts: a checkpoint that a real framework saved, with its truth."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.seeded.chain_truth import MOMENTS, Truth
from tests.support import corpus, dcp, models
from tests.support.tensors import stored

_STEP = 3.0
_UNTRAINED = "e_score_correction_bias"
_FROZEN = ("layers.0.input_layernorm.weight", "layers.1.self_attn.o_proj.weight")
_SQUARE = {"intermediate_size": 32, "num_key_value_heads": 8, "head_dim": 4}
_MODELS = {
    **{family: (family, {}) for family in models.FAMILIES},
    "square llama": ("llama", {**_SQUARE, "vocab_size": 32}),
    "biased llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied llama": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "square qwen2": ("qwen2", {**_SQUARE, "tie_word_embeddings": False}),
    "square mixtral": ("mixtral", {**_SQUARE, "num_local_experts": 4}),
    "deep qwen2": ("qwen2", {"num_hidden_layers": 12}),
    "llama classifier": ("llama", {"kind": "AutoModelForSequenceClassification"}),
    "bfloat16 qwen3": ("qwen3", {"dtype": torch.bfloat16}),
}
_KNOWN_CASES = (
    "dcp-accelerate",
    "dcp-fsdp1-offload",
    "dcp-fsdp2-adam-uneven",
    "dcp-fsdp2-offload-tied",
    "dcp-fsdp2-tp2",
    "dcp-hf-writer",
    "hf-bin-tied",
    "hf-safetensors",
    "hf-safetensors-moe",
    "megatron-dist-optim-reshardable",
    "megatron-dist-optim-v012",
    "megatron-dist-qwen3moe-ep2",
    "megatron-legacy-llama-tp2pp2",
    "megatron-legacy-qwen2-vpp-tied",
    "verl-fsdp2",
    "verl-torch26-hsdp",
)
_UNKNOWN_CASES = (
    "dcp-mixed-dtypes",
    "deepspeed-stage0",
    "deepspeed-zero2-fp16",
    "deepspeed-zero2-moe",
    "deepspeed-zero3-twelve-ranks",
    "paddle-dp2-nested",
    "paddle-sharding3-flat",
)
_SHAPES = ((1,), (2,), (2,), (2,), (3,), (8,), (1, 1), (1, 2), (2, 1), (2, 2), (4, 4), (5, 6))
_SCRATCH = tempfile.TemporaryDirectory(prefix="chain-sources-")


class Source(NamedTuple):
    about: str
    path: Path
    truth: Truth
    """Of a known family, in the names of transformers' files."""
    config: Path | None
    """None for a model that reshard does not know."""


def random_source(random, folder):
    kind = random.choices(["family", "unknown", "corpus"], [6, 2, 2])[0]
    if kind == "corpus":
        return corpus_source(random.choice(_KNOWN_CASES + _UNKNOWN_CASES))
    saver = random.choice(["dcp", "dcp", "torch.save", "safetensors"])
    if kind == "family":
        title, frozen = random.choice(list(_MODELS)), random.choice([(), (), (), _FROZEN])
        return family_source(title, saver, random.choice([1, 2]), frozen)
    return unknown_source(random, saver, folder)


def corpus_source(case):
    files = [corpus.truth(case, state) for state in ("weights", "optimizer")]
    tensors = {name: t for file in files if file.exists() for name, t in stored(file).items()}
    config = next((corpus.CORPUS / case).rglob("config.json"), None)
    if config and json.loads(config.read_text()).get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)
    return Source(f"the corpus case {case}", corpus.checkpoint(case), Truth.of(tensors), config)


@functools.cache
def family_source(title, saver, group_count, frozen):
    model, truth, config = _family_model(title)
    truth = truth._replace(state={n: s for n, s in truth.state.items() if not n.endswith(frozen)})
    optimizer = _adam(model, group_count, frozen)
    path = _saved(model, optimizer, truth, saver, Path(tempfile.mkdtemp(dir=_SCRATCH.name)))
    about = f"{title}, {group_count} Adam groups, {len(frozen)} frozen weights, saved by {saver}"
    return Source(about, path, truth, config)


def unknown_source(random, saver, folder):
    """Its tensors are so small or so regular that their cuts cannot be told from their values."""
    model = torch.nn.Module()
    model.blocks = torch.nn.ModuleList(torch.nn.Module() for _ in range(random.randint(1, 3)))
    has_only_integers = random.random() < 0.1
    for block in model.blocks:
        for name in () if has_only_integers else ("weight", "bias", "scale"):
            block.register_parameter(name, torch.nn.Parameter(torch.empty(random.choice(_SHAPES))))
        dtype = random.choice([torch.int64, torch.int32, torch.uint8])
        block.register_buffer("counts", torch.empty(random.choice([(), *_SHAPES]), dtype=dtype))
    weights = model.state_dict()
    _number(weights.values())
    optimizer = None if has_only_integers else _adam(model, 1)
    state = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    for name, weight in weights.items():
        if weight.ndim and len(weight) % 2 == 0 and random.random() < 0.5:
            for tensor in (weight, *(state[name][slot] for slot in MOMENTS if name in state)):
                tensor[len(tensor) // 2 :] = tensor[: len(tensor) // 2]
    truth = Truth(weights, state)
    shapes = {name: list(weight.shape) for name, weight in weights.items()}
    path = _saved(model, optimizer, truth, saver, folder)
    return Source(f"{shapes}, saved by {saver}", path, truth, None)


@functools.cache
def _family_model(title):
    """transformers itself gives each moment the form that its weight has in a file."""
    family, changes = _MODELS[title]
    model, folder = models.build(family, **changes), Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    state = {}
    for slot in MOMENTS:
        _number(model.parameters(), slot)
        for name, tensor in _in_files(model, folder / slot).items():
            if not name.endswith(_UNTRAINED):
                state.setdefault(name, {"step": torch.tensor(_STEP)})[slot] = tensor
    _number(model.state_dict().values())
    truth = Truth(_in_files(model, folder / "weights"), state)
    return model, truth, folder / "weights" / "config.json"


def _in_files(model, folder):
    model.save_pretrained(folder)
    return stored(folder)


def _number(tensors, slot=None):
    """Gives each element a value that no other has, in any slot, as far as its dtype can."""
    start = 1 + 1_000_000 * (None, *MOMENTS).index(slot)
    for tensor in tensors:
        values = torch.arange(start, start + tensor.numel())
        if tensor.dtype == torch.bfloat16:
            values = (values % 16_381 + 8_192).to(torch.int16).view(torch.bfloat16)
        elif tensor.is_floating_point():
            values = values / 2**20
        tensor.detach().copy_(values.view(tensor.shape))
        start += tensor.numel()


def _adam(model, group_count, frozen=()):
    untrained = (_UNTRAINED, *frozen)
    trained = [p for name, p in model.named_parameters() if not name.endswith(untrained)]
    groups = [{"params": trained}]
    if group_count == 2:
        groups = [
            {"params": [p for p in trained if p.ndim > 1]},
            {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
        ]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.95))
    for slot in MOMENTS:
        moments = {parameter: torch.empty_like(parameter) for parameter in model.parameters()}
        _number(moments.values(), slot)
        for parameter in trained:
            optimizer.state[parameter] |= {"step": torch.tensor(_STEP), slot: moments[parameter]}
    return optimizer


def _saved(model, optimizer, truth, saver, folder):
    if saver == "safetensors":
        state = {f"{n}.{slot}": t for n, slots in truth.state.items() for slot, t in slots.items()}
        tensors = {name: tensor.clone() for name, tensor in (truth.weights | state).items()}
        save_file(tensors, folder / "source.safetensors")
        return folder / "source.safetensors"
    tree = {"model": model.state_dict()}
    if optimizer is not None:
        tree["optimizer"] = get_state_dict(model, optimizer)[1]
    if saver == "dcp":
        return dcp.save(tree, folder / "source")
    torch.save(tree, folder / "source.pt")
    return folder / "source.pt"
