"""The chunk scans against fla: bfloat16 in and float32 out, on [B, T, H, D] or [B, T, H]."""

from functools import partial

import torch
from torch import Tensor

from fla_layers.ops import chunk_global_cumsum, chunk_local_cumsum
from scripts.benchmark_cases.case import Case, Contest, shape_name


def scan_contest(shape: tuple[int, ...], local: bool) -> Contest:
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    def ours() -> list[Tensor]:
        if local:
            return [chunk_local_cumsum(x, 64, head_first=False)]
        return [chunk_global_cumsum(x, torch.float32, head_first=False)]

    def peer() -> list[Tensor]:
        from fla.ops import utils

        return [utils.chunk_local_cumsum(x, 64) if local else utils.chunk_global_cumsum(x)]

    return Contest(ours, peer, 3 * x.nbytes)


CASES = [
    Case(shape_name(shape), "local cumsum" if local else "global cumsum", "fla", partial(scan_contest, shape, local))
    for shape in [(8, 4096, 16, 128), (1, 131072, 4, 128), (32, 32768, 32)]
    for local in (True, False)
]
