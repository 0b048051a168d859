"""Finding the class and the sizes that some weights have, where their config states others."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard._architectures.architecture import architecture_of, classes_for, stated_class
from reshard._architectures.checks import misfits, missing_weights
from reshard._architectures.reading import Owners, Reading, Shapes, read_names
from reshard._architectures.settings import Settings
from reshard._core.errors import ConversionError
from reshard._core.facts import ModelConfig

Values = Mapping[str, Any]
_VOCABULARY_KEYS = ("vocab_size", "decoder_vocab_size")
_USUAL_TASKS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


class Fit(NamedTuple):
    """The weights as a model, and the config that says so."""

    reading: Reading
    config: ModelConfig
    changes: tuple[str, ...] = ()
    """What differs from the given config, in words."""


def read_as_stated(
    config: ModelConfig | None, shapes: Shapes, is_folder: bool, owners: Owners = ()
) -> Reading | None:
    """Read names as the class that a config names, or else as the likeliest. None: in no table."""
    classes = classes_for(config)
    if config is None or not classes:
        return None
    if stated_class(config, classes):
        return read_names(architecture_of(classes[0], config), shapes, is_folder, owners)
    readings = []
    for name in sorted(classes, key=lambda own: not own.endswith(_USUAL_TASKS)):
        readings.append(read_names(architecture_of(name, config), shapes, is_folder, owners))
        if not any(_distance(readings[-1])):
            break
    return min(readings, key=_distance)


def _distance(reading: Reading) -> tuple[bool, int]:
    unlisted = sum(name not in reading.architecture.weights for name in reading.live)
    return reading.is_rerooted, len(reading.foreign) + unlisted + len(missing_weights(reading))


def fit_config(reading: Reading, config: ModelConfig) -> Fit:
    """Change what the weights determine: the class, the vocabulary and the number of labels."""
    fit, classes = _resized(Fit(reading, config)), classes_for(config)
    stated = stated_class(config, classes)
    is_in_doubt = _may_be_other_class(fit.reading) if stated else bool(fit.changes)
    others = _best_fits(reading, config, classes) if is_in_doubt else []
    if not others or (stated and len(others[0].reading.foreign) >= max(len(reading.foreign), 1)):
        return fit
    names = [own.reading.architecture.class_name for own in others]
    if len(others) == 1:
        change = f"architectures from {stated or 'none'} to {names[0]}, whose weights these are"
        return _with(others[0], {**others[0].config.values, "architectures": names}, change)
    if stated is None:
        return fit
    raise ConversionError(
        f"The weights are not those of the {reading.architecture}, and fit "
        f"{' as well as '.join(names)}.",
        hint='Name the right class under "architectures" in a copy of it, and pass --config.',
    )


def _best_fits(reading: Reading, config: ModelConfig, classes: list[str]) -> list[Fit]:
    """Find the classes that the weights fill, and that leave the fewest of them unused."""
    readings = (reading.as_model(architecture_of(name, config)) for name in classes)
    listed = (own for own in readings if own.live.keys() <= own.architecture.weights.keys())
    whole = (own for own in listed if not missing_weights(own) and not own.is_rerooted)
    fits = [
        fit for fit in (_resized(Fit(own, config)) for own in whole) if not misfits(fit.reading)
    ]
    fewest = min((len(fit.reading.foreign) for fit in fits), default=0)
    return [fit for fit in fits if len(fit.reading.foreign) == fewest]


def _may_be_other_class(reading: Reading) -> bool:
    """Whether the weights show a head that the class lacks, or lack the one that it has."""
    if not reading.foreign and not reading.is_rerooted:
        return False
    if missing_weights(reading):
        return True
    base = f"{reading.architecture.base_prefix}."
    has_base = any(name.startswith(base) for name in reading.architecture.weights)
    has_head = has_base and any(not name.startswith(base) for name in reading.live)
    return bool(reading.foreign) and not has_head


def _resized(fit: Fit) -> Fit:
    """Try each size that a fine-tune may change, and keep those with which more weights fit."""
    while wrong := misfits(fit.reading):
        differences = {
            length - wanted: None
            for _, shape, expected in wrong
            for length, wanted in zip(shape, expected, strict=False)
            if isinstance(length, int) and wanted is not None and length != wanted
        }
        names = {misfit.name for misfit in wrong}
        tried = (own for by in list(differences)[:2] for own in _resizings(fit, by))
        better = next(
            (own for own in tried if {m.name for m in misfits(own.reading)} < names), None
        )
        if better is None:
            break
        fit = better
    return fit


def _resizings(fit: Fit, by: int) -> Iterator[Fit]:
    settings, values = fit.reading.architecture.settings, fit.config.values
    text = settings.of_text()
    if isinstance(text, Settings) and (rows := text.size("vocab_size")) and rows + by > 0:
        why = f"vocab_size from {rows:,} to {rows + by:,}, as the embedding has it"
        if by > 0 or max(_token_ids(settings, text), default=0) < rows + by:
            only_text = _set(values, text.path, {text.own_key("vocab_size"): rows + by})
            yield _with(fit, _with_vocabulary(only_text, (settings, text), rows, rows + by), why)
            yield _with(fit, only_text, why)
    for part, key, rows in _other_vocabularies(settings, text):
        if max(_token_ids(part), default=0) < rows + by:
            why = f"{'.'.join((*part.path, key))} from {rows:,} to {rows + by:,}"
            yield _with(fit, _set(values, part.path, {key: rows + by}), why)
    if (count := settings.size("num_labels")) and 0 < count + by <= 1 << 20:
        yield _with(
            fit, with_labels(values, count + by), f"the labels from {count} to {count + by}"
        )


def _other_vocabularies(part: Settings, text: object) -> Iterator[tuple[Settings, str, int]]:
    """Yield the sizes of further embeddings, such as an encoder's or one for each layer."""
    for key in {**part.declared.get("defaults", {}), **part.stated}:
        is_other = "vocab_size" in key and (key != "vocab_size" or part is not text)
        if is_other and (rows := part.size(key)):
            yield part, key, rows
    for inner in part.parts():
        yield from _other_vocabularies(inner, text)


def _token_ids(*parts: Settings) -> Iterator[int]:
    for part in parts:
        for key, value in part.stated.items():
            if key.endswith("_token_id"):
                ids = value if isinstance(value, list) else [value]
                yield from (own for own in ids if type(own) is int)


def _with_vocabulary(values: Values, parts: tuple[Settings, ...], old: int, new: int) -> Values:
    """Change the other keys that repeat the language model's size."""
    for part in parts:
        values = _set(
            values, part.path, {k: new for k in _VOCABULARY_KEYS if part.stated.get(k) == old}
        )
    return values


def with_labels(values: Values, count: int) -> Values:
    names = [f"LABEL_{at}" for at in range(count)]
    is_stale = count == 1 and values.get("problem_type") == "single_label_classification"
    return {
        **{key: own for key, own in values.items() if key != "problem_type" or not is_stale},
        **({"num_labels": count} if "num_labels" in values else {}),
        "id2label": {str(at): name for at, name in enumerate(names)},
        "label2id": {name: at for at, name in enumerate(names)},
    }


def _set(values: Values, path: tuple[str, ...], changes: Values) -> Values:
    if not path:
        return {**values, **changes}
    return {**values, path[0]: _set(values[path[0]], path[1:], changes)}


def _with(fit: Fit, values: Values, change: str) -> Fit:
    config = fit.config._replace(values=values, edited=True)
    model = architecture_of(fit.reading.architecture.class_name, config)
    return Fit(fit.reading.as_model(model), config, (*fit.changes, change))
