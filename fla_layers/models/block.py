"""One block of the decoder."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from fla_layers.layers import LayerCache
from fla_layers.layers.parts.fusion import plain_parameters, project
from fla_layers.layers.parts.norms import RMSNorm
from fla_layers.layers.registry import MixerEntry, build_mixer
from fla_layers.models.config import FLAConfig
from fla_layers.ops import swiglu

if TYPE_CHECKING:
    from fla_layers.models.shared_prefix.walk import TreeWalk

WRAPPED = "_checkpoint_wrapped_module"  # where torch's wrappers keep their module


class SwiGLU(nn.Module):
    def __init__(self, config: FLAConfig) -> None:
        super().__init__()
        self.backend = config.backend
        self.gate_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.down_proj = nn.Linear(config.mlp_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, norm: nn.Module | None = None, mixed: Tensor | None = None) -> Tensor:
        """`norm` is applied to `x` first. With a mixer's output, this is the rest of the block, with both its sums."""
        parts: Any = self._modules
        linears, down = (parts["gate_proj"], parts["up_proj"]), parts["down_proj"]
        of_down, *plain = plain_parameters(down, norm, *linears)
        gate, up, *residual = project(x, norm, linears, self.backend, plain, mixed)
        matrix = of_down[0] if of_down and type(down) is nn.Linear and of_down[1] is None else None
        output = swiglu(gate, up, matrix, backend=self.backend)
        output = down(output) if matrix is None else output
        return residual[0] + output if residual else output


class FLABlock(GradientCheckpointingLayer):
    def __init__(self, config: FLAConfig, mixer: MixerEntry) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.attn: Any = build_mixer(mixer, config)
        self.mlp_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = SwiGLU(config)

    @property
    def mixer(self) -> Any:
        """`attn` without the wrappers of activation checkpointing and offloading."""
        mixer: Any = self._modules["attn"]
        while WRAPPED in mixer._modules:
            mixer = mixer._modules[WRAPPED]
        return mixer

    def forward(
        self,
        hidden: Tensor,
        attention_mask: Tensor | None,
        cu_seqlens: Tensor | None,
        cache: LayerCache | None = None,
        tree_walk: "TreeWalk | None" = None,
        options: dict[str, Any] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`options` are keywords for the mixer. If they ask for its loss, that is returned too."""
        parts: Any = self._modules
        attn, attn_norm, mlp, mlp_norm = parts["attn"], parts["attn_norm"], parts["mlp"], parts["mlp_norm"]
        # A part that is handed its norm need not keep the norm's output. Hooks get to see that output instead.
        plain_attn, plain_norm, plain_mlp = plain_parameters(attn, attn_norm, mlp)
        x, options = hidden, options or {}
        beside: Any = None
        if plain_attn and plain_norm and type(attn_norm) is RMSNorm and getattr(type(attn), "takes_norm", False):
            if hidden.requires_grad and not torch.compiler.is_compiling():
                attn_norm = beside = attn_norm.beside(hidden)
            options = {**options, "norm": attn_norm}
        else:
            x = attn_norm(hidden)
        if tree_walk is None:
            mixed = attn(x, attention_mask, cu_seqlens, cache, **options)
        else:
            mixed = tree_walk.through(attn, x, options)
        mixed, loss = mixed if options.get("return_indexer_loss") else (mixed, None)
        hidden = hidden if beside is None else beside.residual
        if plain_mlp and type(mlp) is SwiGLU:
            hidden = mlp(hidden, mlp_norm, mixed)
        else:
            hidden = hidden + mixed
            hidden = hidden + mlp(mlp_norm(hidden))
        return hidden if loss is None else (hidden, loss)
