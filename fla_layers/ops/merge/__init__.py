from fla_layers.ops.merge.api import merge_state, merge_state_in_place, merge_states
