"""The errors that reshard raises on purpose, and the problems that they stand for."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

WEIGHTS_ALONE = "Pass --state model for the weights alone."
"""The way out of any refusal of optimizer state."""
DEQUANTIZE = "Pass --dequantize to merge or convert."
"""The way out of any refusal of weights that it can make plain. Other commands lack that option."""


@dataclass(frozen=True)
class Problem:
    """What is wrong, in words for people and in fields for code.

    Two are equal if they state the same fault, wherever it was met and whatever it costs.
    """

    text: str
    file: str | None = field(default=None, compare=False)
    """The path of the file at fault."""
    is_missing: bool = field(default=False, compare=False)
    """Whether a file, or the end of one, is not there."""
    hint: str = field(default="", compare=False)
    """The way out, if it is kept apart because it does not suit every command."""
    met_in: tuple[str, ...] = field(default=(), compare=False)
    """The tensors that were being read, the outermost first."""
    affected: tuple[str, ...] = field(default=(), compare=False)
    """The keys that cannot be read because of it."""

    def about(self, name: str) -> "Problem":
        """Return this problem as it was met in the named tensor."""
        return self if self.met_in[:1] == (name,) else replace(self, met_in=(name, *self.met_in))

    def __str__(self) -> str:
        affected = f"Affected: {some_of(self.affected)}." if self.affected else ""
        return " ".join(filter(None, [": ".join([*self.met_in, self.text]), self.hint, affected]))


class Error(Exception):
    """The base of every error that reshard raises on purpose."""

    def __init__(
        self, *args: object, file: str | None = None, is_missing: bool = False, hint: str = ""
    ) -> None:
        # The first argument is a message, which the keywords describe, or a whole `Problem`.
        first = args[0] if args else ""
        if isinstance(first, Problem):
            self.problem = first
        else:
            self.problem = Problem(str(first), file, is_missing, hint)
        if hint or self.problem is first:
            args = (str(self.problem), *args[1:])
        super().__init__(*args)


class CheckpointError(Error):
    """A source is damaged, incomplete, or not what it claims to be."""


class ConversionError(Error):
    """The source is sound, but what was asked cannot be made from it."""


class RuleError(ConversionError):
    """A statement of --rules is malformed, or does not fit the checkpoint.

    Each argument is a line: the message, and then any that quote the statement.
    """

    def __str__(self) -> str:
        return "\n".join(self.args)


class NamingError(ConversionError):
    """The weights cannot be given a naming, though they could keep their stored names.

    Whether that would help depends on the job, so the step that renames adds the advice.
    """


class DestinationError(Error):
    """The output cannot be written where it was asked for."""


class VerificationError(Error):
    """What was written does not read back as it should."""


class StoreError(Error):
    """An object store, or the way to it, failed. The same command may succeed later."""


class UsageError(Error, ValueError):
    """An option is wrong whatever the checkpoint holds."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence, led by a space, that names the nearest known word, if any is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some_of(names: Iterable[str], shown: int = 3) -> str:
    """List the first few names, and count the rest."""
    listed = list(names)
    rest = f" and {len(listed) - shown:,} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Start the message of any refusal with a tensor's name."""
    try:
        yield
    except ConversionError as error:
        raise ConversionError(f"{name}: {error}") from None
