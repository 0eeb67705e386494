"""What a test does when a real part is missing: skip on a laptop, fail in CI."""

import os
import shutil

import pytest


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def program(name, *, also_in=()):
    """The path of an installed program."""
    search = os.pathsep.join([os.environ.get("PATH", ""), *map(str, also_in)])
    return shutil.which(name, path=search) or missing(f"the program {name}")
