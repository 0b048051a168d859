"""The keys that a name table gives a model."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from reshard._core.errors import ConversionError, some_of
from reshard._models.matching import MatchedWeights
from reshard._models.name_maps import Match, NameMap
from reshard._models.name_tables import (
    Change,
    Extra,
    NameTable,
    all_changes,
    are_met,
    layer_prefix,
    model_features,
    name_tables,
    quantization_of,
    stem_in,
    table_type,
    with_stem,
)
from reshard._models.roles import ENDS, Role
from reshard._models.ties import has_head

IN_WORDS = {
    "biased": "attention biases",
    "down": "a dense layer",
    "score": "a score head",
    "wide_heads": "a head_dim other than hidden_size / num_attention_heads",
    "other_class": "another class in `architectures`",
}
"""The features for which a release may refuse a model, with the likeliest cause first."""


class Keys(NamedTuple):
    """What a server's state dict has."""

    names: dict[str, str]
    """Its name for each of a checkpoint's weights."""
    extras: dict[str, Extra]
    float32: set[str]
    """Those of its names that are float32 in any model."""
    copies: dict[str, str]
    """Further names, each with the one of `names` whose tensor it repeats."""


class ServedWeights:
    """A checkpoint's weights in a naming that has name tables, whichever of them it follows."""

    def __init__(self, weights: MatchedWeights, is_staged: bool = False) -> None:
        self.weights, self.model = weights, weights.name_map.model
        self.is_staged = is_staged
        """Whether the ends lie on different pipeline stages, and so share no storage."""
        self._usual_map = NameMap(self.model, weights.name_map.naming)

    @property
    def repeated_end(self) -> tuple[str, str] | None:
        """The name of a tied weight that a server would not save, and the name that it would."""
        if self.is_staged or not self.model.flag("tie_word_embeddings") or len(self._ends) < 2:
            return None
        return self._ends["embedding"], self._ends["head"]

    @property
    def tied_end(self) -> str | None:
        """The name of a tied weight that is stored once."""
        is_tied = self.model.flag("tie_word_embeddings")
        return next(iter(self._ends.values())) if is_tied and len(self._ends) == 1 else None

    @property
    def _predicts_tokens(self) -> bool:
        """Some releases keep a classifier's tied embedding under the name of the head."""
        return self.model.predicts_tokens is not False and has_head(self.weights)

    @cached_property
    def _ends(self) -> dict[str, str]:
        weights = ((n, m) for n, m in self.weights.matches.items() if m.parameter == "weight")
        return {match.module: name for name, match in weights if match.module in ENDS}

    @cached_property
    def usual(self) -> dict[str, Match]:
        """For each weight, the rule that gives it its usual name."""
        weights, found = self.weights, {}
        for name, match in weights.matches.items():
            role = match.roles()[0]
            if name == self.tied_end:
                role = Role("head" if self._predicts_tokens else "embedding")
            usual = self._usual_map.rule_for(role, weights.modules.get(role.layer, ()))
            is_renamed = usual and (match.layer is None or usual.rule.modules == match.rule.modules)
            found[name] = usual if usual and is_renamed else match
        return found

    def features(self, layer: int | None) -> set[str]:
        return model_features(self.model).union(self.weights.modules.get(layer, ()))

    @cached_property
    def all_features(self) -> set[str]:
        return model_features(self.model).union(*self.weights.modules.values())

    def packing_of(self, table: NameTable) -> NameMap:
        """Give a map that writes the usual names, but packs as the releases of a table do."""
        naming = self._usual_map.naming
        usual = self.model.family.rules[naming.name]
        changes = (c for c in table.changes_for(self.model) if c.suits(self.all_features))
        return NameMap(self.model, naming, first=[r for c in changes for r in c.repackings(usual)])

    def is_packed_for(self, table: NameTable) -> bool:
        name_map, modules = self.packing_of(table), self.weights.modules
        for match in self.weights.matches.values():
            wanted = name_map.rule_for(match.roles()[0], modules.get(match.layer, ()))
            if wanted and wanted.rule.packing != match.rule.packing:
                return False
        return True

    def keys(self, table: NameTable) -> Keys:
        keys, changes = Keys({}, {}, set(), {}), self._changes_by_layer(table)
        for name, match in self.usual.items():
            stem, own = stem_of(match), changes.get(match.layer, ())
            new = next((change.renames[stem] for change in own if stem in change.renames), stem)
            keys.names[name] = self._usual_map.name(match._replace(rule=with_stem(match.rule, new)))
            if match.parameter == "weight" and any(stem in change.float32 for change in own):
                keys.float32.add(keys.names[name])
        if any(change.unties for change in changes[None]):
            self._untie(keys)
        elif repeated := self.repeated_end:
            del keys.names[repeated[0]]
        for layer, own in changes.items():
            under = self.prefix_of(layer)
            keys.extras.update({under + n: e for change in own for n, e in change.extras.items()})
        return keys

    def prefix_of(self, layer: int | None) -> str:
        return layer_prefix(self.model.family.rules[self._usual_map.naming.name], layer)

    def _untie(self, keys: Keys) -> None:
        if len(self._ends) == 1 and self._predicts_tokens:
            [(module, name)] = self._ends.items()
            usual = {end: self.usual_name_of(end) for end in ENDS}
            keys.names[name] = usual.pop(module)
            keys.copies.update(dict.fromkeys(usual.values(), keys.names[name]))

    def usual_name_of(self, end: str) -> str:
        match = self._usual_map.rule_for(Role(end), ())
        assert match is not None
        return self._usual_map.name(match)

    def obstacle(self, table: NameTable) -> str | None:
        """Say why the releases of a table cannot load these weights under any names."""
        model, quantization = self.model, quantization_of(self.model)
        if table_type(model) not in table.model_types:
            return (
                f"reshard does not know its {model.family.title}. Pass --like its own files, or "
                "--to hf for a folder that its usual loader reads."
            )
        own = (r.when for r in table.refusals if r.model_type == table_type(model))
        refused = next((when for when in own if are_met(when, self.all_features)), ())
        if quantization and (quantization not in table.quantizations or quantization in refused):
            return (
                f"reshard does not know its keys for the {quantization} quantization in "
                f"{model.config.path}. Pass --dequantize, or --like files that it saved."
            )
        if refused:
            form = " and ".join(IN_WORDS.get(feature, feature) for feature in refused)
            return f"It cannot build a {model.family.title} with {form}."
        if homeless := self._homeless(table):
            return f"Its {model.family.title} has no place for {some_of(homeless)}."
        return self._gap

    def _homeless(self, table: NameTable) -> list[str]:
        changes = self._changes_by_layer(table)
        return self.weights.unknown + [
            name
            for name, match in self.usual.items()
            if any(short_name(match) in change.lacks for change in changes.get(match.layer, ()))
            or match.layer not in changes
        ]

    def tables_followed(self) -> list[str]:
        """Name the tables that give the model exactly the keys which it has."""
        own, followed = self.weights.shapes, []
        for name, table in name_tables().items():
            if self.obstacle(table) is None and self.is_packed_for(table):
                names, extras, _, copies = self.keys(table)
                is_named_so = not copies and all(old == new for old, new in names.items())
                rest = {key: shape for key, shape in own.items() if key not in names}
                if is_named_so and rest == {key: extra.shape for key, extra in extras.items()}:
                    followed.append(name)
        return followed

    def widened(self) -> list[str]:
        """Name the weights that a server has made float32, as far as the keys show it.

        Usual names may be the source's own dtypes, and transformers keeps vectors in float32.
        """
        usual_names = {self._usual_map.name(match) for match in self.usual.values()}
        if usual_names != self.weights.shapes.keys():
            return self.widenable()
        tables = (name_tables()[name] for name in self.tables_followed())
        names = self._in_float32(c for table in tables for c in table.changes_for(self.model))
        return [name for name in names if len(self.weights.shapes[name] or ()) > 1]

    def widenable(self) -> list[str]:
        """Name the weights that some release holds in float32."""
        return self._in_float32(all_changes(self.model))

    def _in_float32(self, changes: Iterable[Change]) -> list[str]:
        stems = {stem for change in changes for stem in change.float32}
        return [n for n, m in self.usual.items() if m.parameter == "weight" and stem_of(m) in stems]

    @cached_property
    def _gap(self) -> str | None:
        """Say what the model lacks, also if the user has left it out."""
        try:
            self.weights.as_written().require_whole_model()
        except ConversionError:
            return f"It needs every weight of the {self.model}, and the result lacks some."
        return None

    def _changes_by_layer(self, table: NameTable) -> dict[int | None, list[Change]]:
        changes = table.changes_for(self.model)

        def suiting(layer: int | None) -> Iterator[Change]:
            features = self.features(layer)
            return (c for c in changes if c.outside == (layer is None) and c.suits(features))

        return {layer: list(suiting(layer)) for layer in (None, *range(self.model.layers))}


def stem_of(match: Match) -> str:
    return stem_in(match.rule.pattern)


def short_name(match: Match) -> str:
    return stem_in(match.rule.name(match.parameter))
