"""What `import reshard` offers, and what it costs."""

import dataclasses
import inspect
import json
import pickle
import re

import pytest

import reshard
from tests.support.corpus import checkpoint, copy_of
from tests.support.processes import python


@pytest.mark.parametrize("name", reshard.__all__)
def test_its_docstring_explains_every_parameter_or_field(name):
    public = getattr(reshard, name)
    names = []
    if inspect.isfunction(public):
        names = list(inspect.signature(public).parameters)
    elif dataclasses.is_dataclass(public):
        names = [field.name for field in dataclasses.fields(public)]
    assert public.__doc__
    assert sorted(re.findall(r"^    (\w+): \S", inspect.getdoc(public), re.M)) == sorted(names)


def test_each_kind_of_error_can_be_caught_by_its_class(tmp_path):
    case = "dcp-fsdp2-adam-uneven"
    damaged = copy_of(case, tmp_path)
    (damaged / "__1_0.distcp").unlink()
    reshard.merge(checkpoint(case), tmp_path / "taken")
    for kind, source, options in [
        (reshard.CheckpointError, damaged, {}),
        (reshard.ConversionError, checkpoint(case), {"include": "nothing"}),
        (reshard.DestinationError, checkpoint(case), {}),
        (reshard.UsageError, checkpoint(case), {"state": "some"}),
    ]:
        with pytest.raises(kind) as caught:
            reshard.merge(source, tmp_path / "taken", **options)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), copy.args) == (type(caught.value), (str(caught.value),))


def test_importing_it_loads_no_format_and_no_library():
    program = """
import sys, reshard
heavy = ("numpy", "click", "fsspec", "reshard._formats", "reshard._pipeline", "reshard._storage")
assert not [name for name in sys.modules if name.startswith(heavy)]
"""
    python("-c", program)


def test_rules_given_as_an_iterator_are_read_once(tmp_path):
    source, rules = checkpoint("hf-safetensors"), ["lm_head.weight -> head"]
    reshard.merge(source, tmp_path, rules=rules)
    report = reshard.verify(source, tmp_path, rules=iter(rules), exclude="*.norm.*")
    assert report.ok
    assert "head" in report.digests


def test_a_report_that_the_first_release_pickled_loads():
    saved = b"creshard._api.results\nLoadReport\n)\x81(Vtensors\nI3\nVunused\n)db."
    report = pickle.loads(saved)
    assert (type(report), report.tensors, report.not_filled) == (reshard.LoadReport, 3, ())


def test_an_empty_list_of_rules_does_not_hide_a_missing_layer(tmp_path):
    source = copy_of("hf-safetensors", tmp_path)
    config = json.loads((source / "config.json").read_text())
    config["num_hidden_layers"] += 1
    (source / "config.json").write_text(json.dumps(config))
    warnings = reshard.verify(source, rules=[]).warnings
    assert any("A file or a pipeline stage may be missing" in warning for warning in warnings)
