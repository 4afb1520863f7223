"""GLA's ops. One gate a head takes the delta rule's package, without a beta."""

from torch import Tensor

from fla_layers.ops import delta
from fla_layers.ops.gla.records import Prepared
from fla_layers.ops.recurrence.plan import Recurrence

MAX_HEAD_SIZE = 512

_LIMITS = {"max_key_size": MAX_HEAD_SIZE, "gate_axes": (0, 1, 3, 4), "has_beta": False}
_per_channel = Recurrence("gla", __package__, Prepared.layouts, True, **_LIMITS)
_per_head = Recurrence("scalar_gla", delta.__name__, delta.Prepared.layouts, False, **_LIMITS)


def recurrence_for(q: Tensor, g: Tensor | None) -> Recurrence:
    """Takes unchecked arguments: either one refuses what is wrong with them."""
    is_narrow = isinstance(q, Tensor) and q.ndim == 4 and q.shape[3] <= delta.MAX_KEY_SIZE
    return _per_head if is_narrow and not (isinstance(g, Tensor) and g.ndim == 4) else _per_channel
