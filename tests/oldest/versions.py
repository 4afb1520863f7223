"""Only `make test-oldest` collects this file. It fails if that run is not on the oldest supported releases."""

import re
from importlib import import_module
from pathlib import Path

import pytest
from packaging.version import Version


@pytest.mark.parametrize("package", ["transformers", "accelerate"])
def test_the_version_in_force_is_the_declared_floor(package):
    (floor,) = re.findall(rf'"{package}>=([\d.]+)', (Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert Version(import_module(package).__version__) == Version(floor)
