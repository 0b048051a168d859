"""The releases of torch and verl that judge the rank files, as arguments of `judge`."""

from tests.support.releases import conda_python, installed

_SMALL = ("omegaconf==2.3.0", "codetiming==1.4.0")
_OLD = ("transformers==4.52.4", "peft==0.15.2", "tensordict==0.6.2", "accelerate==1.7.0")
_NEW = ("transformers==5.9.0", "peft==0.19.1", "tensordict==0.10.0", "accelerate==1.13.0")
_NOT_IN_THE_TESTS = ("antlr4-python3-runtime==4.9.3", "pyvers==0.1.0", "importlib_metadata==8.7.0")
_CONDA = {
    "2.6.0": ("cpu_generic*", "verl==0.4.1", _OLD),
    "2.10.0": ("cpu_generic*", "verl==0.9.1", _NEW),
    "2.12.1": ("cpu_mkl*", "verl==0.9.1", _NEW),
}
WITH_VERL = (*_CONDA, "2.13.0")
"""conda-forge has no 2.11, which verl 0.9.1 pins. 2.12 pickles the same attributes."""
ALL = ("2.4.1", "2.6.0", "2.9.1", "2.10.0", "2.12.1", "2.13.0")


def with_verl(torch):
    if torch not in _CONDA:  # The tests' own torch.
        more = "tensordict==0.10.0", "orjson==3.11.3", "zipp==3.23.0", "cloudpickle==3.1.1"
        return {"path": [installed("verl==0.9.1", *more, *_SMALL, *_NOT_IN_THE_TESTS)]}
    build, verl, needs = _CONDA[torch]
    pip = [(*needs, *_SMALL, "pillow"), ("--no-deps", verl)]
    return {"python": conda_python(f"pytorch={torch}={build}", pip=pip)}


def with_torch(torch):
    if torch in WITH_VERL:
        return with_verl(torch)
    return {"python": conda_python(f"pytorch={torch}=cpu_generic*", "numpy")}
