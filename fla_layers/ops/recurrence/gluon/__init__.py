"""Parts for Hopper's kernels in Gluon, the dialect of Triton in which a kernel places its tiles and orders its waits.

A warp group of four warps computes on tiles of 64 rows, which the copy engine brings through rings in shared memory.
"""

import sys

from triton.experimental.gluon import language as gl

# Triton 3.9 never frees this class, and so prints a page about leaks at exit. Python clears the modules that it holds.
gl.AutoLayout.modules = [module for name, module in sys.modules.copy().items() if name.startswith("triton")]
