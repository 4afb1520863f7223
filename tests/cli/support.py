import json
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
LINE = "The naïve fox paid 5 € for a 🦊 mask.\n"
TEXT = LINE * 60
QUICK = ["--max-steps", "2", "--batch-size", "4", "--sequence-length", "48"]


def read_log(folder):
    return json.loads((folder / "training_log.json").read_text())


def losses(folder):
    return [entry["loss"] for entry in read_log(folder)["history"] if "loss" in entry]


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def python_command(*arguments):
    return [sys.executable, *map(str, arguments)]


def offline_environment(**variables):
    return os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | variables


def run_python(*arguments, cwd, **variables):
    environment = offline_environment(**variables)
    return subprocess.run(python_command(*arguments), cwd=cwd, env=environment, capture_output=True, encoding="utf-8")
