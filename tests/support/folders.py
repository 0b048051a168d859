"""The working folder. contextlib has `chdir` only from Python 3.11."""

import os
from contextlib import contextmanager


@contextmanager
def working_in(folder):
    previous = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)
