"""Random layout files."""

_GLOBS = ("*norm*", "*bias", "*layers.1.*", "*proj*", "*weight")


def layout_by_name(random, shapes):
    """For weights whose names and shapes in the result are known."""
    mesh = _mesh(random)
    chosen = random.sample(sorted(shapes), min(len(shapes), 12))
    entries = []
    for name in chosen:
        lines = []
        if shape := shapes[name]:
            axis = random.randrange(len(shape))
            lines.append(f"split = {{ tp = {axis} }}")
            if shape[axis] > 1 and random.random() < 0.25:
                first = random.choice([shape[axis] // 2, random.randrange(1, shape[axis])])
                lines.append(f"parts = [{first}, {shape[axis] - first}]")
        entries.append(_entry(random, mesh, name, lines))
    return _document(mesh, entries)


def layout_by_glob(random):
    """For a known family in any naming."""
    mesh = _mesh(random)
    entries = [
        _entry(random, mesh, glob, [f"split = {{ tp = {random.choice([0, -1])} }}"])
        for glob in _GLOBS
        if random.random() < 0.7
    ]
    return _document(mesh, entries)


def _mesh(random):
    return {"pp": random.choice([1, 1, 2]), "tp": random.choice([2, 2, 2, 3, 4])}


def _entry(random, mesh, match, lines):
    if mesh["pp"] > 1 and random.random() < 0.7:
        lines = [*lines, f"at = {{ pp = {random.randrange(mesh['pp'])} }}"]
    return "\n".join(["[[tensors]]", f'match = "{match}"', *lines])


def _document(mesh, entries):
    sizes = "\n".join(f"{axis} = {size}" for axis, size in mesh.items())
    return "\n".join([f"[mesh]\n{sizes}", *entries]) + "\n"
