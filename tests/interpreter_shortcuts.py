"""Most operations of an interpreted kernel are one NumPy call behind a dozen layers that depend only on types.

The first operation of each kind goes through Triton, with all of its checks. Later ones repeat that NumPy call.
"""

from functools import partial

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "lt", "le", "gt", "ge", "eq", "ne"]
REFLECTED = ["radd", "rsub", "rmul"]


def take_shortcuts(monkeypatch):
    for name, method in METHODS.items():
        monkeypatch.setattr(tl.tensor, name, method)
    for name, method in CONSTANTS.items():
        monkeypatch.setattr(interpreter_semantic, name, method)


def kind(x):
    """All that decides what Triton does with an argument, or None."""
    if (cls := type(x)) is tl.tensor:
        return x.type.name, x.handle.dtype.name, x.handle.data.dtype
    if cls is int or cls is float or cls is bool or cls is slice or x is None:
        return repr(x)
    if cls is tuple:
        return repr(x) if all(item is None or item == slice(None) for item in x) else None
    if cls is tl.constexpr:
        return kind(x.value)
    return x.name if cls is tl.dtype else None


def with_shortcut(name, learn):
    """`learn` runs the method, and returns its result and a function from the arguments to the result's array."""
    method, known = getattr(tl.tensor, name), {}

    def plain(*args, **kwargs):
        return method(*args, **kwargs | {"_semantic": interpreter_semantic})

    def quick(x, y, *args, **kwargs):
        if args or kwargs or (other := kind(y)) is None:
            return plain(x, y, *args, **kwargs)
        handle = x.handle
        if shortcut := known.get(key := (x.type.name, handle.dtype.name, handle.data.dtype, other)):
            compute, attributes, dtype = shortcut
            result = object.__new__(tl.tensor)
            result.__dict__ = attributes.copy()
            result.handle = handle = object.__new__(TensorHandle)
            handle.data, handle.dtype, handle.attr = compute(x, y), dtype, {}
            return result
        if key in known:
            return plain(x, y)
        result, compute = learn(plain, x, y)
        agrees = compute and same_bits(compute(x, y), result.handle.data)
        known[key] = agrees and (compute, vars(result) | {"handle": None}, result.handle.dtype)
        return result

    return quick


def same_bits(a, b):
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def numpy_has(x):
    """Arrays hold bfloat16 and float8 as integers."""
    return type(x) is not tl.tensor or not x.dtype.is_floating() or x.handle.data.dtype.kind == "f"


def operand(x, converted):
    if type(x) is not tl.tensor:
        constant = converted.data.flat[:1]
        return lambda _: constant
    dtype = converted.data.dtype
    return (lambda x: x.handle.data) if x.handle.data.dtype == dtype else lambda x: x.handle.data.astype(dtype)


def builder_calls(run):
    """The result of `run()`, and the arithmetic that it asked of the builder."""
    calls, builder = [], interpreter_builder

    def arithmetic(lhs, rhs, function):
        calls.append((lhs, rhs, function))
        return type(builder).binary_op(builder, lhs, rhs, function)

    def advance(pointer, offset):
        width = max(1, pointer.get_element_ty().primitive_bitwidth // 8)
        calls.append((pointer, offset, lambda a, b, order: np.add(a, width * b.astype(np.uint64), order=order)))
        return type(builder).create_addptr(builder, pointer, offset)

    def divide(lhs, rhs):
        calls.append((lhs, rhs, lambda a, b, order: np.floor_divide(a - np.fmod(a, b), b, order=order)))
        return type(builder).create_idiv(builder, lhs, rhs)

    builder.binary_op, builder.create_addptr, builder.create_idiv = arithmetic, advance, divide
    try:
        return run(), calls
    finally:
        del builder.binary_op, builder.create_addptr, builder.create_idiv


def learn_operator(plain, x, y, reflected=False):
    result, calls = builder_calls(lambda: plain(x, y))
    a, b = (y, x) if reflected else (x, y)
    if len(calls) != 1 or not all(map(numpy_has, (a, b, result))) or (type(b) is tl.tensor and b.dtype.is_ptr()):
        return result, None
    ((lhs, rhs, function),) = calls
    if lhs.data.dtype == rhs.data.dtype == bool and function not in (np.bitwise_and, np.bitwise_or):
        return result, None  # Triton's wrap around, and NumPy's do not
    left, right, dtype = operand(a, lhs), operand(b, rhs), result.handle.data.dtype
    # Triton spreads a scalar in C order, and the order of an array decides how its sums round.
    order = "K" if all(type(each) is tl.tensor and each.type.is_block() for each in (a, b)) else "C"
    if reflected:
        return result, lambda x, y: function(left(y), right(x), order=order).astype(dtype, copy=False)
    return result, lambda x, y: function(left(x), right(y), order=order).astype(dtype, copy=False)


def learn_new_axes(plain, x, index):
    result = plain(x, index)
    shape = result.handle.data.shape
    return result, x.type.is_block() and (lambda x, _: x.handle.data.reshape(shape))


def learn_cast(plain, x, dtype):
    result = plain(x, dtype)
    if result is x:
        return result, lambda x, _: x.handle.data
    target = result.handle.data.dtype
    by_value = numpy_has(x) and numpy_has(result) and not x.dtype.is_ptr()
    return result, by_value and (lambda x, _: x.handle.data.astype(target))


def made_once(make):
    """For tensors that depend only on plain arguments. Nothing changes a tensor in place."""
    known = {}

    def quick(*args, **kwargs):
        kinds = tuple(map(kind, (*args, *kwargs.values())))
        if not all(type(each) is str for each in kinds):
            return make(*args, **kwargs)
        if (key := (*kinds, *kwargs)) not in known:
            known[key] = make(*args, **kwargs)
        return known[key]

    return quick


CONSTANTS = {name: made_once(getattr(interpreter_semantic, name)) for name in ("arange", "scalar_constant")}
METHODS = {
    **{f"__{name}__": with_shortcut(f"__{name}__", learn_operator) for name in OPERATORS},
    **{f"__{name}__": with_shortcut(f"__{name}__", partial(learn_operator, reflected=True)) for name in REFLECTED},
    "__getitem__": with_shortcut("__getitem__", learn_new_axes),
    "to": with_shortcut("to", learn_cast),
}
