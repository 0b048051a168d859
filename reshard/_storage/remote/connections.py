"""The clients of a store, with credentials and without, and which of them a bucket takes."""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from reshard._core.deferring import resolve
from reshard._core.errors import Error
from reshard._core.job_caches import job_cache
from reshard._storage.remote.contract import Client, Fault, bucket_and_key, fault_of_exception

T = TypeVar("T")


class Kind(NamedTuple):
    package: str
    extra: str
    client: str
    variables: tuple[str, ...]
    """How the names of the variables begin that its client reads when it is made."""


KINDS = {
    "s3": Kind("s3fs", "s3", "s3:S3", ("AWS_",)),
    "gs": Kind("gcsfs", "gcs", "gcs:Gcs", ("GOOGLE_", "STORAGE_EMULATOR_HOST")),
    "hf": Kind("huggingface_hub", "hub", "hub:Hub", ("HF_",)),
}
_LATEST: dict[tuple[str, int], tuple[object, "Connection"]] = {}
"""By scheme and process. A fork keeps its parent's, which would otherwise close their sockets."""
_SILENCED: set[str] = set()


class Connection:
    """The way to one store, which jobs share. A client is made when it is first needed."""

    def __init__(self, kind: type[Client]) -> None:
        self._kind, self._lock = kind, threading.Lock()
        self._prefers_anonymity = kind.prefers_anonymity()
        self._clients: dict[bool, Client] = {}
        self._was_anonymous: dict[str, bool] = {}
        """For each bucket, how it last served a request."""
        self.advice, self.was_reached = kind.advice, False

    def call(self, url: str, request: Callable[[Any], T], writes: bool, insists: bool) -> T:
        """Make a request, or raise a `Fault`. If it `insists`, one denial does not end it."""
        bucket, denials = bucket_and_key(url)[0], dict[bool, Fault]()
        for is_anonymous in self._ways(bucket, writes)[: 2 if insists else 1]:
            try:
                result = self._call(is_anonymous, request)
            except Fault as fault:
                if not fault.is_denial:
                    raise
                denials[is_anonymous] = fault
            else:
                self._was_anonymous[bucket] = is_anonymous
                return result
        raise denials.get(False, denials.get(True))  # type: ignore[misc]

    def _ways(self, bucket: str, writes: bool) -> list[bool]:
        """List in order whether to go without credentials.

        Those for one prefix do not even read a public bucket, and none write one's own.
        """
        last = self._was_anonymous.get(bucket)
        if self._prefers_anonymity:
            return [False, True] if last is False else [True, False]
        if self._prefers_anonymity is None or writes or last is False:
            return [False]
        return [True, False] if last else [False, True]

    def _call(self, is_anonymous: bool, request: Callable[[Any], T]) -> T:
        client = None
        try:
            with self._lock:
                if (client := self._clients.get(is_anonymous)) is None:
                    client = self._clients[is_anonymous] = self._kind(is_anonymous)
            result = request(client)
        except (Error, MemoryError):
            raise
        except FileNotFoundError:
            self.was_reached = True
            raise
        except Fault as fault:
            self.was_reached |= fault.has_reached
            raise
        except Exception as cause:
            described = client.fault_of(cause) if client else fault_of_exception(cause)
            self.was_reached |= described.has_reached
            if described.status == 404:
                raise FileNotFoundError from cause
            raise described from cause
        self.was_reached = True
        return result


def silence_clients() -> None:
    """Stop the stores' packages logging each retried failure, in a process of reshard's own."""
    _SILENCED.update(kind.package for kind in KINDS.values())


@job_cache(maxsize=len(KINDS))
def connection(scheme: str) -> Connection:
    """Give that of the last job, unless the settings have changed since, or this is a fork."""
    import logging

    from fsspec.config import conf

    kind = KINDS[scheme]
    variables = {name: os.environ[name] for name in os.environ if name.startswith(kind.variables)}
    key, settings = (scheme, os.getpid()), (variables, repr(conf))
    if key not in _LATEST or _LATEST[key][0] != settings:
        if kind.package in _SILENCED:
            logging.getLogger(kind.package).setLevel(logging.CRITICAL)
        _LATEST[key] = settings, Connection(resolve(f"{__package__}.{kind.client}"))
    return _LATEST[key][1]
