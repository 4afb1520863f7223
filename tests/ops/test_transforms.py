"""Every transform of every op gives the right value, or an error that names the cause."""

from functools import partial

import pytest
import torch
from torch import func

from fla_layers import ops
from fla_layers.ops.attention.across_ranks import attention_across_ranks
from fla_layers.ops.delta import delta_rule_across_ranks
from fla_layers.ops.gla import gla_across_ranks
from fla_layers.runtime.collectives import all_gather
from tests.helpers import DEVICE, assert_close
from tests.ops.calls import IN_PLACE, NAMES, bound, calls
from tests.ops.transforms import TRANSFORMS, along_a_line, check_transforms

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

SCANS = ["cumsum", "normed_cumsum", "chunk_local_cumsum", "chunk_global_cumsum"]
FUSED = ["log_decay", "swiglu", "gated_rms_norm", "rms_norm_linears", "short_convolution", "cross_entropy"]
GATHERS = ["grouped_output_projection", "selector", "block_max"]
INTEGERS = ["csa_select", "msa_select", "topk_blocks", "positions"]
RECURRENCES = [name for name in NAMES if name.startswith(("chunk_", "fused_recurrent_")) and name not in SCANS]
BATCHED = [*RECURRENCES, "merge_state", "merge_states", "hca_compress", "csa_compress"]
# The other inputs of an indexer's loss are its target, which is held fixed by definition.
LEARNERS = {"csa_loss": 3, "csa_warm_up": 3, "msa_loss": 2, "msa_warm_up": 2}


def must_work(name, backend):
    if name in SCANS + GATHERS:
        return set(TRANSFORMS)
    if name in FUSED and backend == "torch":
        return set(TRANSFORMS) - {"dual cotangent"}  # which torch's SiLU refuses
    if name in FUSED:
        return set(TRANSFORMS) - {"dual cotangent", "batched gradients", "jvp by double backward", "double backward"}
    if name in IN_PLACE:
        return set()
    if name == "linear_cross_entropy":
        return {"vmap", "create_graph"}
    return {"create_graph", *(["vmap", "vmap, then backward"] if name in BATCHED else [])}


def smooth(call, name, backend, dtype):
    """The op, and the inputs that it has derivatives for. Ties among scores would leave it none."""
    op, tensors, options = call
    if "scores" in tensors:
        scores = tensors["scores"]
        tensors = tensors | {"scores": scores + torch.arange(scores.shape[-1], device=DEVICE) / 8}
    op, inputs = bound((op, tensors, options), backend, dtype)
    count = LEARNERS.get(name, len(inputs))
    return lambda *moved: op(*moved, *inputs[count:]), inputs[:count]


def test_the_table_has_every_op():
    wrapped = {ops.KVLevel, ops.cascade_attention, ops.merge_state_in_place}
    wrapped |= {ops.rms_norm_linears, ops.grouped_output_projection}
    assert {getattr(ops, name) for name in ops.__all__} - {op for op, *_ in calls().values()} == wrapped


def with_backends(name):
    """The interpreter is slow, so it gets the ops that route by backend, and one of each other family."""
    is_interpreted = name in [*FUSED, "cumsum", "fused_recurrent_gla", "attention", "merge_state", "hca_compress"]
    return [(name, "torch"), pytest.param(name, "triton", marks=[] if is_interpreted else pytest.mark.gpu)]


@pytest.mark.parametrize(
    ("name", "backend"), [x for name in NAMES if name not in INTEGERS for x in with_backends(name)]
)
def test_transforms_are_right_or_refused(name, backend):
    call = calls()[name]
    (op, inputs), (exact, _) = smooth(call, name, backend, torch.float32), smooth(call, name, "torch", torch.float64)
    check_transforms(op, exact, inputs, must_work(name, backend), 1e-3)


@pytest.mark.parametrize("name", INTEGERS[:3])
def test_selection_works_on_dual_inputs(name, backend):
    op, inputs = bound(calls()[name], backend)
    chosen = func.jvp(lambda *x: (x[0], op(*x)[0]), tuple(inputs), tuple(inputs), has_aux=True)[2]
    assert torch.equal(chosen, op(*inputs)[0])


@pytest.mark.parametrize("name", ["chunk_gla", "chunk_kda", "attention", "hca"])
def test_an_op_before_the_differentiated_input_is_not_refused(name, backend):
    op, inputs = bound(calls()[name], backend)
    one, total = inputs[0].new_ones(()), op(*inputs)[0].sum()

    def scaled(factor):
        return factor * op(*inputs)[0].sum()

    assert_close(func.jvp(scaled, (one,), (one,))[1], total, 1e-6)
    assert_close(func.grad(scaled)(one), total, 1e-6)


@pytest.mark.parametrize("tracer", ["export", "compile"])
def test_a_traced_op_refuses_forward_mode_too(tracer):
    class Mixer(torch.nn.Module):
        def forward(self, x):
            return ops.chunk_gla(x, x, x, None)[0]

    x = torch.randn(1, 5, 2, 4, device=DEVICE)
    mixer = torch.export.export(Mixer(), (x,)).module() if tracer == "export" else Mixer()

    def tangent(x):
        return func.jvp(mixer, (x,), (x,))[1]

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="gla has no rule for forward-mode"):
        (tangent if tracer == "export" else torch.compile(tangent, backend="aot_eager"))(x)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "msa_loss"])
def test_a_loss_that_was_traced_without_gradients_refuses_them(name):
    op, inputs = bound(calls()[name], "torch")
    traced = torch.fx.experimental.proxy_tensor.make_fx(along_a_line(op, inputs))(inputs[0].new_zeros(2))
    with pytest.raises(NotImplementedError, match="traced without them"):
        traced(inputs[0].new_zeros(2).requires_grad_()).backward()


ACROSS_RANKS = {
    "gla": lambda group, backend, q, k, v: [gla_across_ranks(q, k, v, -k.square(), None, group, backend)],
    "delta rule": lambda group, backend, q, k, v: [
        delta_rule_across_ranks(q, k, v, -k[..., 0].square(), q[..., 0].sigmoid(), None, group, backend)
    ],
    "attention": lambda group, backend, *qkv: [attention_across_ranks(*qkv, torch.tensor([[5]]), group, None, backend)],
    "all_gather": lambda group, backend, q, k, v: [all_gather(q * k * v, group)],
}


@pytest.fixture(scope="module")
def lone_rank():
    """A group of one, which has the same autograd functions as a larger one, and needs no processes."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", ACROSS_RANKS)
def test_transforms_across_ranks_are_right_or_refused(lone_rank, name, backend):
    op, exact = (partial(ACROSS_RANKS[name], lone_rank, each) for each in (backend, "torch"))
    check_transforms(op, exact, list(torch.randn(3, 1, 5, 2, 4).to(DEVICE)), {"create_graph"}, 1e-3)
