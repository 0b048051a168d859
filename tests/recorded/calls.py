"""Steps that call the Python API. What they return is noted as a command's JSON is."""

import dataclasses
import hashlib
import io
import json
import logging

import numpy


def _describe(array):
    digest = hashlib.sha256(numpy.ascontiguousarray(array).tobytes()).hexdigest()[:12]
    return f"{array.dtype} {array.shape} {digest}"


def _open(reshard, path, dtype=None, **options):
    with reshard.open(path, framework="numpy", workers=1, **options) as weights:
        return {"tensors": {name: _describe(array) for name, array in weights.full(dtype)}}


def _load(reshard, path, like=None, misfit=None, **options):
    """Fill zeros of the shapes in `like`, or in the source. `misfit` names a wrong one to add."""
    state = options.pop("state", "model")
    shown = {"src": like} if like else {"src": path, **options}
    with reshard.open(**shown, framework="numpy", state=state, workers=1) as weights:
        target = {name: numpy.zeros_like(array) for name, array in weights.full()}
    if misfit:
        target[misfit] = numpy.zeros(3, "float32")
    report = dataclasses.asdict(reshard.load(target, path, workers=1, **options))
    return {**report, "filled": {name: _describe(array) for name, array in target.items()}}


CALLS = {"open": _open, "load": _load}


def run_call(name, path, options):
    """Return an exit status, the result as JSON, and the warnings and the error."""
    import reshard

    errors = io.StringIO()
    handler = logging.StreamHandler(errors)
    logging.getLogger("reshard").addHandler(handler)
    try:
        return 0, json.dumps(CALLS[name](reshard, path, **options)), errors.getvalue()
    except reshard.Error as error:
        return 1, "", f"{errors.getvalue()}{type(error).__name__}: {error}"
    except Exception as error:
        return 1, "", f"{errors.getvalue()}Not a reshard.Error: {error!r}"
    finally:
        logging.getLogger("reshard").removeHandler(handler)
