"""The scans against torch and fla, along axis 1. The chunk scans take [B, T, H, D] or [B, T, H]."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks.case import Contest, OpCase, shape_name
from benchmarks.ops import op_suite
from fla_layers.ops import chunk_global_cumsum, chunk_local_cumsum, cumsum, normed_cumsum

CHUNK = 64
Scan = Callable[[Tensor], Tensor]


def fla_global(x: Tensor) -> Tensor:
    from fla.ops.utils import chunk_global_cumsum

    if x.ndim < 3:
        return chunk_global_cumsum(x.view(-1, x.shape[-1], 1)).view(x.shape)
    return chunk_global_cumsum(x)


def fla_columns(x: Tensor) -> Tensor:
    """As one head of many columns, which fla reads together. As many heads, it would read each by itself."""
    return fla_global(x[:, :, None]).squeeze(2) if x.ndim == 3 else fla_global(x)


def fla_local(x: Tensor) -> Tensor:
    from fla.ops.utils import chunk_local_cumsum

    return chunk_local_cumsum(x, CHUNK)


def torch_cumsum(x: Tensor) -> Tensor:
    return x.cumsum(min(x.ndim - 1, 1), dtype=torch.float32)


def torch_local(x: Tensor) -> Tensor:
    return x.unflatten(1, (-1, CHUNK)).cumsum(2, dtype=torch.float32).flatten(1, 2)


def over_total(scan: Scan, x: Tensor) -> Tensor:
    sums = scan(x)
    return sums / sums[:, -1:]


SCANS: dict[str, dict[str, Scan]] = {
    "cumsum": {"ours": lambda x: cumsum(x, min(x.ndim - 1, 1)), "torch": torch_cumsum, "fla": fla_columns},
    "normed cumsum": {
        "ours": normed_cumsum,
        "torch": partial(over_total, torch_cumsum),
        "fla": partial(over_total, fla_global),
    },
    "local cumsum": {
        "ours": partial(chunk_local_cumsum, chunk_size=CHUNK, head_first=False),
        "torch": torch_local,
        "fla": fla_local,
    },
    "global cumsum": {
        "ours": partial(chunk_global_cumsum, dtype=torch.float32, head_first=False),
        "torch": torch_cumsum,
        "fla": fla_global,
    },
}


def scan_contest(shape: tuple[int, ...], work: str, dtype: torch.dtype, peer: str) -> Contest:
    """Every result is float32."""
    x = (torch.rand if work == "normed cumsum" else torch.randn)(shape, device="cuda", dtype=dtype)

    @cache
    def tuned_peer() -> Scan:
        if x.shape[-1] > 2**20:  # fla would tune for minutes on so long a row, and keeps one choice for all lengths
            SCANS[work][peer](x[..., : 2**20].contiguous())
        return SCANS[work][peer]

    return Contest(lambda: [SCANS[work]["ours"](x)], lambda: [tuned_peer()(x)], x.nbytes + 4 * x.numel())


def cases(
    shapes: list[tuple[int, ...]], works: list[str], dtype: torch.dtype, peers: tuple[str, ...] = ("torch", "fla")
) -> list[OpCase]:
    return [
        OpCase(shape_name(shape), work, peer, partial(scan_contest, shape, work, dtype, peer))
        for shape in shapes
        for work in works
        for peer in peers
    ]


CASES = [
    *cases([(2**28,), (4096, 32768), (8, 2**24), (8, 8192, 2048), (1, 2**20, 128)], ["cumsum"], torch.float32),
    *cases([(1024, 131072)], ["normed cumsum"], torch.float32),
    *cases(
        [(8, 4096, 16, 128), (1, 131072, 4, 128), (32, 32768, 32)], ["local cumsum", "global cumsum"], torch.bfloat16
    ),
]
SMALL_CASES = [
    *cases([(16384,), (2**20,), (64, 1024)], ["cumsum"], torch.float32, ("torch",)),
    *cases([(1, 128256), (64, 128256)], ["normed cumsum"], torch.float32, ("torch",)),
]
SUITES = {"scans": op_suite(CASES, "fla"), "scans-small": op_suite(SMALL_CASES)}
