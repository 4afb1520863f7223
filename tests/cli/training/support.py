import itertools
import signal
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from fla_layers.cli.main import main
from tests.cli.support import CHECKOUT, read_log
from tests.forks import ForkedPython
from tests.helpers import DEVICE, TOLERANCE, assert_close

DOCUMENTS = [f"{number} is {'odd' if number % 2 else 'even'}{'!' * (number * 7 % 11)}" for number in range(20)]
STEPS, LENGTH = 8, 24
# The file makes 13 windows, so the run's 8 steps of 4 cross two ends of an epoch.
EXACT_FLAGS = ["--max-steps", STEPS, "--batch-size", 4, "--sequence-length", LENGTH, "--learning-rate", 0.001]
EXACT_FLAGS += ["--precision", "float32", "--logging-steps", 1]
ROUNDING = TOLERANCE[torch.float32]
TORCHRUN, FORKING_TORCHRUN = "torch.distributed.run", "tests.cli.training.forking_torchrun"


def train(folder, *flags):
    return main(["train", "--output-dir", str(folder), *map(str, flags)])


def command(folder, *flags, processes=2, launcher=TORCHRUN):
    ranks = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", processes]
    return ["-m", launcher, *ranks, "-m", "fla_layers", "train", "--output-dir", folder, *flags]


def launch_forked(folder, *flags, processes=2):
    arguments = command(folder, *flags, processes=processes, launcher=FORKING_TORCHRUN)
    return ForkedPython(*arguments, cwd=CHECKOUT, CUDA_VISIBLE_DEVICES="")


def forked_run(folder, *flags, processes=2):
    with launch_forked(folder, *flags, processes=processes) as process:
        assert process.wait().returncode == 0, process.stderr
    return process.stderr


def saved_steps(folder):
    return sorted(path.name for path in (folder / "checkpoints").glob("step-*"))


@contextmanager
def after_step(step, action):
    """Calls `action(optimizer)` right after that update, counted from the start of the block."""
    steps = itertools.count(1)

    def hook(optimizer, *_):
        if isinstance(optimizer, torch.optim.AdamW) and next(steps) == step:
            action(optimizer)

    with register_optimizer_step_post_hook(hook):
        yield


def stopped_run(folder, *flags, step=3, number=signal.SIGTERM):
    with after_step(step, lambda _: signal.raise_signal(number)):
        assert train(folder, *flags) == 128 + number
    return folder


def assert_same_run(folder, expected, exact=DEVICE == "cpu", name="model.safetensors"):
    """A GPU may add up the embeddings' gradients in any order, and so do other numbers of processes."""
    weights, expected_weights = (load_file(each / name) for each in (folder, expected))
    assert weights.keys() == expected_weights.keys()
    for key, weight in weights.items():
        assert_close(weight, expected_weights[key], 1e-300 if exact else ROUNDING, key)
    for key in ("step", "epoch", "loss", "grad_norm", "learning_rate", "eval_loss"):
        logged, wanted = ([entry.get(key, 0) for entry in read_log(each)["history"]] for each in (folder, expected))
        assert logged == pytest.approx(wanted, rel=0 if exact else ROUNDING, abs=0), key
