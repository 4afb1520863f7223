"""A kernel's launch, bound to all that a layout decides. Triton's own search for the build can outlast the kernel."""

import threading
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from triton import knobs

from fla_layers.runtime.backend import check_interpretable
from fla_layers.runtime.precompile import dry_run
from fla_layers.runtime.records import tensors_of

_torch: Any = torch._C


class _Thread(threading.local):
    def __init__(self) -> None:
        self.bound = {-1}  # the devices that have a context here; -1 is the CPU


_thread = _Thread()


class Launch:
    """One kernel on one grid, with its options and its last arguments `bound` by name.

    A call gives the first arguments. They must have the same dtypes, alignment and constant values each time.
    """

    def __init__(self, kernel: Any, grid: int | tuple[int, ...], device: torch.device, /, **bound: Any) -> None:
        self._kernel, self._device = kernel, -1 if device.index is None else device.index
        self._grid = (*grid, 1, 1)[:3] if isinstance(grid, tuple) else (grid, 1, 1)
        self._bound = {"enable_fp_fusion": True, **bound}  # Triton 3.9 warns unless it is told
        self._launcher: tuple[Any, ...] | None = None

    def __call__(self, *arguments: Any) -> None:
        device, hook = self._device, knobs.runtime.launch_enter_hook
        if device >= 0 and (device != _torch._cuda_getDevice() or device not in _thread.bound):
            with torch.cuda.device(device):
                # A new thread is on device 0 without a context, and a guard that has nothing to switch binds none.
                # TMA descriptors need one. `set_device` always calls cudaSetDevice, which is legal in a capture.
                torch.cuda.set_device(device)
                _thread.bound.add(device)
                self(*arguments)
        elif dry_run.builds is not None:
            if self._launcher is None:
                dry_run.builds[self] = partial(self._build, _without_memory(arguments))
        elif self._launcher is None or getattr(hook, "calls", hook):  # a profiler's hooks
            check_interpretable(*tensors_of(arguments))
            built = self._kernel[self._grid](*arguments, **self._bound)
            if built is not None:  # the interpreter builds nothing
                last = tuple([self._bound[name] for name in self._kernel.arg_names[len(arguments) :]])
                self._launcher = *_launcher_of(built), last
        else:
            launch, fixed, takes_tuple, last = self._launcher
            arguments += last
            stream = _torch._cuda_getCurrentRawStream(device)
            launch(*self._grid, stream, *fixed, *((arguments,) if takes_tuple else arguments))

    def _build(self, arguments: tuple[Any, ...]) -> None:
        """In a thread of its own. The first launch then finds the build in Triton's cache."""
        torch.cuda.set_device(self._device)
        built = self._kernel.warmup(*arguments, grid=self._grid, **self._bound)
        built[self._grid]  # loads it, for which Triton 3.6 compiles a launcher in C


class _Pointer:
    """What Triton asks of a tensor to choose a build."""

    def __init__(self, x: Tensor) -> None:
        address, size = x.data_ptr(), x.untyped_storage().nbytes()
        self.dtype, self.data_ptr, self.ptr_range = x.dtype, lambda: address, lambda: size


def _without_memory(argument: Any) -> Any:
    """So that a dry run frees its tensors when a real one would."""
    if isinstance(argument, Tensor):
        return _Pointer(argument)
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), map(_without_memory, argument))
    if isinstance(getattr(argument, "base", None), Tensor):  # a TMA descriptor, Triton's or Gluon's
        argument = copy(argument)
        argument.base = _Pointer(argument.base)
    return argument


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """For a plan, which must not keep the tensor whose `new_empty` it would call."""
    return partial(torch.empty, tuple(shape), dtype=dtype, device=device)


@cache
def _launcher_of(built: Any) -> tuple[Callable[..., None], tuple[Any, ...], bool]:
    """A function of the grid, the stream, some fixed values and the kernel's arguments, as one tuple or not.

    Triton wraps its C launcher in Python that only allocates scratch memory. For a kernel that needs none, one call
    with a stand-in shows what that wrapper passes on, which differs between releases.
    """
    wrapper, fixed = built.run, (built.function, built.packed_metadata, None, None, None)
    extras = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")
    if type(wrapper).__name__ == "CudaLauncher" and not any(getattr(built.metadata, name, 1) for name in extras):
        probe, argument = copy(wrapper), object()
        passed: list[Any] = []
        probe.launch = lambda *values: passed.extend(values)
        probe(1, 2, 3, 4, *fixed, argument)
        if passed[:4] == [1, 2, 3, 4] and passed[-1] in (argument, (argument,)):
            return wrapper.launch, tuple(passed[4:-1]), passed[-1] is not argument
    return wrapper, fixed, False
