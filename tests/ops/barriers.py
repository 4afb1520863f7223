"""Finds a barrier of a Gluon kernel whose shared memory the compiler has also given to something else.

The card may write a barrier's state there at any later time, and does when it switches between processes.
"""

import math
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from triton._C.libtriton import ir, nvidia
from triton.backends.nvidia.compiler import CUDABackend

_PLACED = re.compile(r"allocation\.offset = (\d+)(?:.*allocation\.size = (\d+))?")
_DECLARED = re.compile(r"ttg\.local_alloc .*-> !ttg\.memdesc<([\dx]+)x([a-z]+)(\d+),")


def overlaid_barriers(text):
    """The offsets of such barriers, in the text of a module whose memory has been placed."""
    buffers = []
    for line in text.splitlines():
        if placed := _PLACED.search(line):
            start, size, is_barrier = int(placed[1]), int(placed[2] or 1), False
            if "ttg.local_alloc" in line:
                if not (declared := _DECLARED.search(line)):
                    raise ValueError(f"cannot tell the size of {line.strip()}")
                size = math.prod(map(int, declared[1].split("x"))) * int(declared[3]) // 8
                is_barrier = declared[2] + declared[3] == "i64"
            buffers.append((start, start + size, is_barrier))
    if not any(is_barrier for *_, is_barrier in buffers):
        raise ValueError("found no barrier, expected one in each Gluon kernel")
    return [
        start
        for start, end, is_barrier in buffers
        if is_barrier and sum(other[0] < end and start < other[1] for other in buffers) > 1
    ]


class _Placed(Exception):
    """Ends a build once its memory is placed."""


def refuse_overlaid_barriers():
    """From now on, in each of Hopper's own kernels."""
    make_llir = CUDABackend.make_llir

    def with_offsets(compiler, module, *arguments):
        def stop(passes):
            passes.run(copy, "place memory")
            raise _Placed

        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "kernel.ttgir")).write_text(str(module), encoding="utf-8")
            copy = ir.parse_mlir_module(str(file), module.context)
        copy.context = module.context
        with mock.patch.object(nvidia.passes.ttnvgpuir, "add_allocate_tensor_memory", stop), suppress(_Placed):
            make_llir(compiler, copy, *arguments)
        return str(copy)

    def checked(compiler, module, *arguments):
        name = module.get_entry_func_name()
        if name.startswith("hopper_") and (offsets := overlaid_barriers(with_offsets(compiler, module, *arguments))):
            raise AssertionError(f"{name} has barriers under other buffers, at {offsets}")
        return make_llir(compiler, module, *arguments)

    CUDABackend.make_llir = checked
