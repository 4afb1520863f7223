"""What a benchmark case is."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

Call = Callable[[], Sequence[Tensor]]


class Contest(NamedTuple):
    """Two calls that return the same tensors from the same inputs, and the least work that either must do."""

    ours: Call
    peer: Call
    least_bytes: int
    operations: int = 0
    beside: Mapping[str, Call] = {}  # other work to time, whose results are not compared


class Case(NamedTuple):
    name: str
    work: str
    peer: str
    build: Callable[[], Contest]
    tuned_like: tuple[str, ...] = ()  # cases whose recorded winners the peer may choose among, if this has none
    family: str = ""  # cases of one family run mostly the same compiled kernels; the default is the name


class Suite(NamedTuple):
    device: str
    peer_module: str | None
    cases: list[Case]


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
