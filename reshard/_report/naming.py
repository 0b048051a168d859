"""Naming many tensors in a few lines."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile

from reshard._report.folding import fold_names

_MOST_PATTERNS = 20
_MOST_FOLDED = 10_000
_WIDTH = 100


def named_by_reason(verb: str, reasons: Mapping[str, str]) -> list[str]:
    """Write for each reason a line with the count, and then the names."""
    from textwrap import wrap

    lines = []
    for reason, own in _group(reasons, reasons.__getitem__).items():
        lines.append(f"{verb} {len(own):,}: {reason}")
        lines += wrap(
            ", ".join(_patterns(own)),
            _WIDTH,
            initial_indent="  ",
            subsequent_indent="  ",
            expand_tabs=False,
            replace_whitespace=False,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines


def _patterns(names: Sequence[str]) -> list[str]:
    """Cover every name with patterns. Past a few, names that start or end alike share a `*`."""
    exact = fold_names(names) if len(names) <= _MOST_FOLDED else list(names)
    if len(exact) <= _MOST_PATTERNS:
        return exact
    groups = _group(names, lambda name: name.rpartition(".")[2])
    if len(groups) > _MOST_PATTERNS // 2 or groups.keys() & {"weight", "bias"}:
        groups = _group(names, lambda name: name.partition(".")[0])
    starred = [_star(group) for group in groups.values()]
    return starred if len(starred) < len(exact) else exact


def _group(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def _star(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    start = _common_start(name.split(".") for name in names)
    end = _common_start(name.split(".")[len(start) :][::-1] for name in names)
    return ".".join([*start, "*", *reversed(end)])


def _common_start(paths: Iterable[list[str]]) -> list[str]:
    columns = zip(*paths, strict=False)
    return [steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, columns)]
