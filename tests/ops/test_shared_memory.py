"""Each tiling, compiled for the cards that it is chosen for."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

KERNELS = {"gla": 4, "attention": 6, "scans": 2}
CASES = [
    *(f"gla:{case}" for case in ["bfloat16:128:128", "bfloat16:512:512", "float16:128:128", "float32:128:128"]),
    *(f"attention:{dtype}:{size}:{size}" for dtype in ("bfloat16", "float32") for size in (64, 128, 256)),
]
# The scans take the same tiles on every card, so the smaller one decides.
SCANS = [f"scans:{dtype}:{inner}" for dtype in ("bfloat16", "float32", "float64") for inner in (1, 4, 64)]
LIMITS = {"sm_86": 99 * 1024, "sm_90": 227 * 1024}


@pytest.mark.parametrize(
    ("case", "card_name"), [*product(CASES, LIMITS), *product(SCANS, ["sm_86"]), ("scans:float32:1", "sm_90")]
)
def test_tiles_fit_shared_memory(case, card_name):
    command = [sys.executable, "-m", "tests.ops.build_for_card", card_name, case]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert len({kernel["kernel"] for kernel in built}) == KERNELS[case.split(":")[0]]
    assert [kernel for kernel in built if kernel["shared_memory"] > LIMITS[card_name]] == []
