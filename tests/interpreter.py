"""Makes Triton's interpreter several times as fast. Kernels run the same operations and give the same bits."""

import inspect
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from fla_layers.runtime.launch import Launch
from tests.interpreter_shortcuts import take_shortcuts


def speed_up(monkeypatch):
    builder = interpreter.interpreter_builder
    # These checks feed an assertion that the interpreter drops, since its `debug` option is off.
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
    monkeypatch.setattr(interpreter.ScanOps, "generic_scan", scan_by_slices)
    patch_once_in_each_launch(monkeypatch)
    derive_each_type_once(monkeypatch)
    match_operands_once(monkeypatch)
    find_builtins_once(monkeypatch)
    take_shortcuts(monkeypatch)


def check_bound_launches(monkeypatch):
    """On a GPU, a `Launch` keeps its first build. That is wrong if a later call would have needed another."""
    launch = Launch.__call__

    def specialization(x):
        if isinstance(x, TensorDescriptor):
            return specialization(x.base), x.shape, x.strides, x.block_shape
        if isinstance(x, tuple):
            return [specialization(item) for item in x]
        if torch.is_tensor(x):
            return x.dtype, x.data_ptr() % 16 == 0
        return (x == 1, x % 16 == 0, abs(x) < 2**31) if type(x) is int else float if type(x) is float else x

    def checked(self, *arguments):
        found = specialization(arguments)
        assert vars(self).setdefault("first", found) == found
        assert set(self._kernel.arg_names[len(arguments) :]) <= self._bound.keys()
        launch(self, *arguments)

    monkeypatch.setattr(Launch, "__call__", checked)


def scan_by_slices(scan, operands):
    """Calls the kernel's combining function once for each step along the axis, not once for each element."""
    steps = []
    for index in range(operands[0].handle.data.shape[scan.axis]):
        step = [scan.to_tensor(x.handle.data.take([index], scan.axis), x.dtype) for x in operands]
        if steps:
            combined = scan.combine_fn.fn(*steps[-1], *step)
            step = combined if isinstance(combined, tuple) else [combined]
        steps.append(step)
    joined = [np.concatenate([x.handle.data for x in slices], scan.axis) for slices in zip(*steps, strict=True)]
    return [scan.to_tensor(data, x.dtype) for data, x in zip(joined, operands, strict=True)]


def patch_once_in_each_launch(monkeypatch):
    """The interpreter patches all of `triton.language` again whenever one jitted function calls another."""
    launch, patch_language, modules = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def fresh_launch(executor, *args, **kwargs):
        modules.clear()
        with np.errstate(all="ignore"):  # as on a GPU; pytest's filter covers only Triton's own NumPy calls
            return launch(executor, *args, **kwargs)

    def patch_if_new(function):
        if (module := function.__globals__["__name__"]) in modules:
            return None
        modules.add(module)
        return patch_language(function)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_if_new)


def derive_each_type_once(monkeypatch):
    """Every operation builds and validates the type and shape of its result, which takes longer than the arithmetic."""
    build_block, build_tensor, numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, numpy_types = {}, {}, {}

    def block(self, element_ty, shape):
        if (key := (element_ty.name, *(getattr(size, "value", size) for size in shape))) not in blocks:
            build_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    def known_numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    monkeypatch.setattr(tl.block_type, "__init__", block)
    monkeypatch.setattr(tl.tensor, "__init__", tensor)
    monkeypatch.setattr(interpreter, "_get_np_dtype", known_numpy_type)


def match_operands_once(monkeypatch):
    """The operands' types decide which casts and broadcasts they need, so Triton works that out once for each pair."""
    check, broadcast = TritonSemantic.binary_op_type_checking_impl, TritonSemantic.broadcast_impl_value
    conversions, broadcasts = {}, {}

    def kind(x):
        return x.type.name if type(x) is tl.tensor else repr(x) if type(x) in (bool, int, float) else None

    def conversion(semantic, before, after):
        if type(before) is not tl.tensor:
            return lambda _: after
        dtype = after.dtype
        return (lambda x: x) if before.dtype == dtype else lambda x: semantic.cast(x, dtype)

    def checked(self, lhs, rhs, *args, **kwargs):
        if known := conversions.get(key := (kind(lhs), kind(rhs), *args, *kwargs.items())):
            return broadcasted(self, known[0](lhs), known[1](rhs))
        results = check(self, lhs, rhs, *args, **kwargs)
        if key[0] and key[1]:
            conversions[key] = conversion(self, lhs, results[0]), conversion(self, rhs, results[1])
        return results

    def repeat(builder, before, after):
        type, shape = after.type, after.handle.data.shape
        if after is before:
            return lambda x: x
        if before.type.is_block():
            return lambda x: tl.tensor(builder.create_broadcast(x.handle, shape), type)
        ir_type = type.to_ir(builder)
        return lambda x: tl.tensor(builder.create_splat(ir_type, x.handle), type)

    def broadcasted(self, lhs, rhs):
        if known := broadcasts.get(key := (lhs.type.name, rhs.type.name)):
            return known[0](lhs), known[1](rhs)
        results = broadcast(self, lhs, rhs)
        broadcasts[key] = repeat(self.builder, lhs, results[0]), repeat(self.builder, rhs, results[1])
        return results

    monkeypatch.setattr(TritonSemantic, "binary_op_type_checking_impl", checked)
    monkeypatch.setattr(TritonSemantic, "broadcast_impl_value", broadcasted)


def find_builtins_once(monkeypatch):
    """Each launch searches all members of `triton.language` for those that it must patch."""
    names = cache(lambda owner: [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)])

    def patch_builtins(owner, *args):
        for name in names(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *args)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_builtins)
