"""The releases that --for names."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from reshard._core.errors import UsageError, suggestion

if TYPE_CHECKING:
    from packaging.version import Version

    from reshard._consumers.profiles import Consumer, Profile

_OTHER_NAMES = {"paddlepaddle-gpu": "paddlepaddle"}
_WHAT_COUNTS = {
    "verl": "Its rank files depend on the release of torch, so pass --for torch==VERSION.",
    "transformers": "It loads what `reshard merge` writes, with no option.",
    **dict.fromkeys(
        ("megatron-bridge", "megatron-lm", "nemo-toolkit"),
        "Pass the release of its Megatron, as --for megatron-core==VERSION.",
    ),
}


class Release(NamedTuple):
    consumer: "Consumer"
    version: "Version"
    """Its numbers alone: a candidate or a nightly counts as the release that it leads to."""
    profile: "Profile"
    build: str | None = None
    """What follows the `+` in its version, such as `cu128`."""

    def __str__(self) -> str:
        return f"{self.consumer.name} {self.version}"


class Consumers(NamedTuple):
    """The releases that must load a result. With no --for there are none."""

    releases: tuple[Release, ...] = ()

    def choose(self, trait: str, default: str) -> str:
        """Give the value of a trait to write: `default`, unless a release cannot load that.

        If no value suits them all, `loading.py` refuses the result.
        """
        wishes = [value for r in self.releases for value in r.profile.accepts.get(trait, ())]
        suiting = (value for value in (default, *wishes) if self.accept(trait, value))
        return next(suiting, next(iter(wishes), default))

    def accept(self, trait: str, value: str) -> bool:
        return not any(release.profile.obstacles({trait: (value,)}) for release in self.releases)

    def builds_of(self, name: str) -> set[str]:
        return {r.build for r in self.releases if r.consumer.name == name and r.build}


NO_CONSUMERS = Consumers()


def parse_consumers(texts: str | Iterable[str], flag: str) -> Consumers:
    is_one = isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable)
    return Consumers(tuple(_parse_release(text, flag) for text in ([texts] if is_one else texts)))


def _parse_release(text: object, flag: str) -> Release:
    from packaging.version import InvalidVersion, Version

    name, has_version, number = str(text).partition("==")
    if not isinstance(text, str) or set(name) & set("=<>~!@"):
        raise UsageError(f"{flag} takes NAME==VERSION or NAME, and not {text!r}.")
    if "," in text:
        raise UsageError(f"{flag} takes one release, and not {text!r}. Repeat it for each.")
    consumer = _find_consumer(name, flag)
    try:
        given = Version(number if has_version else consumer.newest)
    except InvalidVersion:
        raise UsageError(
            f"{flag} {text}: {number!r} is no version. Give the one that `pip show "
            f"{consumer.name}` prints, such as {consumer.newest}."
        ) from None
    version = Version(given.base_version)
    is_post = given.post is not None  # SGLang's post-releases have changed its keys.
    profile = consumer.profile_of(Version(f"{version}.post{given.post}") if is_post else version)
    if profile is None:
        raise UsageError(
            f"{flag} {text}: reshard knows {consumer.name} from {consumer.profiles[0].since} on. "
            f"For an older one, leave out {flag}, and pass --like a checkpoint that it saved."
        )
    return Release(consumer, version, profile, given.local)


def _find_consumer(given: str, flag: str) -> "Consumer":
    # Its module takes about 9 ms to import, which a job without --for is spared.
    from packaging.utils import canonicalize_name

    from reshard._consumers.profiles import consumer_named, consumer_names

    spelled, known = canonicalize_name(given.strip()), consumer_names()
    name = _OTHER_NAMES.get(spelled, spelled)
    if name in _WHAT_COUNTS:
        raise UsageError(f"{flag} does not take {name}. {_WHAT_COUNTS[name]}")
    if name not in known:
        raise UsageError(
            f"{flag} must name one of {', '.join(known)}, not {given!r}.{suggestion(name, known)}"
        )
    return consumer_named(name)
