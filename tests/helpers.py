from contextlib import contextmanager

import torch

# Kernel tests run on the GPU where there is one, and in Triton's interpreter otherwise.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 5e-3}


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    difference = (actual - expected).norm()
    return 0.0 if difference == 0 else (difference / expected.norm()).item()


def assert_close(actual, expected, tolerance, name="result"):
    """Relative error of the whole tensor. NaN fails, and so does a zero output against a small true one."""
    assert actual.shape == expected.shape, f"{name}: shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    error = relative_error(actual, expected)
    assert error < tolerance, f"{name}: relative error {error:.2e}, allowed {tolerance:.0e}"


@contextmanager
def no_waiting_for_the_gpu():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
