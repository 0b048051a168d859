"""The shortest conditions that explain some samples, written as a name table."""

import json
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from reshard._models.name_tables import Change, Extra
from tools.table_facts import Refusal, Sample, Subject

# Where several features explain the samples equally well, the earlier one is taken for the cause.
_CAUSES = ("tied", "shared_down", "q_down", "router", "down", "other_class", "k")
_LISTS = ("as_row", "cut_as_one", "float32", "lacks")
_LINE = 100


class Condition(NamedTuple):
    outside: bool
    model_types: tuple[str, ...]
    when: tuple[str, ...]


def table_text(consumer: str, samples: Sequence[Sample], refusals: Sequence[Refusal]) -> str:
    changes: dict[Condition, dict[Subject, Any]] = {}
    facts = {(s.outside, key, value) for s in samples for key, value in s.facts.items() if value}
    for outside, subject, value in sorted(facts, key=repr):
        scope = [sample for sample in samples if sample.outside == outside]
        for types, when in _conditions(subject, value, scope):
            changes.setdefault(Condition(outside, types, when), {})[subject] = value
    lines = [
        f"# Made by `python -m tools.name_tables {consumer}` from the release in this file's name.",
        "version = 1",
        _list("model_types", sorted({sample.model_type for sample in samples})),
        _list("quantizations", sorted({s.quantization for s in samples if s.quantization})),
    ]
    for condition, own in sorted(changes.items()):
        lines += ["", "[[changes]]", *_change_lines(condition, own)]
    for kind, features in sorted(refusals):
        lines += ["", "[[refusals]]", f'model_type = "{kind}"', _list("when", features)]
    return "\n".join(lines) + "\n"


def _conditions(
    subject: Subject, value: Any, samples: Sequence[Sample]
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Yield the model types, if not all, and the features for which a fact holds."""
    telling = [s for s in samples if subject in s.facts or subject[0] == "extras"]
    holding = [sample for sample in telling if sample.facts.get(subject) == value]
    failing = [sample for sample in telling if sample.facts.get(subject) != value]
    causes = [*sorted({s.quantization for s in samples if s.quantization}), *_CAUSES]
    types: dict[tuple[str, ...], list[str]] = {}
    for kind in sorted({sample.model_type for sample in holding}):
        own = ([s for s in group if s.model_type == kind] for group in (holding, failing))
        for when in _cover(*own, causes, subject):
            types.setdefault(when, []).append(kind)
    for when, kinds in types.items():
        is_general = not any(Change(when=when).suits(sample.features) for sample in failing)
        yield () if is_general else tuple(kinds), when


def _cover(
    holding: list[Sample], failing: list[Sample], causes: Sequence[str], subject: Subject
) -> Iterator[tuple[str, ...]]:
    """Yield conditions that no failing sample meets, until each holding one meets some."""
    words = [*causes, *(f"not {cause}" for cause in causes)]
    candidates = [Change(when=when) for count in range(4) for when in combinations(words, count)]
    sound = [c for c in candidates if not any(c.suits(sample.features) for sample in failing)]
    while holding:
        best = max(sound, key=lambda c: sum(c.suits(sample.features) for sample in holding))
        rest = [sample for sample in holding if not best.suits(sample.features)]
        if len(rest) == len(holding):
            raise SystemExit(f"No feature explains {subject} in {holding[0].variant}.")
        yield best.when
        holding = rest


def _change_lines(condition: Condition, facts: dict[Subject, Any]) -> Iterator[str]:
    def of(field: str) -> dict[str, Any]:
        return {key: value for (own, key), value in facts.items() if own == field}

    lists = {"model_types": condition.model_types, "when": condition.when}
    yield from (_list(key, values) for key, values in lists.items() if values)
    flags = {"outside": condition.outside, "unties": of("unties")}
    yield from (f"{key} = true" for key, is_set in flags.items() if is_set)
    yield from (_list(field, list(of(field))) for field in _LISTS if of(field))
    for field, show in (("renames", json.dumps), ("splits", json.dumps), ("extras", _extra_text)):
        if of(field):
            yield f"[changes.{field}]"
            yield from (f"{json.dumps(key)} = {show(value)}" for key, value in of(field).items())


def _extra_text(extra: Extra) -> str:
    stated = {k: v for k, v in extra._asdict().items() if Extra._field_defaults.get(k) != v}
    return f"{{ {', '.join(f'{key} = {json.dumps(value)}' for key, value in stated.items())} }}"


def _list(key: str, values: Sequence[str]) -> str:
    if len(line := f"{key} = {json.dumps(list(values))}") <= _LINE:
        return line
    rows = ["   "]
    for item in (f" {json.dumps(value)}," for value in values):
        if len(rows[-1] + item) > _LINE:
            rows.append("   ")
        rows[-1] += item
    return "\n".join([f"{key} = [", *rows, "]"])
