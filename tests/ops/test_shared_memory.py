"""The largest tiling of each kernel, compiled for a small card and a large one. `make compile-all` has the rest."""

import re

import pytest

from tests.ops.shared_memory import CHECKOUT, LARGEST, LIMITS, kernel_of, shared_memory


@pytest.mark.parametrize("card_name", LIMITS)
def test_the_largest_tiles_fit_shared_memory(card_name):
    built = shared_memory(card_name, *LARGEST[card_name])
    assert list(built) == LARGEST[card_name]
    assert {build: size for build, size in built.items() if size > LIMITS[card_name]} == {}


@pytest.mark.parametrize("card_name", LIMITS)
def test_no_kernel_is_left_out(card_name):
    source = "\n".join(file.read_text(encoding="utf-8") for file in (CHECKOUT / "fla_layers" / "ops").rglob("*.py"))
    kernels = re.findall(r"^def ([a-z]\w*_kernel)\(", source, re.MULTILINE)
    assert sorted(map(kernel_of, LARGEST[card_name])) == sorted(kernels)
