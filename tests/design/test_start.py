"""What a job imports, which is most of the time that a small one takes."""

import re
from pathlib import Path

import reshard
from reshard._core.deferring import resolve


def test_each_deferred_function_exists():
    sources = (path.read_text() for path in Path(reshard.__file__).parent.rglob("*.py"))
    paths = {path for text in sources for path in re.findall(r'\bdeferred\(\s*"(.+?)"', text)}
    assert len(paths) > 30
    assert all(callable(resolve(path)) for path in paths)
