"""Tiny fine-tunes by the real peft, saved in each way in which a run leaves them."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

import reshard
from tests.support import dcp
from tests.support.models import _COMMON, build, loaded

_ENCODER = {"num_hidden_layers": 2}
_SEQ2SEQ = {"d_model": 32, "decoder_start_token_id": 1}
_TEXT = _COMMON | _ENCODER | {"head_dim": 8}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
MODELS = {
    "llama": ("llama", "AutoModelForCausalLM", {"attention_bias": True, "num_hidden_layers": 3}),
    "qwen2": ("qwen2", "AutoModelForCausalLM", _ENCODER),
    "gpt2": ("gpt2", "AutoModelForCausalLM", _ENCODER),
    "bloom": ("bloom", "AutoModelForCausalLM", _ENCODER),
    "gpt_neox": ("gpt_neox", "AutoModelForCausalLM", _ENCODER),
    "bert": ("bert", "AutoModelForMaskedLM", _ENCODER),
    "roberta": ("roberta", "AutoModelForMaskedLM", _ENCODER),
    "t5": ("t5", "AutoModelForSeq2SeqLM", {**_SEQ2SEQ, "d_ff": 48, "d_kv": 4, **_ENCODER}),
    "bart": ("bart", "AutoModelForSeq2SeqLM", _SEQ2SEQ | _BART | {"decoder_attention_heads": 8}),
    "gemma3": (
        "gemma3",
        "AutoModelForImageTextToText",
        {"text_config": _TEXT, "vision_config": _VISION, "mm_tokens_per_image": 4},
    ),
    "siglip": ("siglip_vision_model", "AutoModel", _VISION),
    "wav2vec2": (
        "wav2vec2",
        "AutoModelForCTC",
        {"conv_dim": [6, 8], "conv_stride": [2, 2], "conv_kernel": [4, 3], **_ENCODER}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    ),
    "qwen3_moe": ("qwen3_moe", "AutoModelForCausalLM", _ENCODER),
    "mixtral": ("mixtral", "AutoModelForCausalLM", _ENCODER),
    "gpt_oss": ("gpt_oss", "AutoModelForCausalLM", _ENCODER | _EXPERTS | {"intermediate_size": 32}),
    "llama4": (
        "llama4_text",
        "AutoModelForCausalLM",
        _ENCODER | _EXPERTS | {"intermediate_size": 32, "intermediate_size_mlp": 48},
    ),
}


class Kind(NamedTuple):
    model: str
    settings: dict[str, Any]
    tokens: int | None = None
    """The size to which the run changed the vocabulary."""
    task: str | None = None
    """The auto class of the run, if the base was saved as another."""
    merges_alike: bool = True
    """False where peft's merge adds to a tied weight, and so changes what the model computes."""


class Run(NamedTuple):
    folder: Path
    kind: Kind
    outputs: torch.Tensor
    """Those of the model with its adapter."""
    merged: dict[str, torch.Tensor]

    @property
    def auto_class(self):
        return self.kind.task or MODELS[self.kind.model][1]

    def base(self):
        return _base(self.folder, self.kind, self.auto_class)

    def assert_folded(self, out):
        model = loaded(out, self.auto_class)
        torch.testing.assert_close(outputs_of(model), self.outputs, atol=2e-4, rtol=1e-4)
        if self.kind.merges_alike:
            torch.testing.assert_close(dict(model.state_dict()), self.merged, atol=2e-6, rtol=1e-6)

    def assert_adapter(self, out):
        import peft

        with warnings.catch_warnings(record=True) as said:
            model = peft.PeftModel.from_pretrained(self.base(), out)
        assert not [own for own in said if "missing adapter keys" in str(own.message)]
        torch.testing.assert_close(outputs_of(model), self.outputs, atol=1e-5, rtol=1e-5)


def _base(folder, kind, auto_class):
    import transformers

    model = getattr(transformers, auto_class).from_pretrained(folder / "base")
    if kind.tokens:
        before = model.get_input_embeddings().num_embeddings
        model.resize_token_embeddings(kind.tokens).weight.data[before:].normal_()  # Anew each time.
    return model


def outputs_of(model):
    config, random = model.config, torch.Generator().manual_seed(1)
    size = getattr(getattr(config, "text_config", config), "vocab_size", 0)
    tokens = torch.tensor([[*range(3, 12), *range(size - 7, size)]])
    inputs = {"input_ids": tokens}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, 8, 8, generator=random)}
    if model.main_input_name == "input_values":
        inputs = {"input_values": torch.randn(1, 64, generator=random)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad():
        outputs = model.eval()(**inputs)
    return outputs.get("logits", outputs.get("pooler_output", outputs.get("start_logits")))


def train(model):
    with torch.no_grad():
        for parameter in (own for own in model.parameters() if own.requires_grad):
            parameter.add_(torch.randn_like(parameter) / 20)
    return model


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def fine_tune(folder, kind, sources=("whole", "trained", "trainer")):
    """Leave `base`, peft's own `saved` folder, and a DCP for each of `sources`."""
    import peft

    torch.manual_seed(0)
    family, auto_class, changes = MODELS[kind.model]
    build(family, auto_class, **copy.deepcopy(changes)).save_pretrained(folder / "base")
    settings = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **copy.deepcopy(kind.settings)})
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(_base(folder, kind, kind.task or auto_class), settings)
        outputs = outputs_of(train(model))
        model.save_pretrained(folder / "saved")
        states = {
            "whole": model.state_dict(),
            "trained": {
                name: own.detach()
                for name, own in model.named_parameters(remove_duplicate=False)
                if own.requires_grad
            },
            "trainer": peft.get_peft_model_state_dict(model),
        }
        for name in sources:
            dcp.save({"model": states[name]}, folder / name)
            settings.save_pretrained(folder / name)
        if "whole" in sources:
            model.config.save_pretrained(folder / "whole")
        is_mergeable = kind.merges_alike
        merged = dict(model.merge_and_unload().state_dict()) if is_mergeable else {}
    return Run(folder, kind, outputs, merged)


def fold(run, source, out, **options):
    how = {"lora": "fold"} if source == "whole" else {"base": run.folder / "base"}
    return reshard.merge(run.folder / source, out, **how, **options)
