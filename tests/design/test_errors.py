"""An error carries its facts as data, and reads like any other exception."""

import pickle

import pytest

from reshard._core.errors import CheckpointError, ConversionError, Error, Problem, UsageError


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (Error("x"), "x"),
        (UsageError("No."), "No."),
        (CheckpointError("a is gone.", file="a", is_missing=True), "a is gone."),
        (ConversionError("No fit.", hint="Pass --config."), "No fit. Pass --config."),
        (CheckpointError(Problem("Short.", affected=("v", "w"))), "Short. Affected: v, w."),
        (CheckpointError(Problem("Short.").about("w").about("w").about("v")), "v: w: Short."),
    ],
)
def test_the_message_and_the_facts_survive_pickling(error, message):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.args) == (type(error), message, (message,))
    assert (str(error), error.args) == (message, (message,))
    assert vars(copy.problem) == vars(error.problem)


def test_other_arguments_stay_as_they_are():
    assert (Error().args, Error(1, "x").args) == ((), (1, "x"))


def test_a_fault_is_the_same_wherever_it_is_met():
    assert Problem("Short.").about("w") in {Problem("Short.", "a", affected=("v", "w"))}
    assert Problem("Short.") != Problem("Long.")
