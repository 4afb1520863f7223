"""Prints the kernels' relative errors against the float64 recurrence: python -m tests.ops.gla.error_table"""

import torch

from tests.helpers import relative_error
from tests.ops.recurrences import STEEPNESS, random_problem

if __name__ == "__main__":
    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for steepness in STEEPNESS:
            problem = random_problem((2, 512, 2, 128, 128), dtype, steepness)
            truth = problem.truth()
            errors = {name: relative_error(x, truth[name]) for name, x in problem.solve(backend="triton").items()}
            print(dtype, steepness, *(f"{name} {error:.1e}" for name, error in errors.items()), sep=" | ")
