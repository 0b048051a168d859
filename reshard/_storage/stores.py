"""Object stores. A job remembers their listings until it calls `forget`.

A job needs rights only to what the user named. If it is denied a look at anything else, it says so,
and finds nothing there.
"""

import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from reshard._core.deferring import Regex
from reshard._core.errors import StoreError, UsageError
from reshard._core.job_caches import job_cache, job_scope
from reshard._core.log import log_warning
from reshard._storage.info import Info
from reshard._storage.remote.connections import KINDS, connection
from reshard._storage.remote.contract import Client, Fault, Take, bucket_and_key
from reshard._storage.remote.outages import Denied, persist, require_no_outage, stop_waiting

T = TypeVar("T")

_URL = Regex(r"([a-z][a-z0-9+]*)://")
_SYNONYMS = {"s3a": "s3", "gcs": "gs"}
_ANY_SPELLING = Regex(r"(?is)([a-z][a-z0-9+]*(?=://)|s3a?|gc?s|hf):/+(.*)")
"""A URL, also with only one slash, as pathlib leaves it."""
_TOP = Regex(r"hf://[^/]+/[^/]+|[^/]+//[^/]*/?")
_FOLDER = Info(True, 0)
_PAST_THE_END = 416


class _Known:
    def __init__(self) -> None:
        self.listings: dict[str, dict[str, Info]] = {}
        self.infos: dict[str, Info | None] = {}
        self.named: set[str] = set()
        self.denials: dict[str, Denied] = {}
        """The folders that the job may not list."""
        self.unseen: dict[str, str] = {}
        """A warning for each folder in which it was denied a look that it can do without."""
        self.reports = True


class _Glance(threading.local):
    def __init__(self) -> None:
        self.listings: dict[str, dict[str, Info]] = {}


_GLANCE = _Glance()


@job_cache(maxsize=1)
def _known() -> _Known:
    return _Known()


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def scheme(url: str) -> str:
    return url.partition("://")[0]


def is_top(url: str) -> bool:
    """Whether it is a bucket or a Hub repository, above which lie only others."""
    return _TOP.fullmatch(url) is not None


def canonical_url(path: str) -> str | None:
    """Spell a URL in one way, so that a source is known as such. None for a local path."""
    if ":/" not in path or (found := _ANY_SPELLING.fullmatch(path)) is None:
        return None
    name = found[1].lower()
    return check_url(f"{_SYNONYMS.get(name, name)}://{posixpath.normpath('/' + found[2])[1:]}")


def check_url(url: str) -> str:
    if re.match(r"[^/]*//[^/]*:[^@]*@", url):
        raise UsageError(
            f"A URL ({scheme(url)}://...) has credentials in it, which would end up in logs. Give "
            "them in the usual way, such as AWS_ACCESS_KEY_ID."
        )
    if scheme(url) not in KINDS:
        raise UsageError(f"reshard knows s3://, gs:// and hf://, but not {scheme(url)}://.")
    package, extra, *_ = KINDS[scheme(url)]
    if find_spec(package) is None:
        raise UsageError(f"{scheme(url)}:// needs {package}: pip install 'reshard[{extra}]'")
    return url


def note_named(url: str) -> None:
    """Note that the user named `url`, so that a denial there, or below, ends the job."""
    _known().named.add(url)


def warnings() -> tuple[str, ...]:
    """List what this job has logged of the places that it may not look at."""
    return tuple(_known().unseen.values())


@contextmanager
def unreported() -> Iterator[None]:
    """Give no warning of the looks within this, which do not bear on the job's result."""
    known = _known()
    known.reports = False
    try:
        yield
    finally:
        known.reports = True


def _is_needed(url: str) -> bool:
    named = _known().named
    return not named or any(f"{url}/".startswith(own.rstrip("/") + "/") for own in tuple(named))


def _do_without(folder: str, sought: str) -> None:
    unseen = _known().unseen
    if _known().reports and not any(
        f"{folder}/".startswith(f"{above}/") for above in tuple(unseen)
    ):
        is_config = sought.endswith("/config.json")  # A job that has one seeks no other.
        unseen[folder] = (
            f"The credentials do not allow a look {sought}, so this goes on as if nothing lay in "
            f"{folder} but what was named. Any config, tokenizer or trainer's state there is left "
            "out."
        ) + (" Pass a copy of that config with --config." if is_config else "")
        log_warning(unseen[folder])


def attempt(action: str, url: str, call: Callable[[Any], T]) -> T:
    """Call `call` with the store's client, retrying. Only FileNotFoundError and `Error` get out."""
    store, writes = connection(scheme(url)), action not in ("read", "list")
    request = partial(store.call, url, call, writes, writes or _is_needed(url))
    return persist(f"{action} {url}", store, request, is_look=not writes)


def forget() -> None:
    known = _known()
    known.listings.clear()
    known.infos.clear()
    known.listings.update(_GLANCE.listings)


@contextmanager
def at_a_glance(folders: Iterable[str]) -> Iterator[None]:
    """List the URLs among `folders` side by side. Within this, the thread lists them no more.

    So the code within must neither wait for another's files nor write its own there.
    """
    listings: dict[str, dict[str, Info]] = {}

    def look(url: str) -> None:
        with suppress(StoreError):  # Whoever needs the listing asks again, and reports it.
            listings[url] = _listed(url)

    if urls := set(filter(is_url, folders)):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor() as pool:
            try:
                for done in [pool.submit(copy_context().run, look, url) for url in urls]:
                    done.result()
            except KeyboardInterrupt:
                stop_waiting()
                raise
    _GLANCE.listings = listings
    try:
        yield
    finally:
        _GLANCE.listings = {}


