"""Changes an attribute of one instance for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of the instance itself for a while. With `ABSENT`, that of its class shows."""

    def put(value: object) -> None:
        if value is ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = value

    before = vars(owner).get(name, ABSENT)
    put(value)
    try:
        yield
    finally:
        put(before)
