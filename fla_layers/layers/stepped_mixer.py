"""The base of recurrences that decay as Mamba-2 does: at a learnt rate, over a step that each token chooses."""

import math

import torch
from torch import nn

from fla_layers.layers.recurrent_mixer import RecurrentMixer


class SteppedMixer(RecurrentMixer):
    """Has the parameters of the log decay `-exp(A_log) * softplus(logits + dt_bias)`.

    Attributes:
        A_init_range: `exp(A_log)` starts uniform between these.
        dt_min, dt_max, dt_init_floor: `softplus(dt_bias)` starts log-uniform between the first two, or at the floor.
    """

    no_weight_decay: tuple[str, ...] = ("A_log", "dt_bias")
    A_init_range = (1.0, 16.0)
    dt_min, dt_max, dt_init_floor = 0.001, 0.1, 1e-4

    def _add_decay(self, heads: int, channels: int) -> None:
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(channels))
        self._init_own_parameters()

    def reset_parameters(self) -> None:
        """Initialises the submodules and the layer's own parameters anew."""
        super().reset_parameters()
        if not self._is_new:
            self._init_own_parameters()

    @torch.no_grad()
    def _init_own_parameters(self) -> None:
        # Drawn like the parameters, which may be sharded, but never in half precision.
        for_rate, for_step = (torch.rand_like(x, dtype=torch.float32) for x in (self.A_log, self.dt_bias))
        low, high = self.A_init_range
        self.A_log.copy_((low + (high - low) * (1 - for_rate)).log())  # never `low` itself, which may be 0
        dt = (self.dt_min * (for_step * math.log(self.dt_max / self.dt_min)).exp()).clamp_min(self.dt_init_floor)
        self.dt_bias.copy_(dt + (-(-dt).expm1()).log())
