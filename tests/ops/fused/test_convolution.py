import pytest
import torch

from fla_layers.ops import short_convolution
from fla_layers.ops.fused import convolution_step, kernels
from fla_layers.ops.fused.records import Convolution
from tests.helpers import DEVICE, TOLERANCE, assert_close
from tests.ops.fused.harness import assert_matches, convolution, every_path, randn

# Batch, time, width, with bias and history, boundaries, lengths
CASES = {
    "dense": (2, 35, 4, False, None, None),
    "two chunks": (1, 130, 3, True, [0, 130], None),
    "padding that begins just after a run": (2, 40, 4, False, None, [33, 34]),
    "short": (2, 2, 6, True, None, None),
    "padded step": (3, 1, 4, True, None, [1, 0, 1]),
    "one tap": (1, 5, 1, True, None, None),
    "packed": (1, 40, 4, False, [0, 0, 2, 2, 37, 40], None),
    "packed and continued": (1, 40, 4, True, [0, 0, 2, 37, 40, 40], [0, 1, 33, 3, 0]),
}


def table(values):
    return None if values is None else torch.tensor(values, device=DEVICE, dtype=torch.int32)


@every_path
@pytest.mark.parametrize("case", CASES)
def test_matches_the_oracle(case, backend, dtype):
    batch, time, width, continued, boundaries, lengths = CASES[case]
    count, channels = batch if boundaries is None else len(boundaries) - 1, 72 if boundaries is None else 16
    inputs = [randn(batch, channels, time, dtype=dtype).mT, randn(channels, 1, width, dtype=dtype)]
    inputs += [
        randn(*shape, dtype=dtype) if continued else None for shape in [(channels,), (count, width - 1, channels)]
    ]

    def op(*inputs):
        return short_convolution(*inputs, True, cu_seqlens=table(boundaries), lengths=table(lengths), backend=backend)

    assert_matches(op, lambda *inputs: convolution(*inputs, boundaries, lengths), *inputs)
    with torch.no_grad():
        output, history = op(*inputs)
    expected = convolution(*(None if x is None else x.double() for x in inputs), boundaries, lengths)
    assert_close(output, expected[0], TOLERANCE[dtype])
    assert torch.equal(history.double(), expected[1])


@pytest.mark.parametrize("result", [0, 1], ids=["output", "history"])
def test_gradients_through_one_result_alone(result, backend):
    inputs = randn(2, 2, 8), randn(8, 1, 4), None, randn(2, 3, 8)
    assert_matches(
        lambda *x: short_convolution(*x, True, backend=backend)[result], lambda *x: convolution(*x)[result], *inputs
    )


@every_path
@pytest.mark.parametrize("width", [1, 4])
@torch.no_grad()
def test_steps_that_may_overwrite_the_history_match_the_oracle(width, backend, dtype):
    rows, channels = (64, 6144) if DEVICE == "cuda" else (3, 24)  # a race needs a busy card
    x, weight = randn(rows, 5, channels, dtype=dtype), randn(channels, 1, width, dtype=dtype)
    first = history = randn(rows, width - 1, channels, dtype=dtype)
    expected = convolution(x.double(), weight.double(), None, history.double(), None, [0] + [5] * (rows - 1))
    outputs = []
    for token in x.split(1, 1):
        output, history = convolution_step(token, weight, None, history, table([0] + [1] * (rows - 1)), backend)
        outputs.append(output)
    assert_close(torch.cat(outputs, 1)[1:], expected[0][1:], TOLERANCE[dtype])
    assert torch.equal(history.double(), expected[1])
    assert (history is first) == (backend == "triton")


def test_nan_stays_in_its_sequence(backend):
    x, weight = randn(1, 9, 16), randn(16, 1, 4)
    x.data[0, 3:5] = torch.nan
    output, _ = short_convolution(x, weight, cu_seqlens=table([0, 3, 5, 9]), backend=backend)
    (dx,) = torch.autograd.grad(output.sum(), x)
    assert output[0, :, 0].isnan().tolist() == dx[0, :, 0].isnan().tolist() == [False] * 3 + [True] * 2 + [False] * 4


def test_bad_boundaries_stay_inside_the_tensors(accesses, monkeypatch):
    x, weight, history = randn(1, 40, 8), randn(8, 1, 4), randn(3, 3, 8)
    boundaries = torch.tensor([-7, 90, 3, 2**40])
    inputs = Convolution(x, weight, None, history, boundaries, torch.tensor([99, -4, 2]), True, "triton")
    monkeypatch.setattr(Convolution, "placed", lambda unchecked: unchecked)
    kernels.bind_convolution(inputs)(inputs)
    kernels.bind_convolution_backward((inputs, x, history))((inputs, x, history))
    assert accesses and all(accesses)


@pytest.mark.parametrize(("batch", "time"), [(0, 5), (2, 0)])
def test_empty_input_keeps_the_history(batch, time, backend):
    history = randn(batch, 3, 8)
    output, following = short_convolution(randn(batch, time, 8), randn(8, 1, 4), None, history, True, backend=backend)
    assert output.shape == (batch, time, 8)
    assert torch.equal(following, history)
    assert torch.equal(torch.autograd.grad(following, history, history)[0], history)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.zeros(5, 8)),
        ("weight", torch.zeros(8, 4)),
        ("bias", torch.zeros(4)),
        ("history", torch.zeros(1, 4, 8)),
        ("cu_seqlens", torch.tensor([0, 6])),
        ("lengths", torch.tensor([1, 2])),
    ],
)
def test_bad_calls_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        short_convolution(**{"x": torch.zeros(1, 5, 8), "weight": torch.zeros(8, 1, 4), name: value})
