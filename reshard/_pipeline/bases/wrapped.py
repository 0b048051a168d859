"""The base as peft wrapped it, under the adapter's spelling, and the way back to its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from reshard._architectures import operations
from reshard._architectures.conversions import SAVE, Rule, Rules
from reshard._architectures.places import Place
from reshard._architectures.reading import Packing, Reading
from reshard._architectures.table import Json
from reshard._core import ops
from reshard._core.errors import ConversionError, blaming
from reshard._core.graph import Node
from reshard._core.grouping import group_by
from reshard._edits.adapters.base_models import BaseModel
from reshard._pipeline.bases.matching import Base
from reshard._pipeline.bases.spelled_models import SpelledModel


class _Repacking(NamedTuple):
    """Stored weights that the adapter has in another packing, such as experts that it has fused."""

    stored: tuple[tuple[str, ...], ...]
    tensors: operations.Lanes
    """In the adapter's packing."""
    names: Mapping[str, tuple[int, int]]
    """The lane and the number of those that it names."""
    way_back: Json


class Wrapped:
    def __init__(self, base: Base, places: Mapping[str, Place]) -> None:
        self._base, self._entries = base, base.checkpoint.entries
        self._live: dict[str, str] = {}
        """The live name of each whole weight. The adapter's spelling of a name goes first."""
        self._pieces: dict[str, str] = {}
        self._repackings: list[_Repacking] = []
        for live, names in group_by(places, lambda name: self._group(places[name])).items():
            self._take(live, {name: places[name] for name in names})
        spelled = set(self._live.values())
        self._live |= {n: n for n in base.stored if n not in spelled and n not in places}
        self._places, self._whole = places, self._stored_whole()
        self.tensors = {name: self._entries[own].tensor for name, own in self._whole.items()}
        for own in self._repackings:
            self.tensors |= {n: own.tensors[lane][at] for n, (lane, at) in own.names.items()}

    def _stored_whole(self) -> dict[str, str]:
        stored = self._base.stored
        return {n: stored[live] for n, live in self._live.items() if live in stored} | self._pieces

    def stored_names(self) -> Iterator[tuple[str, Sequence[str]]]:
        """Yield each name with those of the stored weights that it stands for."""
        yield from ((name, [own]) for name, own in self._whole.items())
        for repacking in self._repackings:
            yield from ((name, list(chain(*repacking.stored))) for name in repacking.names)

    def describe(self, names: Collection[str]) -> BaseModel:
        config, reading = self._base.checkpoint.config, self._base.reading
        if config is None or reading is None:
            return BaseModel(config, names)
        live = {name: own.live[0] for name, own in self._places.items() if _is_whole(own)}
        return SpelledModel(reading.architecture, config, live, names)

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The tied names that the base does not store, each with the one that it does."""
        base = self._base
        own = {
            name: self._whole[name]
            for name in self._whole
            if self._live.get(name) not in base.aliases
        }
        holders = {stored: name for name, stored in own.items()}
        return {name: holders[stored] for name, stored in self._whole.items() if name not in own}

    def unwrap(self, results: Mapping[str, Node]) -> Iterator[tuple[str, Node, list[str]]]:
        """Yield results as the base stores them, each with the names that it is made of."""
        repacked = {name for repacking in self._repackings for name in repacking.names}
        for name in (name for name in results if name not in repacked):
            is_stored = name in self._whole and name not in self.aliases
            yield self._whole[name] if is_stored else self._new_name(name), results[name], [name]
        for repacking in self._repackings:
            if changed := [name for name in repacking.names if name in results]:
                tensors = self._packed_back(repacking, {name: results[name] for name in changed})
                yield from ((name, tensor, changed) for name, tensor in tensors.items())

    @property
    def _reading(self) -> Reading:
        assert self._base.reading is not None  # Only the table knows packings.
        return self._base.reading

    def _packing(self, live: str) -> Packing | None:
        packing = self._base.reading.live.get(live) if self._base.reading else None
        return packing if packing and packing.rule else None

    def _group(self, place: Place) -> tuple[str, ...]:
        packing = self._packing(place.live[0])
        return packing.live if packing else place.live

    def _take(self, live: tuple[str, ...], places: Mapping[str, Place]) -> None:
        rules = [None if _is_whole(place) else place.rule for place in places.values()]
        packing, rule = self._packing(live[0]), rules[0]
        if len(set(rules)) > 1 or (packing is None and rule is None and len(places) > 1):
            one, other = list(places)[:2]
            raise ConversionError(f"The adapter has {live[0]} twice: as {one} and as {other}.")
        if packing is None:
            if rule is None:
                self._live |= dict.fromkeys(places, live[0])
            else:
                self._repackings.append(self._split(live, rule, places))
        elif rule is None:
            self._repackings.append(self._fused(packing, places))
        else:
            self._pieces |= {n: packing.stored[p.lane][p.number or 0] for n, p in places.items()}

    def _fused(self, packing: Packing, places: Mapping[str, Place]) -> _Repacking:
        assert packing.rule is not None
        tensors = self._run(packing.rule.steps, packing.stored, self._reading.context(packing))
        names = {name: (packing.live.index(own.live[0]), 0) for name, own in places.items()}
        return _Repacking(packing.stored, tensors, names, packing.rule.saving_steps)

    def _split(self, live: tuple[str, ...], rule: Rule, places: Mapping[str, Place]) -> _Repacking:
        stored = tuple((self._base.stored[name],) for name in live)
        context = operations.Context(
            self._reading.architecture.settings, [None] * len(rule.patterns)
        )
        names = {name: (own.lane, own.number or 0) for name, own in places.items()}
        return _Repacking(stored, self._run(rule.saving_steps, stored, context), names, rule.steps)

    def _run(
        self, steps: Json, stored: tuple[tuple[str, ...], ...], context: operations.Context
    ) -> operations.Lanes:
        with blaming(stored[0][0]):
            lanes = [[self._entries[name].tensor for name in lane] for lane in stored]
            return operations.run(steps, lanes, context)

    def _packed_back(self, repacking: _Repacking, results: Mapping[str, Node]) -> dict[str, Node]:
        dtype = next(iter(results.values())).dtype
        lanes = [[ops.cast(tensor, dtype) for tensor in lane] for lane in repacking.tensors]
        for name, tensor in results.items():
            lane, number = repacking.names[name]
            lanes[lane][number] = tensor
        shapes = [self._entries[own[0]].tensor.shape if own else None for own in repacking.stored]
        context = operations.Context(self._reading.architecture.settings, shapes)
        with blaming(repacking.stored[0][0]):
            lanes = operations.run(repacking.way_back, lanes, context)
        pairs = zip(repacking.stored, lanes, strict=False)
        return {name: own for names, lane in pairs for name, own in zip(names, lane, strict=False)}

    def _new_name(self, name: str) -> str:
        """Spell a weight that the base lacks, such as a head, as the base spells the others."""
        live, reading = self._live.get(name, name), self._base.reading
        if reading is None:
            return live
        saved = live if reading.is_live else Rules(reading.architecture, SAVE).renamed([live])[live]
        return reading.prefix + saved


def _is_whole(place: Place) -> bool:
    return place.rule is None or place.rule.goes_by_shape
