"""Eager decoding is bound by the host, so the Python calls that a block adds to its ops are counted."""

import sys
from pathlib import Path

import torch

import fla_layers
from tests.models.support import make_model, make_tokens

OPS = tuple(str(Path(fla_layers.__file__).parent / name) for name in ("ops", "runtime"))


def calls_outside_ops(work):
    count = depth = 0  # the depth of calls within an op

    def note(frame, event, _):
        nonlocal count, depth
        if event == "call":
            depth += bool(depth or frame.f_code.co_filename.startswith(OPS))
            count += not depth
        elif event == "return" and depth:
            depth -= 1

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(before)
    return count


def calls_in_a_step(blocks):
    model, tokens = make_model(torch.float32, num_hidden_layers=blocks, use_short_conv=False), make_tokens(1, 3)

    def generate(steps):
        model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=steps, cuda_graph=False)

    generate(3)
    return calls_outside_ops(lambda: generate(3)) - calls_outside_ops(lambda: generate(2))


def test_a_decoding_step_makes_few_calls():
    one, two = calls_in_a_step(1), calls_in_a_step(2)
    assert 0 < two - one <= 45
    assert one + 23 * (two - one) <= 1400
