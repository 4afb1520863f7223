"""One block of the decoder."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from fla_layers.layers import ContextGroup, LayerCache
from fla_layers.layers._common.precision import RMSNorm
from fla_layers.models.config import FLAConfig
from fla_layers.models.mixers import MixerEntry, build_mixer
from fla_layers.ops._common.precision import follow_autocast

if TYPE_CHECKING:
    from fla_layers.models.shared_prefix.walk import TreeWalk


class SwiGLU(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = follow_autocast(x)
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class FLABlock(GradientCheckpointingLayer):
    def __init__(self, config: FLAConfig, mixer: MixerEntry) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.attn: Any = build_mixer(mixer, config)
        self.mlp_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = SwiGLU(config.hidden_size, config.mlp_size)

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
        normed = self.attn_norm(hidden)
        if return_indexer_loss:
            mixed, loss = self.attn(
                normed, attention_mask, cu_seqlens, cache, return_indexer_loss=True, indexer_loss_mask=indexer_loss_mask
            )
        elif tree_walk is not None:
            mixed = tree_walk.through(self.attn, normed)
        elif context is not None:
            mixed = self.attn(normed, attention_mask, cu_seqlens, process_group=context)
        else:
            mixed = self.attn(normed, attention_mask, cu_seqlens, cache)
        hidden = hidden + mixed
        hidden = hidden + self.mlp(self.mlp_norm(hidden))
        return (hidden, loss) if return_indexer_loss else hidden
