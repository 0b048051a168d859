"""Google Cloud Storage's JSON API, with gcsfs's credentials and session.

gcsfs's own calls drop an error's status and `Retry-After`, retry in silence, ask about the bucket,
and cannot take an upload up again.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from fsspec.asyn import sync
from gcsfs.core import GCSFileSystem
from google.auth.exceptions import RefreshError

from reshard._storage.info import Info
from reshard._storage.remote.contract import (
    PIECE,
    Client,
    Fault,
    Take,
    bucket_and_key,
    configured,
    fault_of_answer,
    fault_of_exception,
    is_on,
    range_header,
)

_PROTOCOLS = ("gs", "gcs")
_ANONYMOUS = "anon"
_UNFINISHED = 308
_OCTETS = {"Content-Type": "application/octet-stream"}


class _Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Gcs(Client):
    advice = (
        "Check the name and the credentials (GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth "
        "application-default login`), which need storage.objects.list and .get on the prefix, and "
        "to write also .create and .delete. For a requester-pays bucket set "
        "FSSPEC_GS_REQUESTER_PAYS to the project that pays. A public one needs no credentials, and "
        "FSSPEC_GS_TOKEN=anon skips the search for them."
    )

    @staticmethod
    def prefers_anonymity() -> bool:
        return configured(*_PROTOCOLS).get("token") == _ANONYMOUS

    def __init__(self, is_anonymous: bool) -> None:
        settings = configured(*_PROTOCOLS)
        token, payer = settings.get("token"), settings.get("requester_pays")
        own = None if token == _ANONYMOUS else token
        self._system = system = GCSFileSystem(
            token=_ANONYMOUS if is_anonymous else own, skip_instance_cache=True
        )
        self._billing: dict[str, str] = {}
        if is_on(payer) and not is_anonymous:
            is_switch = str(payer).lower() in ("1", "true", "yes")
            self._billing["userProject"] = str(system.credentials.project if is_switch else payer)

    def info(self, url: str) -> Info:
        return _info(json.loads(self._request("GET", self._object(url)).body))

    def entries(self, url: str, is_deep: bool = False) -> Iterator[tuple[str, Info]]:
        bucket, key = bucket_and_key(url)
        prefix = key and f"{key}/"
        query = {"prefix": prefix} | ({} if is_deep else {"delimiter": "/"})
        while True:
            page = json.loads(self._request("GET", f"{self._system.base}b/{bucket}/o", query).body)
            for found in page.get("items", ()):
                yield found["name"][len(prefix) :], _info(found)
            for name in page.get("prefixes", ()):
                yield name[len(prefix) : -1], Info(True, 0)
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def read(self, url: str, start: int, stop: int, take: Take) -> None:
        headers = {"Range": range_header(start, stop)}
        self._request("GET", self._system.url(url), headers=headers, take=take)

    def put(self, url: str, content: bytes) -> None:
        self._upload(url, "media", _OCTETS, content)

    def remove(self, url: str) -> None:
        self._request("DELETE", self._object(url))

    def fault_of(self, cause: Exception) -> Fault:
        """Look through gcsfs's error to the reason why a token was not renewed."""
        reason = cause.__cause__ if isinstance(cause.__cause__, RefreshError) else cause
        fault = fault_of_exception(reason)
        if getattr(reason, "retryable", False):
            fault.is_passing, fault.is_denial = True, False
        return fault

    def begin_upload(self, url: str) -> str:
        """Return the address of a new resumable upload."""
        headers = {"Content-Type": "application/json"}
        return self._upload(url, "resumable", headers, b"{}").headers["Location"]

    def upload(self, address: str, start: int, part: memoryview, total: int | None) -> int | None:
        """Send a part, or only ask. Return how many bytes the upload has, or None if complete."""
        sent = f"{start}-{start + len(part) - 1}" if part else "*"
        headers = {**_OCTETS, "Content-Range": f"bytes {sent}/{'*' if total is None else total}"}
        answer = self._request("PUT", address, headers=headers, body=part)
        if answer.status != _UNFINISHED:
            return None
        last = answer.headers.get("Range", "").partition("-")[2]
        return int(last) + 1 if last else 0

    def cancel_upload(self, address: str) -> None:
        self._request("DELETE", address)

    def _object(self, url: str) -> str:
        bucket, key = bucket_and_key(url)
        return f"{self._system.base}b/{bucket}/o/{quote(key, safe='')}"

    def _upload(self, url: str, kind: str, headers: dict[str, str], body: bytes) -> _Answer:
        bucket, key = bucket_and_key(url)
        address = f"{self._system._location}/upload/storage/v1/b/{bucket}/o"
        return self._request("POST", address, {"uploadType": kind, "name": key}, headers, body)

    def _request(
        self,
        method: str,
        address: str,
        query: dict[str, str] | None = None,
        headers: dict[str, str] | None = None,
        body: bytes | memoryview | None = None,
        take: Take | None = None,
    ) -> _Answer:
        system, params = self._system, self._billing | (query or {})
        signed = system._get_headers(headers)

        async def exchange() -> _Answer:
            session = await system._set_session()
            options = {"headers": signed, "data": body, "timeout": system.requests_timeout}
            async with session.request(method, address, params=params, **options) as response:
                if take is not None and response.ok:
                    async for piece in response.content.iter_chunked(PIECE):
                        take(piece)
                content = await response.read()
                if response.status == 404:
                    raise FileNotFoundError(address)
                if not response.ok:
                    words = _message(content) or response.reason
                    fault = fault_of_answer(response.status, words, response.headers)
                    fault.is_denial |= "requester pays" in words.lower()  # Its status is 400.
                    raise fault
                return _Answer(response.status, response.headers, content)

        answer: _Answer = sync(system.loop, exchange)
        return answer


def _info(found: dict[str, Any]) -> Info:
    return Info(False, int(found["size"]), str(found.get("etag") or found["generation"]))


def _message(content: bytes) -> str:
    """Find the words in an error's body, which is JSON except for a download."""
    with suppress(LookupError, TypeError, ValueError):
        return str(json.loads(content)["error"]["message"])
    return "" if content.startswith(b"<") else content.decode(errors="replace")
