"""What a benchmark case is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

Call = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Case:
    name: str
    work: str
    _: KW_ONLY
    settings: Mapping[str, Any] = field(default_factory=dict)  # saved with the result
    needs_peer: bool = False  # then --no-peer leaves it out
    warms_peer: bool = False  # --warm compiles the peer's side as well as ours
    tuned_as: str = ""  # the name of its winners in the peer's autotuner; the default is its own
    tuned_like: tuple[str, ...] = ()  # whose recorded winners the peer may choose among, if this has none
    family: str = ""  # cases of one family run mostly the same compiled kernels; the default is the name

    @property
    def label(self) -> str:
        return f"{self.name}: {self.work}"


class Contest(NamedTuple):
    """Two calls that return the same tensors from the same inputs, and the least work that either must do."""

    ours: Call
    peer: Call
    least_bytes: int
    operations: int = 0
    beside: Mapping[str, Call] = {}  # other work to time along with the peer, whose results are not compared
    variants: Mapping[str, Call] = {}  # the same for more calls of ours, which need no peer


@dataclass(frozen=True)
class OpCase(Case):
    peer: str
    build: Callable[[], Contest]
    warms_peer: bool = field(default=True, kw_only=True)


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
