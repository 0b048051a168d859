"""Which releases load a result, and how."""

from collections.abc import Iterator, Sequence
from string import Formatter
from typing import TYPE_CHECKING, NamedTuple

from reshard._consumers.profiles import Consumer, Profile, consumer_named, holds
from reshard._consumers.releases import Consumers, Release
from reshard._core.errors import ConversionError
from reshard._core.facts import Traits

if TYPE_CHECKING:
    from packaging.version import Version


class Loading(NamedTuple):
    lines: list[str]
    """The end of the summary."""
    warnings: list[str]


def how_to_load(traits: Traits, asked: Consumers, usual: Sequence[str]) -> Loading:
    """Advise the releases that --for names or, without any, the `usual` consumers of a format.

    Raises if a named release could not load the result.
    """
    loading = Loading([], [])
    advised = [(release, _advise_release(release, asked, traits)) for release in asked.releases]
    for release, own in advised:
        others = [theirs.lines for other, theirs in advised if other.consumer is release.consumer]
        for line in own.lines:
            is_for_all = all(line in lines for lines in others)
            loading.lines.append(line if is_for_all else f"For {release}: {line}")
        loading.warnings.extend(own.warnings)
    if not asked.releases:
        for consumer in map(consumer_named, usual):
            if holds(consumer.when, traits) and not _is_anothers(consumer, traits):
                _advise_consumer(consumer, traits, loading)
    return Loading(list(dict.fromkeys(loading.lines)), list(dict.fromkeys(loading.warnings)))


def _is_anothers(consumer: Consumer, traits: Traits) -> bool:
    if consumer.second_to is None or _able_profiles(consumer, traits):
        return False
    return bool(_able_profiles(consumer_named(consumer.second_to), traits))


def _advise_release(release: Release, asked: Consumers, traits: Traits) -> Loading:
    from packaging.version import Version

    consumer, loading = release.consumer, Loading([], [])
    if release.version > Version(consumer.newest) and traits.get("template"):
        loading.lines.append(f"reshard does not know {release}, so the result follows --like")
        _add_advice(consumer, release.version, traits, loading)
        return loading
    if release.profile.obstacles(traits):
        refusal = f"{release} would not load the result."
        if len(asked.releases) > 1:
            refusal = f"No one result serves {' and '.join(map(str, asked.releases))}."
        raise ConversionError(f"{refusal} {_why_not(consumer, release.profile, traits)}")
    if release.version > Version(consumer.newest):
        loading.warnings.append(
            f"reshard knows {consumer.name} up to {consumer.newest}, so this is written for that "
            f"release. If {release.version} does not load it, pass --like a checkpoint of its own."
        )
    loading.lines.append(_range_line(consumer, traits))
    _add_advice(consumer, release.version, traits, loading)
    return loading


def _advise_consumer(consumer: Consumer, traits: Traits, loading: Loading) -> None:
    from packaging.version import Version

    able, newest = _able_profiles(consumer, traits), consumer.profiles[-1]
    if not able and _follows_unknown_release(newest, traits):
        loading.lines.append(f"It follows --like, which no known release of {consumer.name} saved")
        _add_advice(consumer, Version(consumer.newest), traits, loading)
        return
    if newest not in able:
        loading.warnings.append(
            f"{consumer.name} {consumer.newest}, the newest known release, does not load this "
            f"result. {_why_not(consumer, newest, traits)} Name the release that you run, with "
            f"--for {consumer.name}==VERSION."
        )
    loading.lines.append(_range_line(consumer, traits))
    if able:
        version = consumer.newest if newest in able else able[-1].since
        _add_advice(consumer, Version(version), traits, loading)


def _follows_unknown_release(newest: Profile, traits: Traits) -> bool:
    """Whether the only obstacle is a form of --like's for which no profile has a name."""
    return bool(traits.get("template")) and not any(map(traits.get, newest.obstacles(traits)))


def _able_profiles(consumer: Consumer, traits: Traits) -> list[Profile]:
    return [profile for profile in consumer.profiles if not profile.obstacles(traits)]


def _range_line(consumer: Consumer, traits: Traits) -> str:
    ranges = consumer.ranges_of(_able_profiles(consumer, traits))
    if not ranges:
        return f"No known release of {consumer.name} loads it"
    return f"It loads in {' and in '.join(ranges)}"


def _why_not(consumer: Consumer, profile: Profile, traits: Traits) -> str:
    trait = profile.obstacles(traits)[0]
    if sentence := _filled(consumer.mismatches.get(trait, ""), traits):
        return sentence
    wanted, found = " or ".join(profile.accepts[trait]), " or ".join(traits[trait]) or "another"
    return f"It needs the {trait.replace('_', ' ')} {wanted}, and the result has {found}."


def _add_advice(consumer: Consumer, version: "Version", traits: Traits, loading: Loading) -> None:
    has_start = False
    for advice in consumer.advice:
        applies = advice.is_for(version) and holds(advice.when, traits)
        text = _filled(advice.text, traits) if applies else ""
        lines = loading.warnings if advice.warns else loading.lines
        if not advice.joins:
            has_start = bool(text)
            if has_start:
                lines.append(text)
        elif has_start:
            lines[-1] += text


def _filled(text: str, traits: Traits) -> str:
    """Put the values of traits into a text. It is empty if the result lacks one of them."""
    values = {name: own[0] for name, own in traits.items() if own}
    return text.format_map(values) if all(name in values for name in _fields(text)) else ""


def _fields(text: str) -> Iterator[str]:
    return (name for _, name, _, _ in Formatter().parse(text) if name)
