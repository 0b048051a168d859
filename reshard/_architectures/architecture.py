"""One of transformers' model classes, with the weights that a config gives it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import cycle
from typing import Any, NamedTuple

from reshard._architectures.expressions import UNKNOWN, evaluate
from reshard._architectures.modules import Modules, Part, TooLarge, Weight
from reshard._architectures.settings import Settings, config_class_of
from reshard._architectures.table import entry
from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError
from reshard._core.facts import ModelConfig
from reshard._core.job_caches import job_cache

_NEVER = Regex(r"(?!)")
_TASK = Regex(r"(For[A-Z]\w*|LMHeadModel|Model)$")


class Tie(NamedTuple):
    """Names of one tensor."""

    names: tuple[str, ...]
    """In the order of the state dict. An optimizer knows the tensor by the first."""
    saved: str
    """The name that stays in a Hugging Face folder."""


class Architecture:
    def __init__(self, class_name: str, settings: Settings, config_path: str | None) -> None:
        self.class_name, self.settings, self._config_path = class_name, settings, config_path
        try:
            modules = Modules(class_name, settings)
        except TooLarge:
            raise ConversionError(f"The {self} would have millions of weights.") from None
        # Where the ties are unknown, a folder may lack any name.
        vague = tuple(part.prefix for part in modules.parts if _has_unknown_ties(part))
        self.weights: Mapping[str, Weight] = modules.weights | {
            name: weight._replace(shape=None, is_certain=False)
            for name, weight in modules.weights.items()
            if name.startswith(vague)
        }
        """By live name, in the order of the state dict."""
        self.parts, self._open = modules.parts, tuple(modules.open)

    def __str__(self) -> str:
        return f"{self.class_name} of {self._config_path or 'the derived config'}"

    @property
    def base_prefix(self) -> str:
        """The name of the model without its head, within the model."""
        return str(self.parts[0].declared["base"]) if self.parts else ""

    def is_open(self, name: str) -> bool:
        """Whether a name lies in a module whose weights the table does not list."""
        return name.startswith(self._open) or f"{name}." in self._open

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        """Give a weight's shape. Tying puts the saved name's tensor in the place of the others."""
        weight = self.weights.get(self.ties[name].saved if name in self.ties else name)
        return weight.shape if weight else None

    @cached_property
    def ties(self) -> dict[str, Tie]:
        """The tie of each name that has one."""
        # Within a part, a later tie of a name takes the place of an earlier one.
        pairs = [pair for part in self.parts for pair in dict(self._tied_in(part)).items()]
        aliases, found = {alias for alias, _ in pairs}, dict[str, Tie]()
        declared = _any_of(
            part.prefix + str(pattern)
            for part in self.parts
            for pattern in part.value("ties", dict)
        )
        order = {name: at for at, name in enumerate(self.weights)}
        for group in sorted(_groups([*pairs, *self._shared_by_code()]), key=min):
            saved = max(group, key=lambda n: (not declared.search(n), n not in aliases, n))
            found |= dict.fromkeys(group, Tie(tuple(sorted(group, key=order.__getitem__)), saved))
        return found

    @cached_property
    def ties_regardless(self) -> bool:
        """Whether no config unties them, so that transformers goes by the values in a folder."""
        untied = {**self.settings.stated, "tie_word_embeddings": False}
        is_forced = Settings(self.settings.class_name, untied).get("tie_word_embeddings") is True
        return is_forced and self.settings.of_text() is self.settings

    def _tied_in(self, part: Part) -> Iterator[tuple[str, str]]:
        """Pair each name that a part ties with the name that it takes its tensor from."""
        if not isinstance(part.settings, Settings):
            return
        if part.settings.get("tie_word_embeddings") is not True:
            return
        own = [
            name.removeprefix(part.prefix) for name in self.weights if name.startswith(part.prefix)
        ]
        for aliases, sources in (*_declared_ties(part, own), *_shared_blocks(part, own)):
            for alias, source in zip(aliases, cycle(sources)):
                yield part.prefix + alias, part.prefix + source

    def _shared_by_code(self) -> Iterator[tuple[str, str]]:
        firsts: dict[object, str] = {}
        for name, weight in self.weights.items():
            if weight.shared:
                yield name, firsts.setdefault(weight.shared, name)

    @cached_property
    def unsaved(self) -> set[str]:
        """The weights that a folder lacks, because the model computes them."""
        return {p.prefix + name for p in self._joined for name in p.value("unsaved", list)}

    def may_lack(self, name: str) -> bool:
        """Whether transformers makes this weight where a folder lacks it, or it has no elements."""
        if 0 in (self.shape(name) or ()):
            return True
        return name in self.unsaved or self._listed("may_lack").search(name) is not None

    def may_have(self, name: str) -> bool:
        """Whether transformers passes over a tensor of this name, and says nothing."""
        return self._listed("may_have").search(name) is not None

    def keeps_fp32(self, name: str, dtype_name: str) -> bool:
        """Whether a weight stays in float32 when transformers loads the model in 16 bits."""
        kinds = ("fp32", "fp32_beside_fp16") if dtype_name == "float16" else ("fp32",)
        name = self.ties[name].saved if name in self.ties else name
        is_made_so = name in self.weights and self.weights[name].is_fp32
        return is_made_so or any(self._listed(kind).search(name) for kind in kinds)

    def plan(self, kind: str) -> dict[str, Any]:
        """Give the "tp_plan", "ep_plan" or "pp_plan" of the whole model."""
        plan: dict[str, Any] = {}
        for part in self._joined:
            own, base = part.value(kind, dict), part.declared.get("is_base")
            if base and isinstance(part.settings, Settings):
                stated = part.settings.get(f"base_model_{kind}")
                own = own | (stated if isinstance(stated, dict) else {})
            if base and own and kind == "tp_plan" and base["has_embedding"]:
                own = {"embed_tokens": "embedding_rowwise", **own}
            plan |= {part.prefix + name: style for name, style in own.items()}
        return plan

    @cached_property
    def _joined(self) -> list[Part]:
        return [part for part in self.parts if part.is_joined]

    @cached_property
    def _lists(self) -> dict[str, Regex]:
        return {}

    def _listed(self, kind: str) -> Regex:
        if kind not in self._lists:
            patterns = [own for part in self._joined for own in part.value(kind, list)]
            if kind.startswith("fp32"):  # These are half globs.
                patterns = [own.replace("*", ".*") for own in patterns if isinstance(own, str)]
            self._lists[kind] = _any_of(patterns)
        return self._lists[kind]


def _any_of(patterns: Iterable[object]) -> Regex:
    known = [f"(?:{pattern})" for pattern in patterns if isinstance(pattern, str)]
    return Regex("|".join(known)) if known else _NEVER


def _has_unknown_ties(part: Part) -> bool:
    ties = evaluate(part.declared.get("ties"), part.scope)
    if not isinstance(part.settings, Settings):
        return bool(ties)
    is_tied = part.settings.get("tie_word_embeddings")
    return (ties is UNKNOWN and is_tied is True) or (bool(ties) and is_tied is UNKNOWN)


def _groups(pairs: Iterable[tuple[str, str]]) -> set[frozenset[str]]:
    """Join pairs that have a name in common."""
    groups: dict[str, frozenset[str]] = {}
    for pair in pairs:
        group = frozenset(pair).union(*(groups.get(name, ()) for name in pair))
        groups |= dict.fromkeys(group, group)
    return {group for group in groups.values() if len(group) > 1}


def _declared_ties(part: Part, names: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Expand a class's ties, which are whole names, or patterns for how names start."""
    for pair in part.value("ties", dict).items():
        aliases, sources = (
            [own] if own in names else sorted(filter(_any_of([own]).match, names)) for own in pair
        )
        if sources and len(aliases) % len(sources) == 0:
            yield aliases, sources


