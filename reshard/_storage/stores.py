"""Object stores, through fsspec. A job remembers their listings until it calls `forget`."""

import logging
import posixpath
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

from reshard._core.errors import StoreError, UsageError
from reshard._core.job_caches import job_cache
from reshard._storage.info import Info

T = TypeVar("T")

_URL = re.compile(r"([a-z][a-z0-9+]*)://")
_PACKAGES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", "hub")}
_SYNONYMS = {"s3a": "s3", "gcs": "gs"}
_ANY_SPELLING = re.compile(r"(?is)([a-z][a-z0-9+]*(?=://)|s3a?|gc?s|hf):/+(.*)")
"""A URL, also with only one slash, as pathlib leaves it."""
_S3_CONFIG = {"max_pool_connections": 64, "read_timeout": 60, "retries": {"total_max_attempts": 1}}
_STAMPS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime")
_LASTING_FAULTS = re.compile(r"Credentials|Auth|Gated|RepositoryNotFound|Validation|Profile|Token")
_ATTEMPTS, _FIRST_PAUSE = 7, 0.1


@job_cache(maxsize=1)
def _known() -> tuple[dict[str, dict[str, Info]], dict[str, Info | None]]:
    """Return the job's listings of folders, and what it knows of single objects."""
    return {}, {}


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def scheme(url: str) -> str:
    return url.partition("://")[0]


def canonical_url(path: str) -> str | None:
    """Spell a URL in one way, so that a source is known as such. None for a local path."""
    if (found := _ANY_SPELLING.fullmatch(path)) is None:
        return None
    name = found[1].lower()
    return check_url(f"{_SYNONYMS.get(name, name)}://{posixpath.normpath('/' + found[2])[1:]}")


def check_url(url: str) -> str:
    if re.match(r"[^/]*//[^/]*:[^@]*@", url):
        raise UsageError(
            f"A URL ({scheme(url)}://...) has credentials in it, which would end up in logs. Give "
            "them in the usual way, such as AWS_ACCESS_KEY_ID."
        )
    if scheme(url) not in _PACKAGES:
        raise UsageError(f"reshard knows s3://, gs:// and hf://, but not {scheme(url)}://.")
    package, extra = _PACKAGES[scheme(url)]
    if find_spec(package) is None:
        raise UsageError(f"{scheme(url)}:// needs {package}: pip install 'reshard[{extra}]'")
    return url


def silence_clients() -> None:
    """Stop the stores' packages logging each retried failure, in a process of reshard's own."""
    for package, _ in _PACKAGES.values():
        logging.getLogger(package).setLevel(logging.CRITICAL)


@cache
def _client(name: str) -> Any:
    """Return the file system of a scheme. Jobs share its connections, and it keeps no listing."""
    import fsspec

    check_url(f"{name}://")
    options = {"config_kwargs": _S3_CONFIG} if name == "s3" else {}
    system = fsspec.filesystem(name, skip_instance_cache=True, use_listings_cache=False, **options)
    if name == "s3":
        system.retries = 1  # `attempt` retries, for all stores alike.
    return system


def attempt(action: str, url: str, call: Callable[[Any], T]) -> T:
    """Call `call` with the file system, retrying. Only FileNotFoundError and `Error` get out."""
    for number in range(1, _ATTEMPTS + 1):
        try:
            return call(_client(scheme(url)))
        except (FileNotFoundError, UsageError):
            raise
        except Exception as cause:
            failure = f"Cannot {action} {url}: {_quoted(cause)}."
            if isinstance(cause, PermissionError) or _LASTING_FAULTS.search(type(cause).__name__):
                raise StoreError(f"{failure} Check the name and the credentials.") from cause
            if number == _ATTEMPTS:
                raise StoreError(f"{failure} It failed {number} times.") from cause
            jitter = random.SystemRandom().uniform(0.5, 1.5)  # The caller's seed stays untouched.
            time.sleep(_FIRST_PAUSE * 2 ** (number - 1) * jitter)
    raise AssertionError("unreachable")


def _quoted(cause: Exception) -> str:
    """Fit a client's own words into a sentence, without the signatures in a URL's query."""
    words = re.sub(r"\?\S+", "", str(cause).partition("\n")[0]) or type(cause).__name__
    return words.rstrip(".:")


def forget() -> None:
    for remembered in _known():
        remembered.clear()


def info(url: str) -> Info | None:
    listings, infos = _known()
    child = url
    while "/" in child.partition("://")[2]:
        folder, _, name = child.rpartition("/")
        known = listings.get(folder)
        if known is not None and (child == url or name not in known):
            return known.get(name)
        if infos.get(folder, True) is None:
            return None
        child = folder
    if url not in infos:
        try:
            infos[url] = _info(attempt("read", url, lambda system: system.info(url)))
        except FileNotFoundError:
            infos[url] = None
    return infos.get(url)


def listing(url: str) -> dict[str, Info]:
    listings, _ = _known()
    if (known := listings.get(url)) is None:
        known = listings[url] = fresh_listing(url)
    return known


def fresh_listing(url: str) -> dict[str, Info]:
    try:
        found = attempt("list", url, lambda system: system.ls(url, detail=True, refresh=True))
    except FileNotFoundError:
        return {}
    own = url.partition("://")[2]
    inside = (about for about in found if about["name"].rstrip("/") != own)
    return dict(
        sorted((about["name"].rstrip("/").rpartition("/")[2], _info(about)) for about in inside)
    )


def read(url: str, start: int, stop: int) -> bytes:
    """Read a range, which gives fewer bytes only if the object is shorter."""
    exact = {"cache_type": "none"} if scheme(url) == "hf" else {}

    def fetch(system: Any) -> bytes:
        content: bytes = system.cat_file(url, start=start, end=stop, **exact)
        if len(content) != stop - start and system.size(url) >= stop:
            raise ConnectionError(f"it sent {len(content):,} of {stop - start:,} bytes")
        return content

    return attempt("read", url, fetch)


def attempt_write(url: str, call: Callable[[Any], T]) -> T:
    try:
        return attempt("write", url, call)
    except FileNotFoundError as cause:
        raise StoreError(f"Cannot write {url}: its bucket or its upload does not exist.") from cause


def put(url: str, content: bytes) -> None:
    attempt_write(url, lambda system: system.pipe_file(url, content))


def remove(url: str) -> None:
    with suppress(FileNotFoundError):
        attempt("remove", url, lambda system: system.rm_file(url))


def remove_tree(url: str) -> None:
    with suppress(FileNotFoundError):
        for name in attempt("list", url, lambda system: system.find(url + "/")):
            remove(f"{scheme(url)}://{name}")


def _info(about: dict[str, Any]) -> Info:
    if about["type"] == "directory":
        return Info(True, 0)
    return Info(False, about["size"], str(next(filter(None, map(about.get, _STAMPS)), "")))
