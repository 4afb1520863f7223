"""What holds for every sparse op."""

import random
from itertools import accumulate

import numpy as np
import pytest
import torch

from fla_layers.runtime import sequences
from tests.helpers import TOLERANCE, assert_close
from tests.ops.covering import covering
from tests.ops.sparse.cases import NAMES, PACKABLE, Shape, cases, packed
from tests.ops.sparse.harness import assert_matches, assert_same_bits, cast, draw, solve

each_op = pytest.mark.parametrize("name", NAMES)
PIECEWISE = [
    "csa_select",
    "msa_select",
    "shared_mqa",
    "gqa_blocks",
    "csa_loss",
    "csa_warm_up",
    "msa_loss",
    "msa_warm_up",
]
PER_TOKEN = [name for name in PACKABLE if not name.endswith(("loss", "warm_up"))]
PER_HEAD, PER_ENTRY = ("bias", "sink"), ("entries", "keys")


def random_shape(generator):
    lengths = [generator.choice([0, 1, 2, 5, 16, 33, 70]) for _ in range(generator.randint(1, 3))]
    lengths[generator.randrange(len(lengths))] += 1
    choices = {
        "kv_heads": [1, 2, 3],
        "group": [1, 2, 3],
        "size": [1, 4, 9],
        "value_size": [1, 4, 7],
        "block": [1, 2, 3, 5, 16, 40],
        "top_k": [1, 2, 5, 12],
        "window": [1, 2, 3, 8, 65, 500],
        "dilation": [1, 1, 2, 5, 90],
    }
    sizes = {name: generator.choice(values) for name, values in choices.items()}
    if generator.random() < 0.5:
        return packed(0, *accumulate(lengths), **sizes)
    return Shape(generator.randint(1, 3), max(lengths), **sizes)


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes(limit_pieces, seed):
    torch.manual_seed(seed)
    shape = random_shape(random.Random(seed))
    if seed % 3 == 0:
        limit_pieces(4000)
    for name, case in cases(shape).items():
        results, truth = case.solve("torch", torch.float64), case.truth()
        # Absolute, because many of these shapes have gradients that are exactly zero.
        torch.testing.assert_close(
            results,
            truth,
            rtol=0,
            atol=TOLERANCE[torch.float64],
            msg=lambda text, name=name: f"{name}, {shape}: {text}",
        )


@each_op
@pytest.mark.parametrize(
    ("dtype", "time"), [(torch.float16, 7), pytest.param(torch.bfloat16, 70, marks=pytest.mark.gpu)], ids=str
)
def test_kernels_in_half_precision(name, dtype, time):
    """Over 7 tokens with 3 keys each, bfloat16's rounding does not average out."""
    cases(Shape(batch=1, time=time, top_k=5, size=24, dilation=1))[name].check("triton", dtype)


@pytest.mark.parametrize(
    ("name", "block"), [("shared_mqa", 2), ("csa_loss", 2), ("gqa_blocks", 2), ("gqa_blocks", 16), ("msa_loss", 2)]
)
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_lists_in_half_precision_outside_deterministic_mode(name, block, dtype):
    torch.use_deterministic_algorithms(False)
    cases(Shape(batch=1, time=block + 5, size=24, block=block))[name].check("triton", dtype)


@covering(40, name=NAMES, dtype=[torch.float16, torch.bfloat16, torch.float64])
def test_dtypes_on_the_pytorch_path(name, dtype):
    case = cases(Shape(time=20, kv_heads=2))[name]
    results = case.check("auto" if dtype == torch.float64 else "torch", dtype)
    wide = torch.promote_types(dtype, torch.float32)
    expected = {
        "hca": [dtype, wide],
        "indexer": [wide],
        "selector": [torch.int32, dtype],
        "positions": [torch.int32, torch.bool],
    }
    expected |= dict.fromkeys(["shared_mqa", "gqa_positions", "gqa_blocks"], expected["hca"])
    expected |= {key: [torch.int32] for key in ("csa_select", "msa_select", "topk_blocks")}
    expected |= {key: [wide] for key in NAMES if key.endswith(("loss", "warm_up"))}
    assert [x.dtype for key, x in results.items() if key.startswith("result")] == expected.get(name, [dtype])


@covering(40, name=NAMES, shape=[Shape(time=11, kv_heads=2), packed(0, 0, 9, 9, 10, 23)], elements=[1, 150])
def test_many_pieces_on_the_pytorch_path(limit_pieces, name, shape, elements):
    limit_pieces(elements)
    cases(shape)[name].check("torch")


