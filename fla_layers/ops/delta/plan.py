"""The ops of the two delta rules."""

from fla_layers.ops.delta.records import Prepared
from fla_layers.ops.recurrence.plan import Recurrence

MAX_KEY_SIZE = 256  # a sweep holds all keys of a state in one program's registers

_LIMITS = {"max_key_size": MAX_KEY_SIZE, "has_beta": True}
gated_delta_rule = Recurrence("gated_delta_rule", __package__, Prepared.layouts, False, gate_axes=(0, 1, 3), **_LIMITS)
kda = Recurrence("kda", __package__, Prepared.layouts, False, gate_axes=(4,), **_LIMITS)
