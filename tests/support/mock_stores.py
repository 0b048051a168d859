"""Small stand-ins on 127.0.0.1 for Google Cloud Storage's JSON API and for the Hugging Face Hub."""

import hashlib
import http.server
import json
import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.local_servers import LocalServer

TOKEN = "dummy-token"
_UNIT = 256 * 1024
_PAGE = 3


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    @property
    def is_signed(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"


class Answer(NamedTuple):
    status: int
    body: object = b""
    headers: dict = {}  # noqa: RUF012


class Mock(LocalServer):
    """`fault` is given each request, and returns None, an `Answer`, "short" or "lost"."""

    def __init__(self):
        super().__init__(_Handler)
        self.address = f"http://127.0.0.1:{self.port}"
        self.requests, self.fault, self.objects = [], lambda request: None, {}
        self.start()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        address, body = (
            urlsplit(self.path),
            self.rfile.read(int(self.headers["Content-Length"] or 0)),
        )
        query = dict(parse_qsl(address.query))
        request = Request(self.command, unquote(address.path), query, self.headers, body)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        status, body, headers = fault if isinstance(fault, Answer) else self.server.answer(request)
        self.close_connection = fault in ("short", "lost")
        if fault == "lost":
            return
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "short" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


def _ranged(request, content):
    first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
    return Answer(206, content[first : last + 1]) if first < len(content) else Answer(416)


def google_error(status, message, **headers):
    return Answer(status, {"error": {"code": status, "message": message}}, headers)


class Google(Mock):
    """Objects are named `BUCKET/KEY`. Anyone reads `public`, and `payers` is requester-pays.

    The credentials reach only the prefixes in `allowed`, and no bucket itself.
    """

    def __init__(self):
        super().__init__()
        self.allowed, self.uploads = [], []

    @property
    def environment(self):
        """With these, gcsfs reaches no other host."""
        return {
            "STORAGE_EMULATOR_HOST": self.address,
            "GCSFS_NO_TELEMETRY": "1",  # Its detector may probe the metadata server.
            "NO_GCE_CHECK": "true",  # So may the search for credentials.
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That class speaks gRPC to Google.
            "FETCH_RAW_TOKEN_EXPIRY": "false",  # It would ask Google about the token.
            "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
            "no_proxy": "127.0.0.1",
        }

    def answer(self, request):
        if request.path == "/token":
            return Answer(200, {"access_token": TOKEN, "expires_in": 3600})
        if request.path.startswith("/session/"):
            return self._go_on(request, self.uploads[int(request.path.rpartition("/")[2])])
        bucket, key = re.search(r"/v1/b/([^/]+)/o/?(.*)", request.path).groups()
        name = f"{bucket}/{key or request.query.get('name') or request.query.get('prefix', '')}"
        if refusal := self._refusal(request, name):
            return refusal
        if request.method == "POST":
            return self._upload(request, name)
        if not key:
            return self._list(request, name)
        if name not in self.objects:
            return google_error(404, "No such object")
        if request.method == "DELETE":
            del self.objects[name]
            return Answer(204)
        is_download = request.query.get("alt") == "media"
        return (
            _ranged(request, self.objects[name]) if is_download else Answer(200, self._about(name))
        )

    def _refusal(self, request, name):
        if name.startswith("payers/") and request.query.get("userProject") != "my-project":
            words = "Bucket is a requester pays bucket but no user project provided."
            return google_error(400, words)
        if not request.is_signed:
            is_open = name.startswith("public/") and request.method == "GET"
            return None if is_open else google_error(401, "Anonymous caller does not have access.")
        if not name.startswith(tuple(f"{prefix}/" for prefix in self.allowed)):
            return google_error(403, "me@example.com does not have storage.objects.list access.")
        return None

    def _about(self, name):
        content = self.objects[name]
        about = {"name": name.partition("/")[2], "size": str(len(content))}
        return about | {"etag": hashlib.md5(content[:1000]).hexdigest()}

    def _list(self, request, prefix):
        names = [name for name in list(self.objects) if name.startswith(prefix)]
        if "delimiter" in request.query:
            names = {prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in names}
        names = sorted(name for name in names if name > request.query.get("pageToken", ""))
        page = {"nextPageToken": names[_PAGE - 1]} if len(names) > _PAGE else {}
        for name in names[:_PAGE]:
            if name.endswith("/"):
                page.setdefault("prefixes", []).append(name.partition("/")[2])
            elif name in self.objects:
                page.setdefault("items", []).append(self._about(name))
        return Answer(200, page)

    def _upload(self, request, name):
        if request.query["uploadType"] == "media":
            self.objects[name] = request.body
            return Answer(200, self._about(name))
        self.uploads.append((name, bytearray()))
        return Answer(200, b"", {"Location": f"{self.address}/session/{len(self.uploads) - 1}"})

    def _go_on(self, request, upload):
        """Take a part. As Google may, this keeps only some of a large one."""
        name, held = upload
        if request.method == "DELETE":
            return Answer(499)
        sent, total = request.headers["Content-Range"].removeprefix("bytes ").split("/")
        if sent != "*":
            repeated = len(held) - int(sent.partition("-")[0])
            if repeated < 0 or (total == "*" and len(request.body) % _UNIT):
                return google_error(400, "Invalid request.")
            held += request.body[repeated : 20 * _UNIT]
        if total == str(len(held)):
            self.objects[name] = bytes(held)
            return Answer(200, self._about(name))
        return Answer(308, b"", {"Range": f"bytes=0-{len(held) - 1}"} if held else {})


class Cdn(Mock):
    """Serves the Hub's large files, at addresses that hold while `signature` stays."""

    signature = "1"

    def answer(self, request):
        if request.query["signature"] != self.signature or "Authorization" in request.headers:
            return Answer(403)
        return _ranged(request, self.objects[request.path[1:]])


class Hub(Mock):
    """Has the one private model `org/model`, whose safetensors files `cdn` serves."""

    def __init__(self, cdn):
        super().__init__()
        self.cdn, self.objects = cdn, cdn.objects

    def answer(self, request):
        if not request.is_signed or "/org/model" not in request.path:
            return Answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if request.path == "/api/models/org/model":
            return Answer(200, {"id": "org/model"})
        if request.path == "/api/models/org/model/tree/main":
            return Answer(200, list(map(self._about, self.objects)))
        name = request.path.removeprefix("/org/model/resolve/main/")
        if name not in self.objects:
            return Answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        if not name.endswith(".safetensors"):
            return _ranged(request, self.objects[name])
        address = f"{self.cdn.address}/{name}?signature={self.cdn.signature}"
        return Answer(302, b"", {"Location": address, "X-Linked-ETag": "0"})

    def _about(self, name):
        size = len(self.objects[name])
        about = {"type": "file", "path": name, "size": size, "oid": f"{size:040}"}
        is_large = name.endswith(".safetensors")
        return about | ({"lfs": {"oid": "0", "size": size, "pointerSize": 1}} if is_large else {})
