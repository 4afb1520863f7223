"""Sparse attention in bfloat16 at the production head shapes, as steps that run forward and backward."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.case import Call, Case, Contest, OpCase
from benchmarks.measure import alternating_ms, check_finite, kernel_ms
from benchmarks.ops import op_suite
from benchmarks.runner import Runner, Suite
from fla_layers import ops

HEADS = 64
WINDOW = 128
LENGTHS = 16384, 65536, 131072
Mode = Literal["clip", "shift", "causal"]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _step(forward: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], d_output: Tensor) -> list[Tensor]:
    """`forward` returns the output, and perhaps a loss."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    output, *losses = forward(*leaves)
    gradients = torch.autograd.grad([output, *losses], leaves, [d_output, *[None] * len(losses)], allow_unused=True)
    return [output, *(x for x in gradients if x is not None)]


def dense(tokens: int) -> Call:
    def forward(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return [F.scaled_dot_product_attention(q, k, v, is_causal=True)]

    *inputs, d_output = (_random(1, HEADS, tokens, 128) for _ in range(4))
    return partial(_step, forward, inputs, d_output)


def _deepseek_inputs(tokens: int, block_size: int, streams: int) -> list[Tensor]:
    """Queries, the window's tokens, sinks, and what the compressor takes."""
    inputs = [_random(1, tokens, HEADS, 512), _random(1, tokens, 512), _random(HEADS)]
    return inputs + _compressor_inputs(tokens, block_size, streams * 512)


def _compressor_inputs(tokens: int, block_size: int, channels: int) -> list[Tensor]:
    return [_random(1, tokens, channels), _random(1, tokens, channels), _random(block_size, channels)]


def heavily_compressed(tokens: int) -> Call:
    def forward(q: Tensor, window: Tensor, sink: Tensor, *pooled: Tensor) -> list[Tensor]:
        entries = ops.heavily_compressed_attention_compress(*pooled)
        return [ops.heavily_compressed_attention(q, entries, 128, tokens=window, window=WINDOW, sink=sink)[0]]

    return partial(_step, forward, _deepseek_inputs(tokens, 128, 1), _random(1, tokens, HEADS, 512))


def compressed_sparse(tokens: int, with_loss: bool = False) -> Call:
    def forward(
        index_q: Tensor, weights: Tensor, q: Tensor, window: Tensor, sink: Tensor, *pooled: Tensor
    ) -> list[Tensor]:
        entries = ops.compressed_sparse_attention_compress(*pooled[:3])
        indexer = index_q, ops.compressed_sparse_attention_compress(*pooled[3:]), weights
        indices = ops.compressed_sparse_attention_select(*indexer, 512, 4)
        output, lse = ops.compressed_sparse_attention_shared_mqa(
            q, entries, indices, tokens=window, window=WINDOW, sink=sink
        )
        if not with_loss:
            return [output]
        loss = ops.compressed_sparse_attention_indexer_loss(
            *indexer, q, entries, lse, 4, indices, index_scale=8192**-0.5
        )
        return [output, loss]

    inputs = [_random(1, tokens, 64, 128), _random(1, tokens, 64), *_deepseek_inputs(tokens, 4, 2)]
    return partial(_step, forward, inputs + _compressor_inputs(tokens, 4, 256), _random(1, tokens, HEADS, 512))


def minimax(tokens: int, with_loss: bool = False) -> Call:
    def forward(index_q: Tensor, index_keys: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        blocks = ops.minimax_sparse_attention_select(index_q, index_keys, 16, 128)
        output, lse = ops.minimax_sparse_attention_gathered_gqa(q, k, v, blocks, block_size=128)
        if not with_loss:
            return [output]
        return [output, ops.minimax_sparse_attention_indexer_loss(index_q, index_keys, q, k, lse, blocks, 128)]

    inputs = [_random(1, tokens, 4, 128), _random(1, tokens, 128), *(_random(1, tokens, h, 128) for h in (HEADS, 4, 4))]
    return partial(_step, forward, inputs, _random(1, tokens, HEADS, 128))


def _neighborhood_inputs(tokens: int, heads: int, size: int) -> tuple[list[Tensor], Tensor]:
    *inputs, d_output = (_random(1, tokens, heads, size) for _ in range(4))
    return inputs, d_output


def _neighbours(mode: Mode, dilation: int, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [ops.neighborhood_attention(q, k, v, 255, dilation, mode=mode)]


def neighborhood(tokens: int) -> Call:
    return partial(_step, partial(_neighbours, "clip", 1), *_neighborhood_inputs(tokens, HEADS, 128))


def neighborhood_contest(tokens: int, heads: int, size: int, mode: Mode, dilation: int) -> Contest:
    """FlexAttention gets its own layout and a ready block mask."""

    def is_neighbour(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        centre = query.clamp(127, tokens - 128) if mode == "shift" else query - 127 * dilation * (mode == "causal")
        near = (key - centre).abs() <= 127 * dilation
        return near if dilation == 1 else near & ((query - key) % dilation == 0)

    torch.compiler.reset()
    block_mask = cache(
        lambda: torch.compile(create_block_mask)(is_neighbour, None, None, tokens, tokens, device="cuda")
    )
    flex = torch.compile(flex_attention, dynamic=False)
    inputs, d_output = _neighborhood_inputs(tokens, heads, size)
    *by_head, d_by_head = (x.transpose(1, 2).contiguous() for x in (*inputs, d_output))

    def peer() -> list[Tensor]:
        mask = block_mask()
        return [x.transpose(1, 2) for x in _step(lambda q, k, v: [flex(q, k, v, block_mask=mask)], by_head, d_by_head)]

    ours = partial(_step, partial(_neighbours, mode, dilation), inputs, d_output)
    return Contest(ours, peer, 12 * d_output.nbytes, 14 * 255 * d_output.numel())


def _neighborhood_case(heads: int, size: int, mode: Mode, dilation: int = 1) -> OpCase:
    name = f"1x65536x{heads}x{size} {mode}" + f", dilation {dilation}" * (dilation > 1)
    contest = partial(neighborhood_contest, 65536, heads, size, mode, dilation)
    return OpCase(name, "forward + backward", "Flex", contest)


NEIGHBORHOOD_CASES = [
    _neighborhood_case(HEADS, 128, "clip"),
    _neighborhood_case(HEADS, 128, "shift"),
    _neighborhood_case(HEADS, 128, "causal"),
    _neighborhood_case(HEADS, 128, "clip", dilation=4),
    _neighborhood_case(16, 64, "clip"),
]

DENSE = "dense causal SDPA, flash"
STEPS: dict[str, Callable[[int], Call]] = {
    DENSE: dense,
    "neighborhood": neighborhood,
    "heavily compressed": heavily_compressed,
    "compressed sparse": compressed_sparse,
    "compressed sparse with its indexer loss": partial(compressed_sparse, with_loss=True),
    "MiniMax": minimax,
    "MiniMax with its indexer loss": partial(minimax, with_loss=True),
}
STEP_CASES = [
    Case(
        f"{step}, {tokens} tokens",
        "forward + backward",
        settings={"step": step, "tokens": tokens},
        needs_peer=step == DENSE,
        family=step,
    )
    for tokens in LENGTHS
    for step in STEPS
]


def _build(case: Case) -> Call:
    torch.manual_seed(0)
    torch.cuda.empty_cache()
    return STEPS[case.settings["step"]](case.settings["tokens"])


def _time_and_peak(step: Call) -> dict[str, float]:
    """The peak includes the inputs and the output's gradient."""
    check_finite(step())
    torch.cuda.reset_peak_memory_stats()
    return {"wall_ms": alternating_ms([step], 3)[0], "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def measure_steps(runner: Runner, cases: Sequence[Case]) -> None:
    timed = []
    for case in cases:
        with runner.case(case) as result:
            result |= _time_and_peak(_build(case))
            timed.append((case, result))
    for case, result in timed:  # last, so that the profiler cannot slow a call on the clock
        with runner.amending(result):
            result["kernel_ms"] = kernel_ms(_build(case))


def warm_step(case: Case, side: str) -> None:
    """On the shortest sequence, since several processes share the card's memory."""
    STEPS[case.settings["step"]](min(LENGTHS))()


SUITES = {"neighborhood": op_suite(NEIGHBORHOOD_CASES), "sparse": Suite(STEP_CASES, measure_steps, warm_step)}
