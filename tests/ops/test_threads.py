"""Every op runs in a thread that has never touched the GPU, as a server's or a streamer's."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from fla_layers import ops
from fla_layers.runtime import launch
from tests.ops.calls import IN_PLACE, NAMES, bound, calls
from tests.ops.test_toolchain import run_python

UNCHECKED_CALL = launch.Launch.__call__


def in_fresh_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_launch_selects_its_device_and_binds_a_context_once_for_each_thread(monkeypatch):
    @contextmanager
    def guard(index):
        current.append(index)
        yield
        current.pop()

    def work():
        for index in (0, None, 0, 1, 0):
            kernel = {(1, 1, 1): lambda **_: launched_on.append(current[-1])}
            launch.Launch(kernel, 1, SimpleNamespace(index=index))()

    current, bound_devices, launched_on = [0], [], []
    monkeypatch.setattr(launch, "_torch", SimpleNamespace(_cuda_getDevice=lambda: current[-1]))
    monkeypatch.setattr(launch.Launch, "__call__", UNCHECKED_CALL)
    monkeypatch.setattr(torch.cuda, "device", guard)
    monkeypatch.setattr(torch.cuda, "set_device", bound_devices.append)
    in_fresh_thread(work)
    in_fresh_thread(work)
    assert bound_devices == [0, 1] * 2 and launched_on == [0, 0, 0, 1, 0] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_an_op_runs_in_a_fresh_thread(name):
    torch.use_deterministic_algorithms(False)  # it fills new tensors, which would bind the context
    op, inputs = bound(calls(128, 64)[name], "triton", torch.bfloat16)

    def train():
        leaves = [x.detach().requires_grad_() for x in inputs]
        roots = [x for x in op(*leaves) if x.requires_grad]
        return torch.autograd.grad(roots, leaves, [x.detach() for x in roots], materialize_grads=True) if roots else ()

    for work in [lambda: op(*inputs), train][: 1 if name in IN_PLACE else 2]:
        expected = work()
        work()  # leaves memory in the allocator's cache, so that the thread has no call to CUDA before its launch
        torch.testing.assert_close(in_fresh_thread(work), expected, rtol=2e-2, atol=2e-2, equal_nan=True)


@pytest.mark.gpu
def test_a_single_pass_runs_in_a_fresh_thread():
    torch.use_deterministic_algorithms(False)
    q = torch.randn(64, 64, 4, 64, device="cuda", dtype=torch.bfloat16)
    g = -q.abs() / 16
    expected = [ops.chunk_gla(q, q, q, g)[0] for _ in range(2)].pop()
    assert torch.equal(in_fresh_thread(lambda: ops.chunk_gla(q, q, q, g)[0]), expected)


BESIDE_A_CAPTURE = """
from concurrent.futures import ThreadPoolExecutor
import torch
from fla_layers.ops import chunk_gla
from fla_layers.runtime.launch import Launch

def in_fresh_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()

q = torch.randn(1, 128, 2, 64, device="cuda", dtype=torch.bfloat16)
g = -q.abs() / 16
expected = chunk_gla(q, q, q, g)[0]

def capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = chunk_gla(q, q, q, g)[0]  # this thread's first op
        in_fresh_thread(Launch({(1, 1, 1): lambda **_: None}, 1, q.device))  # binds a context, and runs nothing
    graph.replay()
    assert torch.equal(output, expected)

in_fresh_thread(capture)
"""


@pytest.mark.gpu
def test_binding_a_context_spoils_no_capture():
    run_python(BESIDE_A_CAPTURE)
