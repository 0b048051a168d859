import json
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from reshard._cli import run

pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and checks its exit status."""

    def call(*arguments, status=0):
        capsys.readouterr()
        result = Result(run(list(map(str, arguments))), *capsys.readouterr())
        assert result.status == status, result.stdout + result.stderr
        assert "reshard itself failed" not in result.stderr
        return result

    return call
