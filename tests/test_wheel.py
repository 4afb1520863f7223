"""The built wheel, in an environment that has only the dependencies that it declares."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[1]
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
EXTRAS = ["datasets", "pyarrow", "tensorboard", "peft", "trl"]
FIND = "import importlib.util, sys; print(*(s.origin for s in map(importlib.util.find_spec, sys.argv[1:]) if s))"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    environment |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build_wheel(folder):
    """From a copy, since setuptools leaves files in the source and would pack stale ones from there."""
    source = shutil.copytree(CHECKOUT, folder / "source", symlinks=True, ignore=NOT_SOURCE)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    shutil.rmtree(source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def dependencies(distribution):
    """Direct and indirect ones, as installed here."""
    found, pending = {}, [(distribution, "")]
    while pending:
        parent, extra = pending.pop()
        for requirement in map(Requirement, parent.requires or []):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                for wanted in {"", *requirement.extras}:
                    if (requirement.name, wanted) not in found:
                        found[requirement.name, wanted] = metadata.distribution(requirement.name)
                        pending.append((found[requirement.name, wanted], wanted))
    return found.values()


def install(wheel, environment):
    """Links the dependencies in, which spares downloading torch again. Returns the site-packages folder."""
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    run(*pip, "install", "--no-deps", "--no-index", wheel, cwd=environment)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(environment)}))
    (installed,) = metadata.distributions(path=[str(packages)])
    for dependency in dependencies(installed):
        for entry in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (packages / entry).is_symlink():
                (packages / entry).symlink_to(dependency.locate_file(entry))
    return packages


def test_the_wheel_holds_the_package_alone_and_trains_and_generates(tmp_path):
    wheel = build_wheel(tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if not name.split("/")[0].endswith(".dist-info")}
    modules = {file.relative_to(CHECKOUT).as_posix() for file in (CHECKOUT / "fla_layers").rglob("*.py")}
    assert packed == modules | {"fla_layers/py.typed"}
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        assert {name.partition("/")[2] for name in archive.getnames() if name.endswith(".py")} == modules

    packages, commands = install(wheel, tmp_path / "environment"), tmp_path / "environment" / "bin"
    (work := tmp_path / "work").mkdir()
    found = run(commands / "python", "-c", FIND, "fla_layers", *EXTRAS, cwd=work).stdout
    assert found.strip() == str(packages / "fla_layers" / "__init__.py")

    assert run(commands / "fla-layers", "--version", cwd=work).stdout == f"fla-layers {wheel.name.split('-')[1]}\n"
    (work / "text.txt").write_text("abc" * 2000)
    flags = ["--data", "text.txt", "--output-dir", "model", "--max-steps", 20, "--sequence-length", 32]
    run(commands / "fla-layers", "train", *flags, cwd=work)
    flags = ["--model", "model", "--prompt", "abcab", "--max-new-tokens", 7]
    assert run(commands / "fla-layers", "generate", *flags, cwd=work).stdout == "cabcabc\n"
