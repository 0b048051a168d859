"""From bucket to bucket, with 30 ms added to each request."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

from bench.harness import OUT, Job, python, reshard

PLAIN_COPY = """
import os, sys, boto3, botocore.config
from concurrent.futures import ThreadPoolExecutor
s3 = boto3.client("s3", config=botocore.config.Config(max_pool_connections=64))
def copy(found):
    name = found["Key"].removeprefix("in/")
    s3.download_file("bucket", f"in/{name}", sys.argv[1] + name)
    s3.upload_file(sys.argv[1] + name, "bucket", f"out/{name}")
    os.remove(sys.argv[1] + name)
with ThreadPoolExecutor(8) as pool:
    list(pool.map(copy, s3.list_objects_v2(Bucket="bucket", Prefix="in/")["Contents"]))
"""


class Store:
    @contextmanager
    def serving(self, source):
        command = [sys.executable, "-m", "bench.bucket_server", source]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as self._server:
            os.environ.update(json.loads(self._server.stdout.readline()))
            self.requests, self._last = {}, None
            yield
            self._turn_to(None)

    def commands(self, source):
        commands = (
            reshard("merge", "s3://bucket/in", "s3://bucket/out"),
            python("boto3", PLAIN_COPY, OUT),
        )
        return [
            c._replace(prepare=lambda out, c=c: self._turn_to(c.label), rounds=3) for c in commands
        ]

    def _turn_to(self, label):
        print(file=self._server.stdin, flush=True)
        self.requests[self._last], self._last = int(self._server.stdout.readline()), label


def jobs(inputs):
    for what, source, ratio in (
        ("the DCP", inputs.dcp, 1.3),
        ("99,000 chunks", inputs.chunks, 1.5),
    ):
        store = Store()
        yield Job(
            f"bucket to bucket: {what}",
            lambda source=source: [source()],
            store.commands,
            most_ratio=ratio,
            remark=lambda runs, store=store: (
                f"reshard makes {store.requests['reshard']:,} requests"
            ),
            setting=store.serving,
        )