@job_scope()
def info(url: str) -> Info | None:
    require_no_outage()
    known, child = _known(), url
    if known.listings.get(url):
        return _FOLDER
    while "/" in child.partition("://")[2]:
        folder, _, name = child.rpartition("/")
        listed = known.listings.get(folder)
        if listed is not None and (child == url or name not in listed):
            return listed.get(name)
        child = folder
    if url not in known.infos:
        known.infos[url] = _look_at(url)
    return known.infos.get(url)


def _look_at(url: str) -> Info | None:
    if not bucket_and_key(url)[1]:
        return _FOLDER if listing(url) or _has_bucket(url) else None
    is_named = url in _known().named
    if is_named and _listing_if_allowed(url):
        return _FOLDER
    try:
        found: Info = attempt("read", url, lambda client: client.info(url))
    except FileNotFoundError:
        return _FOLDER if listing(url) else None
    except Denied as denial:
        return _look_by_listing(url, is_named, denial)
    return found


def _look_by_listing(url: str, is_named: bool, denial: Denied) -> Info | None:
    """Find out about a key that was denied, as S3 does a missing one unless all may be listed."""
    folder, _, name = url.rpartition("/")
    if not is_named and (beside := _listing_if_allowed(folder)) is not None:
        return beside.get(name)
    if not _is_needed(url):
        _do_without(folder, f"at {url}")
        return None
    if (inside := _listing_if_allowed(url)) is None:
        raise _known().denials[url] if is_named else denial  # A listing's answer gives a reason.
    return _FOLDER if inside else None


def _has_bucket(url: str) -> bool:
    try:
        _entries(url)
    except FileNotFoundError:
        return False
    return True


def _listing_if_allowed(url: str) -> dict[str, Info] | None:
    known = _known()
    if (found := known.listings.get(url)) is None and url not in known.denials:
        try:
            found = known.listings[url] = _listed(url)
        except Denied as denial:
            known.denials[url] = denial
    return found


@job_scope()
def listing(url: str) -> dict[str, Info]:
    require_no_outage()
    known = _known()
    if (found := _listing_if_allowed(url)) is not None:
        return found
    if _is_needed(url):
        raise known.denials[url]
    _do_without(url, f"into {url}")
    inside = (own.rpartition("/") for own in sorted(known.named))
    return {name: at for above, _, name in inside if above == url and (at := info(f"{url}/{name}"))}


def fresh_listing(url: str) -> dict[str, Info]:
    try:
        return _listed(url)
    except Denied:
        if _is_needed(url):
            raise
        return listing(url)


def _listed(url: str) -> dict[str, Info]:
    if url in _GLANCE.listings:
        return _GLANCE.listings[url]
    try:
        # An object whose name ends in a slash only marks its folder.
        return dict(sorted(entry for entry in _entries(url) if entry[0]))
    except FileNotFoundError:
        return {}


def _entries(url: str, is_deep: bool = False) -> list[tuple[str, Info]]:
    return attempt("list", url, lambda client: list(client.entries(url, is_deep)))


def read_into(url: str, start: int, buffer: memoryview) -> int:
    """Fill `buffer`, and return the count of bytes, which is less only if the object is shorter."""
    require_no_outage()

    def fetch(client: Client) -> int:
        filled = 0

        def take(piece: bytes) -> None:
            nonlocal filled
            if filled + len(piece) > len(buffer):
                raise Fault("the server sends more than the range that is asked for", False)
            buffer[filled : filled + len(piece)] = piece
            filled += len(piece)

        _read(client, url, start, start + len(buffer), take)
        if filled < len(buffer) and client.info(url).size > start + filled:
            raise Fault(f"it sent {filled:,} of {len(buffer):,} bytes", True)
        return filled

    return attempt("read", url, fetch) if buffer else 0


def start_of(url: str, size: int) -> bytes:
    """Read the first `size` bytes, or all if there are fewer."""

    def fetch(client: Client) -> bytes:
        pieces: list[bytes] = []
        _read(client, url, 0, size, pieces.append)
        return b"".join(pieces)[:size]

    return attempt("read", url, fetch)


def _read(client: Client, url: str, start: int, stop: int, take: Take) -> None:
    try:
        client.read(url, start, stop, take)
    except Exception as cause:
        if (cause if isinstance(cause, Fault) else client.fault_of(cause)).status != _PAST_THE_END:
            raise


def attempt_write(url: str, call: Callable[[Any], T]) -> T:
    try:
        return attempt("write", url, call)
    except FileNotFoundError as cause:
        raise StoreError(f"Cannot write {url}: its bucket or its upload does not exist.") from cause


def put(url: str, content: bytes) -> None:
    attempt_write(url, lambda client: client.put(url, content))


def remove(url: str) -> None:
    with suppress(FileNotFoundError):
        attempt("remove", url, lambda client: client.remove(url))
    folder, _, name = url.rpartition("/")
    _GLANCE.listings.get(folder, {}).pop(name, None)


def remove_tree(url: str) -> None:
    with suppress(FileNotFoundError):
        seen = _GLANCE.listings.get(url)
        is_flat = seen is not None and not any(found.is_folder for found in seen.values())
        for name in list(seen or ()) if is_flat else dict(_entries(url, is_deep=True)):
            remove(f"{url}/{name}")
