"""Running reshard and the real frameworks in other processes."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.support.corpus import TESTS

ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(TESTS.parent),
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on 127.0.0.1.
}

# A child's ru_maxrss starts at its parent's, which here has torch in it. VmHWM starts anew.
_WITH_PEAK = """
import re, sys
from reshard._cli import run
status = run(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def python(*arguments, check=True, timeout=900, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**ENVIRONMENT, **environment},
    )
    assert not (check and result.returncode), result.stdout[-2000:] + result.stderr[-6000:]
    return result


def peak_mib(*arguments, **environment):
    """The peak resident memory of one reshard command."""
    return int(python("-c", _WITH_PEAK, *arguments, **environment).stdout.split()[-1]) / 1024


def failure_and_peak_mib(*arguments):
    """What a reshard command that must fail says, and its peak resident memory."""
    result = python("-c", _WITH_PEAK, *arguments, check=False)
    assert result.returncode == 1
    return result.stderr, int(result.stdout.split()[-1]) / 1024


def apart(name):
    """The folder of the packages in tests/requirements/apart/<name>.txt."""
    folder = Path(sys.prefix) / "apart" / name
    assert folder.is_dir(), f"{folder} is missing: run make setup"
    return folder


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def free_port():
    return free_ports(1)[0]


def started(*arguments, **environment):
    """A reshard command that runs beside the test."""
    return subprocess.Popen(
        [sys.executable, "-m", "reshard", *map(str, arguments)],
        env={**ENVIRONMENT, **{name: str(value) for name, value in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def on_paddle_ranks(count, *arguments, **environment):
    endpoints = [f"127.0.0.1:{port}" for port in free_ports(count)]

    def run(rank):
        python(
            *arguments,
            PADDLE_DISTRI_BACKEND="gloo",
            PADDLE_TRAINERS_NUM=str(count),
            PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_CURRENT_ENDPOINT=endpoints[rank],
            **environment,
        )

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(run, range(count)))
