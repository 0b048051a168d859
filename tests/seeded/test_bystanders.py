"""Whenever --overwrite or `delta apply` is killed, no bystander has changed, and a rerun finishes.

RESHARD_SEEDS gives the number of random destinations for each.
"""

import json
import os
import shutil
from random import Random

import pytest

import reshard
from tests.seeded.bystander_files import MARKERS, Bystanders, step_in
from tests.seeded.bystander_models import REAL, WRITTEN, Shelf, save_model, weights
from tests.support.crashes import at_call, contents_of, killed, killed_at_every_call
from tests.support.tensors import assert_same, bits

SEEDS = range(int(os.environ.get("RESHARD_SEEDS", 10)))
OLD, NEW = 1, 2
DOUBTS = "holds 2 checkpoints|cannot prove|would go on reading|never writes through"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("shelf"))


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """A killed process loses nothing that it has written."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def reading_of(folder):
    try:
        with reshard.open(folder) as opened:
            return {name: bits(tensor) for name, tensor in opened.full()}
    except reshard.Error:
        return None


def restorer(world):
    """A function that makes `world` what it is now."""
    kept = shutil.copytree(world, world.with_name("kept"), symlinks=True)

    def restore():
        shutil.rmtree(world)
        shutil.copytree(kept, world, symlinks=True)

    return restore


def changed(before, now):
    return {name for name in before if now.get(name) != before[name]}


def fill_destination(random, shelf, out, new):
    """Returns the paths within `out` that a job which writes the folder `new` may change."""
    form, outside = random.choice([*WRITTEN, *REAL]), out.with_name("outside")
    shelf.copy(form, OLD, out)
    step, new_step = step_in(out), step_in(new)
    own = {name for name in contents_of(out) if not name.endswith("/config.json")}
    own = (own - {"config.json", "generation_config.json"}) | contents_of(new).keys()
    bystanders = Bystanders(random, shelf, out, outside)
    if random.random() < 0.3:  # As in a Hub cache, or a run that starts from another's step.
        for path in [step] if step else [out / n for n in sorted(own) if (out / n).is_file()]:
            path.symlink_to(path.rename(outside / f"own-{len(os.listdir(outside))}"))
            own.add(path.relative_to(out).as_posix())
    if step and random.random() < 0.5:
        bystanders.step(form)
        if not new_step or new_step.name != step.name:
            own = {name for name in own if name.partition("/")[0] != step.name}
            own -= MARKERS - set(os.listdir(new))

    def second_save():
        if not step and form != "torch" and not form.startswith("hf"):
            bystanders.model_file(["model.pt", "model.safetensors"])

    present = set(contents_of(out))
    bystanders.add_some(bystanders.stray_shard, second_save)
    return own - (contents_of(out).keys() - present)


@pytest.mark.parametrize("seed", SEEDS)
def test_overwriting(tmp_path, monkeypatch, shelf, seed):
    random, world = Random(seed), tmp_path / "world"
    form, out = random.choice(list(WRITTEN)), world / "out"
    new = shelf.get(form, NEW)
    may_change = {f"out/{name}" for name in fill_destination(random, shelf, out, new)}
    before, old_reading, restore = contents_of(world), reading_of(out), restorer(world)

    def job(**options):
        return reshard.convert(
            shelf.source(NEW), out, overwrite=True, workers=1, **WRITTEN[form], **options
        )

    try:
        announced = job(dry_run=True).replaced
    except reshard.Error:
        with pytest.raises(reshard.Error, match=DOUBTS):
            job()
        assert contents_of(world) == before
        return
    is_hidden = any("would go on reading" in warning for warning in job().warnings)
    after, new_reading = contents_of(world), reading_of(out)
    assert contents_of(new).items() <= contents_of(out).items()
    assert changed(before, after) <= {f"out/{name}" for name in announced} <= may_change
    assert not is_hidden or (form == "universal" and (out / "latest").exists())
    assert (
        new_reading == reading_of(new) or is_hidden or form == "torch"
    )  # Beside others, it is one of many.

    for _ in killed_at_every_call(monkeypatch, restore, job):
        assert changed(before, contents_of(world)) <= may_change
        assert reading_of(out) in (old_reading, new_reading, None)
        if random.random() < 0.3:  # So that the next run starts afresh.
            (shelf.source(NEW) / "model.safetensors").touch()
        if random.random() < 0.3:
            killed(monkeypatch, job, at_call(random.randint(1, 50)))
        job()
        assert contents_of(world) == after


def make_stream(random, shelf, folder):
    """Returns the base, and the weights of each version."""
    base, versions = (
        shelf.copy(random.choice(["hf", "hf-in-2", "hf-in-3"]), OLD, folder / "base"),
        [],
    )
    if random.random() < 0.5:
        (base / "additional_chat_templates").mkdir()
        (base / "additional_chat_templates/tools.jinja").write_text("tools")
    versions.append(weights(OLD))
    save_model(versions[0], folder / "0")
    for number in (1, 2, 3):
        trained = random.sample(sorted(versions[0]), random.choice([0, 1, 5, 21]))
        versions.append(versions[-1] | {name: versions[-1][name] + 1 for name in trained})
        model = save_model(versions[-1], folder / str(number))
        if random.random() < 0.2:
            full = folder / f"stream/weight_v{number:06d}"
            reshard.merge(model, full, max_shard_size=random.choice([2200, 3500, 10_000]))
        else:
            reshard.create_delta(folder / str(number - 1), model, folder / "stream")
    return base, versions


@pytest.mark.parametrize("seed", SEEDS)
def test_applying_deltas(tmp_path, monkeypatch, shelf, seed):
    random, world = Random(seed), tmp_path / "world"
    base, versions = make_stream(random, shelf, tmp_path)
    local, (start, target) = world / "local", random.sample(range(4), 2)
    world.mkdir()

    def job(version=target):
        reshard.apply_delta(base, tmp_path / "stream", local, version=version, workers=1)

    if random.random() < 0.7:
        job(start)
    may_change = contents_of(world).keys()
    bystanders = Bystanders(random, shelf, local, world / "outside")
    bystanders.add_some(lambda: bystanders.model_file(["model.pt", "pytorch_model.bin"]))
    if (local / "config.json").exists() and random.random() < 0.3:
        (local / "config.json").write_text(json.dumps({"edited": True}))
        may_change -= {"local/config.json"}
    before, old_reading, restore = contents_of(world), reading_of(local), restorer(world)
    opens_as_torch_file = (local / "model.pt").exists() and not (local / ".weight_sync").exists()
    if opens_as_torch_file or (local / "pytorch_model.bin").exists():
        with pytest.raises(reshard.Error, match="another checkpoint"):
            job()
        assert contents_of(world) == before
        return

    def files_without_records():
        return {n: content for n, content in contents_of(world).items() if ".weight_sync" not in n}

    job()
    assert_same(local, versions[target])
    after, new_reading = files_without_records(), reading_of(local)
    for _ in killed_at_every_call(monkeypatch, restore, job):
        assert changed(before, contents_of(world)) <= may_change
        assert reading_of(local) in (old_reading, new_reading, None)
        if (marker := local / ".weight_sync/state.json").exists():
            assert_same(local, versions[int(json.loads(marker.read_text())["version"])])
        if random.random() < 0.3:
            killed(monkeypatch, job, at_call(random.randint(1, 20)))
        job()
        assert files_without_records() == after
