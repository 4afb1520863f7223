"""What pyproject.toml declares, against what the package imports."""

import ast
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from setuptools.config.pyprojecttoml import load_file  # Python 3.10 has no tomllib

CHECKOUT = Path(__file__).parents[1]
PROJECT = load_file(CHECKOUT / "pyproject.toml")["project"]
EXTRAS = PROJECT["optional-dependencies"]
USED_BY_THE_TRAINER = {"accelerate", "tensorboard"}


def names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def imported_modules():
    for file in (CHECKOUT / "fla_layers").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_the_imported_ones():
    providers = metadata.packages_distributions()
    modules = set(imported_modules()) - sys.stdlib_module_names - {"fla_layers"}
    imported = {canonicalize_name(providers.get(module, [module])[0]) for module in modules}
    for_users = [line for extra, lines in EXTRAS.items() if extra not in ("test", "lint") for line in lines]
    assert names(PROJECT["dependencies"] + for_users) == imported | USED_BY_THE_TRAINER


def test_installing_leaves_the_triton_that_came_with_torch():
    """ROCm's and XPU's builds have other names than `triton`, which would overwrite their files."""
    assert "triton" not in names(PROJECT["dependencies"])
    assert names(EXTRAS["triton"]) == {"triton"}
    assert any("triton" in Requirement(line).extras for line in EXTRAS["test"])
