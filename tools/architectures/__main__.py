"""Make the table from the installed transformers: `python -m tools.architectures`."""

import json
import logging
import multiprocessing
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, configuration_utils

from reshard._architectures.table import FOLDER
from tools.architectures import entries
from tools.architectures.conversions import conversion_entries
from tools.architectures.encoding import Json
from tools.architectures.styles import parallel_styles

Table = dict[str, dict[str, Json]]
"""The entries of each file."""
_ALWAYS_READ = {
    *("tie_word_embeddings", "head_dim", "hidden_size", "num_attention_heads", "vocab_size"),
    *("num_hidden_layers", "layer_types", "per_layer_config", "id2label"),
    *("base_model_tp_plan", "base_model_ep_plan", "base_model_pp_plan"),
    *("num_local_experts", "num_experts", "moe_intermediate_size", "intermediate_size"),
    *("hidden_activation", "hidden_act"),
}
"""The settings that reshard's own code asks for."""


def model_classes(folders: Collection[str] = ()) -> list[type[PreTrainedModel]]:
    """List the public model classes, or those in these folders of transformers/models."""
    return list(_public(PreTrainedModel, "modeling", folders))


def _public(base: type, file: str, folders: Collection[str]) -> Iterator[type]:
    for name, module in sorted(transformers._class_to_module.items()):
        found = re.fullmatch(rf"models\.(\w+)\.{file}_\w+", module)
        if found and (not folders or found[1] in folders) and "PreTrained" not in name:
            with suppress(ImportError, AttributeError):  # It needs a package that is not here.
                cls = getattr(transformers, name)
                if isinstance(cls, type) and issubclass(cls, base):
                    yield cls


def config_classes(first: Collection[type]) -> list[type[PreTrainedConfig]]:
    """List these classes, and those of their parts."""
    found, waiting = {}, list(first)
    while waiting:
        cls = waiting.pop()
        if (
            isinstance(cls, type)
            and issubclass(cls, PreTrainedConfig)
            and cls.__name__ not in found
        ):
            found[cls.__name__] = cls
            waiting += cls.sub_configs.values()
    return list(found.values())


def make_table(folders: Collection[str] = ()) -> Table:
    """Make all entries, or only those of the models in some folders."""
    classes = model_classes(folders)
    public = _public(PreTrainedConfig, "configuration", folders)
    settings = config_classes([*public, *(cls.config_class for cls in classes)])
    with multiprocessing.get_context("fork").Pool() as pool:
        models = _by_name(classes, pool.map(entries.model_entry, classes, chunksize=32))
        configs = _by_name(settings, pool.map(entries.config_entry, settings))
    for name, config in configs.items():
        direct = {model for model, own in models.items() if own["config"] == name}
        config["others"] = sorted(direct - {*config.get("auto", {}).values()})
    conversions = conversion_entries()
    _drop_unread(configs, _ALWAYS_READ | _texts_in([models, conversions]))
    return {
        "models": models,
        "configs": configs,
        "types": {kind: name for kind, name in entries.config_types().items() if name in configs},
        "conversions": conversions,
        "common": {
            "transformers": transformers.__version__,
            "activations": entries.activations(),
            "styles": parallel_styles(),
            "labels": PreTrainedConfig().num_labels,
            "layer types": configuration_utils._LEGACY_LAYER_TYPE_REMAP,
        },
    }


def _by_name(classes: Sequence[type], made: Sequence[Json]) -> dict[str, Json]:
    return {cls.__name__: own for cls, own in zip(classes, made, strict=True) if own is not None}


def _texts_in(node: Json) -> set[str]:
    return set(re.findall(r'"(\w+)"[,\]}]', json.dumps([node])))


def _drop_unread(configs: dict[str, Json], read: set[str]) -> None:
    """Keep only the settings that decide a weight, or another such setting."""
    for config in configs.values():
        formulas, wanted = config.get("derived", {}) | config.get("computed", {}), set()
        waiting = read | {config.get("aliases", {}).get(key, key) for key in read}
        while waiting - wanted:
            wanted |= waiting
            waiting = _texts_in([formulas[key] for key in wanted if key in formulas])
            waiting |= {config.get("aliases", {}).get(key, key) for key in waiting}
        for kind in ("defaults", "derived", "computed"):
            kept = {key: value for key, value in config.pop(kind, {}).items() if key in wanted}
            config |= {kind: kept} if kept else {}


def file_text(own: dict[str, Json]) -> str:
    """Give a file's text. Its first line says where it is from."""
    first = f"Made by `make architectures` from transformers {transformers.__version__}"
    lines = sorted(json.dumps(pair, separators=(",", ":")) for pair in own.items())
    return "\n".join([json.dumps(first), *lines, ""])


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    for name, own in make_table().items():
        (FOLDER / f"{name}.jsonl").write_text(file_text(own), "utf-8")
        print(f"{name}: {len(own):,} entries", file=sys.stderr)


if __name__ == "__main__":
    main()
