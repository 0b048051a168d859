"""A tiny model for each file in `tiny/`, as the real transformers builds and saves it.

A file has transformers' `auto_class`, the `model_type` if that is not the file's name, and the
`config`. The language model's settings go in `config.text_config` if that is there.
`null` lists the settings that are None, which TOML cannot say.
`extra` has the tensors that published folders have and transformers does not build, such as
multi-token layers. A name has a shape, or the name of which it is a copy. A prefix has another
prefix, whose shapes it repeats.
"""

import functools
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from reshard._core import toml
from tests.support.models import SIZES

TINY = {
    path.stem: toml.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("tiny").glob("*.toml"))
}
JOB_SIZES = {  # The same in Megatron's args.
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 8,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 8,
    "vocab_size": 101,
    "max_position_embeddings": 64,
}
_SCRATCH = tempfile.TemporaryDirectory(prefix="tiny-families-")


def auto_class(name):
    return TINY[name].get("auto_class", "AutoModelForCausalLM")


def build(name, **changes):
    """The values are bfloat16's, and the same on every machine. `changes` are to the text model."""
    import transformers

    own = TINY[name].get("config", {})
    settings = {**SIZES, **own.get("text_config", own), **changes}
    settings |= dict.fromkeys(TINY[name].get("null", ()))
    if "text_config" in own:
        tie = {key: changes[key] for key in changes.keys() & {"tie_word_embeddings"}}
        settings = {**own, **tie, "text_config": settings}
    config = transformers.AutoConfig.for_model(TINY[name].get("model_type", name), **settings)
    model = getattr(transformers, auto_class(name)).from_config(config)
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            tensor.copy_(_values(key, tensor.shape, random))
    return model.eval()


def _values(key, shape, random):
    values = torch.randint(-128, 128, shape, generator=random) / 256
    return (values + ("norm" in key)).bfloat16().float()


def _extra(name, tensors):
    shapes, copies = {}, {}
    for new, like in TINY[name]["extra"].items():
        if isinstance(like, list):
            shapes[new] = like
        elif like in tensors:
            copies[new] = tensors[like].clone()
        else:
            keys = sorted(key for key in tensors if key.startswith(like))
            shapes |= {new + key.removeprefix(like): tensors[key].shape for key in keys}
    random = torch.Generator().manual_seed(1)
    return copies | {key: _values(key, shape, random) for key, shape in shapes.items()}


@functools.cache
def saved(name, **changes):
    """A folder that no test may change."""
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name)) / name
    build(name, **changes).save_pretrained(folder)
    if "extra" in TINY[name]:
        tensors = load_file(folder / "model.safetensors")
        save_file(tensors | _extra(name, tensors), folder / "model.safetensors", {"format": "pt"})
    return folder
