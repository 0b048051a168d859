"""Adapters that the real peft saves apart from their base, and the check of what is folded."""

import json

import torch

from tests.support.models import TOKENS


def tuned(model, folder, seed=1, **settings):
    """Wraps a model, moves all that would be trained, and saves the adapter."""
    import peft

    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"]} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.add_(torch.randn(parameter.shape, generator=random) / 10)
    model.save_pretrained(folder)
    return model.eval()


def output_of(model):
    with torch.no_grad():
        is_seq2seq = getattr(model.config, "is_encoder_decoder", False)
        return model(input_ids=TOKENS + 3, **{"decoder_input_ids": TOKENS} if is_seq2seq else {})[0]


def as_stated(folder):
    """Loads a folder as the class that its config names, which must take all of it."""
    import transformers

    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert not list(folder.glob("adapter_*"))
    return model


def assert_as_peft_merges(folder, model):
    ours, theirs = as_stated(folder), model.merge_and_unload()
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
