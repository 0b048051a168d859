"""What each release of a consumer accepts, as the files in `data` describe it.

A trait is one way in which outputs differ, such as the layout of the optimizer's state. A profile
lists the values of each trait that a range of releases can load. Writers choose and record traits,
and never see a version. `_pipeline/writing.py` adds the traits that every result has.
"""

from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reshard._core.facts import Traits
from reshard._core.text import decode
from reshard._models.data_files import parse_file

if TYPE_CHECKING:
    from packaging.version import Version

_DATA = Path(__file__).with_name("data")


def holds(conditions: Traits, traits: Traits) -> bool:
    """Whether a result has one of the listed values of each trait."""
    return all(set(values) & set(traits.get(name, ())) for name, values in conditions.items())


class Profile(NamedTuple):
    """The releases from `since` up to the next profile's."""

    since: str
    accepts: Mapping[str, tuple[str, ...]] = {}
    """The preferred value comes first. A trait that a result does not have is no obstacle."""

    def obstacles(self, traits: Traits) -> list[str]:
        """List the traits because of which these releases cannot load a result."""
        shared = (name for name in self.accepts if name in traits)
        return [name for name in shared if not holds({name: self.accepts[name]}, traits)]


class Advice(NamedTuple):
    """A line, or a part of one, on how to load a result."""

    text: str
    """`{trait}` stands for that trait's value. A result without the trait does not get this."""
    when: Mapping[str, tuple[str, ...]] = {}
    since: str = "0"
    before: str | None = None
    joins: bool = False
    """Whether it continues the line before, as a flag does. It brings its own separator."""
    warns: bool = False
    """Whether it is a warning, and no part of the summary."""

    def is_for(self, version: "Version") -> bool:
        from packaging.version import Version

        is_earlier = self.before is None or version < Version(self.before)
        return Version(self.since) <= version and is_earlier


class Consumer(NamedTuple):
    """A program that loads checkpoints."""

    name: str
    """Its name on PyPI, which is also that of its file."""
    newest: str
    """The last release that the profiles are known to hold for."""
    profiles: tuple[Profile, ...]
    """The oldest comes first."""
    when: Mapping[str, tuple[str, ...]] = {}
    """The results that are meant for it. The summary speaks of others only with --for."""
    second_to: str | None = None
    """Another consumer. What loads there and not here is spoken of here only with --for."""
    loads_merged: bool = False
    """Whether it also loads a Hugging Face folder."""
    loads_fp8: bool = False
    """Whether it takes FP8 codes with their scales, and not for plain weights."""
    mismatches: Mapping[str, str] = {}
    """For a trait, the sentence that tells a user why it keeps a release from loading a result."""
    advice: tuple[Advice, ...] = ()

    def profile_of(self, version: "Version") -> Profile | None:
        from packaging.version import Version

        earlier = [profile for profile in self.profiles if Version(profile.since) <= version]
        return earlier[-1] if earlier else None

    def ranges_of(self, chosen: Collection[Profile]) -> list[str]:
        """Describe the releases of some profiles, as pip would."""
        ranges, start = [], None
        for profile in self.profiles:
            if profile in chosen:
                start = start or profile.since
            elif start:
                ranges.append(f"{self.name}>={start},<{profile.since}")
                start = None
        return [*ranges, f"{self.name}>={start}"] if start else ranges


def consumer_names() -> list[str]:
    return sorted(path.stem for path in _DATA.glob("*.toml"))


@cache
def consumer_named(name: str) -> Consumer:
    path = _DATA / f"{name}.toml"
    return parse_file(path, decode(path.read_bytes()), Consumer)
