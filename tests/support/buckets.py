"""An S3 server on 127.0.0.1, and a proxy in front of it that counts, delays and fails."""

import http.client
import http.server
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.local_servers import LocalServer
from tests.support.processes import free_ports

KEY, SECRET = "dummy-key", "dummy-secret"
_CODES = {"403": "AccessDenied", "429": "TooMany", "500": "InternalError", "503": "SlowDown"}
_CODES["400"] = "InvalidRequest"
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


def client(port):
    import boto3

    return boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
    )


def weed():
    return shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix, "seaweedfs", "bin"))


@contextmanager
def server(folder):
    """Yields the port. The store has one bucket, named `bucket`."""
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    if weed():
        user = {"accessKey": KEY, "secretKey": SECRET}
        identity = {
            "name": "test",
            "credentials": [user],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        anyone = {"name": "anonymous", "actions": ["Read", "List"]}
        (folder / "users.json").write_text(json.dumps({"identities": [identity, anyone]}))
        command = [weed(), "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/users.json"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3.port.iceberg=0", "-master.raftHashicorp", "-master.electionTimeout=1s"]
        command += ["-volume.max=100", "-master.volumeSizeLimitMB=4096"]
        command += [f"-{part}.localSocket={folder}/{part[0]}" for part in ("filer", "s3")]
        command += [f"-{name}={port}" for name, port in ports.items()]
    else:
        warnings.warn("SeaweedFS is not installed, so moto stands in for it.", stacklevel=1)
        command = [sys.executable, "-m", "moto.server", "-H127.0.0.1", f"-p{ports['s3.port']}"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        deadline = time.monotonic() + 120
        while not _is_listening(ports["s3.port"]):
            assert process.poll() is None and time.monotonic() < deadline, (
                folder / "log"
            ).read_text()
            time.sleep(0.1)
        s3 = client(ports["s3.port"])
        s3.create_bucket(Bucket="bucket")
        s3.put_object(Bucket="bucket", Key="ready", Body=bytes(100_000))
        yield ports["s3.port"]
    finally:
        process.kill()
        process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    is_signed: bool = True
    pays: bool = False
    size: int = 0
    """That of the body."""


class HurriedClock(threading.local):
    """Stands in for `time` where reshard waits for a store. A sleep passes 200 times as fast."""

    skipped = 0

    def monotonic(self):
        return time.monotonic() + self.skipped

    def sleep(self, seconds):
        time.sleep(seconds / 200)
        self.skipped += seconds


class FastClock:
    """The same for a test whose server looks at the clock too. All its time passes faster."""

    def __init__(self, speed):
        self._speed = speed

    def monotonic(self):
        return time.monotonic() * self._speed

    def sleep(self, seconds):
        time.sleep(seconds / self._speed)


def policy(reads=(), writes=()):
    """A `fault` that allows what the manual lists, on `PREFIX/*`, and otherwise answers as AWS.

    Without the right to list a whole bucket, a key that is missing is denied too.
    """

    def fault(request):
        address = urlsplit(request.path)
        key = unquote(address.path).removeprefix("/bucket").removeprefix("/")
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        is_read = request.method in ("GET", "HEAD")
        if not key and request.method == "GET" and "list-type" in query:
            key = query.get("prefix", "")
        prefixes = (*reads, *writes) if is_read else writes
        is_allowed = key.startswith(tuple(f"{prefix}/" for prefix in prefixes))
        return "hidden" if is_allowed and request.is_signed else "403"

    return fault


class Proxy(LocalServer):
    """`fault` is given each request, and returns None, a status such as "503", or a word.

    The words are "reset", "short", "hidden", which turns a 404 into a 403, and "lost", after which
    the server has carried the request out, but the client never hears of it.
    """

    def __init__(self, upstream, delay=0, port=0):
        super().__init__(_Relay, port)
        self.upstream, self.delay = upstream, delay
        self.clear()
        self.start()

    def clear(self):
        self.requests, self.fault, self.retry_after = [], lambda request: None, None


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        try:
            super().handle()
        finally:
            self.upstream.close()

    def relay(self):
        facts = "Authorization" in self.headers, "x-amz-request-payer" in self.headers
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = Request(self.command, self.path, self.headers["Range"], *facts, len(body))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        time.sleep(self.server.delay)
        if fault == "reset":
            return self.reset()
        if fault in _CODES:
            return self.refuse(fault)
        del self.headers["Expect"]
        with suppress(OSError, http.client.RemoteDisconnected):  # It closes idle connections.
            response = None
            self.upstream.request(self.command, self.path, body, self.headers)
            response = self.upstream.getresponse()
        if response is None:
            self.upstream.close()
            self.upstream.request(self.command, self.path, body, self.headers)
            response = self.upstream.getresponse()
        if fault == "hidden" and response.status == 404:
            response.read()
            return self.refuse("403")
        fault = None if fault == "hidden" else fault
        headers = {
            k: v for k, v in response.getheaders() if k not in ("Transfer-Encoding", "Connection")
        }
        if fault is None and "Content-Length" in headers:
            return self.answer(response.status, headers, iter(lambda: response.read(1 << 20), b""))
        content = response.read()
        headers.setdefault("Content-Length", len(content))
        if fault == "lost":
            return self.reset()
        self.close_connection = fault == "short"
        return self.answer(
            response.status, headers, [content[: len(content) // (2 if fault else 1)]]
        )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def refuse(self, status):
        text = f"<Error><Code>{_CODES[status]}</Code><Message>No.</Message></Error>".encode()
        headers = {"Content-Length": len(text)}
        if self.server.retry_after:
            headers["Retry-After"] = self.server.retry_after
        self.answer(int(status), headers, [] if self.command == "HEAD" else [text])

    def answer(self, status, headers, pieces):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in pieces:
            self.wfile.write(piece)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True
