"""Where a checkpoint's weights and its config disagree."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from reshard._architectures.conversions import SAVE, Rules
from reshard._architectures.modules import Lengths
from reshard._architectures.reading import Reading
from reshard._core.box import Shape
from reshard._core.deferring import Regex
from reshard._core.errors import Problem, some_of
from reshard._core.job_caches import job_cache

_NUMBER = Regex(r"(?<=\.)\d+(?=\.)")
_OFTEN_ABSENT = Regex(r"(^|\.)(pooler\.|masked_spec_embed$|mask_token$)")
"""Weights that only pretraining or another head uses, and that many published files lack."""
_OTHER_HEAD = Regex(r"head|score|classifier|reward")


class Misfit(NamedTuple):
    name: str
    """The live name."""
    shape: Shape | str
    """The shape that the stored tensors give, or why they give none."""
    expected: Lengths


@job_cache(maxsize=8)
def absent_weights(reading: Reading) -> list[str]:
    """List the live weights that the model has for sure, and that nothing stored gives."""
    ties, held = reading.architecture.ties, reading.live
    return [
        name
        for name, weight in reading.architecture.weights.items()
        if name not in held and weight.is_certain
        if name not in ties or not any(own in held for own in ties[name].names)
    ]


def missing_weights(reading: Reading) -> list[str]:
    """List the parameters that transformers would fill with random values."""
    architecture = reading.architecture
    absent = (name for name in absent_weights(reading) if not architecture.may_lack(name))
    return [name for name in absent if not architecture.weights[name].is_buffer]


@job_cache(maxsize=8)
def misfits(reading: Reading) -> list[Misfit]:
    found = []
    for name, shape in reading.live_shapes.items():
        if (expected := reading.architecture.shape(name)) == shape:
            continue
        if isinstance(shape, str) or (expected is not None and not _fits(shape, expected)):
            found.append(Misfit(name, shape, expected or ()))
    return found


def _fits(shape: Shape, expected: Lengths) -> bool:
    if len(shape) != len(expected):
        return None in expected  # What is unknown may be several lengths.
    return all(wanted in (None, length) for length, wanted in zip(shape, expected, strict=True))


def surplus_weights(reading: Reading) -> list[str]:
    """List the layers that are like the model's own, but beyond the config's number of them.

    A multi-token layer is not: it has further weights.
    """
    if not reading.foreign:
        return []
    usual = {_NUMBER.sub("*", name) for name in reading.architecture.weights}
    is_usual: dict[str, dict[str, bool]] = {}
    for name, live in reading.foreign.items():
        if (found := _NUMBER.search(live)) and live not in reading.architecture.weights:
            is_usual.setdefault(live[: found.end()], {})[name] = _NUMBER.sub("*", live) in usual
    return [name for names in is_usual.values() if all(names.values()) for name in names]


def faults_of(reading: Reading, folder: str, must_be_whole: bool) -> Iterator[Problem]:
    """Yield the reasons why transformers would not load these weights as this model."""
    model, missing = reading.architecture, missing_weights(reading)
    if 2 * reading.explained < len(reading.shapes) and missing:
        yield Problem(
            f"{folder} has {some_of(reading.foreign)}, which are not the names of the {model}.",
            hint="Rename them with --rules, or pass the right --config.",
        )
        return
    misfit, surplus = misfits(reading), surplus_weights(reading)
    if not reading.gaps and (misfit or surplus):
        fault = _misfit_text(misfit[0], reading) if misfit else f"there is no {some_of(surplus)}"
        yield Problem(
            f"The config does not fit the tensors of {folder}: for the {model}, {fault}.",
            hint="Pass the right one with --config.",
        )
    if reading.gaps or (must_be_whole and not _may_be_meant(missing, reading)):
        yield Problem(
            f"{_lacks(reading, folder, missing if must_be_whole else [])} A file or a pipeline "
            "stage may be missing.",
            hint="If the config is another model's, pass the right --config.",
        )


def is_often_absent(name: str) -> bool:
    return _OFTEN_ABSENT.search(name) is not None


def _may_be_meant(missing: list[str], reading: Reading) -> bool:
    """Whether all that is missing is unused, or a head that another one has replaced."""
    base = f"{reading.architecture.base_prefix}."
    has_other_head = any(map(_OTHER_HEAD.search, reading.foreign))
    is_headed = any(name.startswith(base) for name in reading.live)
    return all(
        is_often_absent(name) or (has_other_head and is_headed and not name.startswith(base))
        for name in missing
    )


def _lacks(reading: Reading, folder: str, missing: list[str]) -> str:
    lacking = some_of([*_shortened(missing, reading), *reading.gaps])
    return f"{folder} lacks {lacking}, which the {reading.architecture} has."


def doubts_of(
    reading: Reading, folder: str, is_whole: bool, usual: Collection[str]
) -> Iterator[str]:
    """Yield what loads, but may not be meant. `usual` are names that need no word."""
    model = reading.architecture
    if is_whole and (missing := missing_weights(reading)):
        yield f"{_lacks(reading, folder, missing)} transformers fills them with random values."
    if foreign := [name for name in reading.foreign if name not in usual]:
        yield (
            f"{folder} has {some_of(foreign, 8)}, which the {model} does not. They stay, but "
            "transformers will not use them."
        )
    absent = [name for name in absent_weights(reading) if is_whole and not model.may_lack(name)]
    if buffers := [name for name in absent if model.weights[name].is_buffer]:
        yield (
            f"{folder} lacks the buffers {some_of(buffers)} of the {model}. transformers gives "
            "them the values of a new model."
        )
    yield from _limits_of(reading)


def unlisted_names(reading: Reading) -> list[str]:
    """List the tensors in parts of the model that the table could not follow."""
    listed = reading.architecture.weights
    return [own.names[0] for name, own in reading.live.items() if name not in listed]


def _limits_of(reading: Reading) -> Iterator[str]:
    model = reading.architecture
    if unlisted := unlisted_names(reading):
        yield (
            f"Some names are unchecked: {some_of(unlisted, 2)}. reshard cannot tell which weights "
            f"the {model} has there."
        )
    if reading.is_turned and (square := square_stacks(reading)):
        yield (
            f"{some_of(square)} are square, while the other experts are stored transposed. Like "
            "transformers, reshard leaves them as they are. --rules can turn them."
        )


def square_stacks(reading: Reading) -> list[str]:
    """List the stacks whose shape cannot show whether they are transposed."""
    return [name for name in reading.turnable if len(set((reading.shapes[name] or ())[1:])) == 1]


def _misfit_text(misfit: Misfit, reading: Reading) -> str:
    packing = reading.live[misfit.name]
    stored = packing.names[0]
    if isinstance(misfit.shape, str):
        return f"{stored} cannot become {misfit.name}. {misfit.shape.rstrip('.')}"
    expected = ", ".join(str("any" if own is None else own) for own in misfit.expected)
    verb = "has" if packing.rule is None else f"gives {misfit.name}"
    return f"{stored} {verb} the shape {list(misfit.shape)}, not [{expected}]"


def _shortened(missing: list[str], reading: Reading) -> list[str]:
    """Name each module that is missing as a whole by its first weight, as the source spells it."""
    held = {start for name in reading.live for start in _modules_around(name)}
    modules = [next(own for own in [*_modules_around(n), n] if own not in held) for n in missing]
    firsts, counts = dict(zip(modules[::-1], missing[::-1], strict=True)), Counter(modules)
    spelled = {name: name for name in firsts.values()}
    if not reading.is_live:
        spelled = Rules(reading.architecture, SAVE).renamed(spelled)
    return [
        reading.prefix + spelled[firsts[own]] + (f" with the rest of {own}" if count > 1 else "")
        for own, count in counts.items()
    ]


def _modules_around(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]