def _shared_blocks(part: Part, names: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Pair the weights of the few blocks that the layers of a part use in turn."""
    if not (declared := part.declared.get("shared_blocks")):
        return
    count, blocks = evaluate(declared["count"], part.scope), dict[str, list[str]]()
    for found in filter(None, map(re.compile(declared["block"]).match, names)):
        blocks.setdefault(found[0], []).append(found.string[found.end() :])
    starts = list(blocks)
    for at, start in enumerate(starts if type(count) is int and count > 0 else ()):
        first = starts[at % count]
        if first != start:
            yield [start + own for own in blocks[start]], [first + own for own in blocks[start]]


def classes_for(config: ModelConfig | None) -> list[str]:
    """List the classes that take a config. The first is the one that it names, if it names any."""
    name = config_class_of(config.values.get("model_type")) if config else None
    if config is None or name is None:
        return []
    declared = entry("configs", name)
    known = [*declared.get("auto", {}).values(), *declared["others"]]
    known = [own for own in dict.fromkeys(known) if entry("models", own)]
    stated = stated_class(config, known)
    return sorted(known, key=lambda own: own != stated)


def stated_class(config: ModelConfig, known: Iterable[str]) -> str | None:
    """Find the class that a config names or, if transformers has renamed that, the same task's."""
    named, known = config.values.get("architectures"), list(known)
    if not isinstance(named, list) or not named or not isinstance(named[0], str):
        return None
    if named[0] in known:
        return named[0]
    task = _TASK.search(named[0])
    alike = [own for own in known if task and task[0] != "Model" and own.endswith(task[0])]
    return alike[0] if len(alike) == 1 else None


def architecture_of(class_name: str, config: ModelConfig) -> Architecture:
    return _architecture(class_name, json.dumps(config.values, default=str), config.path)


@job_cache(maxsize=32)
def _architecture(class_name: str, text: str, path: str | None) -> Architecture:
    values = json.loads(text)
    settings = Settings(config_class_of(values["model_type"]) or "", values)
    wanted = entry("models", class_name)["config"]
    if wanted != settings.class_name:  # A language model also loads from a multimodal config.
        settings = next((own for own in settings.parts() if own.class_name == wanted), settings)
    return Architecture(class_name, settings, path)
