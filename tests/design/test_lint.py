"""Each rule of `tools/lint.py` finds what it is for, and passes what it is not for."""

import ast
from pathlib import Path

import pytest

from tools import lint


def module(code, path="reshard/_pipeline/step.py"):
    return lint.Module(Path(path), ast.parse(code))


def catching(kind):
    return f"try: ...\nexcept {kind} as change: str(change).rstrip('.')"


def function_with(branches):
    return "def f(x):\n" + "    if x: pass\n" * (branches - 2) + "    return [y for y in x if y]"


@pytest.mark.parametrize(
    ("rule", "bad", "good"),
    [
        (lint.format_names, "kind == 'verl'", "Global('torch', 'Size')"),
        (lint.format_names, "x in ('a', 'megatron-legacy')", "'Pass --to dcp.'"),
        (lint.family_names, "def llama3_scaling(): ...", "def rope_scaling(): ..."),
        (lint.family_names, "x = 'Qwen3ForCausalLM'", "x = 'graphics'"),
        (lint.family_names, "x.is_DeepSeek", "x.is_deep"),
        (lint.message_matches, "'is missing' in str(error)", "name in problem.tensors"),
        (lint.message_matches, "problem.text.startswith(name)", "name.startswith('model.')"),
        (lint.message_matches, "re.search('x', message)", "f'{message} Try again.'"),
        (lint.message_matches, catching("CheckpointError"), catching("OSError")),
        (lint.branchy_functions, function_with(15), function_with(14)),
        (lint.repeated_by_condition, "['a'] * bool(x)", "['a'] * count"),
        (lint.repeated_by_condition, "'s' * (count != 1)", "(count - 1) * size"),
    ],
)
def test_a_rule(rule, bad, good):
    assert len(list(rule([module(bad)]))) == 1
    assert not list(rule([module(good)]))


def test_a_format_may_spell_its_own_name():
    own = module("'megatron-legacy', 'dcp'", "reshard/_formats/megatron/plan.py")
    assert [place[-5:] for place in lint.format_names([own])] == ["'dcp'"]


def test_an_import_for_typing_makes_a_cycle():
    one = module("if TYPE_CHECKING:\n    from reshard.b import B", "reshard/a.py")
    assert list(lint.import_cycles([one, module("from reshard import a", "reshard/b.py")]))
    assert not list(lint.import_cycles([one, module("import os", "reshard/b.py")]))
