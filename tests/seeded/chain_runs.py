"""Running a chain, and judging each checkpoint that it writes."""

from random import Random

import reshard
from tests.seeded.chain_sources import random_source
from tests.seeded.chain_steps import Link, Step, random_habits, random_step
from tests.seeded.chain_truth import Truth, differences
from tests.support.tensors import stored

_TRIES_FOR_A_STEP = 15


class Chain:
    def __init__(self, seed, folder):
        self.random, self.folder = Random(seed), folder
        self.source = random_source(self.random, folder)
        self.habits = random_habits(self.random, self.source.config)
        self.links = [Link(self.source.path, self.source.truth, self.source.config)]
        self.steps = []
        self.refusals = []
        self.transcript = [f"# Seed {seed} starts from {self.source.about}"]

    def run(self):
        try:
            for _ in range(self.random.randint(2, 5)):
                self._advance()
        except Exception:
            print(*self.transcript, sep="\n")
            raise

    def _advance(self):
        """Adds nothing if every try is refused, as for state that no format of the chain takes."""
        link = self.links[-1]
        weights = reshard.open(link.path, **link.reading_options())
        shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        for _ in range(_TRIES_FOR_A_STEP):
            path = self.folder / f"step-{len(self.steps) + len(self.refusals)}"
            step = random_step(self.random, self.habits, self.links, shapes, path)
            start = len(self.transcript)
            refusal = self._refusal_of(step)
            if refusal is None:
                self.steps.append(step)
                self.links.append(step.result)
                return
            self.refusals.append(refusal)
            del self.transcript[start:]

    def _refusal_of(self, step):
        """None if the step succeeds. Its result is then merged, and must be the truth."""
        try:
            warnings = self._call(step)
        except reshard.Error as refusal:
            return str(refusal)
        merge, start = _last_step(step.result), len(self.transcript)
        warnings += self._call(merge)
        faults = differences(Truth.of(stored(merge.result.path)), merge.result.truth)
        if faults and (doubt := self._doubt_after_rules(step, warnings)):
            return doubt
        assert not faults, "\n".join([f"{len(faults)} differences:", *faults[:8]])
        del self.transcript[start:]
        return None

    def _doubt_after_rules(self, step, warnings):
        """Rules that transpose leave the naming of square weights unknown. reshard must say so."""
        moves = (move for link in (*self.links, step.result) for move in link.moves)
        if not any(move.transposes for move in moves):
            return None
        return next((warning for warning in warnings if "cannot tell" in warning), None)

    def _call(self, step):
        for path in filter(None, map(step.options.get, ("rules", "layout"))):
            self.transcript.append(f"# {path.name}: {path.read_text().splitlines()}")
        self.transcript.append(str(step))
        command = getattr(reshard, step.command)
        report = command(step.source, step.result.path, quiet=True, **step.options)
        self.transcript += [f"# Warning: {warning}" for warning in report.warnings]
        return report.warnings


def _last_step(link):
    """The merge that would end the chain at `link`, with the names that the truth has."""
    options = link.reading_options() | {"state": "all", "names": "hf" if link.config else "keep"}
    truth = link.truth
    if link.is_partial:
        options["include"] = ["*"]
    if link.moves and link.config:
        options |= {"rules": link.rules, "reverse": True}
    else:
        truth = truth.moved(link.moves)
    path = link.path.with_name(f"{link.path.stem}-merged.safetensors")
    return Step("merge", link.path, Link(path, truth, link.config), options)
