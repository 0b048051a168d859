"""The AOA rule sets of PaddleFormers' model families, from the installed package.

Importing the package needs an older transformers and a dozen other libraries. The methods that
write the rules need none of them, so they are cut out of the source and run alone.
"""

import ast
import functools
import math
from types import SimpleNamespace
from typing import NamedTuple

from tests.support.processes import apart

_METHODS = ("_gen_aoa_config", "_gen_inv_aoa_config")


class RuleSets(NamedTuple):
    importing: list[str]
    """From Hugging Face's names to PaddleFormers'."""
    exporting: list[str] | None


class Settings(SimpleNamespace):
    """Stands for a PaddleFormers config."""

    def get(self, name, default=None):
        return getattr(self, name, default)


def rule_sets(family, config, **class_attributes):
    """`family` is a folder of paddleformers/transformers. The rules are for its causal LM.

    `config` holds the values of a config.json, and any switch that the family's rules ask for.
    """
    model = type(
        "Model",
        (),
        {"base_model_prefix": "model", "base_model_class": None, **class_attributes},
    )
    methods = _methods(family)
    return RuleSets(
        *(
            methods[name].__func__(model, _settings(config))["aoa_statements"]
            if name in methods
            else None
            for name in _METHODS
        )
    )


def _settings(values):
    return Settings(**{k: _settings(v) if isinstance(v, dict) else v for k, v in values.items()})


@functools.cache
def _methods(family):
    path = apart("paddleformers") / "paddleformers" / "transformers" / family / "modeling.py"
    classes = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef))
    found = {}
    for node in (node for owner in classes for node in owner.body):
        if isinstance(node, ast.FunctionDef) and node.name in _METHODS:
            found.setdefault(node.name, node)
    [postponed_annotations] = ast.parse("from __future__ import annotations").body
    module = ast.Module([postponed_annotations, *found.values()], [])
    scope = {"math": math, "reduce": functools.reduce, "gcd": math.gcd}
    exec(compile(module, path, "exec"), scope)
    return {name: scope[name] for name in found}
