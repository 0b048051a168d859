"""A random step of a chain: its options, and what its result must hold."""

import json
import shlex
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tests.seeded.chain_layouts import layout_by_glob, layout_by_name
from tests.seeded.chain_truth import Move, Truth

AXES = {
    "hf": (),
    "torch": ("layout",),  # Its rank files can be read only with a layout file.
    "dcp": ("tp", "pp", "vpp", "ep", "fsdp", "layout"),
    "paddle": ("tp", "pp", "vpp", "ep", "fsdp", "layout"),
    "megatron": ("tp", "pp", "vpp", "ep"),
    "megatron-legacy": ("tp", "pp", "vpp", "ep"),
    "deepspeed-universal": (),
    "verl": ("fsdp",),
    "vllm": ("tp",),
}
SUFFIXES = (".safetensors", ".pt", ".pdparams")
NAMINGS = ("hf", "megatron", "megatron-local", "paddle", "meta", "vllm")
_NEED_A_FAMILY = ("megatron", "megatron-legacy", "vllm")
_MEGATRON_NAMINGS = ("megatron", "megatron-local")
_ATTENTION_OUTPUT = ("*.o_proj.*", "*.linear_proj.*", "*.wo.*")
_MLP_OUTPUT = ("*.down_proj*", "*.linear_fc2.*", "*.w2.*", "*.w2_*")


class Link(NamedTuple):
    """A checkpoint of a chain."""

    path: Path
    truth: Truth
    """As it is with `moves` reversed."""
    config: Path | None
    is_partial: bool = False
    moves: tuple[Move, ...] = ()
    """Rules that have been applied, and not yet reversed."""
    rules: Path | None = None
    layout: Path | None = None
    """Of rank files that record no cuts."""

    def reading_options(self):
        options = {}
        if self.config and not any(self.path.rglob("config.json")):
            options["config"] = self.config
        if self.layout:
            options["from_layout"] = self.layout
        return options


class Step(NamedTuple):
    command: str
    source: Path
    result: Link
    options: dict

    def __str__(self):
        words = ["reshard", self.command, self.source, self.result.path]
        for name, value in self.options.items():
            flag = "--" + name.replace("_", "-")
            for one in value if isinstance(value, list) else [value]:
                words += [flag] if one is True else [flag, one]
        return shlex.join(map(str, words))


class Habits(NamedTuple):
    """A chain that keeps to a few options combines them more often than one that takes any."""

    formats: list[str]
    namings: list[str]
    chance_of_selection: float
    chance_of_rules: float


def random_habits(random, config):
    formats = [name for name in AXES if config or name not in _NEED_A_FAMILY]
    namings = [name for name in NAMINGS if name != "meta" or _has_meta_naming(config)]
    return Habits(
        random.sample(formats, random.choice([1, 2, 2, len(formats)])),
        random.sample(namings, random.choice([1, 2, len(namings)])),
        random.choice([0, 0.3, 0.7]),
        random.choice([0, 0, 0.5]),
    )


def _has_meta_naming(config):
    return config and json.loads(config.read_text())["model_type"] in ("llama", "mistral")


def random_step(random, habits, links, shapes, path):
    """From the last of `links`, whose weights have these `shapes`, to `path` or a file like it."""
    link = links[-1]
    options, result = link.reading_options(), link._replace(path=path, layout=None)
    if not link.moves and random.random() < habits.chance_of_selection:
        result = _select(random, options, result, shapes)
    if result.is_partial:
        options.setdefault("include", ["*"])  # Says that the missing weights are no accident.
    if link.moves and random.random() < 0.6:
        options |= {"rules": link.rules, "reverse": True}
        result = result._replace(moves=(), rules=None)
    elif not link.moves and not _selects(options) and random.random() < habits.chance_of_rules:
        result = _add_rules(random, options, result, shapes)
    if link.config and not result.moves:
        options["names"] = random.choice(["auto", "keep", *random.choices(habits.namings, k=2)])
    else:
        options["names"] = "keep" if link.config else random.choice(["auto", "keep"])
    command, result = _choose_target(random, habits.formats, options, result, links, shapes)
    result = _choose_state(random, options, result)
    if random.random() < 0.1:
        options["max_memory"] = "16KiB"
    if options.get("to") in ("hf", "vllm") and random.random() < 0.3:
        options["max_shard_size"] = "20kB"
    if options.get("to", "").startswith("megatron") and random.random() < 0.3:
        options["vocab_multiple"] = random.choice([1, 8, 50])
    return Step(command, link.path, result, options)


