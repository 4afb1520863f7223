"""Each tiling, compiled for the cards that it is chosen for. Only `make compile-all` collects this file."""

from itertools import product

import pytest

from tests.ops.shared_memory import LARGEST, LIMITS, kernel_of, shared_memory

FEWEST_KERNELS = {"gla": 4, "attention": 6, "scans": 2, "every-scan": 1, "sparse": 5, "sparse-stages": 6}
CASES = [
    *(f"gla:{case}" for case in ["bfloat16:128:128", "bfloat16:512:512", "float16:128:128", "float32:128:128"]),
    *(f"attention:{dtype}:{size}:{size}" for dtype in ("bfloat16", "float32") for size in (64, 128, 256)),
    *(f"sparse:{dtype}:{size}" for dtype in ("bfloat16", "float32") for size in (64, 128, 256)),
    "sparse:bfloat16:512",
    "sparse-stages:float32",
]
LARGE_CARDS_ONLY = [("sparse:float32:512", "sm_90")]
# The scans take the same tiles on every card, so the smaller one decides.
SCANS = [
    *(f"scans:{dtype}:{inner}" for dtype in ("bfloat16", "float32", "float64") for inner in (1, 4, 64)),
    "every-scan:float32",
    "every-scan:float64",
    "every-scan:float16",
]


@pytest.mark.parametrize(
    ("case", "card_name"), [*product(CASES, LIMITS), *product(SCANS, ["sm_86"]), *LARGE_CARDS_ONLY]
)
def test_tiles_fit_and_none_exceeds_the_largest_on_record(case, card_name):
    built = shared_memory(card_name, case, *LARGEST[card_name])
    own = {build: size for build, size in built.items() if build.startswith(f"{case}/")}
    assert len(set(map(kernel_of, own))) >= FEWEST_KERNELS[case.split(":")[0]]
    assert {build: size for build, size in own.items() if size > LIMITS[card_name]} == {}
    record = {kernel_of(build): built[build] for build in LARGEST[card_name]}
    larger = {build: size for build, size in own.items() if size > record[kernel_of(build)]}
    assert larger == {}, f"put the largest of these into LARGEST[{card_name!r}] in tests/ops/shared_memory.py"
