"""Which value each name means at each step, and which values are results. No shapes yet."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from reshard._rules.expansion import Step, Term, is_bare
from reshard._rules.operations import Verb


class Value:
    """What a name means from one write to the next."""

    __slots__ = ("ending", "is_needed", "is_result", "key", "maker", "readers")

    def __init__(self, key: str, maker: Link | None = None) -> None:
        self.key, self.maker = key, maker
        self.readers: list[Link] = []
        self.ending: Step | None = None
        """The step that removes or overwrites it."""
        self.is_result = False
        self.is_needed = False
        """Whether any of it reaches a result."""


class Link(NamedTuple):
    step: Step
    inputs: list[Value]
    outputs: list[Value]


class Flow(NamedTuple):
    links: list[Link]
    sources: dict[str, Value]
    """The source keys that steps read, remove or overwrite."""
    latest: dict[str, Value]
    idle: list[tuple[Term, Step]]
    """Removals of names that do not exist."""


def flow_of(
    steps: Iterable[Step],
    sources: Collection[str],
    destinations: Collection[str],
    on_unknown: Callable[[Term, Step, Flow], None],
) -> Flow:
    """If `on_unknown` returns, the name is taken for a source key that holds nothing."""
    flow = Flow([], {}, {}, [])
    latest = flow.latest

    def find(key: str) -> Value | None:
        if key not in latest and key in sources:
            latest[key] = flow.sources[key] = Value(key)
        return latest.get(key)

    def read(term: Term, step: Step) -> Value:
        if (value := find(term.key)) is None:
            on_unknown(term, step, flow)
            value = latest[term.key] = Value(term.key)
        return value

    for step in steps:
        if step.operation.verb is Verb.REMOVE:
            for term in (term for term in step.inputs if term.key):
                if (removed := find(term.key)) is None:
                    flow.idle.append((term, step))
                else:
                    removed.ending = step
            continue
        terms = () if step.operation.verb is Verb.ADD else step.inputs
        link = Link(step, [read(term, step) for term in terms], [])
        for value in link.inputs:
            value.readers.append(link)
        for key, _ in step.outputs:
            link.outputs.append(value := Value(key, link))
            if not key:
                value.ending = step
                continue
            if (old := find(key)) is not None:
                old.ending = old.ending or step
            latest[key] = value
        flow.links.append(link)
    _mark_results(flow, destinations)
    return flow


def _mark_results(flow: Flow, destinations: Collection[str]) -> None:
    for key, value in flow.latest.items():
        value.is_result = value.is_needed = value.ending is None and (
            not value.readers or key in destinations or _is_tied(value)
        )
    for link in reversed(flow.links):
        if any(value.is_needed for value in link.outputs):
            for value in link.inputs:
                value.is_needed = True


def _is_tied(value: Value) -> bool:
    """`e -> e`, then `e -> head`, is how real rule sets tie embeddings."""
    return (
        value.maker is not None
        and is_bare(value.maker.step)
        and all(len(link.inputs) == len(link.outputs) == 1 for link in value.readers)
    )
