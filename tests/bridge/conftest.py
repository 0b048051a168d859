import functools
import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.corpus import TESTS
from tests.support.processes import ENVIRONMENT
from tests.support.releases import bridge_path


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="record anew what Bridge saves")


class Bridge:
    """A process that has imported one release, and runs jobs."""

    def __init__(self, stack, log, release, stand_ins):
        search = ":".join(map(str, [*bridge_path(release), TESTS.parent]))
        command = [sys.executable, "-m", "tests.oracles.bridge_families", *stand_ins]
        # Compiling Megatron anew would take longer than a family's jobs.
        environment = ENVIRONMENT | {"PYTHONPATH": search, "PYTHONDONTWRITEBYTECODE": ""}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        written = stack.enter_context(log.open("w"))
        self.log = stack.enter_context(log.open())
        self.process = stack.enter_context(
            subprocess.Popen(command, env=environment, stderr=written, **pipes)
        )
        self._expect("ready")

    def run(self, **job):
        print(json.dumps(job, default=str), file=self.process.stdin, flush=True)
        self._expect("ok")

    def _expect(self, word):
        answer, printed = self.process.stdout.readline(), self.log.read()
        if not answer.startswith(word):
            _, start, failure = printed.rpartition("Traceback (most recent call last)")
            pytest.fail(f"{start}{failure[-6000:]}\n{answer}See {self.log.name}", pytrace=False)


@pytest.fixture(scope="session")
def bridges(tmp_path_factory):
    with ExitStack() as stack:

        @functools.cache
        def started(release, *stand_ins):
            log = tmp_path_factory.mktemp("bridge") / "log"
            return Bridge(stack, log, release, ("transformer_engine", *stand_ins))

        yield started
