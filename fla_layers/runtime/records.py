"""An op's inputs are a record: a NamedTuple of tensors, plain values, records and lists of any of these."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache, reduce
from itertools import islice, zip_longest
from operator import is_, or_
from typing import Any, Literal, get_args, get_origin, get_type_hints

import torch
from torch import Tensor, nn

_torch: Any = torch._C


def dispatch_keys(*names: str) -> Any:
    return reduce(or_, [_torch.DispatchKeySet(getattr(_torch.DispatchKey, name)) for name in names])


# Any other key means a tracer, a mode, a lazy view or another device.
SPECIAL_KEYS = ~dispatch_keys(
    "ADInplaceOrView", "BackendSelect", "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"
).raw_repr()
# A subclass may be fake, sharded or quantised: its memory is not for a kernel to read.
PLAIN_TENSORS = frozenset([Tensor, nn.Parameter])

_NESTED = (tuple, list)
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}
_fields_of = cache(get_type_hints)


def layout_of(record: Sequence[Any], tensors: list[Tensor]) -> Hashable:
    """All of a record but the values of its tensors, which it adds to `tensors`.

    A tensor with special keys differs from all ordinary ones, or makes this raise `TypeError` or `RuntimeError`.
    """
    layout: list[Any] = [type(record)]
    for x in record:
        kind = type(x)
        if kind in PLAIN_TENSORS:
            tensors.append(x)
            # Lazy zeros have no address.
            layout += x.shape, x.stride(), x.dtype, x.device, x.requires_grad, (x.data_ptr() or 1) % 16, x.is_neg()
        elif isinstance(x, _NESTED):
            layout.append(layout_of(x, tensors))
        elif x is None or not isinstance(x, Tensor):
            layout += kind, x  # True == 1, but a check may take only one of them
        else:
            raise TypeError
    return tuple(layout)


def take_tensors(record: Any, tensors: list[Tensor]) -> Any:
    """Moves the record's tensors to `tensors`. Returns its skeleton, which has the class `Tensor` in their places."""
    items = []
    for x in record:
        if isinstance(x, Tensor):
            tensors.append(x)
            x = Tensor
        elif isinstance(x, _NESTED):
            x = take_tensors(x, tensors)
        items.append(x)
    return items if type(record) is list else tuple.__new__(type(record), items)


def put_tensors(skeleton: Any, tensors: Iterator[Tensor]) -> Any:
    items = [
        next(tensors) if x is Tensor else put_tensors(x, tensors) if isinstance(x, _NESTED) else x for x in skeleton
    ]
    return items if type(skeleton) is list else tuple.__new__(type(skeleton), items)


def tensors_of(record: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for x in record:
        tensors += [x] if isinstance(x, Tensor) else tensors_of(x) if isinstance(x, _NESTED) else []
    return tensors


def made_contiguous(record: Any) -> Any:
    """What needs no copy stays the same object, so emptying a list still frees its tensors."""
    items = [
        x.contiguous() if isinstance(x, Tensor) else made_contiguous(x) if isinstance(x, _NESTED) else x for x in record
    ]
    if all(map(is_, items, record)):
        return record
    return items if type(record) is list else tuple.__new__(type(record), items)


def per_tensor(skeleton: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """`values` is nested like the record, but may end early at any depth. Returns one value or None for each tensor."""
    found = []
    for x, value in zip_longest(skeleton, values):
        if x is Tensor:
            found.append(value)
        elif isinstance(x, _NESTED):
            found += per_tensor(x, value or ())
    return found


def to_arguments(record: Any) -> list[Any]:
    """As a registered op takes them. A list of records, which must not be empty, becomes a list for each field."""
    arguments = []
    for x in record:
        if isinstance(x, tuple):
            arguments += to_arguments(x)
        elif isinstance(x, list) and x and isinstance(x[0], tuple):
            arguments += [list(column) for column in zip(*[to_arguments(item) for item in x], strict=True)]
        else:
            arguments.append(x)
    return arguments


def from_arguments(kind: Any, arguments: Iterator[Any]) -> Any:
    if hasattr(kind, "_fields"):
        return kind._make([from_arguments(field, arguments) for field in _fields_of(kind).values()])
    if item := _listed_record(kind):
        columns = islice(arguments, len(schema_of(item)))
        return [from_arguments(item, iter(row)) for row in zip(*columns, strict=True)]
    return next(arguments)


@cache
def schema_of(kind: Any, name: str = "") -> list[tuple[str, str]]:
    """The type and name of each argument that `to_arguments` makes of a record of this class."""
    if hasattr(kind, "_fields"):
        return [x for key, field in _fields_of(kind).items() for x in schema_of(field, f"{name}_{key}".lstrip("_"))]
    if item := _listed_record(kind):
        return [(f"{schema_type}[]", argument) for schema_type, argument in schema_of(item, name)]
    return [(_schema_type(kind), name)]


def _listed_record(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is list and hasattr(get_args(kind)[0], "_fields") else None


def _schema_type(kind: Any) -> str:
    if get_origin(kind) is None:
        return _SCHEMA_TYPES[kind]
    if get_origin(kind) is Literal:
        return "str"
    return _schema_type(get_args(kind)[0]) + ("[]" if get_origin(kind) is list else "?")