@covering(8, name=PIECEWISE, shape=[Shape(time=5, top_k=4), packed(0, 0, 3, 10, top_k=4)])
def test_many_pieces_in_the_kernels(limit_pieces, name, shape):
    limit_pieces(48)
    cases(shape)[name].check("triton")


def test_pieces_of_large_blocks_in_the_kernels(limit_pieces):
    limit_pieces(400)
    cases(packed(0, 3, 22, block=16, top_k=2))["msa_loss"].check("triton")


def rows_of(name, results, cut, block):
    """The results for the tokens before `cut`."""
    stop = cut // block if name.endswith("compress") else cut
    return {key: x[:, :stop] for key, x in results.items()}


@pytest.mark.parametrize("name", [name for name in PER_TOKEN if name not in ("clip", "shift", "gqa_positions")])
def test_later_tokens_change_nothing(backend, name):
    case, cut = cases(Shape(batch=1, time=8, top_k=5))[name], 5

    def run(inputs):
        results = case.op(**inputs, **case.options, backend=backend)
        return rows_of(name, dict(enumerate(results if isinstance(results, tuple) else [results])), cut, 2)

    changed = {key: x.clone() for key, x in case.inputs.items()}
    for key, x in changed.items():
        if x.is_floating_point() and key not in PER_HEAD:
            later = x[:, cut // 2 if key in PER_ENTRY else cut :]
            later.copy_(100 * draw(*later.shape))
    assert_same_bits(run(changed), run(case.inputs))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", PER_TOKEN)
def test_nan_stays_in_its_sequence(backend, name):
    case = cases(packed(0, 2, 7, 9, top_k=4, dilation=1))[name]

    def middle(key):
        return slice(1, 3) if key.removeprefix("gradient of ") in PER_ENTRY else slice(2, 7)

    spoiled = {}
    for key, x in case.inputs.items():
        if x.is_floating_point() and key not in PER_HEAD:
            spoiled[key] = torch.full_like(x, torch.nan)
            spoiled[key][:, middle(key)] = x[:, middle(key)]
    results, truth = case.solve(backend, **spoiled), case.truth()
    places = {key: middle(key) for key in results if not key.endswith(PER_HEAD)}
    places |= {"result 0": slice(1, 3)} if name.endswith("compress") else {}
    results, truth = ({key: each[key][:, place] for key, place in places.items()} for each in (results, truth))
    assert_matches(results, truth, torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["csa_loss", "csa_warm_up", "msa_loss", "msa_warm_up"])
def test_nan_in_a_masked_sequence_stays_out_of_the_loss(backend, name):
    case = cases(packed(0, 6, 8, top_k=5))[name]
    case.inputs["mask"][:, 6:] = False
    expected = case.truth()["result 0"]
    inputs = {key: x.clone() for key, x in cast(case.inputs, torch.float32).items()}
    for x in inputs.values():
        if x.is_floating_point():
            x[:, x.shape[1] * 6 // 8 :] = torch.nan
    assert_close(case.op(**inputs, **case.options, backend=backend), expected, TOLERANCE[torch.float32])


EMPTY_SHAPES = {
    "batch": Shape(batch=0),
    "time": Shape(time=0),
    "heads": Shape(kv_heads=0),
    "channels": Shape(size=0, value_size=0),
    "packed": packed(0, 0, 0),
}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param(name, shape, id=f"{name}-{axis}")
        for axis, shape in EMPTY_SHAPES.items()
        for name, case in cases(shape).items()
        if not all(x.numel() for x in case.inputs.values())
    ],
)
def test_empty_tensors(backend, name, shape):
    case = cases(shape)[name]
    results = case.solve(backend)
    hollow = {key: x.to("meta") for key, x in cast(case.inputs, torch.float32).items()}
    promised = case.op(**hollow, **case.options)
    for index, x in enumerate(promised if isinstance(promised, tuple) else [promised]):
        assert (results[f"result {index}"].shape, results[f"result {index}"].dtype) == (x.shape, x.dtype)
    for key, x in results.items():
        assert not x.isnan().any(), key
        assert shape.batch * shape.time or not x.any(), key


def strided(x):
    """The same values, at every other element of a tensor whose axes lie in reverse order."""
    reverse = tuple(reversed(range(x.ndim)))
    return torch.stack([x.permute(reverse)] * 2, -1).contiguous()[..., 1].permute(reverse)


