"""`edit` steps, which change or damage a copy of a checkpoint without reshard's help."""

import argparse
import contextlib
import fnmatch
import json
import pickle
import shutil
import zipfile

import numpy
from safetensors.numpy import load_file, save_file


def settings_in(words):
    """Parse KEY=VALUE words. A value is JSON, or else text."""
    settings = {}
    for word in words:
        key, _, settings[key] = word.partition("=")
        with contextlib.suppress(ValueError):
            settings[key] = json.loads(settings[key])
    return settings


def edit_copy(path, folder, action, *words):
    """Copy a checkpoint and the configs above it into `folder`, edit it, and return the copy."""
    copy = shutil.copytree(path, folder / "dst")
    for config in path.parent.glob("*config.json"):
        shutil.copy(config, folder)
    _ACTIONS[action](copy, *words)
    return copy


def _files(copy, glob):
    found = sorted(path for path in copy.parent.rglob(glob) if path.is_file())
    assert found, f"no {glob} in {copy}"
    return found


def _largest(copy):
    return max(_files(copy, "*"), key=lambda path: path.stat().st_size)


def _remove(copy, glob=None):
    for path in _files(copy, glob) if glob else [_largest(copy)]:
        path.unlink()


def _truncate(copy):
    path = _largest(copy)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def _flip(copy):
    path = _largest(copy)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x10
    path.write_bytes(data)


def _put(copy, given, name):
    (copy / name).parent.mkdir(exist_ok=True)
    shutil.copy(given, copy / name)


def _set(copy, glob, *words):
    """Change keys of JSON files. The value `unset` removes one."""
    for path in _files(copy, glob):
        values = json.loads(path.read_text()) | settings_in(words)
        path.write_text(json.dumps({k: v for k, v in values.items() if v != "unset"}))


def _encode(copy, glob, encoding):
    for path in _files(copy, glob):
        path.write_bytes(path.read_text().encode(encoding))


def _change_tensors(copy, change):
    save_file(change(load_file(copy / "model.safetensors")), copy / "model.safetensors")


def _drop(copy, glob):
    _change_tensors(copy, lambda old: {n: old[n] for n in old if not fnmatch.fnmatch(n, glob)})


def _add(copy, name, *shape):
    _change_tensors(copy, lambda old: old | {name: numpy.ones([*map(int, shape)], "float32")})


def _rename(copy, before, after):
    _change_tensors(copy, lambda old: {n.replace(before, after, 1): old[n] for n in old})


def _set_header(copy, word):
    path = copy / "model.safetensors"
    key, _, value = word.partition("=")
    save_file(load_file(path), path, {key: value})


def _give_args(copy, *words):
    """Turn reshard's torch_dist output into a trainer's: `args` in the place of the config."""
    config = json.loads(_files(copy, "config.json")[0].read_text())
    _remove(copy, "config.json")
    (path,) = _files(copy, "common.pt")
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        common = pickle.loads(archive.read(name))
    fields = common.pop("reshard")["args"] | _megatron_args(config) | settings_in(words)
    common["args"] = argparse.Namespace(**{k: v for k, v in fields.items() if v != "unset"})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("common/data.pkl"), pickle.dumps(common, 2))
        archive.writestr(zipfile.ZipInfo("common/version"), "3\n")


def _megatron_args(config):
    family, layers = config["model_type"], config["num_hidden_layers"]
    args = {
        "num_layers": layers,
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_attention_heads": config["num_attention_heads"],
        "group_query_attention": True,
        "num_query_groups": config["num_key_value_heads"],
        "kv_channels": config.get("head_dim"),
        "vocab_size": config["vocab_size"],
        "padded_vocab_size": 128,
        "make_vocab_size_divisible_by": 128,
        "max_position_embeddings": 64,
        "norm_epsilon": 1e-5,
        "rotary_base": 10000,
        "swiglu": True,
        "normalization": "RMSNorm",
        "position_embedding_type": "rope",
        "untie_embeddings_and_output_weights": not config["tie_word_embeddings"],
        "add_bias_linear": bool(config.get("mlp_bias")),
        "add_qkv_bias": family == "qwen2" or bool(config.get("attention_bias")),
        "qk_layernorm": config.get("use_qk_norm", family.startswith(("qwen3", "deepseek"))),
    }
    counts = "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"
    if experts := next((config[name] for name in counts if config.get(name)), None):
        dense = config.get("mlp_only_layers", range(config.get("first_k_dense_replace", 0)))
        args |= {
            "num_experts": experts,
            "moe_router_topk": 2,
            "moe_ffn_hidden_size": config.get("moe_intermediate_size"),
            "moe_layer_freq": [int(layer not in dense) for layer in range(layers)],
        }
    if shared := config.get("n_shared_experts"):
        args |= {
            "moe_shared_expert_intermediate_size": shared * config["moe_intermediate_size"],
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "mtp_num_layers": config.get("num_nextn_predict_layers"),
        }
    if "kv_lora_rank" in config:
        args |= {
            "multi_latent_attention": True,
            "q_lora_rank": config["q_lora_rank"],
            "kv_lora_rank": config["kv_lora_rank"],
            "qk_head_dim": config["qk_nope_head_dim"],
            "qk_pos_emb_head_dim": config["qk_rope_head_dim"],
            "v_head_dim": config["v_head_dim"],
        }
    return args


_ACTIONS = {
    "remove": _remove,
    "truncate": _truncate,
    "flip": _flip,
    "put": _put,
    "set": _set,
    "encode": _encode,
    "drop": _drop,
    "add": _add,
    "rename": _rename,
    "header": _set_header,
    "args": _give_args,
}
