"""The delta rules and Mamba-2's gates against fla. Shapes are B, T, H, HV, K, V."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Contest, OpCase
from benchmarks.cases.delta_peer import GATE_BOUND, SAFE_GATE, Op, fla_op
from benchmarks.cases.gla import document_boundaries
from benchmarks.measure import DEVICE
from benchmarks.ops import op_suite
from fla_layers import ops

DTYPE = torch.bfloat16
OURS: dict[str, tuple[Op, Op]] = {
    "gated_delta": (ops.chunk_gated_delta_rule, ops.fused_recurrent_gated_delta_rule),
    "kda": (ops.chunk_kda, ops.fused_recurrent_kda),
    "mamba2": (ops.chunk_gla, ops.fused_recurrent_gla),
}


class Workload(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    bounded: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return {} if self.kind == "mamba2" else {"use_qk_l2norm_in_kernel": True}

    def random_inputs(self) -> dict[str, Tensor]:
        batch, time, key_heads, heads, key_size, value_size = self.shape
        tokens = partial(torch.randn, batch, time, device=DEVICE, dtype=DTYPE)
        rates = torch.logspace(-3, 1, heads, device=DEVICE)[:, None]
        g = -F.softplus(tokens(heads, key_size if self.kind == "kda" else 1, dtype=torch.float32)) * rates
        inputs = {
            "q": tokens(key_heads, key_size),
            "k": tokens(key_heads, key_size),
            "v": tokens(heads, value_size),
            "g": (g.clamp(min=GATE_BOUND) if self.bounded else g).squeeze(3),
        }
        return inputs if self.kind == "mamba2" else inputs | {"beta": tokens(heads).sigmoid()}


def chunk_contest(workload: Workload, backward: bool, **peer_options: Any) -> Contest:
    kind, (batch, time, _, heads, key_size, value_size), bounded = workload
    inputs = workload.random_inputs()
    d_output = torch.randn_like(inputs["v"])

    def run(op: Op, inputs: dict[str, Tensor], d_output: Tensor, **options: Any) -> list[Tensor]:
        leaves = {name: x.detach().requires_grad_(backward) for name, x in inputs.items()}
        output, _ = op(**leaves, **workload.options, **options)
        if not backward:
            return [output]
        gradients = dict(zip(leaves, torch.autograd.grad(output, list(leaves.values()), d_output), strict=True))
        return [output.detach(), *(gradients[name] for name in "qkv")]  # fla has the others less accurately

    def peer() -> list[Tensor]:
        return run(fla_op(kind), inputs, d_output, **peer_options, **SAFE_GATE if bounded else {})

    one_row = {name: x.flatten(0, 1)[None] for name, x in inputs.items()}, d_output.flatten(0, 1)[None]
    packed = partial(run, OURS[kind][0], *one_row, cu_seqlens=document_boundaries(batch * time))
    input_bytes = sum(x.nbytes for x in inputs.values())
    # A delta rule also reads the state with its keys, and scores them against each other.
    reads = 1 if kind == "mamba2" else 2
    per_token = 2 * (1 + reads) * key_size * value_size + 2 * 64 * reads * (key_size + value_size)
    return Contest(
        partial(run, OURS[kind][0], inputs, d_output),
        peer,
        3 * input_bytes + 2 * d_output.nbytes if backward else input_bytes + d_output.nbytes,
        batch * time * heads * per_token * (3 if backward else 1),
        variants={} if peer_options else {"packed": packed},
    )


def decode_contest(workload: Workload) -> Contest:
    """fla's public steps write a new state, which moves as many bytes."""
    arguments = workload.random_inputs() | workload.options | {"output_final_state": True}
    state = torch.randn(workload.shape[0], *workload.shape[3:], device=DEVICE)
    return Contest(
        partial(OURS[workload.kind][1], **arguments, initial_state=state.clone(), in_place=True),
        lambda: fla_op(workload.kind, "fused_recurrent")(**arguments, initial_state=state),
        2 * state.nbytes,
    )


def chunk_cases(name: str, workload: Workload) -> list[OpCase]:
    """fla keys its autotuner by `safe_gate` where that matters, so bounded gates share the other KDA's winners."""
    tuned_as, contest = name.removesuffix("-bounded"), partial(chunk_contest, workload)
    case = partial(OpCase, name, settings={"shape": workload.shape}, tuned_as=tuned_as)
    cases = [case("forward + backward", "fla", partial(contest, True)), case("forward", "fla", partial(contest, False))]
    if workload.kind != "mamba2":
        kept = partial(contest, True, disable_recompute=True)
        work = "forward + backward, fla with `disable_recompute`"
        cases.append(case(work, "fla", kept, needs_peer=True, tuned_like=(tuned_as,), family=name))
    return cases


def decode_case(name: str) -> OpCase:
    workload = Workload(WORKLOADS[name].kind, (256, 1, *WORKLOADS[name].shape[2:]))
    build, settings = partial(decode_contest, workload), {"shape": workload.shape}
    return OpCase(name, "decode step in place", "fla", build, settings=settings, family="decode")


WORKLOADS = {
    "gdn": Workload("gated_delta", (4, 4096, 16, 16, 128, 128)),
    "gdn-next": Workload("gated_delta", (2, 8192, 16, 32, 128, 128)),
    "gdn-long": Workload("gated_delta", (1, 65536, 4, 8, 128, 128)),
    "mamba": Workload("mamba2", (4, 4096, 32, 32, 128, 64)),
    "kda": Workload("kda", (2, 4096, 32, 32, 128, 128)),
    "kda-bounded": Workload("kda", (2, 4096, 32, 32, 128, 128), bounded=True),
}
CHUNK_CASES = [case for name, workload in WORKLOADS.items() for case in chunk_cases(name, workload)]
SUITES = {
    "delta": op_suite(CHUNK_CASES, "fla"),
    "delta-decode": op_suite([decode_case(name) for name in ("gdn", "gdn-next", "mamba", "kda")], "fla"),
}