@each_op
def test_any_strides_and_tables_in_int64(backend, name):
    case = cases(Shape(time=4, top_k=5, dilation=1) if name not in PACKABLE else packed(0, 1, 6, top_k=5, dilation=1))[
        name
    ]
    inputs = {key: strided(x.long() if x.dtype == torch.int32 else x) for key, x in case.inputs.items()}

    def with_strided_cotangents(**arguments):
        results = case.op(**arguments)
        for x in results if isinstance(results, tuple) else [results]:
            if x.requires_grad and x.ndim:
                x.register_hook(strided)
        return results

    case._replace(op=with_strided_cotangents, inputs=inputs).check(backend)


@pytest.mark.gpu
@each_op
def test_tables_may_stay_on_the_cpu(backend, name):
    case = cases(packed(0, 9, 23))[name]
    tables = {key: x.cpu() for key, x in case.inputs.items() if x.dtype == torch.int32 and name != "positions"}
    assert_matches(case.solve(backend, **tables), case.truth(), torch.float32)


@covering(4, name=["shared_mqa", "gqa_positions", "msa_loss"], backend=["triton", "torch"])
def test_deterministic_mode_repeats_its_bits(backend, name):
    case = cases(Shape(batch=1, time=6, top_k=8))[name]
    assert_same_bits(case.solve(backend), case.solve(backend))


@pytest.mark.parametrize("name", ["shared_mqa", "csa_compress", "indexer", "msa_select", "csa_warm_up", "msa_loss"])
def test_tables_of_one_layout_are_read_in_each_call(backend, name):
    """On the CPU, the longest sequence sets the width of the scores."""
    for cut in (4, 1):
        case = cases(packed(0, cut, 8))[name]
        assert_matches(case.solve(backend, cu_seqlens=torch.tensor([0, cut, 8])), case.truth(), torch.float32)
    with pytest.raises(ValueError, match="cu_seqlens falls from 12 to 8"):
        case.solve(backend, cu_seqlens=torch.tensor([0, 12, 8]))


def test_deterministic_mode_holds_for_a_layout_that_was_planned_outside_it():
    case = cases(Shape(batch=1, time=3))["gqa_positions"]
    for deterministic in (False, True, False):
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            case.solve("triton")
        assert ("aten::index_add_" in {event.name for event in profile.events()}) == deterministic


def garbage(like, generator):
    dtype = generator.choice([torch.int32, torch.int64])
    wild = torch.tensor([torch.iinfo(dtype).min, -1, 2**30, torch.iinfo(dtype).max], dtype=dtype)
    tame = torch.randint(like.max() + 3, like.shape, dtype=dtype)
    return torch.where(torch.rand(like.shape) < 0.25, wild[torch.randint(4, like.shape)], tame)


@pytest.fixture
def accesses(accesses, monkeypatch):
    """Checks a tile's even and odd rows apart, since one kernel takes them from two tensors in a single load."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    load = InterpreterBuilder.create_masked_load

    def in_two_halves(builder, pointers, mask, *rest):
        if pointers.data.ndim != 2:
            return load(builder, pointers, mask, *rest)
        is_odd = np.arange(len(pointers.data))[:, None] % 2 == 1
        even, odd = (load(builder, pointers, TensorHandle(mask.data & x, mask.dtype), *rest) for x in (~is_odd, is_odd))
        return TensorHandle(np.where(is_odd, odd.data, even.data), even.dtype)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", in_two_halves)
    return accesses


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "block", "deterministic"),
    [(name, 2, name not in ("gqa_blocks", "csa_loss")) for name in NAMES if name not in ("clip", "causal")]
    + [("gqa_blocks", 16, True), ("msa_loss", 16, True)],
)
def test_kernels_stay_inside_the_tensors_whatever_the_tables_hold(monkeypatch, accesses, name, block, deterministic):
    monkeypatch.setattr(sequences, "check_boundary_values", lambda *_: None)  # as for tables on a GPU
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    generator = random.Random(name)
    case = cases(packed(0, 2, 2, 6, block=block))[name]
    for _ in range(2):
        tables = {key: garbage(x, generator) for key, x in case.inputs.items() if x.dtype == torch.int32}
        solve(case.op, cast(case.inputs | tables, torch.float32), **case.options, backend="triton")
    assert len(accesses) > 2
    assert all(accesses)
