"""Which value each name means at each step, and which values are results. No shapes yet."""

from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from typing import NamedTuple

from reshard._rules.expansion import Step, Term
from reshard._rules.operations import Verb


class Value:
    """What a name means from one write to the next."""

    __slots__ = ("ending", "is_needed", "is_result", "key", "maker", "readers")

    def __init__(self, key: str, maker: "Link | None" = None) -> None:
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

    @property
    def is_needed(self) -> bool:
        return any(value.is_needed for value in self.outputs)


class Flow(NamedTuple):
    links: list[Link]
    sources: dict[str, Value]
    """The source keys that steps read, remove or overwrite."""
    latest: dict[str, Value]
    idle: list[tuple[Term, Step]]
    """Removals of names that do not exist."""


def trace_flow(
    steps: Iterable[Step],
    sources: Collection[str],
    destinations: Collection[str],
    on_unknown: Callable[[Term, Step, Flow], None],
) -> Flow:
    """Link the steps. An unknown name that `on_unknown` lets pass is a key that holds nothing."""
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
            for term in filter(attrgetter("key"), step.inputs):
                if removed := find(term.key):
                    removed.ending = step
                else:
                    flow.idle.append((term, step))
            continue
        terms = () if step.operation.verb is Verb.ADD else step.inputs
        link = Link(step, [read(term, step) for term in terms], [])
        for value in link.inputs:
            value.readers.append(link)
        for key, _ in step.outputs:
            value = Value(key, link)
            link.outputs.append(value)
            if not key:
                value.ending = step
                continue
            if old := find(key):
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
        if link.is_needed:
            for value in link.inputs:
                value.is_needed = True


def _is_tied(value: Value) -> bool:
    """Whether it is the e of `e -> e`, then `e -> head`: how real rule sets tie embeddings."""
    return (
        value.maker is not None
        and value.maker.step.is_bare
        and all(len(link.inputs) == len(link.outputs) == 1 for link in value.readers)
    )