def _select(random, options, result, shapes):
    """Each group of globs means the same weights in every naming."""
    number = random.choice([0, 1, 1, 2, 3])
    choices = [
        ("exclude", [f"*blocks.{number}.*"]),
        ("include", ["*bias"]),
        ("exclude", ["*weight"]),
    ]
    if result.config:
        choices = [
            ("exclude", [f"*layers.{number}.*"]),
            ("exclude", [f"*layers.{number}.*"]),
            ("include", [f"*layers.{number}.*"]),
            ("exclude", ["*layers.*"]),
            ("exclude", ["*.experts.*"]),
            ("exclude", [f"*experts.{number}.*"]),
            ("include", ["*norm*"]),
            ("include", _ATTENTION_OUTPUT),
            ("include", _ATTENTION_OUTPUT),
            ("include", _ATTENTION_OUTPUT + _MLP_OUTPUT),
        ]
    flag, globs = random.choice(choices)
    spelled = [glob for glob in globs if any(fnmatchcase(name, glob) for name in shapes)]
    matched = result.truth.matching(globs)
    kept = matched if flag == "include" else result.truth.weights.keys() - matched
    if not spelled or not kept:
        return result
    options[flag] = spelled
    return result._replace(truth=result.truth.only(kept), is_partial=True)


def _add_rules(random, options, result, shapes):
    transposes = random.random() < 0.5
    names = sorted(shapes)
    moves = tuple(
        Move(name, f"moved.{number}.value", transposes and len(shapes[name]) == 2)
        for number, name in enumerate(random.sample(names, min(len(names), 3)))
    )
    options["rules"] = result.path.with_suffix(".aoa")
    options["rules"].write_text("".join(f"{move}\n" for move in moves))
    return result._replace(moves=moves, rules=options["rules"])


def _choose_target(random, formats, options, result, links, shapes):
    kind = random.choices(["format", "same", "like", "merge", "file"], [14, 2, 2, 2, 2])[0]
    templates = [link for link in links[:-1] if _is_template(link, result)]
    if kind == "like" and templates:
        options["like"] = random.choice(templates).path
        suffix = options["like"].suffix
        return "convert", result._replace(path=result.path.with_suffix(suffix))
    if kind == "file":
        path = result.path.with_suffix(random.choice(SUFFIXES))
        return random.choice(["convert", "merge"]), result._replace(path=path)
    if kind == "merge":
        return "merge", result
    if kind == "same" and links[-1].layout is None:
        return "convert", result
    has_family = result.config and not result.moves
    possible = [to for to in formats if has_family or to not in _NEED_A_FAMILY]
    options["to"] = random.choice(possible or ["dcp"])
    if options["to"] in _NEED_A_FAMILY and random.random() < 0.7:  # Other names are refused.
        options["names"] = "vllm" if options["to"] == "vllm" else random.choice(_MEGATRON_NAMINGS)
    if options["to"] == "torch" and links[-1].layout:
        options["fsdp"] = 1  # Else the cuts stay, under names that the layout file lacks.
        return "convert", result
    return "convert", _choose_layout(random, options, result, shapes)


def _is_template(link, result):
    return (
        link.layout is None
        and link.moves == result.moves
        and link.truth.weights.keys() == result.truth.weights.keys()
        and link.truth.has_moments == result.truth.has_moments
    )


def _choose_layout(random, options, result, shapes):
    axes, has_family = AXES[options["to"]], result.config and not result.moves
    if "layout" in axes and random.random() < (0.7 if options["to"] == "torch" else 0.2):
        keeps_names = options["names"] == "keep" or not result.config
        by_name = keeps_names and "rules" not in options and not _selects(options)
        options["layout"] = result.path.with_suffix(".toml")
        text = layout_by_name(random, shapes) if by_name else layout_by_glob(random)
        options["layout"].write_text(text)
        return result._replace(layout=options["layout"] if options["to"] == "torch" else None)
    chances = {"fsdp": 0.6 if axes == ("fsdp",) or not has_family else 0.3}
    if has_family:
        has_experts = bool(result.truth.matching(["*.experts.*"]))
        chances |= {"tp": 0.6, "pp": 0.6, "vpp": 0.2, "ep": 0.5 if has_experts else 0}
    for axis in axes:
        if random.random() < chances.get(axis, 0) and (axis != "vpp" or "pp" in options):
            options[axis] = random.choice([2, 3, 5] if axis == "fsdp" else [2, 2, 2, 4])
    return result


def _selects(options):
    return "exclude" in options or options.get("include", ["*"]) != ["*"]


def _choose_state(random, options, result):
    takes_none = options.get("to") in ("megatron-legacy", "vllm")
    if not result.truth.has_moments or random.random() > (0.8 if takes_none else 0.03):
        options["state"] = "all"
        return result
    options["state"] = "model"
    return result._replace(truth=result.truth.without_moments())
