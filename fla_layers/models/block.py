"""One block of the decoder."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from fla_layers.layers import ContextGroup, GatedLinearAttention, LayerCache
from fla_layers.layers.parts.fusion import is_plain, is_plain_norm, plain_matrix, project
from fla_layers.layers.parts.norms import RMSNorm
from fla_layers.models.config import FLAConfig
from fla_layers.models.mixers import MixerEntry, build_mixer
from fla_layers.ops import swiglu
from fla_layers.runtime.backend import Backend

if TYPE_CHECKING:
    from fla_layers.models.shared_prefix.walk import TreeWalk

WRAPPED = "_checkpoint_wrapped_module"  # where torch's wrappers keep their module


class SwiGLU(nn.Module):
    backend: Backend = "auto"

    def __init__(self, config: FLAConfig) -> None:
        super().__init__()
        self.backend = config.backend
        self.gate_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.down_proj = nn.Linear(config.mlp_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        """`norm` is applied to `x` first."""
        backend, matrix = self.backend, plain_matrix(self.down_proj)
        gate, up = project(x, norm, [self.gate_proj, self.up_proj], backend)
        output = swiglu(gate, up, matrix, backend=backend)
        return self.down_proj(output) if matrix is None else output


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
        mixer = self.attn
        while WRAPPED in mixer._modules:
            mixer = getattr(mixer, WRAPPED)
        return mixer

    def forward(
        self,
        hidden: Tensor,
        attention_mask: Tensor | None,
        cu_seqlens: Tensor | None,
        cache: LayerCache | None = None,
        tree_walk: "TreeWalk | None" = None,
        context: ContextGroup | None = None,
        return_indexer_loss: bool = False,
        indexer_loss_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        # A part that is handed its norm need not keep the norm's output. Hooks get to see that output instead.
        takes_norm = tree_walk is None and is_plain(self.attn, GatedLinearAttention) and is_plain_norm(self.attn_norm)
        normed = hidden if takes_norm else self.attn_norm(hidden)
        if takes_norm:
            mixed = self.attn(hidden, attention_mask, cu_seqlens, cache, process_group=context, norm=self.attn_norm)
        elif return_indexer_loss:
            mixed, loss = self.attn(
                normed, attention_mask, cu_seqlens, cache, return_indexer_loss=True, indexer_loss_mask=indexer_loss_mask
            )
        elif tree_walk is not None:
            mixed = tree_walk.through(self.attn, normed)
        elif context is not None:
            mixed = self.attn(normed, attention_mask, cu_seqlens, process_group=context)
        elif indexer_loss_mask is not None:
            mixed = self.attn(normed, attention_mask, cu_seqlens, cache, indexer_loss_mask=indexer_loss_mask)
        else:
            mixed = self.attn(normed, attention_mask, cu_seqlens, cache)
        hidden = hidden + mixed
        if is_plain(self.mlp, SwiGLU):
            hidden = hidden + self.mlp(hidden, self.mlp_norm)
        else:
            hidden = hidden + self.mlp(self.mlp_norm(hidden))
        return (hidden, loss) if return_indexer_loss else hidden
