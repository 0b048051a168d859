"""What a store's client does, and the form that its failures take."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from reshard._core.deferring import Regex
from reshard._storage.info import Info

Take = Callable[[bytes], None]
"""Takes the next piece of an answer's body."""

PIECE = 1 << 20
"""The most that is asked of a connection at once."""
_PASSING_STATUSES = {408, 429, *range(500, 600)} - {501}
_OF_THE_NETWORK = Regex(r"Connect|Timeout|Transport")
_OF_CONNECTING = Regex(r"Connector|ConnectError|Connect(ion)?Timeout|Refused|gaierror|SSL")
_OF_CREDENTIALS = Regex(r"Credential|Auth|Token")
_OF_THE_SETUP = Regex(
    r"Credential|Auth|Token|Validation|Profile|Config|Region|Offline|(Value|Type)Error"
)


class Fault(Exception):
    """A failed request, whichever client made it."""

    def __init__(
        self, words: str, is_passing: bool, status: int | None = None, delay: float = 0
    ) -> None:
        # A URL's query may hold a signature.
        super().__init__(" ".join(re.sub(r"\?\S+", "", words).split())[:500].rstrip(".:"))
        self.is_passing, self.status, self.delay = is_passing, status, delay
        self.is_denial, self.has_reached = status in (401, 403), status is not None
        self.is_misaddressed = False
        """Whether the host's name is unknown, or it failed to prove that name."""


def fault_of_answer(status: int, words: str, headers: Mapping[str, str]) -> Fault:
    is_passing = status in _PASSING_STATUSES
    return Fault(f"{status} {words}", is_passing, status, _delay(headers.get("retry-after", "")))


def fault_of_exception(cause: Exception) -> Fault:
    """Describe a failure with no answer. The clients' errors share no base, so names must do."""
    kinds = _kinds_of(cause)
    is_passing = bool(_OF_THE_NETWORK.search(kinds) or not _OF_THE_SETUP.search(kinds))
    fault = Fault(str(cause) or str(cause.__cause__ or "") or type(cause).__name__, is_passing)
    fault.is_denial = not is_passing and bool(_OF_CREDENTIALS.search(kinds))
    fault.has_reached = is_passing and not _is_of_connecting(cause)
    fault.is_misaddressed = _is_of_the_address(cause)
    return fault


def _kinds_of(cause: BaseException) -> str:
    return " ".join(kind.__name__ for kind in type(cause).__mro__)


def _is_of_connecting(cause: BaseException | None) -> bool:
    """Whether no connection was made. botocore says so of a broken one too, but not its context."""
    if cause is None:
        return False
    return bool(_OF_CONNECTING.search(_kinds_of(cause))) or _is_of_connecting(cause.__context__)


def _is_of_the_address(cause: BaseException | None) -> bool:
    import socket
    import ssl

    if cause is None:
        return False
    if isinstance(cause, socket.gaierror):
        return cause.errno != socket.EAI_AGAIN  # That is a name server which does not answer.
    return isinstance(cause, ssl.SSLCertVerificationError) or _is_of_the_address(cause.__context__)


def _delay(retry_after: str) -> float:
    """Read `Retry-After`, which is a number of seconds or a date."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0


class Client:
    """Makes each request once. What is not there is a FileNotFoundError."""

    advice = ""
    """What a user can do when a request is denied."""

    @staticmethod
    def prefers_anonymity() -> bool | None:
        """Whether fsspec's configuration asks for no credentials. None if there is no choice."""
        return None

    def __init__(self, is_anonymous: bool) -> None:
        raise NotImplementedError

    def info(self, url: str) -> Info:
        """Describe one object, with no listing."""
        raise NotImplementedError

    def entries(self, url: str, is_deep: bool = False) -> Iterable[tuple[str, Info]]:
        """List what lies below `url/`, by paths from there. It asks for no other prefix."""
        raise NotImplementedError

    def read(self, url: str, start: int, stop: int, take: Take) -> None:
        raise NotImplementedError

    def put(self, url: str, content: bytes) -> None:
        raise NotImplementedError

    def remove(self, url: str) -> None:
        raise NotImplementedError

    def fault_of(self, cause: Exception) -> Fault:
        return fault_of_exception(cause)


def bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def range_header(start: int, stop: int) -> str:
    return f"bytes={start}-{stop - 1}"


def configured(*protocols: str) -> dict[str, Any]:
    """Return what the FSSPEC_* variables and fsspec's files say of a store."""
    from fsspec.config import conf

    return {key: value for name in protocols for key, value in conf.get(name, {}).items()}


def is_on(setting: object) -> bool:
    """Read a switch. fsspec leaves `False` from the environment a string, which is true."""
    return str(setting).lower() not in ("", "0", "false", "no", "none")
