"""What the real Megatron-Bridge saved of each tiny family, kept as text in `tiny/recorded`.

A line has a fact, and under `[TITLE ...]` are those that hold for each of these cases.
"""

import hashlib
import io
import re
from collections import defaultdict
from pathlib import Path

import torch

from tests.support.megatron import index_of, step_folder
from tests.support.tensors import bits
from tests.support.tiny_states import MOMENTS, cases_of, rank_tensors

FOLDER = Path(__file__).with_name("tiny") / "recorded"
_PADDED = ("word_embeddings.weight", "output_layer.weight")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def _digest(tensors):
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode() + bits(tensor.float() + 0.0))
    return f"{len(tensors)} tensors {digest.hexdigest()[:12]}"


def rank_facts(folder):
    ranks = defaultdict(dict)
    for name, tensor in rank_tensors(folder).items():
        ranks[name.split()[0]][name] = tensor
    return {f"{rank} {_digest(tensors)}" for rank, tensors in ranks.items()}


def _whole_weights(folder, index, keys):
    """Without the rows of zeros that pad the vocabulary, which a writer may leave out."""
    files = {path.name: path.read_bytes() for path in step_folder(folder).glob("*.distcp")}
    whole = {key: torch.zeros(index.state_dict_metadata[key].size) for key in keys}
    for chunk, at in index.storage_data.items():
        if chunk.fqn in whole:
            piece = torch.load(io.BytesIO(files[at.relative_path][at.offset :][: at.length]))
            spans = zip(chunk.offset, piece.shape, strict=True)
            whole[chunk.fqn][tuple(slice(start, start + size) for start, size in spans)] = piece
    return {key: t[t.any(1)] if key.endswith(_PADDED) else t for key, t in whole.items()}


def key_facts(folder):
    """Each weight's key and shape, whether it has optimizer state, and a digest of the values."""
    index = index_of(folder)
    entries = index.state_dict_metadata
    keys = [
        key
        for key, entry in entries.items()
        if hasattr(entry, "size") and not re.match(r"(chained_\d+\.)?optimizer\.", key)
    ]
    weights = _whole_weights(folder, index, keys)
    facts = {f"torch_dist {_digest(weights)}"}
    for key, tensor in weights.items():
        slots = [entries.get(f"optimizer.state.{slot}.{key}") for slot in ("param", *MOMENTS)]
        is_trained = all(slot and slot.size == entries[key].size for slot in slots)
        facts.add(f"{key} {'x'.join(map(str, tensor.shape))}{'' if is_trained else ' untrained'}")
    shards = (re.fullmatch(r"(.*_extra_state)/shard_.*_(.*)", key) for key in entries)
    return facts | {f"{found[1]} {found[2].replace('.', 'x')}" for found in shards if found}


def facts(dist, legacy):
    return key_facts(dist) | rank_facts(legacy)


def assert_agree(ours, bridges):
    """Surplus `_extra_state` is meant: which modules ask for one depends on the release."""
    assert {fact for fact in ours if fact in bridges or "_extra_state" not in fact} == bridges


def _read_all(family):
    path, found = FOLDER / f"{family}.txt", defaultdict(set)
    for line in path.read_text().splitlines() if path.exists() else ():
        if line.startswith("["):
            titles = line.strip("[]").split()
            continue
        start, *numbers, end = re.split(r"[{,}]", line) if "{" in line else (line, "", "")
        for title in titles:
            found[title] |= {start + number + end for number in numbers}
    return found


def read(case):
    found = _read_all(case.family)[case.title]
    assert found, f'record it: make test-bridge ARGS="--record -k {case.family}:"'
    return found


def _joined(lines):
    """Lines that differ in a layer's number become one, with the numbers in braces."""
    numbers = defaultdict(list)
    for line in sorted(lines):
        numbers[_NUMBER.sub("{}", line, count=1)] += _NUMBER.findall(line)[:1]
    return [line.format("{" + ",".join(own) + "}") for line, own in numbers.items()]


def write(case, facts):
    found = _read_all(case.family) | {case.title: facts}
    titles, sections = [one.title for one in cases_of(case.family)], defaultdict(list)
    for fact in set().union(*(found[title] for title in titles)):
        sections[tuple(title for title in titles if fact in found[title])].append(fact)
    lines = [
        line
        for shared in sorted(sections, key=lambda shared: (-len(shared), shared))
        for line in (f"[{' '.join(shared)}]", *_joined(sections[shared]))
    ]
    (FOLDER / f"{case.family}.txt").write_text("\n".join(lines) + "\n")
