"""Between steps and Paddle's beta powers: after t steps, Adam holds each beta ** (t + 1)."""

from array import array
from math import log
from typing import NamedTuple

from reshard._core.job_caches import job_cache

Pair = tuple[float, float]

_SMALLEST = 1e-36
"""Below this, float32 has lost digits, and a product rounds back to itself or to zero."""
_LONGEST_TABLE = 2_000_000
_FIRST_BETAS = [hundredths / 100 for hundredths in range(1, 100)]
_USUAL_SECOND_BETAS = (0.999, 0.95, 0.99, 0.98, 0.9999, 0.9995, 0.998, 0.997, 0.995, 0.97, 0.96)
_USUAL_FIRST_BETA = 0.9
_SETTLED_STEP = 100_000
"""By this step, the powers of every beta up to 0.999 have run out of float32's range."""


class Estimate(NamedTuple):
    step: int
    betas: Pair | None
    is_sure: bool = True


def power_after(beta: float, steps: int) -> float:
    """Compute the power bit for bit as Paddle does, which rounds to float32 at each step."""
    table = _table(beta)
    while len(table) <= min(steps, _LONGEST_TABLE) and (len(table) < 2 or table[-1] != table[-2]):
        table.append(table[-1] * table[0])
    if steps < len(table) or table[-1] == table[-2]:
        return table[min(steps, len(table) - 1)]
    return float(table[0] ** (steps + 1))


@job_cache(maxsize=16)
def _table(beta: float) -> "array[float]":
    return array("f", [beta])


def estimate_step(powers: Pair, betas: Pair | None, step: int | None) -> Estimate | None:
    """Find the step and the betas that give `powers`, trying what the trainer recorded first."""
    if betas is not None:
        if step is not None and _fit(powers, betas, step):
            return Estimate(step, betas)
        if (found := _step_under(powers, betas)) is not None:
            return Estimate(found, betas)
    if max(powers) < _SMALLEST:
        return Estimate(_SETTLED_STEP if step is None else step, betas, is_sure=False)
    if step is not None and (guess := _betas_at(powers, step)) is not None:
        return Estimate(step, guess, powers[0] >= _SMALLEST)
    return _guess_both(powers)


def _guess_both(powers: Pair) -> Estimate | None:
    if powers[0] < _SMALLEST:
        usual = [(_USUAL_FIRST_BETA, second) for second in _USUAL_SECOND_BETAS]
        fits = [(at, pair) for pair in usual if (at := _step_under(powers, pair)) is not None]
        exact = [(at, pair) for at, pair in fits if power_after(pair[1], at) == powers[1]]
        return next((Estimate(at, pair, is_sure=False) for at, pair in exact or fits), None)
    # People choose short decimals: 0.9 and 0.95 after one step, not 0.81 and 0.9025 after none.
    steps = sorted({_nearest_step(powers[0], first) for first in _FIRST_BETAS})
    estimates = [Estimate(at, pair) for at in steps if (pair := _betas_at(powers, at)) is not None]
    return min(estimates, key=lambda estimate: len(str(estimate.betas)), default=None)


def _nearest_step(power: float, beta: float) -> int:
    return max(round(log(power) / log(_table(beta)[0])) - 1, 0)


def _step_under(powers: Pair, betas: Pair) -> int | None:
    alive = [(p, b) for p, b in zip(powers, betas, strict=True) if p >= _SMALLEST and 0 < b < 1]
    step = _nearest_step(*min(alive)) if alive else None
    return step if step is not None and _fit(powers, betas, step) else None


def _betas_at(powers: Pair, step: int) -> Pair | None:
    first, second = (round(power ** (1 / (step + 1)), 5) for power in powers)
    betas = (_USUAL_FIRST_BETA if powers[0] < _SMALLEST and step > 100 else first), second
    return betas if _fit(powers, betas, step) else None


def _fit(powers: Pair, betas: Pair, step: int) -> bool:
    slack = 2e-7 * (step + 2)  # float32 rounds the beta, and then each product.
    return all(
        abs(power - beta ** (step + 1)) <= slack * power
        or max(power, beta ** (step + 1)) < _SMALLEST
        for power, beta in zip(powers, betas, strict=True)
    )
