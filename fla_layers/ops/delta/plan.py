"""The ops of the two delta rules."""

from fla_layers.ops.delta.records import Prepared
from fla_layers.ops.recurrence.plan import Recurrence

MAX_HEAD_SIZE = 256

_LIMITS = {"layouts": Prepared.layouts, "max_head_size": MAX_HEAD_SIZE, "has_beta": True}
gated_delta_rule = Recurrence("gated_delta_rule", __package__, gate_axes=(0, 1, 3), **_LIMITS)
kda = Recurrence("kda", __package__, gate_axes=(4,), **_LIMITS)
