"""The whole table, against transformers."""

import pytest

from reshard._architectures.table import FOLDER
from tests.support.predictions import assert_predicted
from tools.architectures.__main__ import file_text, make_table, model_classes

UNCHANGED = {"MoshiForConditionalGeneration"}
"""Its config overwrites sizes in its parts' dicts. The table takes them as the file states them."""


def test_it_is_what_the_generator_makes():
    made = make_table()
    assert {path.stem for path in FOLDER.iterdir()} == made.keys()
    for name, entries in made.items():
        shipped = (FOLDER / f"{name}.jsonl").read_text().splitlines()
        differing = [line[:60] for line in set(shipped) ^ set(file_text(entries).splitlines())]
        assert not differing, "Run `make architectures`."


@pytest.mark.parametrize("quarter", range(4))
def test_it_holds_for_other_settings(quarter, subtests):
    built = 0
    for model_class in model_classes()[quarter::4]:
        with subtests.test(model_class.__name__):
            built += assert_predicted(model_class, 0 if model_class.__name__ in UNCHANGED else 6)
    assert built > 2000
