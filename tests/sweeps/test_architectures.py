"""Every language model of transformers, at three sizes. The generator uses no size at all."""

import shutil

import pytest

from tests.support.architectures import CLASSES, FIVE_QUESTIONS, FURTHER_QUESTIONS, SIZES, Case


@pytest.mark.parametrize("half", range(2))
@pytest.mark.parametrize("size", SIZES)
def test_each_architecture(size, half, tmp_path, subtests):
    built = 0
    for name in list(CLASSES)[half::2]:
        folder = tmp_path / name
        folder.mkdir()
        try:
            case = Case(name, SIZES[size], folder)
        except Exception:
            continue
        built += 1
        for question in FIVE_QUESTIONS + (FURTHER_QUESTIONS if size == "usual" else []):
            with subtests.test(f"{name}: {question.__name__}"):
                question(case, folder / question.__name__)
        shutil.rmtree(folder)
    assert built > 165  # Of 184. The rest need a package such as timm, or cannot be made small.
