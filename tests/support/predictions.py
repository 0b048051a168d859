"""The table's weights for a config, against those of the model that transformers builds from it."""

import copy
import json
import random
import re
import warnings

import torch

from reshard._architectures.architecture import Architecture
from reshard._architectures.settings import Settings
from reshard._architectures.table import entry
from tests.oracles.architectures import Size, shrunk


def built(model_class, values):
    """On the meta device, in bfloat16. None if transformers cannot build it."""
    config_class, before = model_class.config_class, torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values = config_class._decode_special_floats(copy.deepcopy(values))
            return model_class(config_class.from_dict(values))
    except Exception:
        return None
    finally:
        torch.set_default_dtype(before)


def first_config(model_class):
    """A small one if the class takes that, or else its default one. None if it takes neither."""
    try:
        default = json.loads(model_class.config_class().to_json_string(use_diff=False))
        small = json.loads(json.dumps(shrunk(default, Size(layers=4))))
    except Exception:
        return None
    return next((values for values in (small, default) if built(model_class, values)), None)


def changed_configs(model_class, values, count):
    """Each has a few of the settings that the table reads flipped, resized, emptied or removed."""
    chance, read = random.Random(model_class.__name__), _words_in(model_class.__name__, set())
    for _ in range(count):
        changed = copy.deepcopy(values)
        places = [(own, key) for own, key in _settings_in(changed) if key in read]
        for own, key in chance.sample(places, min(chance.choice([1, 2, 4]), len(places))):
            if chance.random() < 0.25:
                del own[key]
            else:
                own[key] = _other_value(own[key], chance)
        yield changed


def _words_in(class_name, seen):
    if class_name in seen or not entry("models", class_name):
        return set()
    seen.add(class_name)
    words = set(re.findall(r'"(\w+)"', json.dumps(entry("models", class_name))))
    inner = (_words_in(word, seen) for word in words if word[0].isupper())
    return words.union(*inner, ["tie_word_embeddings"]) - {"model_type"}


def _settings_in(values):
    for key, value in values.items():
        if isinstance(value, dict) and key.endswith("config") and key != "per_layer_config":
            yield from _settings_in(value)
        else:
            yield values, key


def _other_value(value, chance):
    if type(value) is bool:
        return not value
    if value is None:
        return chance.choice([2, 8, True])
    if chance.random() < 0.1:
        return None
    if type(value) is int:
        return chance.choice([2 * value, value + 1, 1])
    return chance.sample(value, len(value)) if type(value) is list else value


def wrong_predictions(model, values):
    """What the table says of a model that is not so. It may leave things open."""
    settings = Settings(model.config_class.__name__, values)
    table, state = (
        Architecture(type(model).__name__, settings, None),
        model.state_dict(keep_vars=True),
    )
    wrong = [f"{n} is missing" for n in state if n not in table.weights and not table.is_open(n)]
    wrong += [
        f"{n} is too much" for n, own in table.weights.items() if own.is_certain and n not in state
    ]
    strict = model._keep_in_fp32_modules_strict or ()
    wide = "|".join(own.replace("*", ".*") for own in strict) or "(?!)"
    for name in table.weights.keys() & state.keys():
        tensor, shape = state[name], table.shape(name)
        if shape is not None and None not in shape and shape != tensor.shape:
            wrong.append(f"{name} is {list(tensor.shape)}, not {shape}")
        is_wide = tensor.dtype == torch.float32 or bool(re.search(wide, name))
        is_plain = tensor.is_floating_point() and name not in table.ties
        if is_plain and is_wide != table.keeps_fp32(name, "bfloat16"):
            wrong.append(f"{name} is {tensor.dtype}")
    return wrong + _wrong_ties(table, state)


def _wrong_ties(table, state):
    groups = {}
    for name, tensor in state.items():
        if name in table.weights and table.weights[name].is_certain:
            groups.setdefault(id(tensor), set()).add(name)
    return [
        f"{sorted(group)} are one tensor"
        for group in groups.values()
        for name in sorted(group)[:1]
        if group
        != {name, *(own for own in getattr(table.ties.get(name), "names", ()) if own in state)}
    ]


def assert_predicted(model_class, count):
    """Returns the number of configs that transformers could build."""
    first = first_config(model_class)
    configs = [first, *changed_configs(model_class, first, count)] if first else []
    models = [(model, values) for values in configs if (model := built(model_class, values))]
    for model, values in models:
        changes = {
            key: values.get(key, "unstated") for key in first if values.get(key, ()) != first[key]
        }
        assert not wrong_predictions(model, values)[:3], (model_class.__name__, changes)
    return len(models)
