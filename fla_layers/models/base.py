"""What the decoder and the models with a head have in common."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fla_layers.layers.parts.convolution import ShortConvolution
from fla_layers.layers.parts.norms import OffsetRMSNorm
from fla_layers.layers.sparse.base import IndexedLayer
from fla_layers.layers.sparse.compressed import CompressedAttention, Compressor, GroupedProjection
from fla_layers.models.block import FLABlock, SwiGLU
from fla_layers.models.cache import FLACache
from fla_layers.models.config import FLAConfig
from fla_layers.models.remote_code import InstalledCode
from fla_layers.runtime.backend import Backend, check_backend
from fla_layers.runtime.checks import check_flags


class FLAPreTrainedModel(InstalledCode, PreTrainedModel):
    config: FLAConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _input_embed_layer = "embeddings"
    _no_split_modules = ["FLABlock"]  # noqa: RUF012
    _skip_keys_device_placement = ["cache", "past_key_values"]  # noqa: RUF012

    def __init__(self, config: FLAConfig) -> None:
        if not isinstance(config, FLAConfig):
            raise TypeError(f"config is a {type(config).__name__}, expected an FLAConfig")
        super().__init__(config)

    def new_cache(self, rollback: int = 0) -> FLACache:
        """An empty cache that can forget up to `rollback` tokens."""
        return FLACache([mixer.new_cache(rollback) for mixer in self._mixers()])

    def set_backend(self, backend: Backend) -> None:
        check_backend(backend)
        self.config.backend = backend
        for mixer in self._mixers():
            mixer.backend = backend
        for module in self.modules():
            if isinstance(module, SwiGLU):
                module.backend = backend

    def set_dense_warmup(self, dense: bool) -> None:
        """While it is on, the mixers with an indexer attend to all keys in reach. It is not saved."""
        check_flags(dense=dense)
        indexed = [mixer for mixer in self._mixers() if isinstance(mixer, IndexedLayer)]
        if dense and not indexed:
            raise ValueError("no mixer has an indexer to warm up, expected 'compressed_sparse' or 'minimax_sparse'")
        for mixer in indexed:
            mixer.dense_warmup = dense

    def _mixers(self) -> list[Any]:
        return [module.mixer for module in self.modules() if isinstance(module, FLABlock)]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ShortConvolution):
            # With only a few taps, weights of `initializer_range` would shrink the signal below the norm's epsilon.
            module.reset_parameters()
        elif isinstance(module, OffsetRMSNorm | Compressor | CompressedAttention):
            module.reset_parameters()
        elif isinstance(module, GroupedProjection):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        else:
            super()._init_weights(module)
