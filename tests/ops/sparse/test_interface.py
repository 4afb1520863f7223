"""Errors, autocast and torch.compile."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fla_layers.ops import grouped_output_projection
from tests.helpers import DEVICE
from tests.ops.covering import covering
from tests.ops.sparse.cases import NAMES, PACKABLE, Shape, cases, packed
from tests.ops.sparse.harness import assert_matches, assert_same_bits, cast, draw

each_op = pytest.mark.parametrize("name", NAMES)


def call(name, shape=None, **changes):
    case = cases(shape or Shape())[name]
    return case.op(**cast(case.inputs, torch.float32) | case.options | changes)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("clip", {"kernel_size": 0}, ValueError, "kernel_size is 0, expected at least 1"),
        ("clip", {"kernel_size": (3, 3)}, TypeError, r"kernel_size is \(3, 3\), expected an integer"),
        ("clip", {"dilation": 0}, ValueError, "dilation is 0, expected at least 1"),
        ("clip", {"dilation": 2**21}, ValueError, "dilation is 2097152, expected at most"),
        ("clip", {"mode": "wrap"}, ValueError, "mode is 'wrap', expected 'clip', 'shift' or 'causal'"),
        ("clip", {"scale": "1"}, TypeError, "scale must be a number"),
        ("clip", {"q": draw(2, 7, 3, 257)}, ValueError, "q has head size 257, expected at most 256"),
        ("clip", {"k": draw(2, 8, 1, 8)}, ValueError, "k has shape .*time=7"),
        ("clip", {"k": draw(2, 7, 2, 8), "v": draw(2, 7, 2, 8)}, ValueError, "k has 2 heads, expected a divisor"),
        ("clip", {"v": draw(2, 7, 1, 5).half()}, TypeError, "q, k and v have dtypes"),
        ("hca_compress", {"bias": draw(0, 8)}, ValueError, "bias has shape .* expected a block size from 1"),
        ("hca_compress", {"bias": draw(2, 7)}, ValueError, "bias has shape .*channels=8"),
        ("hca_compress", {"logits": draw(2, 7, 8).half()}, TypeError, "logits has dtype torch.float16, expected"),
        ("csa_compress", {"values": draw(2, 7, 15)}, ValueError, "values has 15 channels, expected 2 streams"),
        ("hca", {"q": draw(2, 7, 3, 513)}, ValueError, "q has shape .* heads of size 512"),
        ("hca", {"block_size": 0}, ValueError, "block_size is 0, expected at least 1"),
        ("hca", {"window": 0}, ValueError, "window is 0, expected at least 1"),
        ("hca", {"window": None}, ValueError, "one of tokens and window, expected both or neither"),
        ("hca", {"tokens": None}, ValueError, "one of tokens and window, expected both or neither"),
        ("hca", {"sink": draw(2)}, ValueError, "sink has shape .*heads=3"),
        ("hca", {"see_own_block": 1}, TypeError, "see_own_block is 1, expected True or False"),
        ("indexer", {"weights": draw(2, 7, 2)}, ValueError, "weights has shape .*heads=3"),
        ("indexer", {"keys": draw(2, 3, 4)}, ValueError, "keys has shape .*dim=5"),
        ("selector", {"top_k": 0}, ValueError, "top_k is 0, expected at least 1"),
        ("selector", {"entries": draw(2, 4, 8)}, ValueError, "entries has shape .*entries=3"),
        ("csa_select", {"top_k": 2**17}, ValueError, "top_k is 131072, expected at most"),
        ("shared_mqa", {"indices": None}, ValueError, "entries, without indices, has shape"),
        ("shared_mqa", {"indices": None, "entries": draw(2, 7, 3, 8)}, ValueError, "block_size .* without indices"),
        ("shared_mqa", {"valid": draw(2, 7, 4) > 0}, ValueError, "valid has shape .*slots=3"),
        ("csa_loss", {"entries": draw(2, 4, 8)}, ValueError, "entries has shape .*entries=3"),
        ("csa_loss", {"index_scale": "1"}, TypeError, "index_scale must be a number"),
        ("block_max", {"causal": None}, TypeError, "causal is None, expected True or False"),
        ("block_max", {"block_size": 2.0}, TypeError, "block_size is 2.0, expected an integer"),
        ("topk_blocks", {"local_block": None}, TypeError, "local_block must be a tensor"),
        ("msa_select", {"index_keys": draw(2, 6, 5)}, ValueError, "index_keys has length 6, expected at least"),
        ("positions", {"length": -1}, ValueError, "length is -1, expected at least 0"),
        ("gqa_blocks", {"block_size": 0}, ValueError, "block_size is 0, expected at least 1"),
        ("gqa_blocks", {"selected": draw(2, 7, 3, 3).int()}, ValueError, "selected has shape .*kv_heads=1"),
        ("msa_loss", {"k": draw(2, 7, 3, 8)}, ValueError, "k has shape .*kv_heads=1"),
        ("msa_loss", {"block_size": None}, ValueError, "blocks came without block_size"),
        ("msa_loss", {"index_scale": "1"}, TypeError, "index_scale must be a number"),
    ],
)
def test_bad_arguments_are_named(name, change, error, message):
    with pytest.raises(error, match=message):
        call(name, **change)


@each_op
def test_each_tensor_is_checked_under_its_own_name(name):
    case = cases(packed(0, 3, 7))[name]
    inputs = cast(case.inputs, torch.float32)
    for index, (key, x) in enumerate(inputs.items()):
        faults = [(x[..., None], ValueError, "has shape"), (x.to(torch.int8), TypeError, "has dtype")]
        faults.append((x.tolist(), TypeError, "must be a tensor"))
        faults += [(x.to("meta"), ValueError, "is on meta")] if index else []
        for bad, error, message in faults:
            with pytest.raises(error, match=f"^{key} {message}"):
                case.op(**inputs | {key: bad}, **case.options)
    with pytest.raises(ValueError, match="backend is 'cuda'"):
        case.op(**inputs, **case.options, backend="cuda")


@pytest.mark.parametrize("name", PACKABLE)
def test_bad_boundaries_are_refused(name):
    for boundaries, message in (([0, 12, 8, 16], "falls from 12 to 8"), ([0, 15], "runs from 0 to 15"), ([0], "has 1")):
        with pytest.raises(ValueError, match=f"cu_seqlens {message}"):
            call(name, Shape(batch=1, time=16), cu_seqlens=torch.tensor(boundaries))
    with pytest.raises(ValueError, match="cu_seqlens needs packed input of batch size 1"):
        call(name, cu_seqlens=torch.tensor([0, 7]))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("hca", {"entries": draw(1, 4, 8)}, "entries has length 4, expected 3 with cu_seqlens"),
        ("msa_select", {"index_keys": draw(1, 9, 5)}, "index_keys has length 9, expected 7 with cu_seqlens"),
        ("indexer", {"block_size": None}, "cu_seqlens came without block_size"),
        ("shared_mqa", {"block_size": None}, "cu_seqlens came without block_size"),
    ],
)
def test_packed_keys_must_be_laid_out_as_the_queries(name, change, message):
    with pytest.raises(ValueError, match=message):
        call(name, packed(0, 3, 7), **change)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([draw(2, 5, 7)], "weight_group has 2 groups of 5 inputs, expected 24"),
        ([draw(2, 12, 7), draw(13, 4)], "weight_final has shape .*inputs=14"),
    ],
)
def test_projection_weights_must_fit(weights, message):
    with pytest.raises(ValueError, match=message):
        grouped_output_projection(draw(1, 5, 4, 6), *weights)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "positions"])
def test_the_kernels_refuse_float64_and_do_not_fall_back(name):
    with pytest.raises(TypeError, match="backend='triton' takes float16, bfloat16 or float32"):
        cases(Shape())[name].solve("triton", torch.float64)


@covering(
    18, name=[name for name in NAMES if name not in ("selector", "block_max")], dtype=[torch.float16, torch.bfloat16]
)
def test_autocast_sets_the_dtype_but_not_the_accumulators(name, dtype):
    case = cases(Shape(time=20))[name]
    case = case._replace(inputs=cast(case.inputs, dtype))
    under_autocast = case._replace(op=torch.autocast(DEVICE, dtype)(case.op)).solve("auto")
    results = {key: x for key, x in case.solve("auto", dtype).items() if key.startswith("result")}
    torch.testing.assert_close({key: under_autocast[key] for key in results}, results, rtol=0, atol=0)
    assert_matches(under_autocast, case.truth(), dtype)


@pytest.mark.parametrize(
    "name",
    [name for name in NAMES if name not in ("clip", "causal", "hca_compress", "hca", "csa_warm_up", "msa_warm_up")],
)
# their stages, or their op on blocks, stay
@pytest.mark.slow_if(lambda name: name in ("csa_select", "msa_select", "gqa_positions"))
def test_compiled_equals_eager_at_changing_lengths(name):
    torch.compiler.reset()
    is_dynamic = name == "shared_mqa"  # from the start, and in its options too: slow, so for the op with most of them
    for time in (31, 50) if is_dynamic else (20, 31, 50):
        case = cases(packed(0, 7, time))[name]
        op = torch.compile(case.op, fullgraph=True, dynamic=is_dynamic or None, backend="aot_eager")
        compiled = case._replace(op=op)
        with torch.compiler.set_stance("fail_on_recompile" if time == 50 else "default"):
            assert_same_bits(compiled.solve("auto"), case.solve("auto"))


class AgainstFakes(TorchDispatchMode):
    """Compares each call of a registered op, backward ones too, with what its fake promises the compiler."""

    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "fla_layers":
            return op(*args, **kwargs or {})
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        before = [x.clone() for x in tensors]
        results, promised = op(*args), op(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args))
        torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
        owners = {x.untyped_storage().data_ptr() for x in tensors}
        for real, fake in zip(tree_leaves(results), tree_leaves(promised), strict=True):
            assert (real.shape, real.dtype, real.storage_offset()) == (fake.shape, fake.dtype, 0), op
            assert real.is_contiguous() and fake.is_contiguous(), op
            assert not real.numel() or real.untyped_storage().data_ptr() not in owners, f"{op} returns an alias"
            owners.add(real.untyped_storage().data_ptr())
        self.calls += 1
        return results


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("clip", "causal")])
def test_fakes_describe_the_real_results(backend, name):
    case = cases(Shape(batch=1, time=4, kv_heads=1 if backend == "triton" else 2, dilation=1))[name]
    with AgainstFakes() as mode:
        case.solve(backend, torch.float16)
    assert mode.calls


@each_op
def test_results_may_be_changed_in_place(name):
    case = cases(Shape())[name]
    inputs = {key: x.requires_grad_(x.is_floating_point()) for key, x in cast(case.inputs, torch.float32).items()}
    for result in tree_leaves(case.op(**inputs, **case.options)):
        squared = result * result
        assert torch.equal(result.mul_(result.clone()), squared)
