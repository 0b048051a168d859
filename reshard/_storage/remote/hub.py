"""The Hugging Face Hub.

It limits the requests that reach it, but not those to the servers where it sends large files from.
So it is asked once for each file's address there.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import responses
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import HfFileSystem, get_hf_file_metadata
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from reshard._storage.info import Info
from reshard._storage.remote.contract import (
    PIECE,
    Client,
    Fault,
    Take,
    fault_of_answer,
    fault_of_exception,
    range_header,
)

_TIMEOUT = 60
_STAMPS = ("blob_id", "mtime")


class Hub(Client):
    advice = (
        "Check the name and the credentials (HF_TOKEN, or `hf auth login`). A gated model needs "
        "its terms accepted on the Hub."
    )

    def __init__(self, is_anonymous: bool) -> None:
        self._system = HfFileSystem(skip_instance_cache=True)
        self._addresses: dict[tuple[str, str], str] = {}
        self._lock = threading.Lock()

    def info(self, url: str) -> Info:
        with _denials_shown():
            return _info(self._system.info(url))

    def entries(self, url: str, is_deep: bool = False) -> Iterator[tuple[str, Info]]:
        with _denials_shown():
            listed = self._system.ls(url, detail=True, refresh=True)
        for found in listed:
            if found["name"] != url.partition("://")[2]:  # A file lists as itself.
                yield found["name"].rpartition("/")[2], _info(found)

    def read(self, url: str, start: int, stop: int, take: Take) -> None:
        file = url, self.info(url).stamp
        with self._lock:
            is_new = file not in self._addresses
            if is_new:
                self._addresses[file] = self._locate(url)
            address = self._addresses[file]
        headers = {"Range": range_header(start, stop), "Accept-Encoding": "identity"}
        if urlsplit(address)[:2] == urlsplit(self._system.endpoint)[:2]:  # The scheme and host.
            headers |= build_hf_headers(token=self._system.token)
        response = _download(address, headers, take)
        if response.status_code < 400:
            return
        if is_new or response.status_code not in (400, 401, 403, 404, 410):
            hf_raise_for_status(response)
        with self._lock:  # The address has expired.
            if self._addresses.get(file) == address:
                del self._addresses[file]
        self.read(url, start, stop, take)

    def fault_of(self, cause: Exception) -> Fault:
        response = getattr(cause, "response", None)
        if response is None:
            return fault_of_exception(cause)
        headers = response.headers
        words = headers.get("X-Error-Message") or responses.get(response.status_code, "")
        fault = fault_of_answer(response.status_code, words, headers)
        reset = headers.get("RateLimit", "").rpartition("t=")[2]
        if fault.status == 429 and reset.isdecimal():
            fault.delay = fault.delay or int(reset)
        return fault

    def _locate(self, url: str) -> str:
        system = self._system
        address: str = system.url(url)
        if not system.info(url).get("lfs"):
            return address
        # This asks for no range, since the signature of the answer would hold for that alone.
        return str(get_hf_file_metadata(address, token=system.token, timeout=_TIMEOUT).location)


def _download(address: str, headers: dict[str, str], take: Take) -> Any:
    """Return the response. Before 1.0, which transformers 4 needs, the session is of requests."""
    session, options = get_session(), {"headers": headers, "timeout": _TIMEOUT}
    is_httpx = callable(session.stream)
    opened = (
        session.stream("GET", address, **options)
        if is_httpx
        else session.get(address, stream=True, **options)
    )
    with opened as response:
        if response.status_code < 400:
            for piece in response.iter_bytes() if is_httpx else response.iter_content(PIECE):
                take(piece)
        else:
            _ = response.read() if is_httpx else response.content  # For its error's message.
    return response


@contextmanager
def _denials_shown() -> Iterator[None]:
    """The client takes a private model for a missing one."""
    try:
        yield
    except FileNotFoundError as absence:
        response = getattr(absence.__cause__, "response", None)
        if response is not None and response.status_code == 401:
            raise fault_of_answer(401, "It does not exist, or is private", {}) from absence
        raise


def _info(found: dict[str, Any]) -> Info:
    if found["type"] == "directory":
        return Info(True, 0)
    return Info(False, found["size"], str(next(filter(None, map(found.get, _STAMPS)), "")))
